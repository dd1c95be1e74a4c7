"""Reading GGUF files: every tensor type, parts, folders, and a clear line for each bad file."""

import math
import shutil
import struct

import gguf
import numpy as np
import pytest
from support.gguf_files import Type, llama_parts, logprobs, random_blocks, write, write_llama

from truetoken import LLM
from truetoken.checkpoints.files import Stamp
from truetoken.checkpoints.gguf import choice
from truetoken.checkpoints.gguf.header import parse_header, read_header
from truetoken.checkpoints.gguf.tensor_types import TENSOR_TYPES
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.errors import LoadError
from truetoken.kernels._native import Kernels
from truetoken.kernels.weights import pack_matrix

EXPANDABLE = sorted(gguf.quants._type_traits)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("whole") / "model-F32.gguf")


@pytest.fixture
def parts(tmp_path):
    write_llama(tmp_path / "model-F32.gguf", split_max_tensors=5)
    return sorted(tmp_path.glob("*.gguf"))


def assert_fails(model, words, **config):
    with pytest.raises(LoadError, match=words) as caught:
        logprobs(model, **config)
    assert "\n" not in str(caught.value)


def patched(source, folder, after, skip, code, value):
    """A copy in which the field that lies `skip` bytes past the text `after` has `value`."""
    data = bytearray(source.read_bytes())
    struct.pack_into(code, data, data.index(after) + len(after) + skip, value)
    (folder / "bad.gguf").write_bytes(data)
    return folder / "bad.gguf"


def test_the_table_of_types_is_the_packages():
    for kind in (Type.F32, Type.F16, *EXPANDABLE):
        assert TENSOR_TYPES[kind.value] == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


def test_the_header_is_what_the_package_reads(tmp_path):
    extra = {"general.alignment": 64, "a.floats": [0.5, 2.0], "a.flags": [True], "a.text": "é"}
    path = write_llama(tmp_path / "a.gguf", extra)
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    assert {t.name: (t.offset, t.num_bytes, t.shape) for t in ours.tensors.values()} == {
        t.name: (t.data_offset, t.n_bytes, tuple(reversed(t.shape))) for t in theirs.tensors
    }
    for key, value in ours.metadata.items():
        wanted = theirs.fields[key].contents()
        if isinstance(value, bytes | list):
            assert np.char.decode(value, "utf-8").tolist() == wanted
        else:
            np.testing.assert_allclose(value, wanted, rtol=1e-7)
    with pytest.raises(EOFError):
        parse_header(path.read_bytes()[:2000], path, Stamp(path.stat().st_size, 0))


@pytest.mark.parametrize("kind", EXPANDABLE, ids=lambda kind: kind.name)
def test_a_model_has_the_bits_of_its_own_expansion(kind, tmp_path):
    rng, (_, tensors) = np.random.default_rng(kind.value), llama_parts(256)
    blocks = {n: random_blocks(kind, t.shape, rng) for n, t in tensors.items() if t.ndim == 2}
    floats = {name: gguf.quants.dequantize(data, kind) for name, data in blocks.items()}
    packed = {name: (data, kind) for name, data in blocks.items()}
    packed = write_llama(tmp_path / "packed.gguf", None, packed, width=256)
    expanded = write_llama(tmp_path / "expanded.gguf", None, floats, width=256)
    output = open_checkpoint(str(packed)).tensors["lm_head.weight"].view()
    np.testing.assert_array_equal(output.to_float32(), floats["output.weight"])
    found = logprobs(packed)
    assert found == logprobs(expanded)
    assert all(map(math.isfinite, found)) and len(set(found)) == len(found)


def test_a_rare_type_is_widened_and_the_log_gives_the_cost(tmp_path, caplog):
    blocks = random_blocks(Type.NVFP4, (277, 256), np.random.default_rng(0))
    tensors = {"output.weight": (blocks, Type.NVFP4), "token_embd.weight": (blocks, Type.NVFP4)}
    logprobs(write_llama(tmp_path / "a.gguf", None, tensors, width=256))
    assert "2 tensors of type NVFP4" in caplog.text
    assert "0.5 MiB in place of 0.1 MiB" in caplog.text


