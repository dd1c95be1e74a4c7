"""The pool of pages, the tree of blocks and the cached scores, without an engine."""

import random

from support.scripted import STATE_BYTES, ScriptedBackend

from truetoken.batch import CacheStore, Copy
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.cache.blocks import PrefixTree, common_length
from truetoken.engine.cache.forks import WaitingPrompts
from truetoken.engine.cache.pages import MemoryBudget, Page, PagePool
from truetoken.engine.cache.scores import ScoreCache
from truetoken.types import Alternative, TokenScore

PLAIN, HYBRID = ScriptedBackend(512), ScriptedBackend(512, recurrent=True)


def open_tree(capacity, idle_limit=None):
    return PrefixTree(PagePool(PLAIN, MemoryBudget(capacity, idle_limit)))


def compute(tree, tokens, key="key"):
    table = BlockTable(tree, key, tokens)
    table.make_writable()
    assert table.reserve(len(tokens), len(tokens))
    table.commit(tokens, len(tokens))
    return table


def num_cached(tree, tokens, key="key"):
    return tree.roots[key].match(tokens)[1] if key in tree.roots else 0


def text(name, length=32):
    return [name * 1000 + position for position in range(length)]


def test_a_prefix_is_found_to_the_token_and_under_its_own_key():
    tree = open_tree(10)
    compute(tree, text(1, 40)).release()
    assert [num_cached(tree, [*text(1, n), 7]) for n in (0, 5, 16, 21, 40)] == [0, 5, 16, 21, 40]
    assert num_cached(tree, text(1), key="other") == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    tree = open_tree(5)
    for name in (1, 2, 1, 3):
        compute(tree, text(name)).release()
    assert [num_cached(tree, text(name)) for name in (1, 2, 3)] == [32, 16, 32]


def test_held_blocks_are_never_evicted_and_a_refusal_takes_nothing():
    tree = open_tree(3)
    compute(tree, text(1))
    table = BlockTable(tree, "key", text(2))
    assert not table.reserve(32, 32)
    assert (tree.pool.room, num_cached(tree, text(1))) == (1, 32)


def test_a_partly_matching_block_is_copied_and_the_last_free_one_is_its_own_copy():
    for capacity, target in [(2, 1), (1, 0)]:
        tree = open_tree(capacity)
        compute(tree, text(1, 16)).release()
        table = BlockTable(tree, "key", [*text(1, 9), 7])
        assert table.make_writable().copies == [Copy(0, target, 9)]


def test_the_same_tokens_computed_twice_are_kept_once():
    tree = open_tree(10)
    tables = [BlockTable(tree, "key", text(1, 40)) for _ in range(2)]
    for table in tables:
        table.reserve(40, 40)
    for table in tables:
        table.commit(text(1, 40), 40)
    assert tables[0].ids[:2] == tables[1].ids[:2]
    for table in tables:
        table.release()
    assert len(tree.pool.budget.high_priority) == 3


def test_idle_blocks_are_given_back_down_to_their_limit(monkeypatch):
    tree, discarded = open_tree(20, idle_limit=4), []
    monkeypatch.setattr(PLAIN, "discard", lambda store, pages: discarded.extend(pages))
    table = compute(tree, text(1, 160))
    tree.pool.end_step()
    assert not discarded
    table.release()
    tree.pool.end_step()
    assert (sorted(discarded), num_cached(tree, text(1, 160))) == ([4, 5, 6, 7, 8, 9], 64)


def test_one_store_takes_memory_that_another_gives_back(monkeypatch):
    pool, discarded = PagePool(HYBRID, MemoryBudget(5)), []
    monkeypatch.setattr(HYBRID, "discard", lambda store, pages: discarded.append(store))
    for page in [Page(pool, CacheStore.BLOCKS) for _ in range(5)]:
        page.release()
    Page(pool, CacheStore.STATES)
    assert (discarded, pool.budget.in_use) == ([CacheStore.BLOCKS] * STATE_BYTES, 5)


def test_a_model_cannot_take_what_is_reserved_for_another():
    budget = MemoryBudget(10)
    busy, quiet = (PagePool(PLAIN, budget, reserved=3) for _ in range(2))
    compute(PrefixTree(busy), text(1, 7 * 16))
    assert (busy.room, quiet.room) == (0, 3)


def test_cached_scores_stay_within_their_bound():
    scores = ScoreCache(0)
    score = TokenScore(0.0, 1, (Alternative(0, 0.0, 1),) * 10_000)
    for block in range(100):
        scores.put(block, 0, 5, score)
        assert scores.get(0, 0, 5) is score  # in use, so it stays
    kept = [block for block in range(100) if scores.get(block, 0, 5)]
    assert kept == [0, 97, 98, 99]
    assert scores.get(0, 0, 6) is None


def test_forks_are_the_lengths_that_waiting_prompts_have_in_common():
    rng = random.Random(0)
    for _ in range(200):
        tokens, *prompts = (
            rng.choices([1, 256, 257], [8, 1, 1], k=rng.randint(1, 12)) for _ in range(9)
        )
        waiting = WaitingPrompts()
        for number, prompt in enumerate(prompts):
            waiting.add(number, "key", prompt)
        waiting.remove(0)
        start, end = sorted(rng.randint(0, len(tokens)) for _ in range(2))
        lengths = {common_length(tokens, prompt) for prompt in prompts[1:]}
        assert waiting.forks("key", tokens, start, end) == sorted(
            n for n in lengths if start < n <= end
        )
