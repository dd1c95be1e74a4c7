"""How much is computed again after a restart or a retry, and what the disk costs."""

import random
import threading
import time

import pytest
from support.driving import generating
from support.scripted import sampled, scripted_engine, text
from support.scripted_disk import ScriptedDisk, damage

from truetoken.engine.cache.disk import workers, writer
from truetoken.engine.cache.disk.disk_cache import DiskCache
from truetoken.engine.cache.disk.folder import PageFolder
from truetoken.engine.cache.pages import MemoryBudget
from truetoken.types import Logprobs, add_deltas

KINDS = {"dense": {}, "hybrid": {"recurrent": True}, "window": {"window": 40}}
KINDS["both"] = KINDS["hybrid"] | KINDS["window"]
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def scoring(prompt):
    return generating(prompt, 0, logprobs=Logprobs(prompt=1))


@pytest.fixture
def disk(tmp_path):
    return ScriptedDisk(tmp_path)


def restarted(disk, asked, **options):
    """The rows that a new engine computes for the request, and its reply."""
    engine, deltas = scripted_engine(disk=disk, **options), []
    engine.add(asked)
    while engine.busy:
        deltas += engine.step().values()
        disk.work()
    reply = add_deltas(deltas)
    if reply.tokens and not (asked.adapter or options.get("encoder")):
        assert reply.tokens[0].id == sampled((), asked.prompt_ids, 0)
    return engine.stats().prefill_tokens, reply


@every_kind
@pytest.mark.parametrize("length", [5, 288, 301])
def test_a_prompt_is_answered_and_scored_again_with_no_rows(disk, kind, length):
    prompt = text(length)
    assert restarted(disk, generating(prompt, 20), **kind)[0] == length
    rows, reply = restarted(disk, generating(prompt, 20), **kind)
    if length > 5 or not kind.get("recurrent"):  # so few rows do not repay a state's writing
        assert (rows, reply.cached_tokens, reply.disk_tokens) == (0, length, length)
    assert restarted(disk, scoring(prompt), **kind)[0] == 0


@every_kind
def test_a_text_that_was_only_scored_is_scored_again_with_no_rows(disk, kind):
    first = restarted(disk, scoring(text(301)), **kind)[1]
    rows, again = restarted(disk, scoring(text(301)), **kind)
    assert (rows, again.prompt_scores) == (0, first.prompt_scores)


@every_kind
@pytest.mark.parametrize("dropped", [0, 2, 15])
def test_the_next_turn_computes_its_new_tokens_and_fewer_than_16_more(disk, kind, dropped):
    prompt = text(70)
    reply = restarted(disk, generating(prompt, 45), **kind)[1]
    for turn in range(1, 4):
        kept = prompt[:-dropped] if dropped else prompt + [token.id for token in reply.tokens]
        prompt = kept + (new := [900 + turn, *text(20 + turn, turn)])
        rows, reply = restarted(disk, generating(prompt, 40 + turn), **kind)
        assert len(new) <= rows < len(new) + 16


@every_kind
def test_a_shared_start_serves_other_questions(disk, kind):
    """A hybrid first goes back to a snapshot, and leaves one where the prompts part."""
    rows = [
        restarted(disk, generating(text(300) + text(40, name), 3), **kind)[0] for name in (1, 2, 3)
    ]
    assert rows == [340, 340 - 256 if kind.get("recurrent") else 340 - 288, 340 - 288]


def test_an_encoder_s_result_comes_back(disk):
    assert restarted(disk, generating(text(70), 5), encoder=True)[0] == 71
    rows, reply = restarted(disk, generating(text(70), 5), encoder=True)
    assert (rows, reply.disk_tokens) == (1, 70)


def test_salts_adapters_and_models_share_nothing(disk):
    owners = [{}, {"cache_salt": "a"}, {"cache_salt": "b\ud800"}, {"adapter": "first"}]
    for expected in (64, 0):
        for fields in owners:
            assert restarted(disk, generating(text(64), 1, **fields))[0] == expected
        assert restarted(disk, generating(text(64), 1), context_len=256)[0] == expected


@every_kind
@pytest.mark.parametrize("restarts", [False, True])
def test_a_retry_goes_on_from_where_the_first_try_reached(disk, kind, restarts):
    def opened():
        memory = MemoryBudget(200, 8, is_soft=True)  # the prompt is far above the idle limit
        return scripted_engine(
            memory=memory, budget=50, disk=disk if restarts else lambda _: None, **kind
        )

    engine = opened()
    number = engine.add(generating(text(480), 3))
    while engine.stats().prefill_tokens < 350:
        engine.step()
        disk.work()
    assert (engine.stats().longest_prefill_done, engine.stats().longest_prefill_total) == (350, 480)
    engine.cancel(number)
    disk.work()
    engine = opened() if restarts else engine
    engine.add(generating(text(480), 3))
    while not (deltas := engine.step()):
        disk.work()
    assert deltas.popitem()[1].cached_tokens == 350