@pytest.mark.parametrize("kind", ["IQ2_XXS", "IQ3_S", "Q4_K", "NVFP4"])
def test_a_tensors_memory_is_known_before_it_is_read(kind, tmp_path):
    blocks = random_blocks(Type[kind], (256, 256), np.random.default_rng(0))
    path = write(tmp_path / "a.gguf", "llama", {}, {"matrix": (blocks, Type[kind])})
    tensor, kernels = read_header(path).tensors["matrix"], Kernels("portable", 1, False)
    kernels.packs_weights = False
    assert tensor.loaded_bytes == pack_matrix(kernels, [tensor.view()], "float32").num_bytes


def test_every_way_to_name_the_model(whole, parts, tmp_path):
    expected = logprobs(whole)
    assert len(parts) == 3
    blob = shutil.copy(whole, tmp_path / "sha256-0123")
    (tmp_path / "mmproj-F16.gguf").write_text("a vision tower")
    (tmp_path / "config.json").write_text("{}")
    for name in (parts[0], parts[2], tmp_path, f"{tmp_path}:f32", blob, whole.parent):
        assert logprobs(name) == expected


def test_a_folder_with_several_gets_a_list(whole, tmp_path):
    for name in ("m-Q8_0.gguf", "m-Q4_K_M.gguf"):
        shutil.copy(whole, tmp_path / name)
    assert_fails(tmp_path, rf"several GGUF files; choose one, as in {tmp_path}:Q4_K_M, from .*Q8_0")
    assert_fails(f"{tmp_path}:Q4_K", r"no GGUF file for 'Q4_K'; choose .* Q4_K_M \(0 MiB\)")
    assert_fails(tmp_path / "absent.gguf", "absent.gguf does not exist")


@pytest.mark.parametrize(
    ("tag", "first"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("q4_k_xl", "m-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_0", "m.q4_0.gguf"),
        ("F16", "m-f16.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("m-IQ4_XS.gguf", "m-IQ4_XS.gguf"),
        ("plain", "plain.gguf"),
    ],
)
def test_a_tag_chooses_one_model(tag, first):
    files = "m-Q4_K_M m-UD-Q4_K_M m-UD-Q4_K_XL m.q4_0 m-Q4_0_4_4 m-IQ4_XS m-f16 mmproj-F16 plain"
    files += " BF16/m-BF16-00001-of-00002 BF16/m-BF16-00002-of-00002"
    assert choice.choose_gguf("m", {f"{name}.gguf": 1 for name in files.split()}, tag)[0] == first


@pytest.mark.parametrize(
    "draft", ["dspark-m-Q8_0.gguf", "m-Q8_0-MTP.gguf", "m-MTP-Q8_0.gguf", "MTP/m-Q8_0.gguf"]
)
def test_a_draft_is_chosen_only_by_its_name(draft):
    files = {"m-Q4_K_M.gguf": 9, draft: 1}
    assert choice.choose_gguf("m", files, None) == ["m-Q4_K_M.gguf"]
    assert choice.choose_gguf("m", files | {"m-Q8_0.gguf": 9}, "Q8_0") == ["m-Q8_0.gguf"]
    assert choice.choose_gguf("m", files, draft) == [draft]
    with pytest.raises(LoadError, match="no GGUF file for 'Q8_0'"):
        choice.choose_gguf("m", files, "Q8_0")


def test_models_that_all_include_a_draft_head_are_models():
    assert choice.choose_gguf("m", {"m-MTP-Q8_0.gguf": 2, "m-MTP-Q4_0.gguf": 1}, "Q8_0") == [
        "m-MTP-Q8_0.gguf"
    ]


def test_safetensors_of_any_name_come_before_a_gguf_file():
    assert choice.is_gguf_only(["m.gguf", "config.json", "vision/model.safetensors"])
    assert not choice.is_gguf_only(["m.gguf", "model.safetensors-00001-of-00001.safetensors"])


def test_a_missing_or_misplaced_part(parts, tmp_path):
    shutil.copy(parts[0], tmp_path / "alone.gguf")
    assert_fails(tmp_path / "alone.gguf", r"is part 1 of 3.*-00001-of-00003\.gguf")
    shutil.copy(parts[2], parts[1])
    assert_fails(parts[0], "00002-of-00003.gguf is part 3 of 3")
    parts[1].unlink()
    assert_fails(parts[0], f"incomplete: {parts[1].name} is missing")
    assert_fails(f"{tmp_path}:F32", f"incomplete: {parts[1].name} is missing")


@pytest.mark.parametrize("length", [0, 3, 10, 30, 700, 3000, 20_000, -1])
def test_a_file_that_is_cut_short(whole, tmp_path, length):
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:length])
    assert_fails(tmp_path / "cut.gguf", "cut.gguf is truncated")


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (b"version https://git-lfs", "git lfs pull"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"tjgg\3\0\0\0", "GGML format"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\1\0\0\0", "GGUF version 1"),
    ],
)
def test_another_kind_of_file(tmp_path, start, words):
    (tmp_path / "a.gguf").write_bytes(start)
    assert_fails(tmp_path / "a.gguf", words)


