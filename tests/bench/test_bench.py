"""What the command reports, never how fast anything is."""

import json
import subprocess

import pytest
from random_models import build
from rich.console import Console
from serving import COMMAND

from truetoken.bench.limits import measure_limits
from truetoken.bench.report import as_table
from truetoken.bench.run import Result
from truetoken.bench.targets import Target
from truetoken.bench.workloads import WORKLOADS
from truetoken.config import EngineConfig

pytestmark = pytest.mark.slow


def bench(*arguments):
    return subprocess.run([*COMMAND, "bench", *map(str, arguments)], capture_output=True, text=True)


def test_a_local_model_and_a_url_take_turns(tmp_path, server):
    build(tmp_path / "tiny", "llama", vocab_size=30000, max_position_embeddings=2048)
    file = tmp_path / "results.json"
    done = bench(f"tiny={tmp_path / 'tiny'}", "--runs", 2, "--threads", 1, "--json", file)
    assert done.returncode == 0, done.stderr
    results = {name: row["tiny"] for name, row in json.loads(file.read_text())["results"].items()}
    assert list(results) == list(WORKLOADS)
    assert "context" in results.pop("long")["failure"]
    for result in results.values():
        assert len(result["rates"]) == 2
        assert result["median"] == pytest.approx(sum(result["rates"]) / 2)
        assert result["limit"] > 0
    assert "of limit" in done.stdout

    done = bench(
        f"a={server.url}/v1", f"b={server.url}", "--only", "decode", "--runs", 1, "--json", file
    )
    row = json.loads(file.read_text())["results"]["decode"]
    assert {name: (len(r["rates"]), r["limit"]) for name, r in row.items()} == {
        "a": (1, None),
        "b": (1, None),
    }


def test_a_models_work_is_counted_from_its_shapes(server):
    limits = measure_limits(EngineConfig(model=server.model, threads=1, weight_packing=False))
    assert limits.products_per_token == 30 * 576 * (960 + 576 + 3 * 1536)
    assert limits.products_per_key == 30 * 2 * 576
    assert limits.weight_bytes == 2 * (limits.products_per_token + 49152 * 576)


def test_a_crowded_table_keeps_the_workloads_names(capsys):
    targets = [Target(f"some server {number}", "") for number in range(7)]
    row = {target.name: Result([123.4]) for target in targets}
    Console(width=80).print(as_table(targets, dict.fromkeys(WORKLOADS, row)))
    shown = capsys.readouterr().out
    assert [name for name in WORKLOADS if name not in shown] == []
    assert shown.count("123.4") == len(targets) * len(WORKLOADS)


def test_mistakes_get_one_line(server):
    done = bench(f"{server.url}/nowhere")
    assert (done.returncode, done.stderr.strip().count("\n")) == (1, 0)
    assert "cannot benchmark" in done.stderr
    assert "no workload is called fast" in bench(server.url, "--only", "fast").stderr
    assert "cannot change a server" in bench(server.url, "--threads", 2).stderr
