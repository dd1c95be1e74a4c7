import re
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import psutil
import pytest
from support.driving import generating, open_engine, run
from support.gguf_files import Type, llama_parts, random_blocks, write, write_llama

from truetoken import machine
from truetoken.backends import native
from truetoken.batch import ModelShape
from truetoken.config import EngineConfig
from truetoken.engine.cache.sizing import Demand, size_cache
from truetoken.errors import LoadError
from truetoken.kernels import cpu
from truetoken.loading import load_engines

MIB, GIB = 1 << 20, 1 << 30
# Qwen3-0.6B's, and a model in which three layers of four have a window.
PLAIN = ModelShape(vocab_size=1, max_context=40960, default_context=40960, block_bytes=3650 << 10)
WINDOWED = replace(PLAIN, block_bytes=MIB, window_block_bytes=3 * MIB, window=512)


def size(*shapes, free=12 * GIB, exact=False, **config):
    demands = [Demand("m", [shape], shape.default_context, exact, 288) for shape in shapes]
    return size_cache(demands, EngineConfig(**config), free, 1.0)


def test_only_running_sequences_take_more_than_a_quarter():
    budget, contexts = size(PLAIN)
    assert (contexts, budget.capacity) == ([40960], 2560 * PLAIN.block_bytes)
    assert budget.idle_limit == 3 * GIB


def test_a_size_that_the_operator_gives_may_all_be_idle():
    budget, _ = size(PLAIN, kv_cache_memory=10 * GIB)
    assert budget.capacity == budget.idle_limit == 10 * GIB


def test_windows_let_a_longer_context_fit():
    assert size(WINDOWED, kv_cache_memory=3 * GIB)[1] == [40960]
    assert size(replace(PLAIN, block_bytes=4 * MIB), kv_cache_memory=3 * GIB)[1] == [12288]


def test_a_state_counts_against_the_budget():
    hybrid = replace(PLAIN, block_bytes=MIB, state_bytes=20 * MIB)
    assert size(hybrid, kv_cache_memory=100 * MIB)[1] == [80 * 16]


def test_the_longest_contexts_are_cut_first(caplog):
    long, short = (
        replace(PLAIN, block_bytes=MIB),
        replace(PLAIN, block_bytes=MIB, default_context=500),
    )
    assert size(long, short, long, kv_cache_memory=232 * MIB)[1] == [1600, 500, 1600]
    assert caplog.text.count("the context is cut from 40960 tokens to the 1600 that fit") == 2


@pytest.mark.parametrize(("context", "num_blocks"), [(100, 20), (1600, 100)])
def test_a_bounded_cache_still_holds_one_context(context, num_blocks):
    budget, contexts = size(replace(PLAIN, default_context=context), max_cache_tokens=320)
    assert (contexts, budget.capacity) == ([context], num_blocks * PLAIN.block_bytes)


def test_small_sizes_are_given_in_their_own_units():
    tiny = replace(PLAIN, block_bytes=24 << 10, default_context=64)
    with pytest.raises(LoadError, match="64 tokens needs 96 KiB, and it has 32 KiB"):
        size(tiny, exact=True, kv_cache_memory=32 << 10)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from support.random_models import build

    return build(tmp_path_factory.mktemp("llama"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_model_len": 257}, "limit is 256"),
        ({"max_model_len": 256, "kv_cache_memory": 2**15}, "too little memory for the cache"),
        ({"kv_cache_memory": 2**50}, "too little memory: --kv-cache-memory"),
        ({"draft_model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "another vocabulary"),
    ],
)
def test_what_cannot_work_is_refused_at_load(folder, config, message):
    with pytest.raises(LoadError, match=message), open_engine(folder, threads=1, **config):
        pass


def wide_llama(tmp_path, kind):
    """A GGUF file of three layers whose matrices all have one type, with usual values."""
    rng, (keys, tensors) = np.random.default_rng(0), llama_parts(256, num_layers=3)
    for name, values in tensors.items():
        if values.ndim == 2 and kind in (Type.IQ2_XXS, Type.NVFP4):
            tensors[name] = random_blocks(kind, values.shape, rng), kind
        elif values.ndim == 2:
            tensors[name] = gguf.quants.quantize(values, kind), kind
    return write(tmp_path / "m.gguf", "llama", keys, tensors)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "IQ2_XXS", "NVFP4"])
