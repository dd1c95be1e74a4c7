"""A prompt that is read from the disk has the bits of a fresh one, whichever kernels wrote it."""

import hashlib
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.driving import INSTRUCTION_SETS, open_engine, request, run
from support.family_cases import CASES
from support.gpus import gpu_engine, numbers
from support.random_models import build
from support.tiny_encoders import tiny_encoder

from truetoken.engine.cache.disk import opening
from truetoken.engine.cache.disk.page_file import HEADER_BYTES
from truetoken.errors import LoadError
from truetoken.types import Logprobs, Sampling, Stopping

pytestmark = pytest.mark.slow

MODELS = {name: CASES[name] for name in ("llama-tied-biased-odd", "gpt-oss", "lfm3", "t5")}
MODELS["qwen3.5"] = CASES["qwen3.5-odd-biased"] | {"linear_value_head_dim": 72}
PROMPT = random.Random(0).choices(range(3, 250), k=59)
ASKED = request(
    PROMPT,
    sampling=Sampling(temperature=2.0),
    stopping=Stopping(max_tokens=4, ignore_eos=True),
    logprobs=Logprobs(prompt=1, output=2),
)


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("model"), **MODELS[request.param])


def answer(model, folder, opened=open_engine, **config):
    """The reply's numbers, and how many tokens came from the disk."""
    with opened(model, threads=1, kv_cache_dir=folder and str(folder), **config) as engine:
        replies = run(engine, [ASKED])
    return numbers(replies), replies[0].disk_tokens


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_restart_gives_the_same_bits(model, tmp_path, dtype):
    fresh = answer(model, None, dtype=dtype)[0]
    answers = [answer(model, tmp_path, dtype=dtype) for _ in range(2)]
    assert answers == [(fresh, 0), (fresh, len(PROMPT))]


def test_a_copy_of_the_folder_serves_every_instruction_set(model, tmp_path):
    fresh = answer(model, tmp_path / "first", isa=INSTRUCTION_SETS[0])[0]
    for isa in INSTRUCTION_SETS[1:]:
        copy = shutil.copytree(tmp_path / "first", tmp_path / isa)
        assert answer(model, copy, isa=isa) == (fresh, len(PROMPT))


@pytest.mark.parametrize("first", ["cpu", "gpu"])
def test_a_cpu_and_a_gpu_read_each_other_s_pages(model, tmp_path, first):
    write, read = (open_engine, gpu_engine) if first == "cpu" else (gpu_engine, open_engine)
    dtype = "float32" if first == "cpu" else "int8"
    fresh = answer(model, tmp_path, write, dtype=dtype)[0]
    assert answer(model, tmp_path, read, dtype=dtype) == (fresh, len(PROMPT))


def test_other_weights_and_other_arithmetic_find_nothing(tmp_path, monkeypatch):
    models, folder = [build(tmp_path / str(seed), seed=seed) for seed in (0, 1)], tmp_path / "cache"
    assert [answer(model, folder)[1] for model in models] == [0, 0]
    for config in ({"dtype": "int8"}, {"dtype": "bfloat16"}, {"quantization": "int8"}):
        assert answer(models[0], folder, **config)[1] == 0
    monkeypatch.setattr(opening, "__version__", "9.9")  # only float32 keeps its bits
    assert [answer(models[0], folder, dtype=dtype)[1] for dtype in ("float32", "int8")] == [59, 0]


@pytest.mark.parametrize(
    ("name", "digest"), [("lfm3", "6a60c73d73c8ecea"), ("qwen3.5", "985bea869f307650")]
)
def test_version_1_of_the_pages_layout(tmp_path, name, digest):
    """If this fails, older files would be misread: raise FORMAT_VERSION along with the digest."""
    model = build(tmp_path / "model", **MODELS[name] | {"verbatim": True, "dtype": torch.float32})
    weights = load_file(model / "model.safetensors")
    for key, tensor in weights.items():  # no library's random numbers, which may change
        noise = np.frombuffer(hashlib.shake_128(key.encode()).digest(tensor.size), np.int8)
        weights[key] = (noise / np.float32(512)).reshape(tensor.shape)
    save_file(weights, model / "model.safetensors")
    with open_engine(model, "portable", threads=1, kv_cache_dir=str(tmp_path)) as engine:
        run(engine, [request(range(64), stopping=Stopping(max_tokens=1))])
    pages = sorted(path.read_bytes()[HEADER_BYTES:] for path in tmp_path.glob("*-pages/*.*"))
    assert len(pages) > 4
    assert hashlib.sha256(b"".join(pages)).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kv_cache_dir": None, "kv_cache_disk": 1 << 30}, "--kv-cache-disk needs --kv-cache-dir"),
        ({"kv_cache_dir": ""}, "--kv-cache-dir is empty"),
        ({"kv_cache_disk": 20}, "--kv-cache-disk is 20 bytes, and this model needs"),
        ({"backend": "torch"}, "it needs the native backend"),
        ({"is_encoder": True}, "an encoder has no prefix cache"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(tmp_path, config, message):
    config = {"kv_cache_dir": str(tmp_path / "cache")} | config
    model = tiny_encoder() if config.pop("is_encoder", False) else build(tmp_path / "model")
    with pytest.raises(LoadError, match=message), open_engine(model, **config):
        pass
