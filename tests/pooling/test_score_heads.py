"""Decoders that classify, rerank and give rewards, against transformers and its CrossEncoder."""

import numpy as np
import pytest
import torch
from support import pooling_models as models
from support.random_models import CHAT_TEMPLATE, edit_config
from support.serving import start_server
from support.tiny_encoders import write_modules

from truetoken import LLM, LoadError

pytestmark = pytest.mark.slow

CLASSIFIER = "AutoModelForSequenceClassification"
QUERY, TEXTS = "is it blue?", ["é", "the sky is blue.", "pack my box with five dozen jugs, " * 9]
FOR_PAIRS = (
    '<s>{{ messages | selectattr("role", "eq", "system") | map(attribute="content") | join }}\n'
    'Q: {{ messages | selectattr("role", "eq", "query") | map(attribute="content") | first }}\n'
    'D: {{ messages | selectattr("role", "eq", "document") | map(attribute="content") | first }}'
    "</s>A:"
)


def scores(llm, query=QUERY, **options):
    ranked = llm.rerank(query, TEXTS, use_activation=False, **options)
    return [item.score for item in sorted(ranked, key=lambda item: item.index)]


def logits(model, llm, text):
    return model(torch.tensor([llm.tokenize(text)])).logits[0]


@pytest.mark.parametrize(
    "config",
    [
        models.SKYWORK,
        models.QWEN3,
        models.GEMMA | {"use_bidirectional_attention": False, "sliding_window": 20},
        {
            "model_type": "gpt2",
            "n_embd": 32,
            "n_head": 2,
            "n_layer": 2,
            "eos_token_id": 1,
            "bos_token_id": 2,
        },
    ],
    ids=lambda config: config["model_type"],
)
def test_a_pair_is_scored_at_its_last_token(tmp_path, config):
    model = models.build(tmp_path, config, CLASSIFIER, num_labels=1)
    with LLM(tmp_path, threads=1) as llm:
        cold = scores(llm)
        assert cold == pytest.approx(
            [logits(model, llm, QUERY + t).item() for t in TEXTS], abs=1e-4
        )
        assert [llm.rerank(QUERY, [t], use_activation=False)[0].score for t in TEXTS] == cold
        with pytest.raises(ValueError, match="cannot generate"):
            llm.generate("a")


def test_rewards_and_classes_over_http(tmp_path):
    reward = models.build(tmp_path / "reward", models.SKYWORK, CLASSIFIER)
    labels = {"0": "x", "1": "y", "2": "z"}
    classifier = models.build(tmp_path / "classes", models.QWEN3, CLASSIFIER, id2label=labels)
    messages = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]
    names = ("--served-model-name", "reward", "classes")
    with start_server(tmp_path / "reward", str(tmp_path / "classes"), *names) as server:

        def theirs(model, text):
            ids = server.reply("/tokenize", prompt=text, model="reward")["tokens"]
            return model(torch.tensor([ids])).logits[0]

        def ours(**body):
            return server.reply("/classify", **body)["data"][0]

        expected = theirs(reward, "user: 2 + 2?</s>assistant: 4</s>").tolist()
        found = ours(model="reward", messages=messages, use_activation=False)
        assert found["probs"] == pytest.approx(expected, abs=1e-4)
        for text in (TEXTS[2], "a<pad>b<pad><pad>", "<pad><pad>"):
            expected, found = theirs(classifier, text).softmax(0), ours(input=text)
            assert found["probs"] == pytest.approx(expected.tolist(), abs=1e-4)
            assert found["label"] == "xyz"[expected.argmax()]
        long = [{"role": "user", "content": "a" * 700}]
        for body, words in (
            ({}, "either input or messages"),
            ({"input": "a", "messages": messages}, "either input or messages"),
            ({"messages": long}, "but messages makes 707 tokens"),
        ):
            reply = server.http.post("/classify", json=body)
            assert (reply.status_code, words in reply.text) == (400, True), reply.text


@pytest.mark.parametrize("is_tied", [True, False])
def test_vllms_settings_make_a_head_of_yes_and_no(tmp_path, is_tied):
    model = models.build(
        tmp_path, models.QWEN3, "AutoModelForCausalLM", tie_word_embeddings=is_tied
    )
    yes, no = models.add_yes_and_no(tmp_path)
    edit_config(
        tmp_path,
        architectures=["Qwen3ForSequenceClassification"],
        classifier_from_token=["no", "yes"],
        is_original_qwen3_reranker=True,
    )
    with LLM(tmp_path, threads=1) as llm:
        rows = [logits(model, llm, QUERY + text)[-1] for text in TEXTS]
        assert scores(llm) == pytest.approx([float(row[yes] - row[no]) for row in rows], abs=1e-4)
    edit_config(tmp_path, classifier_from_token=["no", "maybe"])
    with pytest.raises(LoadError, match="has no token 'maybe'"):
        LLM(tmp_path, threads=1)


@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", CLASSIFIER])
def test_a_cross_encoder_with_a_template_for_pairs(tmp_path, kind):
    from sentence_transformers import CrossEncoder

    models.build(base := tmp_path / "base", models.QWEN3, kind, num_labels=1)
    models.add_yes_and_no(base)
    (base / "chat_template.jinja").write_text(FOR_PAIRS)
    prompts = {"prompts": {"query": "Judge."}, "default_prompt_name": "query"}
    CrossEncoder(str(base), device="cpu", **prompts).save(str(tmp_path), create_model_card=False)
    theirs = CrossEncoder(str(tmp_path), device="cpu", activation_fn=torch.nn.Identity())
    with LLM(tmp_path, threads=1) as llm:
        expected = theirs.predict([(QUERY, text) for text in TEXTS])
        np.testing.assert_allclose(scores(llm), expected, atol=1e-4, rtol=0)
        # The template takes 18 tokens and the query 11. What is cut is the document's end.
        expected = theirs.predict([(QUERY, text[:12]) for text in TEXTS])
        np.testing.assert_allclose(
            scores(llm, truncate_prompt_tokens=41), expected, atol=1e-4, rtol=0
        )


def test_a_template_is_used_for_pairs_only_if_it_names_their_roles(tmp_path):
    model = models.build(tmp_path, models.QWEN3, CLASSIFIER, num_labels=1)
    for template, form in ((CHAT_TEMPLATE, "{}{}"), (FOR_PAIRS, "<s>\nQ: {}\nD: {}</s>A:")):
        with LLM(tmp_path, threads=1, chat_template=template) as llm:
            for query in (QUERY, ""):
                expected = [logits(model, llm, form.format(query, text)).item() for text in TEXTS]
                assert scores(llm, query) == pytest.approx(expected, abs=1e-4)
    swapped = FOR_PAIRS.replace('"query"', '"x"').replace('"document"', '"query"')
    with (
        LLM(tmp_path, threads=1, chat_template=swapped.replace('"x"', '"document"')) as llm,
        pytest.raises(ValueError, match="role query, and then one of the role document"),
    ):
        scores(llm)


def test_the_heads_tokens_are_in_the_fingerprint(tmp_path):
    models.build(tmp_path, models.QWEN3, "AutoModelForCausalLM")
    fingerprints = set()
    for tokens in ({"true_token_id": 5}, {"true_token_id": 5, "false_token_id": 6}):
        write_modules(tmp_path, ("LogitScore", tokens))
        with LLM(tmp_path, threads=1) as llm:
            fingerprints.add(llm.fingerprint)
    assert len(fingerprints) == 2
