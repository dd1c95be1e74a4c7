import random
from collections import Counter

import pytest
from support.driving import request

from truetoken.cluster.routing import ReplicaRouter
from truetoken.cluster.sizing import cpus_per_replica, with_share_of_cores
from truetoken.config import EngineConfig
from truetoken.errors import LoadError

IDLE = {0: 0, 1: 0, 2: 0}


def ids(count, seed):
    return random.Random(seed).choices(range(1000), k=count)


@pytest.mark.parametrize("length", [16, 400, 5000])
def test_a_prefix_stays_on_its_replica(length):
    router = ReplicaRouter(max_lead=128)
    homes = [router.choose(request(ids(length, seed)), IDLE) for seed in range(3)]
    assert sorted(homes) == [0, 1, 2]
    for turn, seed in enumerate([2, 2, 0, 1, 0, 0, 2, 1]):
        prompt = ids(length, seed) + ids(40, 100 + turn)
        assert router.choose(request(prompt), IDLE) == homes[seed]


def test_the_longest_prefix_wins():
    router, common = ReplicaRouter(max_lead=128), ids(64, 0)
    router.choose(request(common + ids(64, 1)), {0: 0})
    router.choose(request(common + ids(64, 2)), {1: 0})
    for seed in (2, 1, 1, 2):
        assert router.choose(request(common + ids(64, seed) + [5]), IDLE) == seed - 1


def test_another_salt_or_another_encoder_input_shares_nothing():
    router, prompt = ReplicaRouter(max_lead=128), ids(400, 0)
    loads = {0: 1, 1: 0}
    router.choose(request(prompt, cache_salt="a"), {0: 0})
    assert router.choose(request(prompt, cache_salt="a"), loads) == 0
    assert router.choose(request(prompt, cache_salt="b"), loads) == 1
    router.choose(request(prompt), {0: 0}, whole_prompt=True)
    assert router.choose(request(prompt), loads, whole_prompt=True) == 0
    assert router.choose(request([*prompt, 1]), loads, whole_prompt=True) == 1


@pytest.mark.parametrize(
    ("length", "lead", "expected"),
    [(32, 6, 0), (32, 7, 1), (400, 29, 0), (400, 30, 1), (4000, 64, 0), (4000, 65, 1)],
)
def test_an_overloaded_replica_loses_the_request(length, lead, expected):
    router, one = ReplicaRouter(max_lead=64), request(ids(length, 0))
    router.choose(one, {0: 0})
    assert router.choose(one, {0: 10 + lead, 1: 10}) == expected


def test_a_shared_template_does_not_pile_everything_on_one_replica():
    router, loads = ReplicaRouter(max_lead=128), Counter(IDLE)
    for seed in range(90):
        loads[router.choose(request(ids(32, -1000) + ids(50, seed)), loads)] += 1
    assert set(loads.values()) == {30}


def test_memory_is_bounded_and_keeps_what_is_used():
    router, popular = ReplicaRouter(max_lead=128, max_prefixes=100), ids(64, -1000)
    for seed in range(200):
        router.choose(request(ids(300, seed)), {0: 0})
        router.choose(request(popular), {0: 0})
    assert router.choose(request(ids(300, 199)), {0: 1, 1: 0}) == 0
    assert router.choose(request(ids(300, 0)), {0: 1, 1: 0}) == 1
    assert router.choose(request(popular), {0: 1, 1: 0}) == 0
    router.forget(0)
    assert router.choose(request(popular), {0: 1, 1: 0}) == 1


@pytest.mark.parametrize(
    ("free", "replicas", "threads", "expected"),
    [([16, 16], 2, None, 16), ([16, 16], 3, None, 8), ([0, 32, 8], 2, None, 16), ([8], 2, 3, 3)],
)
def test_replicas_reserve_what_lets_them_all_fit(free, replicas, threads, expected):
    assert cpus_per_replica(free, replicas, threads) == expected


@pytest.mark.parametrize(("free", "threads"), [([1], None), ([], None), ([7, 3], 4)])
def test_a_cluster_without_room_is_refused(free, threads):
    with pytest.raises(LoadError, match="no room for 2 replicas"):
        cpus_per_replica(free, 2, threads)


def test_replicas_divide_the_cores():
    assert with_share_of_cores(EngineConfig(), 1 / 49, 98).threads == 2
    assert with_share_of_cores(EngineConfig(), 1 / 4, 2).threads == 1
    assert with_share_of_cores(EngineConfig(threads=5), 1 / 4, 8).threads == 5
