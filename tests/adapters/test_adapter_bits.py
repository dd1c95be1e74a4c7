"""Adapters keep the same bits, and share a batch and a cache without meeting."""

import gc
import random

import gguf
import numpy as np
import pytest
from support.adapter_files import write_adapter
from support.driving import INSTRUCTION_SETS, generating, open_engine, run
from support.gguf_files import llama_parts, logprobs, random_blocks, write_llama
from support.tiny_model import tiny_model

from truetoken import LLM
from truetoken.errors import GenerationError, InvalidRequestError, LoadError
from truetoken.types import Logprobs, Sampling

SMALL = {"threads": 1, "kv_cache_memory": 1 << 24, "max_model_len": 128}
TEXT = "One adapter, and then another one."


def as_bfloat16(values):
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def bits(llm):
    return llm.distributions(TEXT).tobytes()


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model(), **SMALL) as opened:
        yield opened


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """They differ in their ranks, their modules and how their weights are stored."""
    folder = tmp_path_factory.mktemp("adapters")
    return (
        ("a", write_adapter(folder / "a", 1, rank=17)),
        ("b", write_adapter(folder / "b", 2, change=as_bfloat16, modules=["self_attn.k_proj"])),
        ("c", write_adapter(folder / "c", 3, change=np.float16)),
    )


def traffic(ids):
    rng = random.Random(0)
    shared = [rng.randrange(1, 250) for _ in range(40)]
    options = {"sampling": Sampling(), "logprobs": Logprobs(prompt=1, output=1)}
    prompts = [shared[:length] + [length] * 9 for length in (40, 21, 3)]
    return [generating(prompt, 40, adapter=id_, **options) for prompt in prompts for id_ in ids]


def numbers(replies):
    return [(reply.prompt_scores, reply.tokens) for reply in replies]


@pytest.fixture(scope="module")
def alone(modules):
    """Each request's reply from an engine that has seen no other adapter."""
    replies = {}
    for position, own in enumerate([(), *((module,) for module in modules)]):
        with open_engine(tiny_model(), lora_modules=own, speculation=False, **SMALL) as engine:
            asked = traffic([engine.card.adapters[0].id if own else None])
            replies[position] = [run(engine, [one])[0] for one in asked]
    assert len({str(numbers(own)) for own in replies.values()}) == 4
    return numbers(reply for row in zip(*replies.values(), strict=True) for reply in row)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_the_same_bits_in_a_batch_in_chunks_and_after_preemption(modules, alone, isa):
    tight = {"threads": 2, "kv_cache_memory": 150_000, "max_num_batched_tokens": 37}
    with open_engine(tiny_model(), isa, lora_modules=modules, **SMALL | tight) as engine:
        asked = traffic([None, *(card.id for card in engine.card.adapters)])
        assert numbers(run(engine, asked)) == alone
        assert engine.stats().preemptions > 0


def test_the_cache_goes_by_content_and_not_by_name(llm, tmp_path):
    def cached_tokens(model):
        def total():
            return model._session.run(model._service.stats()).cached_tokens

        before = total()
        model.generate(TEXT * 2, max_tokens=1)
        return total() - before

    first = llm.with_adapter(write_adapter(tmp_path / "a", 11))
    assert (cached_tokens(first), cached_tokens(llm)) == (0, 0)
    twin = llm.with_adapter(write_adapter(tmp_path / "b", 11, base_model_name_or_path="moved"))
    assert cached_tokens(twin) >= 2 * len(TEXT) - 1
    assert twin.fingerprint == first.fingerprint != llm.fingerprint
    for other in ({"seed": 12}, {"seed": 11, "lora_alpha": 9}, {"seed": 11, "use_rslora": True}):
        replaced = llm.with_adapter(write_adapter(tmp_path / "a", **other))
        assert cached_tokens(replaced) == 0
        assert replaced.fingerprint != first.fingerprint
        assert bits(replaced) != bits(first)


def test_storage_in_16_bits_changes_no_bit(llm, tmp_path):
    def widened(values):
        return values.astype(np.float16).astype(np.float32)

    def one_inexact(values):  # too small to change a sum, but 16 bits cannot hold it
        return np.where(values == 0, np.float32(1.234e-30), values)

    for narrow in (widened, as_bfloat16):

        def sparse(values, narrow=narrow):
            return narrow(values * (values > -0.3))

        stored = write_adapter(tmp_path / "a", change=sparse)
        wide = write_adapter(tmp_path / "b", change=lambda v, f=sparse: one_inexact(f(v)))
        assert bits(llm.with_adapter(stored)) == bits(llm.with_adapter(wide))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_lora_dtype_rounds_the_weights_and_is_in_the_id(tmp_path, dtype):
    def rounded(values):
        if dtype == "float16":
            return values.astype(np.float16)
        fraction, exponent = np.frexp(values)
        return np.ldexp(np.round(fraction * 256) / 256, exponent)

    exact, by_hand = write_adapter(tmp_path / "a"), write_adapter(tmp_path / "b", change=rounded)
    found = []
    for path, asked in (exact, dtype), (by_hand, "auto"), (exact, "auto"):
        config = {"lora_modules": (("a", path),), "lora_dtype": asked, **SMALL}
        with open_engine(tiny_model(), **config) as engine:
            id_ = engine.card.adapters[0].id
            found.append((id_, numbers(run(engine, traffic([id_])[:1]))))
    assert found[0][1] == found[1][1] != found[2][1]
    assert found[0][0] != found[2][0]


def test_a_quantised_base_gives_the_bits_of_its_expansion(tmp_path):
    kind, rng = gguf.GGMLQuantizationType.Q4_0, np.random.default_rng(0)
    blocks = {
        n: random_blocks(kind, t.shape, rng) for n, t in llama_parts()[1].items() if t.ndim == 2
    }
    stored = {
        "packed": {name: (data, kind) for name, data in blocks.items()},
        "expanded": {name: gguf.quants.dequantize(data, kind) for name, data in blocks.items()},
    }
    found, adapted = [], ["self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"]
    for name, tensors in stored.items():
        base = str(write_llama(tmp_path / f"{name}.gguf", None, tensors))
        found.append(
            logprobs(write_adapter(tmp_path / name, modules=adapted, base_model_name_or_path=base))
        )
    assert found[0] == found[1] != logprobs(base)


def test_the_adapter_as_the_model_has_the_same_bits(llm, modules):
    with LLM(modules[0][1], **SMALL) as own:
        assert bits(own) == bits(llm.with_adapter(modules[0][1])) != bits(llm)
        assert own.fingerprint != llm.fingerprint
        with pytest.raises(LoadError, match="is an adapter too"):
            own.with_adapter(modules[1][1])
    with pytest.raises(LoadError, match="is an adapter too"):
        llm.with_adapter(modules[0][1]).with_adapter(modules[1][1])
    with pytest.raises(InvalidRequestError, match=r"^adapter"):
        llm.with_adapter(3)


def test_an_adapter_keeps_its_base_open_and_is_freed_alone(modules):
    base = LLM(tiny_model(), **SMALL)
    held = base._session._adapters
    first, second = (base.with_adapter(path) for _, path in modules[:2])
    expected = bits(second)
    first.close()
    with pytest.raises(GenerationError, match="closed"):
        first.generate("a")
    del base
    gc.collect()
    assert bits(second) == expected
    assert len(held) == 1


def test_closing_the_base_closes_its_adapters(modules):
    with LLM(tiny_model(), **SMALL) as base:
        adapted = base.with_adapter(modules[0][1])
    with pytest.raises(GenerationError, match="closed"):
        adapted.generate("a")