TENSOR = b"blk.0.attn_q.weight"  # then 4 bytes of rank, 16 of sizes, 4 of type and 8 of offset


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "words"),
    [
        (b"GGUF", 4, "<Q", 2**40, "a count at byte 16"),
        (b"GGUF", 12, "<Q", 2**63, "a count at byte 24"),
        (b"GGUF", 20, "<Q", 2**32, "a count at byte 32"),
        (b"ggml.tokens", 0, "<I", 77, "ggml.tokens has a value of the unknown type 77"),
        (b"ggml.tokens", 8, "<Q", 2**50, "a count at byte"),
        (b"ggml.tokens", 8, "<Q", 2**22, "damaged|truncated"),
        (b"ggml.tokens", 16, "<Q", 2**64 - 1, "a length in its header"),
        (b"ggml.token_type", 8, "<Q", 2**24, "truncated"),
        (TENSOR, 0, "<I", 9, "the limit is 4"),
        (TENSOR, 4, "<Q", 0, r"shape \[32, 0\]"),
        (TENSOR, 4, "<Q", 16, "the size of tensor blk.0.attn_q.weight puts it at"),
        (TENSOR, 12, "<Q", 2**62, "the size of tensor blk.0.attn_q.weight puts it at"),
        (TENSOR, 20, "<I", 12, "which Q4_K cannot hold"),
        (TENSOR, 20, "<I", 99, "attn_q.weight has the unknown type 99"),
        (TENSOR, 24, "<Q", 2**63, "damaged"),
        (b"blk.0.ffn_norm.weight", 4, "<Q", 8, "leaves 96 bytes over"),
    ],
)
def test_a_header_that_lies(whole, tmp_path, after, skip, code, value, words):
    assert_fails(patched(whole, tmp_path, after, skip, code, value), words)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"llama.block_count": None}, "llama.block_count must be a whole number.* not set"),
        ({"llama.block_count": 2**31}, "block_count must be from 1 to"),
        ({"llama.block_count": 2}, "no tensor layers.1"),
        ({"llama.embedding_length": "wide"}, "embedding_length must be .* 'wide'"),
        ({"llama.feed_forward_length": 33}, "blk.0.ffn_gate.weight has shape"),
        ({"llama.attention.head_count": 0}, "does not fit"),
        ({"llama.attention.head_count": 3}, "does not fit"),
        ({"llama.expert_count": 8}, "does not support llama.expert_count = 8"),
        ({"llama.attention.causal": False}, "does not support llama.attention.causal"),
        ({"llama.rope.scaling.type": "new"}, "does not support llama.rope.scaling.type = 'new'"),
        ({"llama.novel": 3}, "does not support llama.novel = 3"),
        ({"llama.novel": "on"}, "does not support llama.novel = 'on'"),
        ({"llama.novel": [0, 1]}, "does not support llama.novel = a list of 2"),
        ({"llama.expert_weights_norm": False}, "does not support llama.expert_weights_norm"),
        ({"llama.novel": 3, "llama.vision.block_count": 1}, "novel = 3; .* one of Ollama's"),
        ({"llama.pooling_type": 4}, "is a reranker or classifier"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "not apply .*lowercase .* --tokenizer"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"tokenizer.ggml.pre": "new"}, "unknown pre-tokenizer 'new'.* --tokenizer"),
        ({"tokenizer.ggml.pre": None}, "does not name its pre-tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, "unknown kind 'rwkv'"),
        ({"tokenizer.ggml.tokens": None}, "has no tokenizer"),
        ({"tokenizer.ggml.merges": ["no such"]}, "tokenizer is damaged"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type must be a list of 277"),
        ({"tokenizer.ggml.eos_token_id": 277}, "eos_token_id must be below"),
    ],
)
def test_metadata_that_cannot_be_served(tmp_path, metadata, words):
    assert_fails(write_llama(tmp_path / "a.gguf", metadata), words)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({"blk.0.ffn_up.weight": None}, "no tensor .*up_proj"),
        ({"blk.0.ffn_up.scale": np.ones(1, np.float32)}, "ffn_up.scale, which truetoken does not"),
        ({"blk.0.attn_v.bias": np.ones(16, np.float32)}, "attn_v.bias, which truetoken does not"),
        ({"output_norm.weight": np.ones(32, np.int8)}, "has the type I8"),
    ],
)
def test_tensors_that_cannot_be_served(tmp_path, tensors, words):
    assert_fails(write_llama(tmp_path / "a.gguf", None, tensors), words)


