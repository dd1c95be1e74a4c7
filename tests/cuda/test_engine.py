"""The engine's features on the CUDA backend, what it refuses, and a GPU that fills up."""

import gc
import json
import random
import shutil
import weakref
from dataclasses import replace

import pytest
from support import random_models
from support.adapter_files import write_adapter
from support.commands import run_here
from support.driving import generating, open_engine, request, run
from support.family_cases import CASES
from support.gpus import IS_REAL, ON_GPU, gpu_engine, numbers, using_gpu
from support.tiny_model import tiny_model

from truetoken import LLM, loading
from truetoken.config import EngineConfig
from truetoken.errors import DeviceMemoryError, LoadError
from truetoken.kernels.cuda import emulator, structs
from truetoken.kernels.cuda.pages import OUT_OF_MEMORY
from truetoken.kernels.cuda.source import cached_build
from truetoken.loading import load_engines
from truetoken.types import Finish, Logprobs, Sampling, Stopping, add_deltas

pytestmark = pytest.mark.slow

SMALL = {"threads": 1, "max_model_len": 128}
ON_GPU_FLAGS = ("--backend", "native", "--device", "cuda")
SAMPLED = {"sampling": Sampling(), "logprobs": Logprobs(prompt=1, output=1)}


def traffic(count=24, **fields):
    shared = random.Random(0).choices(range(3, 250), k=40)
    stopping = Stopping(max_tokens=count, ignore_eos=True)
    prompts = [shared[:length] + [length] * 9 for length in (40, 21, 3)]
    return [request(prompt, stopping=stopping, **SAMPLED, **fields) for prompt in prompts]


def on_cpu(model, asked, **config):
    with open_engine(model, **SMALL | config) as engine:
        return numbers(run(engine, asked))


def gpu_of(engine):
    return engine.backend.program.device.gpu


