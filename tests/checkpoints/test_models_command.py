"""`truetoken models`. What it does with the Hub is in test_hub.py."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.driving import open_engine
from support.gguf_files import llama_parts, write, write_llama
from support.tiny_model import tiny_model

from truetoken.batch import BLOCK_SIZE
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.cli.models import ModelsFlags, models
from truetoken.config import EngineConfig, OnDemandConfig
from truetoken.errors import LoadError
from truetoken.models.footprint import footprint
from truetoken.models.native import describe

COMMIT = "c" * 40


@pytest.fixture
def command(capsys):
    def command(model=None, download_dir=None):
        models(ModelsFlags(model), EngineConfig(download_dir=download_dir), OnDemandConfig())
        return capsys.readouterr().out

    return command


def saved(folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"weight": np.zeros(2 << 20, np.uint8)}, folder / "model.safetensors")
    return folder


def test_the_list_of_downloads(command, tmp_path):
    assert command(download_dir=str(tmp_path / "none")).startswith("No models are downloaded in")
    folders = {name: tmp_path / f"models--org--{name}/snapshots/{COMMIT}" for name in "abcd"}
    saved(folders["a"], model_type="llama")
    saved(folders["b"], model_type="bloom")
    (saved(folders["d"], model_type="llama") / "model.safetensors").unlink()
    folders["c"].mkdir(parents=True)
    write_llama(folders["c"] / "c-F32.gguf")
    write(folders["c"] / "c-Q8_0.gguf", "novel", *llama_parts())
    rows = [line.split() for line in command(download_dir=str(tmp_path)).splitlines()]
    assert [[row[0], *row[3:5]] for row in rows[1:]] == [
        ["org/a", "llama", "native"],
        ["org/b", "bloom", "torch"],
        ["org/c:F32", "llama", "native"],
        ["org/c:Q8_0", "?", "none:"],
    ]
    assert rows[1][1:3] == ["2", "MiB"]
    assert "'novel'," in rows[4]


def test_one_model_from_its_configuration_alone(command, tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    saved(tmp_path, model_type="llama", num_hidden_layers=4, max_position_embeddings=4096, **sizes)
    report = command(str(tmp_path))
    assert "Backend:  native\nDownload: nothing more\nWeights:  about 2 MiB" in report
    assert "1.25 KiB a token; 5 MiB for the whole context of 4,096 tokens" in report
    assert "It would run: it needs about 4.5 MiB" in report
    monkeypatch.setattr("truetoken.cli.models.available_memory", lambda: 3 << 20)
    with pytest.raises(LoadError, match="would not fit"):
        command(str(tmp_path))


@pytest.mark.slow
def test_a_model_for_torch(command, tmp_path):
    report = command(str(saved(tmp_path, model_type="bloom", dtype="bfloat16")))
    assert "torch, because the native backend does not support model_type 'bloom'" in report
    assert "Weights:  about 4 MiB" in report
    with pytest.raises(LoadError, match="'novel', which transformers"):
        command(str(saved(tmp_path, model_type="novel")))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "t5", "qwen3_5_text", "lfm2"])
def test_the_cache_is_as_large_as_was_said(tmp_path, model_type):
    from support import random_models

    sizes = {
        "llama": {"head_dim": 256},
        "t5": {"d_kv": 256},
        "qwen3_5_text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 64},
        "lfm2": {"hidden_size": 512, "conv_L_cache": 33},
    }[model_type]
    folder = random_models.build(tmp_path, model_type, **sizes)
    said = footprint(describe(open_checkpoint(str(folder))))
    with open_engine(folder, threads=1, kv_cache_memory=1 << 28) as engine:
        shape = engine.backend.shape
    padding = 2 * 4096  # the kernels round a block and a state up to pages
    assert 0 <= shape.block_bytes - said.token_bytes * BLOCK_SIZE <= padding
    assert abs(shape.state_bytes - said.fixed_bytes) <= padding


def test_a_mixer_that_the_footprint_does_not_know_is_an_error():
    model = describe(open_checkpoint(str(tiny_model())))
    (layer,) = model.layers
    with pytest.raises(NotImplementedError, match="the cache of Mlp is not counted"):
        footprint(replace(model, layers=(layer._replace(mixer=layer.feed_forward),)))


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_model_with_a_damaged_file_would_not_run(command, tmp_path, file):
    path = shutil.copytree(tiny_model(), tmp_path / "model") / file
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(LoadError, match=file):
        command(str(path.parent))
