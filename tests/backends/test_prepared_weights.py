"""Prepared weights give the original's bits, are mapped, and are never trusted when they differ."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest
from huggingface_hub import constants
from support.driving import INSTRUCTION_SETS, generating, open_engine, run
from support.gguf_files import Type, llama_parts, random_blocks, write_llama
from support.gpus import numbers
from support.serving import wait_until
from support.tiny_model import tiny_model

from truetoken.backends import weight_memory
from truetoken.backends.prepared import finding
from truetoken.checkpoints import files, tensors
from truetoken.config import EngineConfig
from truetoken.errors import LoadError
from truetoken.pulling import Pull, remove
from truetoken.types import Logprobs


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def model(tmp_path):
    rng, kinds = np.random.default_rng(0), [Type.Q4_K, Type.Q6_K, Type.IQ2_XS]
    matrices = {name: t for name, t in llama_parts(256)[1].items() if t.ndim == 2}
    blocks = {
        name: (random_blocks(kinds[at % 3], tensor.shape, rng), kinds[at % 3])
        for at, (name, tensor) in enumerate(matrices.items())
    }
    return write_llama(tmp_path / "model.gguf", tensors=blocks, width=256)


def prepare(model, **settings):
    pull = Pull(EngineConfig(model=str(model), threads=1, **settings))
    return pull.prepare(pull.download())


def result(model, **settings):
    """Whether the weights were mapped, and what the model makes of a prompt."""
    asked = generating(range(3, 40), 4, logprobs=Logprobs(prompt=1, output=1))
    with open_engine(model, threads=1, **settings) as engine:
        return engine.backend.is_mapped, (numbers(run(engine, [asked])), engine.card.fingerprint)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("settings", [{}, {"dtype": "int8"}, {"quantization": "int8"}], ids=str)
def test_the_same_bits_and_a_file_for_each_arithmetic_and_instruction_set(model, isa, settings):
    with mock.patch.dict(os.environ, TRUETOKEN_ISA=isa):
        prepare(model, dtype="bfloat16")
        was_mapped, expected = result(model, **settings)
        prepare(model, **settings)
        assert (was_mapped, result(model, **settings)) == (False, (True, expected))
    other = next(name for name in INSTRUCTION_SETS if name != isa)
    assert not result(model, isa=other, **settings)[0]


def test_a_load_reads_no_matrix_of_the_original(model, monkeypatch):
    prepare(model)
    sizes, read_into = [], tensors.read_into
    monkeypatch.setattr(
        tensors, "read_into", lambda to, *a: sizes.append(len(to)) or read_into(to, *a)
    )
    assert result(model)[0]
    assert 0 < max(sizes) <= 4 * 256


def test_a_link_to_a_file_shares_its_prepared_weights(model, tmp_path):
    prepare(model)
    (link := tmp_path / "other.gguf").symlink_to(model)
    assert result(link)[0]


def flip(path, at):
    stat, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


DAMAGE = {
    "a weight": lambda path: flip(path, 5000),
    "the index": lambda path: flip(path, -20),
    "cut short": lambda path: os.truncate(path, 4096),
    "emptied": lambda path: os.truncate(path, 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_noticed_though_the_checksum_is_remembered(model, damage, caplog, monkeypatch):
    monkeypatch.setattr(files, "_REMEMBER_FROM_BYTES", 0)
    (path := prepare(model)).chmod(0o644)
    is_mapped, expected = result(model)
    wait_until(lambda: (path.parent / "lock").touch() or _is_later(path.parent / "lock", path))
    DAMAGE[damage](path)
    assert (is_mapped, result(model)) == (True, (False, expected))
    assert "is damaged" in caplog.text
    assert prepare(model) == path
    assert result(model) == (True, expected)


def _is_later(first, second):
    """The clock that stamps files moves in steps."""
    return first.stat().st_ctime_ns > second.stat().st_ctime_ns


@pytest.mark.parametrize("change", ["weights", "__version__", "WEIGHT_FILE_VERSION", "_build"])
def test_a_stale_file_is_not_used_and_is_replaced(model, change, caplog, monkeypatch):
    stale = prepare(model)
    if change == "weights":
        flip(model, -3000)
    else:
        monkeypatch.setattr(finding, change, (lambda: "other") if change == "_build" else "other")
    is_mapped, expected = result(model)
    assert not is_mapped
    assert "has changed" in caplog.text
    assert prepare(model) != stale
    assert not stale.exists()
    assert result(model) == (True, expected)


def test_a_running_model_outlasts_the_removal_of_its_file(model):
    prepare(model)
    asked = generating(range(3, 40), 4, logprobs=Logprobs(output=1))
    with open_engine(model, threads=1) as engine:
        assert remove(str(model), None).prepared_bytes > 0
        found = numbers(run(engine, [asked]))
    with open_engine(model, threads=1) as engine:
        assert not engine.backend.is_mapped
        assert numbers(run(engine, [asked])) == found


def test_a_failed_write_leaves_nothing_and_orphans_are_removed(model, tmp_path, monkeypatch):
    orphan = prepare(copy := shutil.copytree(tiny_model(), tmp_path / "copy"))
    shutil.rmtree(copy)
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(LoadError, match=r"cannot write in .*No space left"):
        prepare(model)
    assert not orphan.parent.exists()
    assert {path.name for path in orphan.parent.parent.glob("*/*")} == {"lock", "source"}


@pytest.mark.slow
def test_every_family(tmp_path):
    from support import random_models
    from support.family_cases import CASES

    for name, case in CASES.items():
        folder = random_models.build(tmp_path / name, **case)
        _, expected = result(folder)
        prepare(folder)
        assert result(folder) == (True, expected), name


@pytest.mark.slow
def test_only_what_every_token_reads_must_fit_in_memory(tmp_path, monkeypatch):
    from support import random_models
    from support.family_cases import CASES

    folder = random_models.build(tmp_path / "moe", **CASES["qwen3.5-moe"])
    path, small = prepare(folder), {"kv_cache_memory": 1 << 20}
    with open_engine(folder, threads=1) as engine:
        essential, whole = engine.backend.essential_bytes, engine.backend.weight_bytes
    assert essential < whole
    monkeypatch.setattr(weight_memory, "available_memory", lambda: essential)
    assert result(folder, **small)[0]
    monkeypatch.setattr(weight_memory, "available_memory", lambda: essential - 1)
    with pytest.raises(LoadError, match="too little memory"):
        result(folder)
    path.unlink()
    monkeypatch.setattr("truetoken.kernels.cpu.available_memory", lambda: 1000)
    with pytest.raises(LoadError, match="truetoken pull"):
        result(folder)


@pytest.mark.slow
def test_pickled_weights_are_converted_once_and_their_code_never_runs(tmp_path):
    import torch
    from safetensors.torch import load_file

    folder, (_, (expected, _)) = shutil.copytree(tiny_model(), tmp_path / "m"), result(tiny_model())
    state = load_file(folder / "model.safetensors")
    torch.save(
        {k: v.T.contiguous().T if v.ndim == 2 else v for k, v in state.items()},
        folder / "pytorch_model.bin",
    )
    (folder / "model.safetensors").unlink()
    with pytest.raises(LoadError, match=r"`truetoken pull .*` converts"):
        result(folder, backend="native")
    written = prepare(folder).stat().st_mtime_ns
    assert prepare(folder).stat().st_mtime_ns == written
    assert result(folder, backend="native")[1][0] == expected

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(state | {"x": Code()}, folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match="cannot convert"):
        prepare(folder)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(LoadError, match="only pickled weights"):
        result(folder, backend="native")
