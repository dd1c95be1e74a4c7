"""Random requests, adapters, cancellations and sizes, on every kind of model."""

import random
from collections import Counter, defaultdict

import pytest
from support.driving import request
from support.scripted import (
    ADAPTERS,
    START,
    ScriptedBackend,
    digest,
    sampled,
    scored,
    scripted_engine,
    with_adapter,
)
from support.scripted_disk import ScriptedDisk, damage

from truetoken.engine.cache import recurrent
from truetoken.engine.cache.pages import MemoryBudget
from truetoken.engine.cache.sizing import sequence_bytes
from truetoken.types import Finish, Logprobs, Stopping, add_deltas

CONTEXT = 112
KINDS = {
    "attention": {},
    "window": {"window": 21},
    "hybrid": {"recurrent": True},
    "hybrid with a window": {"recurrent": True, "window": 33},
    "encoder": {"encoder": True},
    "unpaged": {"paged": False},
    "unpaged encoder": {"paged": False, "encoder": True},
}


@pytest.fixture(autouse=True)
def _strides_within_the_context(monkeypatch):
    monkeypatch.setattr(recurrent, "_SHORT_STRIDE", 48)
    monkeypatch.setattr(recurrent, "_LONG_STRIDE", 96)


def random_stems(rng):
    return [rng.choices([100, 101, 102], k=66) for _ in range(2)]


def random_request(rng, stems, encoder):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(1, len(stem))] + rng.choices([100, 101], k=rng.choice([0, 0, 3]))
    targets = tuple(stem[: rng.randint(1, 35)]) if encoder and rng.random() < 0.4 else ()
    length = 1 + len(targets) if encoder else len(prompt)
    return request(
        prompt,
        stopping=Stopping(max_tokens=0 if targets else rng.choice([0, 1, 5, 40])),
        call_id=str(rng.randrange(4)),
        choice=rng.randrange(2),
        cache_salt=rng.choice([None, None, None, "salt"]),
        adapter=rng.choice([None, None, None, *ADAPTERS]),
        target_ids=targets,
        hidden_layers=(0, 2) if rng.random() < 0.1 else (),
        logprobs=Logprobs(
            output=1,
            prompt=rng.choice([None, 0, 2]),
            prompt_start=rng.choice([0, 0, 9]),
            entropy=rng.random() < 0.2,
            temperature=rng.choice([1.0, 1.0, 1.0, 2.0]),
            distributions_from=rng.randrange(length) if rng.random() < 0.15 else None,
        ),
    )


def check_reply(asked, reply, encoder):
    source = with_adapter(asked.prompt_ids if encoder else (), ADAPTERS.get(asked.adapter))
    wanted = asked.logprobs
    tokens = (START, *asked.target_ids) if encoder else asked.prompt_ids
    if reply.finish is not Finish.CANCELLED:
        assert (reply.finish, len(reply.tokens)) == (Finish.MAX_TOKENS, asked.stopping.max_tokens)
        options = (wanted.prompt, wanted.entropy, wanted.temperature)
        first = max(1, wanted.prompt_start + encoder)
        assert list(reply.prompt_scores) == [
            scored(source, tokens[:p], tokens[p], *options) if p >= first else None
            for p in range(encoder, len(tokens) if wanted.prompt is not None else 0)
        ]
        digests = [digest(source, tokens[: p + 1]) for p in range(len(tokens))]
        if wanted.distributions_from is not None:
            assert reply.distributions[:, -1].tolist() == digests[wanted.distributions_from :]
        for index, layer in enumerate(asked.hidden_layers):
            assert (reply.hidden_states[index, :, 0] - layer).tolist() == digests
    for token in reply.tokens:
        assert token.id == sampled(source, tokens, asked.choice)
        assert token.score == scored(source, tokens, token.id, 1, wanted.entropy)
        tokens += (token.id,)


def use_the_disk(rng, disk):
    """Its threads lag and catch up, it turns slow, and its files are spoilt."""
    for workers in disk.workers:
        workers.work(rng.choice([0, 0, 1, 3, 100]))
        workers.is_slow = rng.random() < 0.003
    if rng.random() < 0.03 and (files := disk.files()):
        damage(rng.choice(files), rng, files)