@every_kind
@pytest.mark.parametrize("may_copy", [True, False])
def test_pages_that_are_evicted_before_the_disk_takes_them(disk, kind, may_copy, monkeypatch):
    """They are copied, up to a limit. Past it they are lost, and never hold up a step."""
    monkeypatch.setattr(writer, "_MAX_COPIED_BYTES", may_copy << 20)
    engine = scripted_engine(memory=MemoryBudget(200, 0), disk=disk, **kind)
    engine.add(generating(text(300), 3))
    while engine.busy:
        engine.step()
        disk.workers[1].work()  # the lookups alone
    assert not (disk.files() or engine.backend.memory)
    disk.work()
    assert restarted(disk, generating(text(300), 3), **kind)[0] == (0 if may_copy else 300)


@every_kind
def test_damage_costs_only_what_follows_it_and_is_mended(disk, kind):
    asked, rng = generating(text(400), 1), random.Random(0)
    restarted(disk, asked, **kind)
    blocks = sorted(disk.files("*.block"), key=lambda path: -path.stat().st_mtime_ns)
    for path in (blocks[20], blocks[22]):
        path.write_bytes(path.read_bytes()[:-1] + b"x")
    assert restarted(disk, asked, **kind)[0] == 400 - (256 if kind.get("recurrent") else 320)
    assert restarted(disk, asked, **kind)[0] == 0
    for path in disk.files():
        damage(path, rng)
    assert [restarted(disk, asked, **kind)[0] for _ in range(2)] == [400, 0]


def test_the_least_recently_used_prefix_is_evicted_from_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_REFRESH_NS", 0)
    disk = ScriptedDisk(tmp_path, 25 * 4096)

    def rows(name):
        return restarted(disk, generating(text(160, name), 1))[0]

    assert [rows(name) for name in (1, 2, 1, 3)] == [160, 160, 0, 160]
    assert [rows(name) for name in (1, 3, 2)] == [0, 0, 80]


def test_a_prompt_that_is_larger_than_the_folder_keeps_its_start(tmp_path):
    disk = ScriptedDisk(tmp_path, 10 * 4096)
    assert [restarted(disk, generating(text(400), 1))[0] for _ in range(3)] == [400, 240, 240]


def test_a_prefix_in_use_is_written_again_when_the_folder_has_lost_it(disk, monkeypatch):
    monkeypatch.setattr(writer, "_REFRESH_NS", 0)
    engine = scripted_engine(disk=disk)
    for _ in range(2):
        for path in disk.files():
            path.unlink()
        engine.add(generating(text(64), 1))
        while engine.busy:
            engine.step()
            disk.work()
    assert restarted(disk, generating(text(64), 1))[0] == 0


def test_short_requests_on_a_hybrid_write_no_states_of_their_own(disk):
    def states_after(name):
        restarted(disk, generating([*text(192), name, name], 1), recurrent=True)
        return len(disk.files("*.state"))

    assert [states_after(name) for name in (1, 2, 3, 4)] == [2, 4, 4, 4]


@pytest.mark.parametrize("stuck", ["has", "read", "write"])
def test_a_disk_that_hangs_holds_up_no_step_and_no_stop(disk, stuck, monkeypatch):
    restarted(disk, generating(text(200), 1))
    monkeypatch.setattr(workers, "MAX_LAG_S", 0.2)
    folder, freed = PageFolder(str(disk.path), disk.capacity), threading.Event()
    monkeypatch.setattr(folder, stuck, lambda *_: not freed.wait())
    engine = scripted_engine(disk=lambda one: DiskCache(folder, repr(one.shape), one, one.shape))
    try:
        chat = engine.add(generating([7], 100))
        engine.add(generating(text(250), 1))
        assert all(chat in engine.step() for _ in range(100))
        while engine.busy:
            engine.step()
            time.sleep(0.001)
        engine.flush()
    finally:
        freed.set()


def test_a_disk_is_slow_while_its_jobs_take_longer_than_they_save(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(workers.time, "monotonic", lambda: now[0])
    pool = workers.DiskWorkers("test", 1)

    def take(seconds, worth_s):
        def job():
            now[0] += seconds

        pool.submit(job, worth_s).result()
        return pool.is_slow

    assert not any(take(1, worth_s=1.5) for _ in range(20))
    assert [take(2, worth_s=0.1) for _ in range(4)] == [False, False, True, True]
    now[0] += 60
    assert not pool.is_slow
