"""Runs the workloads with the targets taking turns, so that a noisy machine slows all alike."""

import asyncio
import statistics
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import httpx

from truetoken.bench.client import BenchClient, WorkloadError
from truetoken.bench.limits import MachineLimits
from truetoken.bench.targets import Target
from truetoken.bench.workloads import WORKLOADS, Workload
from truetoken.errors import LoadError

_TIMEOUT_S = 3600
_SETTLE_S = 0.3  # some servers' threads spin for a while after their last request
_FAILURES = (WorkloadError, httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError)


@dataclass
class Measurement:
    """The rates of one target on one workload."""

    rates: list[float] = field(default_factory=list)
    probes: list[MachineLimits] = field(default_factory=list)  # one taken before each run
    limit: float | None = None
    failure: str | None = None

    @property
    def median(self) -> float | None:
        return None if self.failure else statistics.median(self.rates)


Measurements = dict[str, dict[str, Measurement]]  # by workload, then by target


async def measure(
    targets: Sequence[Target],
    workloads: Sequence[str],
    *,
    runs: int,
    on_turn: Callable[[str, int], None],
) -> Measurements:
    """Times each target on each workload: by default, on all that suit it.

    `on_turn` is called before each turn, with its name and the number of turns.
    """
    async with AsyncExitStack() as stack:
        turns = [(target, await _connect(target, stack)) for target in targets]
        kinds = {client.generates for _, client in turns}
        names = workloads or [name for name, one in WORKLOADS.items() if one.generates in kinds]
        results = {name: {target.name: Measurement() for target in targets} for name in names}
        for name in names:
            for _ in range(runs):
                for target, client in turns:
                    on_turn(f"{name}: {target.name}", len(names) * runs * len(turns))
                    if (result := results[name][target.name]).failure is None:
                        await _take_turn(WORKLOADS[name], target, client, result)
                turns.append(turns.pop(0))
    return results


async def _take_turn(
    workload: Workload, target: Target, client: BenchClient, result: Measurement
) -> None:
    await asyncio.sleep(_SETTLE_S)
    if target.probe:
        result.probes.append(target.probe.measure())
        result.limit = statistics.median(
            workload.amount / workload.least_s(limits) for limits in result.probes
        )
    try:
        result.rates.append(workload.amount / await workload.run(client))
    except _FAILURES as error:
        result.failure = str(error) or type(error).__name__


async def _connect(target: Target, stack: AsyncExitStack) -> BenchClient:
    """Finds the model's name, and warms the server up."""
    headers = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    try:
        http = httpx.AsyncClient(
            base_url=target.url, headers=headers, timeout=_TIMEOUT_S, trust_env=False
        )
        await stack.enter_async_context(http)
        models = (await http.get("/v1/models")).raise_for_status().json()
        client = BenchClient(http, models["data"][0]["id"], target.vocab_size)
        await client.warm_up()
    except _FAILURES as error:
        reason = (str(error) or type(error).__name__).splitlines()[0]
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 401:
            reason = "it wants a valid key; give one with --api-key or TRUETOKEN_BENCH_API_KEY"
        raise LoadError(f"cannot benchmark {target.url}: {reason}") from None
    return client