def test_an_unknown_architecture(tmp_path):
    path = write(tmp_path / "a.gguf", "novel", *llama_parts())
    assert_fails(path, "the architecture 'novel', and truetoken reads GGUF files of .*llama")


def test_a_key_that_changes_nothing_is_accepted(whole, tmp_path):
    keys = {"llama.novel": 0, "llama.expert_count": 0, "llama.pooling_type": 0}
    assert logprobs(write_llama(tmp_path / "a.gguf", keys)) == logprobs(whole)


@pytest.mark.parametrize("config", [{"backend": "torch"}, {"device": "cuda"}])
def test_torch_does_not_run_it(whole, config):
    assert_fails(whole, "is a GGUF file, which only the native backend runs", **config)


def test_fused_projections_and_a_draft_head(whole, tmp_path):
    _, tensors = llama_parts()
    names = [f"blk.0.attn_{part}.weight" for part in "qkv"]
    changes = {"blk.0.attn_qkv.weight": np.concatenate([tensors[name] for name in names])}
    changes |= dict.fromkeys(names) | {"blk.1.nextn.enorm.weight": np.ones(32, np.float32)}
    counts = {"llama.block_count": 2, "llama.nextn_predict_layers": 1}
    assert logprobs(write_llama(tmp_path / "a.gguf", counts, changes)) == logprobs(whole)


def test_the_chat_template_stop_tokens_and_defaults_come_from_the_file(tmp_path):
    path = write_llama(tmp_path / "a.gguf", {"general.sampling.temp": 0.6})
    assert open_checkpoint(str(path)).generation_config == {
        "bos_token_id": 2,
        "eos_token_id": [1, 260],
        "temperature": 0.6,
    }
    with LLM(path, threads=1) as llm:
        reply = llm.chat([{"role": "user", "content": "he"}], logit_bias={260: 100})
    assert (reply.prompt_tokens, [token.id for token in reply.tokens]) == (3, [260])
    assert reply.finish_reason == "stop"


def test_another_tokenizer_replaces_one_that_cannot_be_read(whole, tmp_path):
    path = write_llama(tmp_path / "a.gguf", {"tokenizer.ggml.pre": "new"})
    assert logprobs(path, tokenizer=str(whole)) == logprobs(whole)
