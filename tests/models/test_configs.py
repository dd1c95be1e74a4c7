"""A key of config.json is honoured, or refused by name before any weights are needed."""

import json
from contextlib import suppress

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from truetoken.checkpoints.opening import open_checkpoint
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.models.families import FAMILIES
from truetoken.models.native import check_supported
from truetoken.models.settings import Settings

pytestmark = pytest.mark.slow


def check(folder, model_type, config):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **config}))
    check_supported(open_checkpoint(str(folder), None))


def least_config(model_type):
    """The keys that have no default."""
    # Without any text_config, transformers assumes a certain model.
    if model_type in ("mistral3", "idefics3", "smolvlm"):
        return {"text_config": {}}
    return {}


def saved_defaults(model_type):
    config = transformers.AutoConfig.for_model(model_type, **least_config(model_type))
    return json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_missing_keys_take_transformers_defaults(model_type):
    read = FAMILIES[model_type]
    assert read(Settings(least_config(model_type))) == read(Settings(saved_defaults(model_type)))


@pytest.mark.parametrize(
    ("model_type", "config", "named"),
    [
        ("bart", {}, "model_type 'bart'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "novel"}}, "rope_scaling.rope_type = 'novel'"),
        ("llama", {"rope_parameters": {"rope_type": "axial"}}, "rope_parameters.rope_type"),
        ("qwen2", {"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "layer_types"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.type"),
        ("gemma3", {"text_config": {"hidden_activation": "tanh"}}, "text_config.hidden_activation"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"5": {"sliding_window": 8}}}, "per_layer_config.5"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("lfm2", {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "layer_types"),
        ("lfm3", {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "text_config.model_type"),
        ("olmo3", {"rope_scaling": {"rope_type": "yarn", "truncate": False}}, "truncate"),
        ("qwen3_5", {"text_config": {"hidden_act": "mish"}}, "text_config.hidden_act"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("t5", {"feed_forward_proj": "gated-mish"}, "feed_forward_proj = 'gated-mish'"),
        ("t5", {"dense_act_fn": "mish"}, "dense_act_fn"),
    ],
)
def test_refused_by_name(tmp_path, model_type, config, named):
    with pytest.raises(UnsupportedModelError, match=named):
        check(tmp_path, model_type, config)


@pytest.mark.parametrize(
    ("model_type", "config", "named"),
    [
        (None, {}, "model_type must be a string, and is not set"),
        ("llama", {"hidden_size": "big"}, "hidden_size must be a whole number"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads must be"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads must be a divisor"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ("llama", {"head_dim": 7}, "cannot rotate 7"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor must be"),
        ("llama", {"rope_theta": 1, "rope_scaling": {"type": "yarn"}}, "out of range"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "list of 48 positive"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types must be a list of 32"),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "num_kv_shared_layers must be"),
        ("gemma4_text", {"enable_moe_block": True}, "num_experts must be"),
        ("granitemoe", {"num_experts_per_tok": 9}, "num_experts_per_tok must be .* to 8"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "linear_num_key_heads must be a divisor"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must be a list of 36"),
        ("gpt2", {"n_head": 7}, "n_head must be a divisor"),
        ("t5", {"relative_attention_max_distance": 16}, "relative_attention_max_distance"),
    ],
)
def test_nonsense_is_not_left_to_another_backend(tmp_path, model_type, config, named):
    with pytest.raises(LoadError, match=named) as caught:
        check(tmp_path, model_type, config)
    assert not isinstance(caught.value, UnsupportedModelError)


ODD_VALUES = st.sampled_from(
    [None, True, False, 0, -1, 1, 3, 0.5, 1e-60, 1e38, 10**400, float("inf"), "a\nb", [], [[]], {}]
)
ROPE = st.fixed_dictionaries(
    {
        "rope_type": st.sampled_from(
            ["linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]
        )
    },
    optional=dict.fromkeys(
        [
            *("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "short_factor"),
            *("beta_fast", "mscale", "original_max_position_embeddings", "partial_rotary_factor"),
        ],
        ODD_VALUES,
    ),
)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_config_gives_a_traceback(model_type):
    defaults = saved_defaults(model_type)

    @settings(derandomize=True, max_examples=30, deadline=None, database=None)
    @given(
        st.dictionaries(st.sampled_from(sorted(defaults)), ODD_VALUES, max_size=6), st.none() | ROPE
    )
    def read(changes, rope):
        with suppress(LoadError):
            FAMILIES[model_type](Settings({**defaults, **changes, "rope_scaling": rope}))

    read()
