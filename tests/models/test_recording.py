"""What is made of a checkpoint's tensors: ties, errors, limits and memory."""

import gc
import logging
import weakref

import pytest
import safetensors.torch
from support import random_models
from support.driving import open_engine, request, run

from truetoken.checkpoints.opening import open_checkpoint
from truetoken.checkpoints.tensors import StoredTensor
from truetoken.errors import LoadError
from truetoken.kernels import _native
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.program import Program
from truetoken.kernels.weights import as_weight
from truetoken.models.native import record
from truetoken.types import Logprobs, Stopping

pytestmark = pytest.mark.slow

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
ORIGINAL = "original_max_position_embeddings"


def load(folder):
    return record(
        open_checkpoint(str(folder), None),
        CpuDevice(_native.Kernels("portable", 1, False)),
        "float32",
    )


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = change(safetensors.torch.load(path.read_bytes()))
    safetensors.torch.save_file({name: t.clone() for name, t in tensors.items()}, path)


def scores(folder):
    fields = {"logprobs": Logprobs(prompt=1), "stopping": Stopping(max_tokens=0)}
    with open_engine(str(folder), threads=1) as engine:
        return run(engine, [request(tuple(range(5, 25)), **fields)])[0].prompt_scores


@pytest.fixture
def tables_packed(monkeypatch):
    shapes, pack = [], Program.matrix

    def spy(self, *parts, **options):
        packed = (as_weight(part).shape for part in parts)
        shapes.extend(shape for shape in packed if shape[0] == random_models.VOCAB_SIZE)
        return pack(self, *parts, **options)

    monkeypatch.setattr(Program, "matrix", spy)
    return shapes


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {OUTPUT: t[EMBEDDING]},
        lambda t: {OUTPUT if name == EMBEDDING else name: tensor for name, tensor in t.items()},
        lambda t: {name.removeprefix("model."): tensor for name, tensor in t.items()},
    ],
    ids=["saved twice", "saved as the output", "saved without the head's class"],
)
def test_a_tied_table_is_packed_once(tmp_path, tables_packed, change):
    expected = scores(random_models.build(tmp_path, tie_word_embeddings=True))
    assert len(tables_packed) == 1
    rewrite(tmp_path, change)
    assert scores(tmp_path) == expected
    assert len(tables_packed) == 2


def test_an_output_table_of_its_own_wins_over_the_tie(tmp_path):
    expected = scores(random_models.build(tmp_path, tie_word_embeddings=False))
    random_models.edit_config(tmp_path, tie_word_embeddings=True)
    assert scores(tmp_path) == expected


@pytest.mark.parametrize(("tied", "num_tables"), [(True, 1), (False, 2)])
def test_t5_shares_its_tables(tmp_path, tables_packed, tied, num_tables):
    model = load(random_models.build(tmp_path, "t5", tie_word_embeddings=tied))
    assert len(tables_packed) == num_tables
    assert (model.max_context, model.default_context, model.decoder_start_id) == (16384, 2048, 0)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"num_hidden_layers": 3}, "no tensor layers.2.input_layernorm.weight"),
        ("llama", {"attention_bias": True}, "no tensor layers.0.self_attn.q_proj.bias"),
        ("gpt2", {"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ("llama", {"vocab_size": 300}, r"embed_tokens.weight has shape \[277, 40\].*\[300, 40\]"),
        ("llama", {"intermediate_size": 52}, "gate_proj.weight has shape"),
        ("llama", {"intermediate_size": 2**31 - 1}, "sizes that do not fit together"),
        ("t5", {"d_kv": 4}, "SelfAttention.q.weight has shape"),
    ],
)
def test_tensors_that_do_not_fit_the_config(tmp_path, model_type, changes, message):
    random_models.edit_config(random_models.build(tmp_path, model_type), **changes)
    with pytest.raises(LoadError, match=message):
        load(tmp_path)


def test_a_matrix_knows_where_each_module_lies(tmp_path):
    modules = load(random_models.build(tmp_path, "qwen3_5_moe_text")).program.modules
    (qkv, queries), (same, keys) = (modules[f"layers.1.self_attn.{n}_proj"] for n in "qk")
    # q_proj alternates a head's 16 queries with its 16 gates; the matrix has all queries first.
    assert qkv is same
    assert list(queries[[0, 15, 16, 32]]) == [0, 15, 64, 16]
    assert list(keys) == list(range(128, 160))
    assert list(modules["layers.0.mlp.shared_expert.up_proj"][1]) == list(range(23, 46))
    assert not [name for name in modules if ".experts." in name]


def test_layers_declare_only_the_state_that_they_keep(tmp_path):
    def shape(name, model_type, **config):
        with open_engine(random_models.build(tmp_path / name, model_type, **config)) as engine:
            return engine.backend.shape

    plain, hybrid = shape("plain", "llama"), shape("hybrid", "lfm3")
    assert (plain.window, plain.window_block_bytes, plain.state_bytes) == (0, 0, 0)
    assert hybrid.window == 19
    assert min(hybrid.window_block_bytes, hybrid.state_bytes) > 0
    gemma = {"layer_types": ["full_attention"] * 4, "num_hidden_layers": 4, "global_head_dim": 64}
    sharing = shape("sharing", "gemma4_text", **gemma, num_kv_shared_layers=3)
    assert sharing.block_bytes < shape("own", "gemma4_text", **gemma).block_bytes / 2


def test_a_start_token_outside_the_vocabulary(tmp_path):
    random_models.build(tmp_path, "t5")
    (tmp_path / "generation_config.json").write_text('{"decoder_start_token_id": 277}')
    with pytest.raises(LoadError, match="decoder_start_token_id must be an id below 277"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("scaling", "default_context", "max_context", "capped"),
    [
        ({"rope_type": "default"}, 256, 256, False),
        ({"rope_type": "yarn", "factor": 4, ORIGINAL: 256}, 256, 1024, False),
        ({"rope_type": "dynamic", "factor": 4}, 256, 256, True),
        ({"rope_type": "longrope", "short_factor": [1] * 5, ORIGINAL: 64}, 64, 64, True),
    ],
)
def test_context(tmp_path, caplog, scaling, default_context, max_context, capped):
    random_models.edit_config(random_models.build(tmp_path), rope_parameters=scaling)
    with caplog.at_level(logging.INFO):
        model = load(tmp_path)
    assert (model.default_context, model.max_context) == (default_context, max_context)
    assert (f"capped at {max_context} tokens" in caplog.text) == capped


@pytest.mark.parametrize("model_type", ["qwen3", "gpt_neox", "t5", "gpt_oss", "qwen3_5_text"])
def test_no_matrix_stays_in_memory_beside_its_packed_copy(tmp_path, model_type, monkeypatch):
    checkpoint = open_checkpoint(str(random_models.build(tmp_path, model_type)), None)
    read, matrices = StoredTensor.bytes, []

    def spy(stored):
        data = read(stored)
        if len(stored.shape) > 1:
            matrices.append(weakref.ref(data))
        return data

    monkeypatch.setattr(StoredTensor, "bytes", spy)
    gc.disable()  # they must go without waiting for a collection
    try:
        model = record(checkpoint, CpuDevice(_native.Kernels("portable", 1, False)), "float32")
        assert model.program and matrices
        assert all(matrix() is None for matrix in matrices)
    finally:
        gc.enable()
