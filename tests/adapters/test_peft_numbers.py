"""An adapter that PEFT saved gives PEFT's numbers."""

import shutil

import pytest
from support import llama_cpp_converter
from support.driving import open_engine, request, run
from support.gguf_files import TOKEN_IDS, logprobs

from truetoken.errors import LoadError
from truetoken.types import Logprobs, Stopping

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

SMALL = {"threads": 1, "kv_cache_memory": 1 << 25, "max_model_len": 64}
TIED = {"tie_word_embeddings": True}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
PER_MODULE = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 19, r"layers\.1\.mlp\.(up|down)_proj": 1},
    "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 2, "gate_proj": 11.5},
}
# A model_type, its config, and PEFT's. By default every linear module but the output is adapted.
SHARED = {
    "per-module": ("llama", {"attention_bias": True, "intermediate_size": 83}, PER_MODULE),
    "some-modules": ("llama", {}, {"target_modules": ["k_proj", "up_proj"], "lora_bias": True}),
    "one-layer": ("qwen3", {}, {**ATTENTION, "layers_to_transform": [1]}),
    "fused": ("phi3", {}, {}),
    "transposed": ("gpt2", {}, {"fan_in_fan_out": True}),
    "fused-by-head": ("gpt_neox", {}, {}),
    "t5": ("t5", {"feed_forward_proj": "gated-gelu"}, {}),
    "delta-net": ("qwen3_5_text", {"linear_num_value_heads": 6}, {}),
    "convolution": ("lfm2", {"block_auto_adjust_ff_dim": False}, {}),
    "gemma4": ("gemma4_text", {}, {}),
    "beside-experts": ("qwen3_moe", {"head_dim": 12, "norm_topk_prob": True}, ATTENTION),
}
TABLES = ["embed_tokens", "lm_head"]
MERGED = {
    "dora": ("llama", {"attention_bias": True}, {"use_dora": True}),
    "dora-transposed": ("gpt2", {}, {"use_dora": True, "fan_in_fan_out": True}),
    "lora-on-tables": ("llama", TIED, {"target_modules": [*TABLES, "q_proj"]}),
    "lora-on-scaled-embedding": ("gemma3_text", {}, {"target_modules": ["embed_tokens"]}),
    "saved-embedding": ("llama", TIED, {**ATTENTION, "modules_to_save": ["embed_tokens"]}),
    "saved-norm-and-output": (
        "gpt_neox",
        {},
        {"modules_to_save": ["final_layer_norm", "lm_head", "embed_out"]},
    ),
    "biases": ("gpt2", {}, {"bias": "all", "fan_in_fan_out": True}),
    "new-tokens": ("llama", TIED, {**ATTENTION, "modules_to_save": TABLES, "vocab_size": 283}),
    "new-untrained-tokens": ("llama", TIED, {**ATTENTION, "vocab_size": 283}),
}


def train(tmp_path, model_type, config, lora):
    """A base's folder, a random adapter's folder, and PEFT's logprobs of TOKEN_IDS with both."""
    import peft
    import torch
    from support import random_models

    base = random_models.build(tmp_path / "base", model_type, **config)
    model, lora = random_models.load_reference(base), dict(lora)
    torch.manual_seed(0)
    if size := lora.pop("vocab_size", None):
        model.resize_token_embeddings(size, mean_resizing=False)
    usual = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear"}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | lora)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn(parameter.shape) * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    if model_type == "t5":
        rows, targets = random_models.reference_logprobs(model, TOKEN_IDS, TOKEN_IDS), TOKEN_IDS
        expected = [row[token] for row, token in zip(rows, targets, strict=False)][1:]
    else:
        rows = random_models.reference_logprobs(model, TOKEN_IDS)
        expected = [row[token] for row, token in zip(rows, TOKEN_IDS[1:], strict=False)]
    return base, tmp_path / "adapter", pytest.approx(expected, abs=1e-3)


def in_one_batch(base, adapter):
    """The logprobs of the base, and those with the adapter."""
    with open_engine(base, lora_modules=(("a", str(adapter)),), **SMALL) as engine:
        scoring = {"stopping": Stopping(max_tokens=0), "logprobs": Logprobs(prompt=0)}
        scoring["target_ids"] = TOKEN_IDS if engine.card.is_encoder_decoder else ()
        ids = None, engine.card.adapters[0].id
        replies = run(engine, [request(TOKEN_IDS, adapter=id_, **scoring) for id_ in ids])
        return [[score.logprob for score in reply.prompt_scores[1:]] for reply in replies]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """What `train` gives for each case of SHARED. Each base's folder also holds its GGUF file."""
    trained = {case: train(tmp_path_factory.mktemp(case), *SHARED[case]) for case in SHARED}
    llama_cpp_converter.convert([base for base, _, _ in trained.values()])
    return trained


@pytest.mark.parametrize("case", SHARED)
def test_beside_the_base_as_the_model_and_on_a_gguf_file(shared, case):
    base, adapter, expected = shared[case]
    plain, adapted = in_one_batch(base, adapter)
    assert adapted == expected
    assert plain != expected
    assert plain == logprobs(base)
    assert logprobs(adapter) == adapted
    assert in_one_batch(base / llama_cpp_converter.FILE, adapter)[1] == expected


@pytest.mark.parametrize("case", MERGED)
def test_what_changes_the_base_is_applied_as_the_model_and_refused_beside_it(tmp_path, case):
    base, adapter, expected = train(tmp_path, *MERGED[case])
    assert logprobs(adapter) == expected
    with pytest.raises(LoadError, match=r"(use_dora|adapts \w+|replaces \S+).*as the model itself"):
        in_one_batch(base, adapter)


def test_an_adapter_beside_the_weights_is_applied_as_transformers_does(tmp_path):
    from support import random_models

    base, adapter, expected = train(tmp_path, "llama", {}, {})
    both = shutil.move(base, tmp_path / "both")  # the base that the adapter names is gone
    for path in adapter.glob("adapter_*"):
        shutil.copy(path, both)
    rows = random_models.reference_logprobs(random_models.load_reference(both), TOKEN_IDS)
    assert [row[token] for row, token in zip(rows, TOKEN_IDS[1:], strict=False)] == expected
    assert logprobs(both) == expected


def test_an_adapter_on_experts_is_refused(tmp_path):
    lora = {**ATTENTION, "target_parameters": ["mlp.experts.down_proj"]}
    _, adapter, _ = train(tmp_path, "qwen3_moe", {}, lora)
    with pytest.raises(LoadError, match="target_parameters is not supported"):
        logprobs(adapter)