@pytest.mark.parametrize("config", [{}, {"dtype": "int8"}, {"quantization": "int8"}], ids=str)
def test_weights_are_refused_if_they_would_not_fit_and_only_then(
    tmp_path, monkeypatch, kind, config
):
    path = wide_llama(tmp_path, Type[kind])
    with open_engine(path, threads=1, **config) as engine:
        taken = engine.pool.backend.weight_bytes
    monkeypatch.setattr(cpu, "available_memory", lambda: int(1.05 * taken))
    with open_engine(path, threads=1, **config):
        pass
    monkeypatch.setattr(cpu, "available_memory", lambda: int(0.95 * taken))
    figures = r"too little memory .* weights need about [\d.]+ .iB, and [\d.]+ .iB are available"
    with pytest.raises(LoadError, match=figures) as caught, open_engine(path, threads=1, **config):
        pass
    would_help = kind not in ("Q8_0", "Q4_0", "IQ2_XXS") and "quantization" not in config
    assert ("--quantization int8" in str(caught.value)) == would_help


def test_the_log_names_each_model_and_its_memory(tmp_path, caplog):
    path = wide_llama(tmp_path, Type.F32)
    with caplog.at_level("INFO"), open_engine(path, threads=1):
        pass
    (line,) = (message for message in caplog.messages if message.startswith("Loaded"))
    start = f"Loaded {path}: llama, on the native backend in float32, with "
    size = float(line.removeprefix(start).removesuffix(" MiB of weights"))
    assert size * MIB == pytest.approx(path.stat().st_size, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_cache_fits_a_limited_address_space(tmp_path, limit):
    window = {"llama.attention.sliding_window": 16}  # so that the cache has two stores
    script = f"""if True:
        import resource, psutil
        from truetoken import LLM, LoadError
        import truetoken.loading
        room = psutil.Process().memory_info().vms + (1 << 30)
        resource.setrlimit(resource.{limit}, (room, room))
        path = {str(write_llama(tmp_path / "m.gguf", window))!r}
        print(len(LLM(path, threads=1).generate("a", max_tokens=3, ignore_eos=True).tokens))
        try:
            LLM(path, threads=1, kv_cache_memory=2 << 30)
        except LoadError as error:
            print(error)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.match(r"3\n.*kv_cache_memory asks for 2,048 MiB.* ulimit -v", done.stdout)


@pytest.mark.slow
def test_a_small_cache_cuts_the_context(folder):
    with open_engine(folder, threads=1, kv_cache_memory=2**16) as engine:
        assert engine.card.context_len == engine.stats().num_blocks * 16 < 256


@pytest.mark.slow
def test_models_loaded_together_share_one_budget_unless_they_cannot_give_memory_back(folder):
    native_config = EngineConfig(model=str(folder), threads=1, kv_cache_memory=3 * MIB)
    engines = load_engines([native_config, replace(native_config, backend="torch"), native_config])
    first, on_torch, last = (engine.pool.budget for engine in engines)
    assert first is last
    assert (first.capacity, on_torch.capacity) == (2 * MIB, MIB)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/cpu.max": "150000 100000",
                "pod/box/cpu.max": "max 100000",
                "pod/box/memory.max": "9000",
                "pod/box/memory.high": "5000",
                "pod/box/memory.stat": "anon 700\nfile 3000\nshmem 300",
            },
        ),
        (
            "2:cpu,cpuacct:/box\n1:memory:/box",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.stat": "rss 10\nshmem 0\ntotal_rss 700\ntotal_shmem 300",
            },
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.usable_cores(), machine.available_memory()) == (1, 4000)


@pytest.mark.slow
def test_memory_that_running_sequences_took_goes_back_to_the_system(tmp_path, monkeypatch):
    from support.random_models import build

    # 64 KiB a token, so that one context takes 129 MiB, where a quarter is 48.
    sizes = {"num_key_value_heads": 4, "head_dim": 1024, "max_position_embeddings": 2048}
    build(tmp_path, **sizes)
    monkeypatch.setattr(native.NativeBackend, "free_memory", lambda self: 192 * MIB)
    with open_engine(tmp_path, threads=1, max_num_batched_tokens=32, max_num_seqs=32) as engine:
        assert engine.card.context_len == 2048
        run(engine, [generating(range(3, 60), 1)])
        before = psutil.Process().memory_info().rss
        for name in range(30):
            engine.add(generating([3 + name] * 4, 60))
        peak = 0
        while engine.busy:
            engine.step()
            peak = max(peak, psutil.Process().memory_info().rss)
        after = psutil.Process().memory_info().rss
    assert after - before < 64 * MIB < 100 * MIB < peak - before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="glibc reserves a heap for each thread")
def test_threads_that_start_later_leave_the_cache_its_address_space(tmp_path):
    script = f"""if True:
        import resource, psutil
        from truetoken import LLM
        import truetoken.loading
        from concurrent.futures import ThreadPoolExecutor
        from threading import Barrier
        size = lambda: psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (size() + (2 << 30),) * 2)
        llm = LLM({str(write_llama(tmp_path / "m.gguf"))!r}, threads=1)
        before, together = size(), Barrier(6)
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(lambda _: (bytearray(10_000), together.wait()), range(6)))
        print((size() - before) >> 20)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert int(done.stdout) < 6 * 64
