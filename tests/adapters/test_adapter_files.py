"""What an adapter's folder may hold, and what is refused by name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.adapter_files import LAYER, WIDTH, write_adapter
from support.gguf_files import write_llama
from support.tiny_model import tiny_model

from truetoken import LLM
from truetoken.checkpoints.catalog import look_up
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.errors import LoadError

SMALL = {"threads": 1, "kv_cache_memory": 1 << 24, "max_model_len": 64}
Q = f"{LAYER}.self_attn.q_proj"


def ones(*shape):
    return np.ones(shape, np.float32)


def lora(module, value=1):
    return {f"{module}.lora_A.weight": ones(4, 9), f"{module}.lora_B.weight": value * ones(9, 4)}


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model(), **SMALL) as opened:
        yield opened


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens is not"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices is not"),
        ({"layer_replication": [[0, 1]]}, "layer_replication is not"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is 'pissa_niter_4'"),
        ({"use_dora": True}, "use_dora and the tensors"),
        ({"r": 8}, "the rank 8"),
        ({"lora_alpha": "8"}, "lora_alpha must be a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"rank_pattern": [1]}, "rank_pattern must map"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"modules_to_save": 3}, "modules_to_save must be a list"),
        ({"modules": []}, "holds no weights"),
        ({"modules": ["mlp.experts.0.up_proj"]}, "experts cannot be adapted"),
        ({"modules": ["mlp.c_fc"]}, "adapts layers.0.mlp.c_fc, and the base has no such"),
        ({"extra": lora(Q)}, r"another model: its \S+q_proj is \[9, 9\]"),
        ({"extra": {f"{LAYER}.mlp.gate_proj.lora_A.weight": ones(4, WIDTH)}}, "lacks lora_A or"),
        ({"extra": {f"{Q}.lora_A.weight": ones(4, WIDTH, 1)}}, "not a linear module"),
        ({"extra": {f"{Q}.lora_B.bias": ones(3)}}, r"lora_B.bias has shape \[3\]"),
        ({"extra": {"base_model.model.score.weight": ones(2, WIDTH)}}, "score.weight"),
        ({"use_something_new": True}, "sets use_something_new, which truetoken does not know"),
        (
            {"task_type": "SEQ_CLS", "extra": {"base_model.model.score.weight": ones(2, WIDTH)}},
            r"a head for another job .*score.weight, for SEQ_CLS",
        ),
        (
            {"extra": {f"{Q}.lora_A.{name}.weight": ones(4, WIDTH) for name in ("a", "b")}},
            r"several adapters \(a, b\)",
        ),
        ({"change": lambda values: values * np.inf}, "not all finite"),
        ({"change": lambda values: values.astype(np.int32)}, "stored as 'I32'"),
    ],
)
def test_refusals(llm, tmp_path, fields, message):
    folder = write_adapter(tmp_path, **fields)
    with pytest.raises(LoadError, match=message):
        llm.with_adapter(folder)
    with pytest.raises(LoadError, match=message):
        LLM(folder, **SMALL, backend="native")


def test_missing_and_damaged_files(llm, tmp_path):
    with pytest.raises(LoadError, match=r"it has no adapter_config\.json"):
        llm.with_adapter(tmp_path)
    write_adapter(tmp_path)
    weights = tmp_path / "adapter_model.safetensors"
    with pytest.raises(LoadError, match="give the folder"):
        llm.with_adapter(weights)
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(LoadError, match="is truncated"):
        llm.with_adapter(tmp_path)
    weights.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(LoadError, match=r"adapter_model\.bin is a pickle"):
        llm.with_adapter(tmp_path)


def test_what_has_no_effect_on_text_is_accepted(llm, tmp_path):
    output = load_file(tiny_model() / "model.safetensors")["lm_head.weight"]
    extra = {"base_model.model.lm_head.weight": output}
    extra |= lora("base_model.model.model.visual.blocks.0.attn.qkv") | lora(f"{LAYER}.unused", 0)
    plain, padded = (
        write_adapter(tmp_path / "a", something_off=None),
        write_adapter(tmp_path / "b", extra=extra),
    )
    first, second = (llm.with_adapter(path).distributions("abc") for path in (plain, padded))
    assert np.array_equal(first, second)


def test_tensors_may_keep_the_adapters_own_name(llm, tmp_path):
    plain, named = (write_adapter(tmp_path / name) for name in ("plain", "named"))
    tensors = load_file(weights := f"{named}/adapter_model.safetensors")
    save_file({k.replace(".weight", ".default.weight"): v for k, v in tensors.items()}, weights)
    first, second = (llm.with_adapter(path).distributions("abc") for path in (plain, named))
    assert np.array_equal(first, second)


def test_as_the_model_its_template_and_tokens_need_no_vocabulary_beside_them(tmp_path):
    write_adapter(tmp_path)
    unchanged = open_checkpoint(str(tmp_path)).read_tokenizer().identity
    assert unchanged == open_checkpoint(str(tiny_model())).read_tokenizer().identity
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|done|>"}))
    assert open_checkpoint(str(tmp_path)).read_tokenizer().identity != unchanged
    with LLM(tmp_path, **SMALL) as own:
        assert own.tokenize([{"role": "user", "content": "a"}]) == [*own.tokenize("a"), 257]
        assert own.generate("a", logit_bias={257: 100}, max_tokens=3).finish_reason == "stop"


def test_a_quantised_base_leads_to_lora_modules(tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=r"base is quantised.*bitsandbytes.* --lora-modules"):
        LLM(write_adapter(tmp_path / "adapter", base_model_name_or_path=str(base)), **SMALL)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer_config.json", {"eos_token": "<|done|>"}, "lacks its EOS token '<.done.>'"),
        ("tokenizer_config.json", {"eos_token": "!"}, "ends replies with the token 1,"),
        ("generation_config.json", {"eos_token_id": [0, 9]}, "ends replies with the token 9,"),
        (
            "modules.json",
            [{"path": "", "type": "Transformer"}, {"path": "1", "type": "Pooling"}],
            "pools otherwise",
        ),
    ],
)
def test_what_only_the_base_can_set_is_refused_beside_it(llm, tmp_path, file, content, words):
    write_adapter(tmp_path)
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(LoadError, match=f"{words}.* as the model itself"):
        llm.with_adapter(tmp_path)


def test_beside_the_base_it_brings_its_own_template_and_defaults(llm, tmp_path):
    chat, plain = [{"role": "user", "content": "a"}], llm.with_adapter(write_adapter(tmp_path))
    (tmp_path / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    own = llm.with_adapter(tmp_path)
    assert own.detokenize(own.tokenize(chat)) == "<a>"
    assert len(own.generate("a", ignore_eos=True).tokens) == 3
    assert own.fingerprint != plain.fingerprint
    for other in (llm, plain):
        assert other.detokenize(other.tokenize(chat)) == "user: a</s>assistant:"


def test_as_the_model_it_brings_its_own_tokenizer_and_defaults(tmp_path):
    write_adapter(tmp_path)
    for path in tiny_model().glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    shutil.copy(tiny_model() / "config.json", tmp_path)  # as some trainers do
    with LLM(tmp_path, **SMALL) as own:
        assert own.detokenize(own.tokenize([{"role": "user", "content": "a"}])) == "<a>"
        assert len(own.generate("a", ignore_eos=True).tokens) == 3


@pytest.mark.parametrize(
    ("base", "message"),
    [
        (None, "no base_model_name_or_path"),
        ("/no/such", "its base.*/no/such"),
        (".", "adapter too"),
    ],
)
def test_a_base_that_cannot_be_had(tmp_path, base, message):
    write_adapter(tmp_path, base_model_name_or_path=str(tmp_path) if base == "." else base)
    with pytest.raises(LoadError, match=message):
        LLM(tmp_path, **SMALL)


def test_the_catalog_gives_the_size_of_the_base(tmp_path):
    base = write_llama(tmp_path / "base.gguf")
    entry = look_up(write_adapter(tmp_path, base_model_name_or_path=str(base)), None, None)
    assert entry.weight_bytes == look_up(str(base), None, None).weight_bytes
    assert entry.checkpoint.name == str(tmp_path)


def test_the_torch_backend_refuses_an_adapter(tmp_path):
    with pytest.raises(LoadError, match="adapters need the native backend"):
        LLM(write_adapter(tmp_path), backend="torch")
