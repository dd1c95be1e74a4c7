"""A folder that sentence-transformers saved gives the vectors and scores of that library."""

import json
import shutil

import numpy as np
import pytest
from support.tiny_encoders import tiny_encoder, write_modules

from truetoken import LLM, LoadError

QUERY, TEXTS = "is it blue?", ["the sky is blue.", "a lemon", "b"]
PROMPTS = {"query": "find: ", "document": "read: "}
FLAT = (
    "{{ bos_token }}{{ task }}{{ tone }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
IN_PARTS = FLAT.replace("{{ m.content }}", "{{ m.content[0].text }}")
WITH_VARIABLES = {"chat_template": {"add_generation_prompt": True, "tone": "dry"}}
# The chat template, the arguments of the Transformer module, and those of the whole model.
CASES = {
    "chat": (FLAT, {}, {}),
    "chat-in-parts": (IN_PARTS, {}, {"default_prompt_name": "document"}),
    "chat-variables": (FLAT, {"processing_kwargs": WITH_VARIABLES}, {}),
    "truncate-dim": (None, {}, {"truncate_dim": 7}),
    "truncate-dim-dot": (None, {}, {"truncate_dim": 7, "similarity_fn_name": "dot"}),
    "euclidean": (None, {}, {"similarity_fn_name": "euclidean"}),
    "manhattan": (None, {}, {"similarity_fn_name": "manhattan"}),
    "no-special-tokens": (None, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, {}),
    "max-length": (None, {"processing_kwargs": {"common": {"max_length": 30}}}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("template", "transformer", "whole"), CASES.values(), ids=CASES)
def test_their_vectors_and_scores(tmp_path, template, transformer, whole):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
    from support import random_models

    base = random_models.build(tmp_path / "base", "qwen3", max_position_embeddings=96)
    random_models.save_tokenizer(base, appends_eos=True)
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    steps = [
        modules.Transformer(str(base), **transformer),
        modules.Pooling(40),
        modules.Normalize(),
    ]
    saved = SentenceTransformer(modules=steps, prompts=PROMPTS, device="cpu", **whole)
    saved.save(folder := str(tmp_path / "saved"), create_model_card=False)
    theirs = SentenceTransformer(folder, device="cpu")
    with LLM(folder, threads=1) as ours:
        for name in (None, "query"):
            expected = theirs.encode(TEXTS, prompt_name=name)
            np.testing.assert_allclose(ours.embed(TEXTS, prompt_name=name), expected, atol=1e-5)
        long = " ".join(TEXTS * 9)
        cut = ours.embed(long, truncate_prompt_tokens=-1)
        np.testing.assert_allclose(cut, theirs.encode(long), atol=1e-5)
        scores = theirs.similarity(theirs.encode_query(QUERY), theirs.encode_document(TEXTS))[0]
        ranked = {item.index: item.score for item in ours.rerank(QUERY, TEXTS)}
    assert ranked == pytest.approx(dict(enumerate(scores.tolist())), abs=1e-4)


@pytest.mark.slow
def test_a_cross_encoder_that_it_saved(tmp_path):
    from sentence_transformers import CrossEncoder

    theirs = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    theirs.save(str(tmp_path), create_model_card=False)
    logits = theirs.predict([(QUERY, text) for text in TEXTS])
    with LLM(tmp_path, threads=1) as ours:
        ranked = {r.index: r.score for r in ours.rerank(QUERY, TEXTS, use_activation=False)}
    assert ranked == pytest.approx(dict(enumerate(logits.tolist())), abs=1e-4)


def test_a_model_with_none_of_these_settings_keeps_the_identity_that_jobs_have_stored():
    with LLM(tiny_encoder(), threads=1) as llm:
        assert "-native-float32-1426788d566e-" in llm.fingerprint


def test_dimensions_replace_the_models_own_size(tmp_path):
    folder = shutil.copytree(tiny_encoder(), tmp_path / "model")
    write_modules(folder, ("Pooling", {}), ("Normalize", None), settings={"truncate_dim": 7})
    with LLM(folder, threads=1) as cut, LLM(tiny_encoder(), threads=1) as whole:
        assert np.array_equal(cut.embed("a", dimensions=12), whole.embed("a", dimensions=12))
        assert np.array_equal(cut.embed("a", normalize=True), whole.embed("a", dimensions=7))
        assert cut.embed([]).shape == (0, 7)
        assert cut.fingerprint != whole.fingerprint


@pytest.mark.parametrize(
    ("settings", "transformer", "words"),
    [
        ({"similarity_fn_name": "maxsim"}, {}, "similarity_fn_name = 'maxsim'"),
        ({"model_type": "SparseEncoder"}, {}, "an embedding model of a kind that"),
        ({"truncate_dim": 0}, {}, r"^config_sentence_transformers\.json: truncate_dim must be"),
        ({}, {"query_length": 32}, "query_length = 32"),
        ({}, {"novel": False}, "novel = False"),
        ({}, {"transformer_task": "fill-mask"}, "transformer_task = 'fill-mask'"),
        ({}, {"config_args": {"is_decoder": True}}, "config_args.is_decoder"),
        ({}, {"processing_kwargs": {"text": {"stride": 4}}}, "text.stride = 4"),
        (
            {},
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "method_output_name = 'pooler_output'",
        ),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, settings, transformer, words):
    folder = shutil.copytree(tiny_encoder(), tmp_path / "model")
    write_modules(folder, ("Pooling", {}), settings=settings, transformer=transformer)
    with pytest.raises(LoadError, match=words):
        LLM(folder, threads=1)
