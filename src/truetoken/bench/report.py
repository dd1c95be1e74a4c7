"""The results as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from truetoken import __version__
from truetoken.bench.limits import MachineLimits, median_limits
from truetoken.bench.run import Measurement, Measurements
from truetoken.bench.targets import Target
from truetoken.bench.workloads import WORKLOADS
from truetoken.machine import cpu_name


def as_table(targets: Sequence[Target], results: Measurements) -> Group:
    columns = [Column(Text(t.name), justify="right", overflow="fold") for t in targets]
    table = Table(Column("workload", no_wrap=True), "a second", *columns)
    notes = [f"This machine: {cpu_name()}"]
    notes += [f"{t.name}: on {t.device}" for t in targets if t.device not in (None, "cpu")]
    notes += [
        f"{name}: {limits.kernels} kernels on {limits.threads} threads; "
        f"the limits are {limits.bytes_per_s / 1e9:.1f} GB/s and "
        f"{2 * limits.matmul_products_per_s / 1e9:.0f} G operations a second"
        for name, limits in _limits(targets, results).items()
    ]
    for workload, row in results.items():
        table.add_row(workload, WORKLOADS[workload].unit, *map(_cell, row.values()))
        notes += [f"{name}, {workload}: {r.failure}" for name, r in row.items() if r.failure]
    return Group(table, *map(Text, notes))


def _limits(targets: Sequence[Target], results: Measurements) -> dict[str, MachineLimits]:
    """Each local model's machine limits, over all the workloads."""
    return {
        t.name: median_limits([probe for row in results.values() for probe in row[t.name].probes])
        for t in targets
        if t.probe
    }


def _cell(result: Measurement) -> str:
    if (rate := result.median) is None:
        return "failed"
    return f"{rate:,.1f}" + (f" ({rate / result.limit:.0%} of limit)" if result.limit else "")


def as_json(targets: Sequence[Target], results: Measurements) -> dict[str, Any]:
    return {
        "version": __version__,
        "cpu": cpu_name(),
        "devices": {target.name: target.device for target in targets if target.device},
        "limits": {name: asdict(limits) for name, limits in _limits(targets, results).items()},
        "results": {
            workload: {
                name: {"median": r.median, "rates": r.rates, "limit": r.limit, "failure": r.failure}
                for name, r in row.items()
            }
            for workload, row in results.items()
        },
    }
