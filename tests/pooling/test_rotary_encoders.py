"""ModernBERT, Nomic's BERT and EmbeddingGemma from safetensors, against their own libraries."""

import numpy as np
import pytest
import torch
import transformers
from support import pooling_models as models
from support.driving import INSTRUCTION_SETS, open_engine, request, run
from support.gpus import gpu_engine
from support.random_models import edit_config
from support.tiny_encoders import write_json

from truetoken import LLM, LoadError
from truetoken.types import Logprobs, Pooled, Stopping

pytestmark = pytest.mark.slow

# A token for each byte. The last passes both windows, and two segments of keys.
TEXTS = ["a", "the sky is blue.", "pack my box with five dozen liquor jugs, " * 14]
BIASED = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
SCALED = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "hidden_activation": "silu"}
CASES = {
    "modernbert": models.MODERN,
    "modernbert-biased": models.MODERN | BIASED | {"local_attention": 7, "decoder_bias": False},
    "modernbert-scaled": models.MODERN
    | SCALED
    | {"classifier_pooling": "cls", "classifier_activation": "silu"},
    "modernbert-half-window": models.MODERN | {"sliding_window": 9},
    "nomic": models.NOMIC,
    "nomic-in-transformers-names": models.NOMIC | {"published": False, "head_dim": 10},
    "gemma": models.GEMMA,
}


def build(folder, name, kind="AutoModel", **changes):
    return models.build(folder, {}, kind, **CASES[name] | changes)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, np.array(theirs), atol=1e-4, rtol=0)


def masked_logprobs(folder, ids, position):
    """Of every token, at one position."""
    wanted = {"masked": ((position, 0),), "stopping": Stopping(max_tokens=0)}
    with open_engine(folder, threads=1) as engine:
        asked = request(ids, logprobs=Logprobs(prompt=engine.card.vocab_size), **wanted)
        (score,) = run(engine, [asked])[0].prompt_scores
    return [logprob for _, logprob, _ in sorted(score.top)]


@pytest.mark.parametrize("name", CASES)
def test_every_layers_states_and_their_mean(tmp_path, name):
    model = build(tmp_path, name)
    with LLM(tmp_path, threads=1) as llm:
        for text, vector in zip(TEXTS, llm.embed(TEXTS), strict=True):
            theirs = model(torch.tensor([llm.tokenize(text)]), output_hidden_states=True)
            assert_close(llm.hidden_states(text), [x[0].numpy() for x in theirs.hidden_states])
            assert_close(vector, theirs.last_hidden_state[0].mean(0).numpy())


@pytest.mark.parametrize("name", [name for name in CASES if name != "gemma"])
def test_masked_heads(tmp_path, name):
    model, ids = build(tmp_path, name, "AutoModelForMaskedLM"), [*range(3, 200), *range(3, 99)]
    theirs = model(torch.tensor([ids])).logits[0, 250].log_softmax(0)
    assert_close(masked_logprobs(tmp_path, ids, 250), theirs.numpy())


@pytest.mark.parametrize("name", CASES)
def test_classifiers(tmp_path, name):
    model = build(tmp_path, name, "AutoModelForSequenceClassification", num_labels=1)
    with LLM(tmp_path, threads=1) as llm:
        for item in llm.rerank("blue?", TEXTS, use_activation=False):
            ids = torch.tensor([llm.tokenize("blue?" + item.document)])
            types = {"token_type_ids": (torch.arange(ids.shape[1]) >= 5)[None].long()}
            theirs = model(ids, **types if name.startswith("nomic") else {}).logits
            assert_close(item.score, theirs.item())


def test_nomics_own_settings_and_its_context(tmp_path):
    model = build(tmp_path, "nomic", rope_theta=700, layer_norm_eps=0.01)
    own = {"vocab_size": 277, "rotary_emb_base": 700, "layer_norm_epsilon": 0.01}
    write_json(tmp_path / "config.json", models.NOMIC_AS_PUBLISHED | own)
    with LLM(tmp_path, threads=1) as llm:
        assert llm.max_model_len == 2048
    with LLM(tmp_path, threads=1, max_model_len=8192) as llm:
        ids = torch.tensor([llm.tokenize(text := TEXTS[2] * 4)])
        assert_close(llm.embed(text), model(ids).last_hidden_state[0].mean(0).numpy())
    edit_config(tmp_path, rotary_scaling_factor=2)
    with pytest.raises(LoadError, match="limit is 2048"):
        LLM(tmp_path, max_model_len=8192)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("moe_every_n_layers", 2),
        ("prenorm", True),
        ("qkv_proj_bias", True),
        ("rotary_emb_interleaved", True),
        ("rotary_emb_fraction", 0.5),
        ("activation_function", "gelu"),
    ],
)
def test_a_nomic_setting_that_is_not_applied_is_refused(tmp_path, key, value):
    build(tmp_path, "nomic")
    write_json(tmp_path / "config.json", models.NOMIC_AS_PUBLISHED | {key: value})
    with pytest.raises(LoadError, match=f"does not support {key} = "):
        LLM(tmp_path)


def test_embedding_gemmas_dense_modules_and_prompts(tmp_path):
    build(tmp_path, "gemma")
    prompts = {"query": "task: search | query: ", "document": "text: "}
    theirs = models.add_modules(tmp_path, "mean", dense=[(32, 50), (50, 32)], prompts=prompts)
    with LLM(tmp_path, threads=1) as llm:
        for name in (None, *prompts):
            assert_close(llm.embed(TEXTS, prompt_name=name), theirs.encode(TEXTS, prompt_name=name))
        with pytest.raises(ValueError, match="cannot generate"):
            llm.generate("a")


@pytest.mark.parametrize("name", ["modernbert", "nomic", "gemma"])
def test_the_same_bits_alone_in_a_batch_and_on_every_device(tmp_path, name):
    build(tmp_path, name, sliding_window=40)
    wanted = {"pooled": Pooled(), "stopping": Stopping(max_tokens=0)}
    asked = [request([3 + i * 7 % 250 for i in range(n)], **wanted) for n in (270, 2, 70)]

    def vectors(engine, *batches):
        return [reply.pooled.tobytes() for batch in batches for reply in run(engine, batch)]

    with open_engine(tmp_path, threads=1) as engine:
        expected = vectors(engine, *([one] for one in asked))
    for isa in INSTRUCTION_SETS:
        with open_engine(tmp_path, isa=isa, threads=2) as engine:
            assert vectors(engine, asked) == expected
    with gpu_engine(tmp_path) as engine:
        assert vectors(engine, asked) == expected


def test_the_real_modernbert():
    model = transformers.AutoModelForMaskedLM.from_pretrained(models.MODERNBERT).requires_grad_(
        False
    )
    text = "The capital of France is [MASK]. " + "Zoë drove past 3 cafés on her way there. " * 22
    with LLM(models.MODERNBERT) as llm:
        ids, vector, (filled,) = llm.tokenize(text), llm.embed(text), llm.fill_mask(text)
    assert len(ids) > 256
    theirs = model(torch.tensor([ids]), output_hidden_states=True)
    assert_close(vector, theirs.hidden_states[-1][0].mean(0).numpy())
    logprobs = theirs.logits[0, ids.index(50284)].log_softmax(0)
    assert filled[0].text == " Paris"
    assert_close([token.logprob for token in filled], logprobs.topk(len(filled)).values.numpy())
