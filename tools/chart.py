"""Draws docs/benchmarks.svg from `truetoken bench --json` files. Needs matplotlib.

python tools/chart.py results.json [more.json ...]
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

OURS, PEERS = "#d9592c", "#8d939c"


def main(paths: list[str]) -> None:
    rates: dict[str, dict[str, float]] = {}
    for path in paths:
        for workload, row in json.loads(Path(path).read_text())["results"].items():
            measured = {name: result["median"] for name, result in row.items() if result["median"]}
            rates.setdefault(workload, {}).update(measured)
    names = list(dict.fromkeys(name for row in rates.values() for name in row))

    pyplot.rcParams.update({"svg.fonttype": "none", "font.family": "sans-serif", "font.size": 9})
    figure, panels = pyplot.subplots(2, 3, figsize=(9, 4.6), sharey=True, layout="constrained")
    colors = [OURS if name.startswith("truetoken") else PEERS for name in names]
    for panel, (workload, row) in zip(panels.flat, rates.items(), strict=True):
        bars = panel.barh(names, [row.get(name, 0) for name in names], color=colors)
        labels = [
            f"{row[name]:.{int(row[name] < 50)}f}" if name in row else "n/a" for name in names
        ]
        panel.bar_label(bars, labels, padding=3)
        panel.set_title(workload, loc="left", fontweight="bold")
        panel.set(xticks=[], xlim=(0, 1.18 * max(row.values())))
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    target = Path(__file__).parent.parent / "docs" / "benchmarks.svg"
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(sys.argv[1:])
