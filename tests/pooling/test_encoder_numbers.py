"""Random encoders and decoders that transformers builds, against transformers."""

import asyncio

import numpy as np
import pytest
from support.tiny_encoders import FAMILIES, transformers_encoder, write_modules

from truetoken import LLM
from truetoken.config import EngineConfig
from truetoken.loading import load
from truetoken.service import Service
from truetoken.service.pooling import PoolingCall
from truetoken.service.pooling_inputs import PoolingOptions

pytestmark = pytest.mark.slow

# The last is longer than MPNet's furthest bucket.
TEXTS = ["a", "the sky is blue.", "pack my box with five dozen liquor jugs, " * 5]


def build(folder, family, kind="AutoModel", **settings):
    import torch

    model, tokenizer = transformers_encoder(folder, family, kind, **settings)

    def run(*texts):
        encoded = tokenizer.encode(*texts)
        types = {"token_type_ids": torch.tensor([encoded.type_ids])} if family == "bert" else {}
        return model(torch.tensor([encoded.ids]), **types, output_hidden_states=True)

    return run, tokenizer


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, np.array(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_encoder_gives_the_mean_of_its_states(tmp_path, family):
    run, _ = build(tmp_path, family, "AutoModelForMaskedLM")
    with LLM(tmp_path, threads=1) as llm:
        assert llm.max_model_len == (200 if family in ("bert", "distilbert") else 198)
        assert_close(llm.embed(TEXTS), [run(t).hidden_states[-1][0].mean(0).numpy() for t in TEXTS])
        assert_close(
            llm.hidden_states(TEXTS[2]), [x[0].numpy() for x in run(TEXTS[2]).hidden_states]
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cross_encoder_reads_and_cuts_pairs_as_transformers_does(tmp_path, family):
    run, tokenizer = build(tmp_path, family, "AutoModelForSequenceClassification", num_labels=1)
    with LLM(tmp_path, threads=1) as llm:
        for query, most in (
            ("is it blue?", 198),
            ("is it blue?", 17),
            (TEXTS[2], 40),
            (TEXTS[2], 41),
        ):
            tokenizer.enable_truncation(most)
            logits = [run(query, text).logits[0, 0] for text in TEXTS]
            for activates in (False, True):
                ranked = llm.rerank(
                    query, TEXTS, use_activation=activates, truncate_prompt_tokens=most
                )
                expected = [float(x.sigmoid() if activates else x) for x in logits]
                assert_close([r.score for r in ranked], [expected[r.index] for r in ranked])


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_a_classifiers_activation_follows_its_problem(tmp_path, problem):
    kind = "AutoModelForSequenceClassification"
    run, _ = build(tmp_path, "distilbert", kind, num_labels=3, problem_type=problem)
    model = load(EngineConfig(model=str(tmp_path), threads=1))
    try:
        call = PoolingCall(Service(model.card, model.tokenizer, model.engine), PoolingOptions())
        rows = asyncio.run(call.classify(TEXTS)).rows
    finally:
        model.close()
    for row, text in zip(rows, TEXTS, strict=True):
        logits = run(text).logits[0]
        expected = {None: logits.softmax(0), "regression": logits}.get(problem, logits.sigmoid())
        assert_close(row, expected.numpy())


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_a_bare_decoder_gives_its_last_state(tmp_path, family):
    run, _ = build(tmp_path, family, num_key_value_heads=1, head_dim=12, sliding_window=20)
    last = np.array([run(text).last_hidden_state[0, -1].numpy() for text in TEXTS])
    with LLM(tmp_path, threads=1) as llm:
        assert_close(llm.embed(TEXTS), last / np.linalg.norm(last, axis=1, keepdims=True))
        with pytest.raises(ValueError, match="cannot generate"):
            llm.generate("a")
    write_modules(tmp_path, ("Pooling", {"pooling_mode_mean_tokens": True}))
    with LLM(tmp_path, threads=1) as llm:
        assert_close(llm.embed(TEXTS), [run(t).last_hidden_state[0].mean(0).numpy() for t in TEXTS])
