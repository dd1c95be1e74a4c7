"""The store of responses and threads: who pays for room, and what is counted."""

import random

from support.parrot import parrot_server

from truetoken.api.common.store import STORE_BYTES, TurnStore
from truetoken.service.callers import ANYONE, Caller

MIB = 2**20


def chain(store, name, num_turns, size, caller=ANYONE):
    previous = None
    for number in range(num_turns):
        assert store.put(caller, f"{name}{number}", previous, bytes(size), bytes(size))
        previous = store.get(caller, f"{name}{number}").turn


def kept(store, name, count, caller=ANYONE):
    return sum(store.get(caller, f"{name}{number}.0") is not None for number in range(count))


def with_twenty(store, caller=ANYONE):
    for number in range(20):
        chain(store, f"small{number}.", 1, 2000, caller)
    return store


def test_a_long_chain_counts_its_history_once():
    store = with_twenty(TurnStore(4 * MIB))
    chain(store, "long", 500, 1000)
    assert kept(store, "small", 20) == 20
    assert len(store.get(ANYONE, "long499").turn.history()) == 500
    assert store.get(ANYONE, "long0")


def test_large_newcomers_make_room_for_each_other():
    store = with_twenty(TurnStore())
    for number in range(12):
        chain(store, f"large{number}.", 1, 5 * MIB)
    chain(store, "echoing", 25, MIB)
    assert (kept(store, "small", 20), kept(store, "large", 12)) == (20, 0)
    assert store.get(ANYONE, "echoing24")
    assert not store.put(ANYONE, "huge", None, bytes(32 * MIB))


def test_a_callers_room_does_not_depend_on_another_caller():
    quiet, busy = (Caller(name, num_callers=STORE_BYTES // MIB) for name in ("quiet", "busy"))
    store = with_twenty(TurnStore(), quiet)
    for number in range(1000):
        chain(store, f"small{number}.", 1, 2000, busy)
        assert store.get(busy, "small0.0")  # which its use keeps
    assert kept(store, "small", 20, quiet) == 20
    assert kept(store, "small", 1000, busy) == MIB // (2 * 2512)


def test_what_is_reachable_never_passes_the_room():
    rng, store, turns = random.Random(0), TurnStore(200_000), [None]
    for number in range(1500):
        name = str(rng.randrange(number + 1))
        if rng.random() < 0.2:
            store.delete(ANYONE, name)
        # A turn that was read may be evicted before the one that continues it is stored.
        previous = rng.choice([None, *turns[-30:]])
        if store.put(ANYONE, str(number), previous, bytes(rng.choice([10, 900, 20_000]))):
            turns.append(store.get(ANYONE, str(number)).turn)
        if number % 100 == 99:
            entries = filter(None, (store.get(ANYONE, str(n)) for n in range(number + 1)))
            held = {id(data): len(data) for entry in entries for data in entry.turn.history()}
            assert 0 < sum(held.values()) <= 200_000


def test_a_reply_that_was_not_stored_says_so(monkeypatch):
    monkeypatch.setattr("truetoken.api.common.store.STORE_BYTES", 20_000)
    with parrot_server() as api:
        for text, is_stored in (("a", True), ("a" * 12_000, False)):
            whole = api.reply("/v1/responses", input=text)
            streamed = api.chunks("/v1/responses", input=text)[-1]["response"]
            for response in (whole, streamed):
                assert (response["store"], "warnings" not in response) == (is_stored, is_stored)
            assert api.http.get(f"/v1/responses/{streamed['id']}").is_success == is_stored
            body = {"messages": [{"role": "user", "content": text}], "thread": {"type": "create"}}
            events = api.chunks("/v1/messages", **body, max_tokens=1)
            assert ("too large to be stored" in str(events[-2])) != is_stored