def play(seed, kinds, disk=None, stems=None):
    """Runs one engine of each kind in one memory budget. Returns their summed statistics."""
    rng = random.Random(seed)
    rows = rng.choice([1, 5, 16, 70])
    drafts = [not kind.get("encoder") and kind.get("paged", True) for kind in kinds]
    drafts = [allowed and rng.random() < 0.3 for allowed in drafts]
    least = sum(
        sequence_bytes(ScriptedBackend(CONTEXT, **kind).shape, CONTEXT, rows) * (1 + has_draft)
        for kind, has_draft in zip(kinds, drafts, strict=True)
    )
    capacity = least + rng.choice([0, 3, 12, 150])
    memory = MemoryBudget(capacity, rng.choice([capacity, capacity, capacity // 3]))
    engines = [
        scripted_engine(
            memory=memory,
            context_len=CONTEXT,
            max_num_seqs=rng.choice([1, 3, 8]),
            budget=rows,
            speculation=kind.get("paged", True) and rng.random() < 0.5,
            draft_cost=0.02 * has_draft,
            **kind,
            **({"disk": disk} if disk else {}),
        )
        for kind, has_draft in zip(kinds, drafts, strict=True)
    ]
    stems = stems or random_stems(rng)
    asked, deltas, to_come = {}, defaultdict(list), 14
    for _ in range(20_000):
        while to_come and rng.random() < 0.4:
            engine = rng.choice(engines)
            one = random_request(rng, stems, engine.card.is_encoder_decoder)
            asked[engine, engine.add(one)], to_come = one, to_come - 1
        if asked and rng.random() < 0.02:
            engine, number = rng.choice(list(asked))
            deltas[engine, number] += filter(None, [engine.cancel(number)])
        if disk:
            use_the_disk(rng, disk)
        for engine in engines:
            for number, delta in engine.step().items():
                deltas[engine, number].append(delta)
            in_use = sum(pool.backend.memory for pool in memory.pools)
            assert in_use <= memory.in_use <= capacity
            assert memory.in_use - sum(pool.held for pool in memory.pools) <= memory.idle_limit
        if not to_come and not any(engine.busy for engine in engines):
            break
    else:
        pytest.fail(f"stuck with seed {seed}")
    for (engine, number), one in asked.items():
        parts = deltas[engine, number]
        assert sum(delta.finish is not None for delta in parts) == 1
        check_reply(one, add_deltas(parts), engine.card.is_encoder_decoder)
    assert not any(pool.held or pool.backend.lengths for pool in memory.pools)

    memory.idle_limit = 0
    memory.trim()
    assert not any(pool.backend.memory for pool in memory.pools)
    assert not any(
        engine._cache.tree.roots or engine._cache.tree.scores.num_bytes for engine in engines
    )
    totals = Counter(disk_tokens=sum(d.disk_tokens for parts in deltas.values() for d in parts))
    return sum((Counter(vars(engine.stats())) for engine in engines), totals)


@pytest.mark.parametrize("name", KINDS)
def test_any_traffic_gets_right_answers_and_frees_every_page(name):
    totals = sum((play(seed, [KINDS[name]]) for seed in range(40)), Counter())
    paged = KINDS[name].get("paged", True)
    assert totals["preemptions"] > 0
    assert (totals["cached_tokens"] > 0) == paged
    assert (0 < totals["accepted_tokens"] < totals["drafted_tokens"]) == paged


def test_models_of_any_kinds_share_one_budget():
    for seed in range(40):
        play(seed, random.Random(seed).sample(list(KINDS.values()), 3))


@pytest.mark.parametrize("name", [name for name in KINDS if "unpaged" not in name])
def test_any_traffic_gets_right_answers_from_a_folder_that_engines_share(name, tmp_path):
    totals = Counter()
    for seed in range(12):
        rng = random.Random(seed)
        stems, capacity = random_stems(rng), rng.choice([12, 40, 1000]) * 4096
        if KINDS[name].get("encoder"):  # only a whole input is shared
            stems = [stem[:20] for stem in stems]
        for restart in range(3):  # jobs that have not run by then are lost, as in a kill
            disk = ScriptedDisk(tmp_path / str(seed), capacity)
            totals += play(3 * seed + restart, [KINDS[name]] * rng.choice([1, 2]), disk, stems)
            assert 4096 * len(disk.files()) <= capacity
    assert totals["preemptions"] > 0
    assert 0 < totals["disk_tokens"] < totals["cached_tokens"]
