"""A file that is written while it loads gives a message: no crash, and no mix of two versions."""

import os
import shutil

import numpy as np
import pytest
import xxhash
from support.adapter_files import write_adapter
from support.gguf_files import logprobs, write_llama
from support.tiny_model import tiny_model

from truetoken import LLM, LoadError
from truetoken.backends.native import NativeBackend
from truetoken.checkpoints import files
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.models.weights import Weights

CHANGED = "changed while it was being read; load it again"


def cut(path):
    os.truncate(path, 100)


def overwrite(path):
    data, modified = path.read_bytes(), path.stat().st_mtime_ns
    path.write_bytes(data[:-4] + bytes(4))
    os.utime(path, ns=(modified, modified + 10**7))  # the file system's clock may not have ticked


@pytest.fixture(params=["gguf", "safetensors"])
def model_and_file(request, tmp_path):
    if request.param == "gguf":
        return (write_llama(tmp_path / "m.gguf"),) * 2
    folder = shutil.copytree(tiny_model(), tmp_path / "m")
    return folder, folder / "model.safetensors"


@pytest.mark.parametrize("change", [cut, overwrite])
def test_a_model_that_changes_while_it_loads(model_and_file, change, monkeypatch):
    (model, file), read = model_and_file, Weights.read

    def change_then_read(*arguments, **options):
        change(file)
        return read(*arguments, **options)

    monkeypatch.setattr(Weights, "read", change_then_read)
    with pytest.raises(LoadError, match=f"{file.name} {CHANGED}"):
        logprobs(model)


def test_a_tensor_that_was_read_outlives_its_file(model_and_file):
    model, file = model_and_file
    weight = open_checkpoint(str(model)).tensors["lm_head.weight"].view()
    before = weight.to_float32()
    cut(file)
    np.testing.assert_array_equal(weight.to_float32(), before)


@pytest.mark.slow
def test_a_model_on_torch_does_not_change_with_its_file(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "m")
    file = folder / "model.safetensors"
    with LLM(folder, backend="torch", threads=1) as llm:
        before = llm.distributions("abc")
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
        np.testing.assert_allclose(llm.distributions("abc"), before, atol=1e-5)


@pytest.mark.parametrize("change", [cut, overwrite])
def test_an_adapter_that_is_saved_while_it_loads(tmp_path, change, monkeypatch):
    folder, pack = write_adapter(tmp_path), NativeBackend.pack_adapter

    def change_then_pack(*arguments):
        change(tmp_path / "adapter_model.safetensors")
        return pack(*arguments)

    monkeypatch.setattr(NativeBackend, "pack_adapter", change_then_pack)
    with LLM(tiny_model(), threads=1) as llm, pytest.raises(LoadError, match=CHANGED):
        llm.with_adapter(folder)


def test_a_large_file_has_the_digest_of_its_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr(files, "_REMEMBER_FROM_BYTES", 1)
    data = np.random.default_rng(0).bytes(3_000_001)
    (tmp_path / "weights").write_bytes(data)
    assert files.content_digest(tmp_path / "weights") == xxhash.xxh3_128_hexdigest(data)
