"""Finding and reading checkpoints, and one clear line for each way in which that fails."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from truetoken.checkpoints import files
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.errors import LoadError, UnsupportedModelError

NAMES = ["model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight", "lm_head.weight"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("originals"), np.random.default_rng(0)
    tensors = {name: rng.standard_normal((277, 40), np.float32) for name in NAMES}
    for folder in (root / "whole", root / "sharded"):
        folder.mkdir()
        (folder / "config.json").write_text('{"model_type": "llama", "eos_token_id": 1}')
        (folder / "generation_config.json").write_text('{"eos_token_id": 1}')
    save_file(tensors, root / "whole/model.safetensors")
    shards = {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate(NAMES, 1)}
    for name, shard in shards.items():
        save_file({name: tensors[name]}, root / "sharded" / shard)
    (root / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return root


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals / "whole", tmp_path / "model")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "model")


def assert_fails(model, message, kind=LoadError, revision=None):
    with pytest.raises(LoadError, match=message) as caught:
        for tensor in open_checkpoint(str(model), revision).tensors.values():
            tensor.view()
    assert type(caught.value) is kind
    assert "\n" not in str(caught.value)


def write_weights(folder, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_tensors_are_what_was_saved(sharded):
    shards = list(sharded.glob("*.safetensors"))
    saved = {k: v for shard in shards for k, v in load_file(shard).items()}
    checkpoint = open_checkpoint(str(sharded), None)
    assert checkpoint.weight_bytes == sum(shard.stat().st_size for shard in shards)
    assert checkpoint.tensors.keys() == saved.keys()
    for name, tensor in checkpoint.tensors.items():
        view = tensor.view()
        np.testing.assert_array_equal(view.to_float32(), saved[name])


@pytest.mark.parametrize(("dtype", "bits"), [("F16", [0x3E00, 0xC000]), ("BF16", [0x3FC0, 0xC000])])
def test_sixteen_bit_tensors(folder, dtype, bits):
    header = {"a": {"dtype": dtype, "shape": [2], "data_offsets": [0, 4]}}
    write_weights(folder, header, np.array(bits, "<u2").tobytes())
    assert open_checkpoint(str(folder)).tensors["a"].view().to_float32().tolist() == [1.5, -2]


def test_identity_follows_the_content_and_not_the_place(folder, originals):
    def identity():
        return open_checkpoint(str(folder), None).identity

    seen = [identity()]
    assert seen[0] == open_checkpoint(str(originals / "whole"), None).identity
    edit_config(folder, rms_norm_eps=0.5)
    seen.append(identity())
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    seen.append(identity())
    weights = load_file(folder / "model.safetensors")
    weights[NAMES[1]][[0, 1]] = weights[NAMES[1]][[1, 0]]  # the sum of the bytes stays the same
    save_file(weights, folder / "model.safetensors")
    assert len({*seen, identity()}) == 4


def test_a_large_files_checksum_covers_every_byte_and_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(files, "_REMEMBER_FROM_BYTES", 0)
    path, data, seen = tmp_path / "weights", bytearray(2_500_001), set()
    for edit, offset in enumerate([0, 7, 1_048_575, 1_048_576, 1_500_000, 2_500_000]):
        data[offset] = 1
        path.write_bytes(data)
        os.utime(path, (edit, edit))  # writes this close together may share a clock tick
        seen.add(files.content_digest(path))
    assert len(seen) == 6
    monkeypatch.setattr(files, "_checksum", lambda path: pytest.fail("read again"))
    assert files.content_digest(path) in seen


def test_generation_config_falls_back_to_the_config(folder):
    edit_config(folder, temperature=0.5, top_k=None, text_config={"top_p": 0.25})
    assert "temperature" not in open_checkpoint(str(folder), None).generation_config
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(str(folder), None).generation_config == {
        "model_type": "llama",
        "eos_token_id": 1,
        "text_config": {"top_p": 0.25},
        "temperature": 0.5,
        "top_p": 0.25,
    }


@pytest.mark.parametrize(
    ("setting", "subfolder"), [("", "artifacts"), ("artifact_path: ./a/b", "a/b")]
)
def test_a_caikit_folder_goes_by_its_name(originals, tmp_path, setting, subfolder):
    module = tmp_path / "my-module"
    shutil.copytree(originals / "whole", module / subfolder)
    (module / "config.yml").write_text(f"module_id: f9181353\n{setting}")
    checkpoint = open_checkpoint(f"{module}/", None)
    assert (checkpoint.name, checkpoint.folder) == ("my-module", module / subfolder)
    assert "lm_head.weight" in checkpoint.tensors


def test_another_tools_config_yml_is_ignored(folder):
    (folder / "config.yml").write_text("learning_rate: [")
    assert open_checkpoint(str(folder), None).folder == folder


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("artifact_path: ../elsewhere", "artifact_path must name a folder inside"),
        ("artifact_path: 3", "artifact_path must name a folder inside"),
        ("a: [", "not a valid YAML mapping"),
        ("module_id: x", "has no config.json"),
    ],
)
def test_a_bad_caikit_folder(tmp_path, text, message):
    (tmp_path / "config.yml").write_text(text)
    assert_fails(tmp_path, message)


def test_a_model_that_is_not_there(folder, tmp_path):
    assert_fails(tmp_path / "absent", "neither a folder nor a Hugging Face model name")
    assert_fails("", "neither a folder nor")
    assert_fails("two words", "neither a folder nor")
    assert_fails(tmp_path, "has no config.json")
    assert_fails(folder / "model.safetensors", "is a file: give the folder")
    assert_fails(folder, "--revision is for models on the Hub", revision="main")
    (folder / "model.safetensors").unlink()
    assert_fails(folder, "has no weights")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("text", [b'{"a": ', b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=len)
def test_a_damaged_config(folder, file, text):
    (folder / file).write_bytes(text)
    assert_fails(folder, f"{file} (is not valid JSON|must hold a JSON object)")


@pytest.mark.parametrize("length", [0, 5, 100, 50_000, -1])
def test_truncated_weights(folder, length):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    assert_fails(folder, "model.safetensors is truncated")


@pytest.mark.parametrize(
    ("text", "message"),
    [("version https://git-lfs", "git lfs pull"), ("<!DOCTYPE html>", "not a safetensors file")],
)
def test_something_else_in_place_of_the_weights(folder, text, message):
    (folder / "model.safetensors").write_text(text)
    assert_fails(folder, message)


@pytest.mark.parametrize(
    "header",
    [
        b"{",
        b"[]",
        {"a\nb": 1},
        {"a": {"dtype": "F32", "shape": [2]}},
        {"a": {"dtype": ["F32"], "shape": [2], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [2.0], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}},
        {"a": {"dtype": "U8", "shape": [8], "data_offsets": [8, 0]}},
    ],
)
def test_a_damaged_header(folder, header):
    write_weights(folder, header, bytes(8))
    assert_fails(folder, "model.safetensors is damaged")


def test_quantised_tensors_are_unsupported(folder):
    write_weights(folder, {"a": {"dtype": "I8", "shape": [8], "data_offsets": [0, 8]}}, bytes(8))
    assert_fails(folder, "stored as 'I8'", UnsupportedModelError)


def test_pickled_weights_are_for_transformers_alone(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_fails(folder, "only pickled weights", UnsupportedModelError)
    checkpoint = open_checkpoint(str(folder), None)
    checkpoint.fetch_for_transformers(trust_remote_code=False)
    checkpoint.fetch_weights()
    assert checkpoint.weight_bytes == (folder / "pytorch_model.bin").stat().st_size


def test_a_missing_shard(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    assert_fails(sharded, f"incomplete: {shard.name} is missing")


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors", "", "a\0", [], 3])
def test_a_shard_must_be_inside_the_folder(sharded, shard):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    assert_fails(sharded, "names a shard outside its folder")


def test_an_index_without_shards(sharded):
    (sharded / "model.safetensors.index.json").write_text("{}")
    assert_fails(sharded, "has no weight_map")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: f"model.{name}",
        lambda name: name.replace(".0.", ".0._checkpoint_wrapped_module._orig_mod."),
    ],
)
def test_a_training_wrappers_names_are_undone(folder, rename):
    path = folder / "model.safetensors"
    save_file({rename(name): tensor for name, tensor in load_file(path).items()}, path)
    assert open_checkpoint(str(folder)).tensors.keys() == set(NAMES)


def test_an_adapter_among_the_weights_is_refused(folder):
    save_file({"model.q_proj.lora_A.default.weight": np.ones(2)}, folder / "model.safetensors")
    assert_fails(folder, "holds a LoRA adapter among its weights")


def test_sentence_transformers_may_keep_the_model_in_a_subfolder(originals, tmp_path):
    shutil.copytree(originals / "whole", tmp_path / "0_Transformer")
    (tmp_path / "modules.json").write_text('[{"path": "0_Transformer"}, {"path": "1_Pooling"}]')
    assert open_checkpoint(str(tmp_path)).tensors.keys() == set(NAMES)


@pytest.mark.parametrize(
    ("missing", "found", "words"),
    [
        ("config.json", "checkpoint-500/config.json", "trainer's checkpoints.*checkpoint-500$"),
        ("config.json", "params.json", "Mistral's own format"),
        ("model.safetensors", "zero_to_fp32.py", "DeepSpeed"),
        ("model.safetensors", "pytorch_model_fsdp_0/__0_0.distcp", "FSDP"),
        ("model.safetensors", "model-00001-of-00002.safetensors", "index.json must list it"),
        ("model.safetensors", "last.ckpt", "last.ckpt is a training state"),
    ],
)
def test_the_error_names_what_a_folder_holds_instead(folder, missing, found, words):
    (folder / missing).unlink()
    (folder / found).parent.mkdir(exist_ok=True)
    (folder / found).write_text("{}")
    assert_fails(folder, words)
