"""Metadata that is known to be wrong or missing is read as its publisher meant it."""

import math

import numpy as np
import pytest
from support.gguf_files import PIECES, byte_vocabulary, llama_parts, logprobs, write, write_llama

from truetoken import LLM, LoadError, TruetokenWarning
from truetoken.checkpoints.files import content_digest, short_digest
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.models.native import describe

YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
YARN_SCALE = 1 + 0.1 * math.log(4)
NO_BOS_TEMPLATE = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
EXTRA = len(PIECES)  # the id of the first token that `with_tokens` adds


def opened(path):
    return open_checkpoint(str(path))


def hash_of_bytes(path):
    """The identity of a file, and of its tokenizer, where nothing is repaired."""
    return short_digest([content_digest(path)])


def with_tokens(tmp_path, kinds, more=None):
    """A Llama whose vocabulary ends with these tokens, of these types."""
    keys = byte_vocabulary()
    keys["tokenizer.ggml.tokens"][EXTRA:] = kinds
    keys["tokenizer.ggml.token_type"][EXTRA:] = kinds.values()
    return write_llama(tmp_path / "a.gguf", keys | (more or {}))


def config_of(tmp_path, architecture, keys, more=None):
    """The config of a file that has an embedding and no layers."""
    sizes = {k.removeprefix("llama."): v for k, v in llama_parts()[0].items() if "llama." in k}
    metadata = {f"{architecture}.{key}": value for key, value in (sizes | keys).items()}
    tensors = {"token_embd.weight": np.ones((277, 32), np.float32)}
    path = write(tmp_path / "a.gguf", architecture, metadata | (more or {}), tensors)
    checkpoint = opened(path)
    return checkpoint.config, checkpoint.identity != hash_of_bytes(path)


def test_a_sound_file_is_identified_by_its_bytes_alone(tmp_path):
    path = write_llama(tmp_path / "a.gguf", {"tokenizer.ggml.add_bos_token": True})
    checkpoint = opened(path)
    assert checkpoint.identity == checkpoint.read_tokenizer().identity == hash_of_bytes(path)


@pytest.mark.parametrize(
    ("adds_bos", "opening", "first"),
    [(True, "", [2]), (True, "{{ bos_token }}", [2]), (True, "<s>", [2]), (False, "", [])],
)
def test_a_chat_gets_one_bos_where_a_text_does(tmp_path, adds_bos, opening, first):
    template, chat = opening + NO_BOS_TEMPLATE, [{"role": "user", "content": "he"}]
    keys = {"tokenizer.ggml.add_bos_token": adds_bos, "tokenizer.chat_template": template}
    path = write_llama(tmp_path / "a.gguf", keys)
    for settings in ({}, {"chat_template": NO_BOS_TEMPLATE}):
        with LLM(path, threads=1, **settings) as llm:
            assert llm.tokenize(chat) == [*first, 259, 260]
            assert llm.tokenize(chat, add_special_tokens=True) == [*first, 259, 260]
    is_repaired = opened(path).read_tokenizer().identity != hash_of_bytes(path)
    assert is_repaired == (adds_bos and not opening)


@pytest.mark.parametrize(
    ("marker", "kind", "is_control", "ends"),
    [
        ("<|im_end|>", 1, True, True),
        ("<|im_end|>", 4, True, True),
        ("<|eot_id|>", 5, True, True),
        ("<end_of_turn>", 1, True, True),
        ("<｜end▁of▁sentence｜>", 1, True, True),
        ("<start_of_turn>", 1, True, False),
        ("<|start_header_id|>", 1, True, False),
        ("<fim_prefix>", 1, True, False),
        ("[TOOL_CALLS]", 1, True, False),
        ("<tool_call>", 1, False, False),
    ],
)
def test_a_marker_that_is_typed_as_text(tmp_path, marker, kind, is_control, ends):
    path = with_tokens(
        tmp_path, {marker: kind}, {"tokenizer.chat_template": "[TOOL_CALLS]<tool_call>"}
    )
    checkpoint = opened(path)
    tokenizer = checkpoint.read_tokenizer()
    assert tokenizer.encode(f"he{marker}he") == [259, EXTRA, 259]
    assert tokenizer.is_special(EXTRA) == is_control
    assert (EXTRA in checkpoint.generation_config["eos_token_id"]) == ends
    assert tokenizer.identity != hash_of_bytes(path)


def test_an_html_tag_stays_text(tmp_path):
    checkpoint = opened(with_tokens(tmp_path, {"<table>": 1}))
    assert EXTRA not in checkpoint.read_tokenizer().encode("<table>")


def test_a_list_of_eos_ids_ends_replies(tmp_path):
    path = with_tokens(tmp_path, {"<stop>": 1}, {"tokenizer.ggml.eos_token_ids": [1, EXTRA, 9999]})
    with LLM(path, threads=1) as llm:
        reply = llm.generate("he", logit_bias={EXTRA: 100}, max_tokens=5)
    assert (len(reply.tokens), reply.finish_reason) == (1, "stop")
    assert opened(path).identity != hash_of_bytes(path)


def test_suppressed_tokens_become_a_generation_setting(tmp_path):
    path = write_llama(tmp_path / "a.gguf", {"tokenizer.ggml.suppress_tokens": [7, 9, 9999]})
    assert opened(path).generation_config["suppress_tokens"] == [7, 9]