def spy_on(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    names = ("qwen3.5-moe", "mistral-mixed", "lfm2", "t5")
    return {name: str(random_models.build(folder / name, **CASES[name])) for name in names}


def test_adapters_in_a_batch_in_chunks_and_after_preemption(tmp_path):
    modules = (
        ("a", write_adapter(tmp_path / "a", 1, rank=17)),
        ("b", write_adapter(tmp_path / "b", 2, modules=["self_attn.k_proj"])),
    )
    tight = {"kv_cache_memory": 90_000, "max_num_batched_tokens": 37}
    with gpu_engine(tiny_model(), lora_modules=modules, **SMALL | tight) as engine:
        ids = [None, *(card.id for card in engine.card.adapters)]
        asked = [one for id_ in ids for one in traffic(adapter=id_)]
        assert numbers(run(engine, asked)) == on_cpu(tiny_model(), asked, lora_modules=modules)
        assert engine.stats().preemptions > 0


def test_models_of_several_kinds_take_pages_from_one_small_budget(built):
    models, budget = [built["qwen3.5-moe"], built["mistral-mixed"], built["lfm2"]], 330_000
    config = {**SMALL, **ON_GPU, "kv_cache_memory": budget, "max_num_batched_tokens": 32}
    with using_gpu():
        engines = load_engines([EngineConfig(model=model, **config) for model in models])
    assert len({gpu_of(engine) for engine in engines}) == 1
    asked = [one for salt in "ab" for one in traffic(12, cache_salt=salt)]
    deltas = [{engine.add(one): [] for one in asked} for engine in engines]
    while any(engine.busy for engine in engines):
        for engine, own in zip(engines, deltas, strict=True):
            for number, delta in engine.step().items():
                own[number].append(delta)
            stores = [store for e in engines for store in e.backend._executor._stores]
            assert sum(page.size for s in stores for page in s._memory.values()) <= budget
    for model, own in zip(models, deltas, strict=True):
        assert numbers(list(map(add_deltas, own.values()))) == on_cpu(model, asked)
    assert sum(engine.stats().preemptions for engine in engines) > 0


def test_drafts_change_no_token(built):
    repeating = Sampling(temperature=0, allowed_token_ids=(5, 6))
    asked = [generating([5, 6] * 7, 30, sampling=repeating, logprobs=Logprobs(output=1))]
    for model, options in ((tiny_model(), {"draft_model": str(tiny_model())}), (built["lfm2"], {})):
        with gpu_engine(model, **SMALL, **options) as engine:
            if options:  # a draft model as large as the served one would never be asked
                engine._scheduler._speculator._draft_model.cost = 0.01
            assert numbers(run(engine, asked)) == on_cpu(model, asked, speculation=False)
            assert engine.stats().drafted_tokens > 0


@pytest.mark.parametrize(("is_eager", "counts"), [(False, (1, 3)), (True, (0, 40))])
def test_decoding_replays_a_graph(is_eager, counts, monkeypatch):
    """It plans the prompt, a first step, and the step that it captures."""
    with gpu_engine(tiny_model(), speculation=False, enforce_eager=is_eager, **SMALL) as engine:
        graphs = spy_on(monkeypatch, gpu_of(engine), "graph")
        plans = spy_on(monkeypatch, engine.backend._executor, "_plan")
        asked = traffic(40)[:1]
        assert numbers(run(engine, asked)) == on_cpu(tiny_model(), asked)
        assert (len(graphs), len(plans)) == counts


def test_scoring_copies_no_row_of_logits_and_a_cached_prompt_is_not_computed(monkeypatch):
    def scoring(num_top):
        return [
            request(
                range(3, 99), stopping=Stopping(max_tokens=0), logprobs=Logprobs(prompt=num_top)
            )
        ]

    with gpu_engine(tiny_model(), **SMALL) as engine:
        downloads = spy_on(monkeypatch, gpu_of(engine), "download")
        for num_top in (1, 5):
            assert numbers(run(engine, scoring(num_top))) == on_cpu(tiny_model(), scoring(num_top))
        assert engine.stats().prefill_tokens == 95
        assert 0 < sum(array.nbytes for array, _ in downloads) < 95 * 4 * engine.card.vocab_size / 3


def test_distributions_and_hidden_states_through_the_library():
    def results(**device):
        with using_gpu(), LLM(tiny_model(), **SMALL, **device, kv_cache_memory=1 << 24) as llm:
            text = "Both devices give these."
            return (
                llm.distributions(text).tobytes(),
                llm.hidden_states(text).tobytes(),
                llm.fingerprint,
            )

    assert results(**ON_GPU) == results()


@pytest.fixture
def opened(monkeypatch):
    """The GPU objects that loading has opened and that are still alive."""
    gpus, open_gpu = weakref.WeakSet(), loading.connect_gpu
    monkeypatch.setattr(loading, "connect_gpu", lambda n: gpus.add(gpu := open_gpu(n)) or gpu)
    return gpus


def test_a_closed_model_gives_the_gpu_back_without_waiting_for_a_collection(opened):
    gc.disable()
    try:
        with using_gpu(), LLM(tiny_model(), **SMALL, **ON_GPU, kv_cache_memory=1 << 24) as llm:
            llm.generate("Hi", max_tokens=4)
            assert opened
        assert not opened
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("first", "second"), [((), ON_GPU_FLAGS), (ON_GPU_FLAGS, ())], ids=["cpu", "gpu"]
)
def test_a_job_begun_on_one_device_resumes_on_the_other(first, second, tmp_path):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    rows.write_text("".join(json.dumps({"text": f"Row {n} of the file."}) + "\n" for n in range(6)))
    command = "score", rows, "-o", out, "--model", tiny_model(), "--kv-cache-memory", "32MiB"
    with using_gpu():
        run_here(*command, *first)
        whole = out.read_text()
        out.write_text("".join(whole.splitlines(keepends=True)[:2]))
        run_here(*command, *second, "--resume")
    assert out.read_text() == whole


def test_compare_checks_the_gpu_against_the_cpu(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("Two devices read this.")
    flags = "--backend", "native", "--b-device", "cuda", "--window", "64", "--json", "-"
    with using_gpu():
        run_here("compare", tiny_model(), tiny_model(), text, *flags)
    printed = capsys.readouterr()
    assert json.loads(printed.out)["kl_mean"] == 0
    assert "device cuda" in printed.err


def fill_up(monkeypatch, gpu, is_refused=lambda num_bytes: True):
    """From now on the GPU refuses allocations, as if its reserve were used up too."""
    allocate = gpu.allocate

    def refusing(num_bytes, **options):
        if is_refused(num_bytes):
            raise DeviceMemoryError("the GPU has 0 bytes free")
        return allocate(num_bytes, **options)

    monkeypatch.setattr(gpu, "allocate", refusing)


def test_a_request_that_finds_no_memory_fails_alone(monkeypatch):
    """The running one has its pages. The others need new ones, and one of them copies a block."""
    running, late = generating(range(3, 20), 12, **SAMPLED), traffic(2)
    late.append(generating([*range(3, 10), 99], 2, **SAMPLED))
    with gpu_engine(tiny_model(), speculation=False, **SMALL) as engine:
        number = engine.add(running)
        deltas = [engine.step()[number]]
        with monkeypatch.context() as full:
            fill_up(full, gpu_of(engine))
            failed = {engine.add(one): None for one in late}
            while engine.busy:
                step = engine.step()
                deltas += filter(None, [step.pop(number, None)])
                failed |= step
        assert {(d.finish, d.error) for d in failed.values()} == {(Finish.ERROR, OUT_OF_MEMORY)}
        assert numbers([add_deltas(deltas)]) == on_cpu(tiny_model(), [running])
        assert numbers(run(engine, late)) == on_cpu(tiny_model(), late)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "mistral-mixed", "t5"])
