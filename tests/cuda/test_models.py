"""Every native family and every encoding gives the CPU's bits through the whole engine."""

import random
from unittest import mock

import numpy as np
import pytest
import transformers
from support import random_models, tiny_encoders
from support.driving import open_engine, request, run
from support.family_cases import CASES
from support.gguf_files import Type, llama_parts, random_blocks, write_llama
from support.gpus import IS_REAL, IS_THOROUGH, gpu_engine, numbers

from truetoken.kernels.cuda.device import CudaDevice
from truetoken.kernels.weights import BLOCK_ENCODINGS
from truetoken.types import Logprobs, Pooled, Sampling, Stopping

pytestmark = pytest.mark.slow

DTYPES = ("float32", "int8")


def traffic(is_encoder_decoder, lengths=(41, 2, 18)):
    """Scoring and sampling, past the windows and with prefixes in common."""
    stem = random.Random(0).choices(range(random_models.VOCAB_SIZE), k=max(lengths))
    scoring = {"logprobs": Logprobs(prompt=1), "stopping": Stopping(max_tokens=0)}
    targets = tuple(stem[:19]) if is_encoder_decoder else ()
    sampling = {"logprobs": Logprobs(output=2), "sampling": Sampling(temperature=2.0)}
    return [
        *(request([*stem[: n - 1], n], target_ids=targets, **scoring) for n in lengths),
        request(stem[:21], stopping=Stopping(max_tokens=5, ignore_eos=True), **sampling),
    ]


def assert_the_cpus_bits(model, dtype, lengths=(41, 2, 18), chunks=(1, 7)):
    with open_engine(model, threads=1, dtype=dtype) as cpu:
        asked = traffic(cpu.card.is_encoder_decoder, lengths)
        expected, fingerprint = numbers(run(cpu, asked)), cpu.card.fingerprint
    turn = DTYPES.index(dtype)
    with gpu_engine(model, reverse=1 - turn, dtype=dtype) as engine:
        assert engine.card.fingerprint == fingerprint
        assert numbers(run(engine, asked)) == expected  # in a batch, cold
        cached = engine.stats().cached_tokens
        assert numbers([run(engine, [one])[0] for one in asked]) == expected  # alone, cached
        assert engine.stats().cached_tokens > cached
    # The trial at load has passed once, and would take most of the remaining time.
    trusting = mock.patch("truetoken.kernels.cuda.device.CheckedCudaDevice", CudaDevice)
    for chunk in chunks if IS_THOROUGH else [chunks[turn]]:
        limits = {"max_num_seqs": chunk, "max_num_batched_tokens": chunk}
        with trusting, gpu_engine(model, reverse=turn, dtype=dtype, **limits) as engine:
            assert numbers(run(engine, asked)) == expected


@pytest.mark.parametrize("name", CASES)
def test_families(name, tmp_path):
    if IS_REAL and CASES[name]["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("the transformers beside this GPU is too old to make that family")
    model = random_models.build(tmp_path, **CASES[name])
    for dtype in DTYPES:
        assert_the_cpus_bits(model, dtype)


@pytest.mark.parametrize("encoding", [name for name in BLOCK_ENCODINGS if name != "FP8"])
def test_gguf_files(encoding, tmp_path):
    width, rng = max(64, BLOCK_ENCODINGS[encoding][0]), np.random.default_rng(0)
    tensors = {
        name: (random_blocks(Type[encoding], tensor.shape, rng), Type[encoding])
        for name, tensor in llama_parts(width)[1].items()
        if tensor.ndim == 2
    }
    model = write_llama(tmp_path / "model.gguf", tensors=tensors, width=width)
    for dtype in DTYPES:
        assert_the_cpus_bits(model, dtype, lengths=(22, 2), chunks=(3, 5))


@pytest.mark.parametrize(
    "kind", ["AutoModel", "AutoModelForSequenceClassification", "AutoModelForMaskedLM"]
)
@pytest.mark.parametrize("family", tiny_encoders.FAMILIES)
def test_encoders(family, kind, tmp_path):
    tiny_encoders.transformers_encoder(tmp_path, family, kind)
    stop = {"stopping": Stopping(max_tokens=0)}
    wanted = {"pooled": Pooled()}
    if kind.endswith("MaskedLM"):
        wanted = {"masked": ((0, 7), (1, 9)), "logprobs": Logprobs(prompt=3)}
    asked = [request(range(4, 4 + length), **stop, **wanted) for length in (19, 2, 33)]

    def results(replies):
        assert all(reply.prompt_scores or reply.pooled.size for reply in replies)
        return [reply.prompt_scores or reply.pooled.tobytes() for reply in replies]

    for reverse, dtype in enumerate(DTYPES):
        with open_engine(tmp_path, threads=1, dtype=dtype) as cpu:
            expected = results(run(cpu, asked))
        with gpu_engine(tmp_path, reverse, dtype=dtype) as engine:
            assert results(run(engine, asked)) == expected
            assert results([run(engine, [one])[0] for one in asked]) == expected
