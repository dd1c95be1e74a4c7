import pytest
from driving import open_engine

from truetoken import machine
from truetoken.backends import native
from truetoken.errors import LoadError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_model_len": 8193}, "limit is 8192"),
        ({"max_model_len": 4096, "kv_cache_memory": 2**24}, "too little memory for the cache"),
        ({"kv_cache_memory": 2**50}, "too little memory: --kv-cache-memory"),
        ({"draft_model": "openai-community/gpt2"}, "another vocabulary"),
    ],
)
def test_what_cannot_work_is_refused_at_load(config, message):
    with pytest.raises(LoadError, match=message), open_engine(MODEL, **config):
        pass


def test_weights_that_do_not_fit_are_refused(monkeypatch):
    monkeypatch.setattr(native, "available_memory", lambda: 100 << 20)
    with pytest.raises(LoadError, match=r"too little memory .* 100 MiB"), open_engine(MODEL):
        pass


@pytest.mark.parametrize(("context", "num_blocks"), [(100, 20), (1600, 100)])
def test_a_bounded_cache_still_holds_one_context(context, num_blocks):
    with open_engine(MODEL, max_cache_tokens=320, max_model_len=context) as engine:
        assert (engine.card.context_len, engine.stats().num_blocks) == (context, num_blocks)


def test_a_small_cache_cuts_the_context_and_says_so(caplog):
    with open_engine(MODEL, kv_cache_memory=2**24) as engine:
        assert engine.card.context_len == engine.stats().num_blocks * 16 < 8192
    assert "context is cut" in caplog.text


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