def test_memory_that_comes_and_goes_gives_errors_and_never_other_numbers(built, name, monkeypatch):
    asked, rng, outcomes = traffic(5) * 2, random.Random(0), set()
    expected = on_cpu(built[name], asked)
    with gpu_engine(built[name], **SMALL, max_num_batched_tokens=64) as engine:
        for salt in "abcd":
            salted = [replace(one, cache_salt=salt) for one in asked]
            with monkeypatch.context() as full:
                fill_up(full, gpu_of(engine), lambda _: rng.random() < 0.3)
                for reply, own in zip(run(engine, salted), expected, strict=True):
                    outcomes.add(reply.error)
                    assert reply.error or numbers([reply]) == [own]
            assert numbers(run(engine, salted)) == expected
    assert outcomes == {None, OUT_OF_MEMORY}


def test_an_adapter_that_does_not_fit_is_refused_and_the_model_goes_on(
    opened, monkeypatch, tmp_path
):
    with using_gpu(), LLM(tiny_model(), **SMALL, **ON_GPU, kv_cache_memory=1 << 24) as llm:
        with (
            monkeypatch.context() as full,
            pytest.raises(LoadError, match="the GPU has 0 bytes free"),
        ):
            fill_up(full, *opened)
            llm.with_adapter(write_adapter(tmp_path))
        assert llm.generate("Hi", max_tokens=3).tokens


@pytest.mark.parametrize(
    ("capacity", "message"),
    [
        (50_000, "too little memory for .*: its weights need"),
        (3 << 20, "too little memory for .* the GPU has"),
    ],
)
def test_a_gpu_that_is_too_small_is_one_line(capacity, message, monkeypatch):
    monkeypatch.setenv("TRUETOKEN_CUDA", "emulate")
    monkeypatch.setattr(emulator, "available_memory", lambda: capacity)
    with pytest.raises(LoadError, match=message):
        load_engines([EngineConfig(model=str(tiny_model()), **SMALL, **ON_GPU)])


PLANTED = {
    "a sum that is fused": (
        "rows.cu",
        "first * cos - second * sin",
        "fused(first, cos, -second * sin)",
    ),
    "another order": ("matmul_many.cu", "int i = 0; i < 2; i++", "int i = 1; i >= 0; i--"),
    "another layout": (
        "matmul_tensor.cu",
        "rows[2 * own_quad() + 1].scales",
        "rows[2 * own_quad()].scales",
    ),
    "no barrier": (
        "attention.cu",
        "block.score(origin);\n    sync_block();",
        "block.score(origin);",
    ),
    "no wait": ("matmul_many.cu", "wait_for_copies<0>(), ", ""),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_kernel_with_a_planted_fault_is_refused_at_load(fault, monkeypatch, tmp_path):
    if IS_REAL and fault in ("no barrier", "no wait"):
        pytest.skip("on a real GPU a race need not show")
    file, right, wrong = PLANTED[fault]
    path = shutil.copytree(structs.SOURCE_DIR, tmp_path / "csrc") / "cuda" / file
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    monkeypatch.setattr(structs, "SOURCE_DIR", tmp_path / "csrc")
    options = {"quantization": "int8", "dtype": "int8"} if "tensor" in file else {}
    with (
        using_gpu(),
        pytest.raises(LoadError, match=r"--device cuda: .* do not give the CPU's bits"),
    ):
        load_engines([EngineConfig(model=str(tiny_model()), **SMALL, **ON_GPU, **options)])


def test_a_damaged_compiled_kernel_is_built_again(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cached_build(["key"], lambda: b"first") == cached_build(["key"], lambda: b"again")
    (path,) = (tmp_path / "truetoken" / "kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert cached_build(["key"], lambda: b"again") == b"again"
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # no folder can be made there
    assert cached_build(["key"], lambda: b"uncached") == b"uncached"


def test_the_default_cache_leaves_room_for_the_largest_step(monkeypatch):
    """A step takes most of this GPU, and the context alone would take the rest."""
    monkeypatch.setenv("TRUETOKEN_CUDA", "emulate")
    monkeypatch.setattr(emulator, "available_memory", lambda: 8 << 20)
    with open_engine(tiny_model(), threads=1, **ON_GPU) as engine:
        assert 128 < engine.card.context_len < 8192
        assert numbers(run(engine, traffic(2))) == on_cpu(tiny_model(), traffic(2))