def test_a_sampling_default_that_is_no_number_is_named_in_replies(tmp_path):
    path = write_llama(tmp_path / "a.gguf", {"general.sampling.sequence": "temperature;top_k"})
    with LLM(path, threads=1) as llm, pytest.warns(TruetokenWarning, match="sequence"):
        llm.generate("he", max_tokens=1)


def test_a_token_that_is_there_twice_has_one_id_and_two_texts(tmp_path):
    tokenizer = opened(with_tokens(tmp_path, {"he": 1, "<|im_end|>": 3})).read_tokenizer()
    assert tokenizer.encode("he<|im_end|>") == [259, EXTRA + 1]
    assert tokenizer.decode([259, EXTRA]) == "hehe"


@pytest.mark.parametrize(
    ("keys", "scale"),
    [
        ({"yarn_attn_factor": 0.8782488562869419}, 1.0),  # DeepSeek-R1-0528-Qwen3-8B
        ({"attn_factor": 0.8782488562869419}, 1.0),
        ({"yarn_attn_factor": 1.0, "yarn_ext_factor": 1.0}, YARN_SCALE),
        ({"yarn_attn_factor": YARN_SCALE}, YARN_SCALE),  # Olmo 3
        ({"attn_factor": YARN_SCALE}, YARN_SCALE),  # Olmo 3, from Ollama
        ({"yarn_attn_factor": 1.3}, 1.3),
        ({"attn_factor": 1.3}, 1.3 * YARN_SCALE),
    ],
)
def test_yarns_scale(tmp_path, keys, scale):
    keys = {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    (layer,) = describe(opened(write_llama(tmp_path / "a.gguf", YARN | keys))).layers
    assert layer.mixer.rotary.scale == pytest.approx(scale, rel=1e-6)


def test_a_scale_of_yarn_with_two_meanings_is_refused(tmp_path):
    path = write_llama(tmp_path / "a.gguf", YARN | {"llama.rope.scaling.yarn_attn_factor": 1.0})
    with pytest.raises(LoadError, match=r"yarn_attn_factor = 1 may mean .* 1 or of 1\.139"):
        logprobs(path)


@pytest.mark.parametrize(
    ("keys", "cap", "factor"),
    [
        ({"block_count": 26, "final_logit_softcapping": 30.0}, None, None),
        ({"block_count": 34}, None, 8),
        ({"block_count": 62, "rope.scaling.factor": 1.0}, None, 8),
        ({"context_length": 131072, "mm.tokens_per_image": 256}, None, 8),
    ],
)
def test_gemma_3_has_no_cap_and_from_4b_up_a_rotary_factor(tmp_path, keys, cap, factor):
    config, is_repaired = config_of(tmp_path, "gemma3", {"attention.sliding_window": 8} | keys)
    assert config["final_logit_softcapping"] == cap
    assert config["rope_parameters"]["full_attention"].get("factor") == factor
    assert is_repaired


def test_another_model_of_gemma_3s_architecture_keeps_its_cap(tmp_path):
    keys = {"block_count": 34, "final_logit_softcapping": 30.0, "attention.sliding_window": 64}
    config, is_repaired = config_of(tmp_path, "gemma3", keys)
    assert (config["final_logit_softcapping"], is_repaired) == (30, False)


MISTRAL = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336}
MISTRAL |= {"attention.head_count": 32, "attention.head_count_kv": 8, "context_length": 32768}


@pytest.mark.parametrize(
    ("keys", "name", "window"),
    [
        (MISTRAL, "zephyr-7b-beta", 4096),
        ({"context_length": 32768}, "mistralai_mistral-7b-instruct-v0.1", 4096),
        (MISTRAL | {"rope.freq_base": 1e6}, "Mistral-7B-Instruct-v0.2", None),
        (MISTRAL | {"rope.freq_base": 5e5, "context_length": 8192}, "Llama-3-8B", None),
    ],
)
def test_the_first_mistral_gets_its_window(tmp_path, keys, name, window):
    config, is_repaired = config_of(tmp_path, "llama", keys, {"general.name": name})
    assert (config.get("sliding_window"), is_repaired) == (window, bool(window))


@pytest.mark.parametrize(
    ("architecture", "keys", "marker", "expected"),
    [
        ("llama", {}, "<x>", "▁ ▁a <x> ▁a"),
        ("llama", {"metaspace.prepend_scheme": "first"}, "<x>", "▁a <x> a"),
        ("llama", {"metaspace.prepend_scheme": "always"}, "<x>", "▁a <x> ▁a"),
        ("llama", {}, "[INST]", "▁a [INST] a"),
        ("gemma3", {}, "<x>", "▁a <x> a"),
    ],
)
def test_where_sentencepiece_adds_a_space(tmp_path, architecture, keys, marker, expected):
    pieces = ["<unk>", "<s>", "</s>", marker, "▁a", "▁", "a"]
    keys = keys | {"model": "llama", "tokens": pieces, "token_type": [2, 3, 3, 3, 1, 1, 1]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata["tokenizer.ggml.scores"] = [-float(rank) for rank in range(len(pieces))]
    path = write(tmp_path / "a.gguf", architecture, metadata, {})
    ids = open_checkpoint(str(path), default_config={}).read_tokenizer().encode(f" a{marker}a")
    assert [pieces[token_id] for token_id in ids] == ["<s>", *expected.split()]
