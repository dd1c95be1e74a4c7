"""What the command reports, never how fast anything is."""

import json
import subprocess

import numpy as np
import pytest
from rich.console import Console
from support.gguf_files import write_llama
from support.random_models import build
from support.serving import COMMAND
from support.tiny_encoders import tiny_encoder

from truetoken.bench.limits import open_probe
from truetoken.bench.report import as_table
from truetoken.bench.run import Measurement
from truetoken.bench.targets import Target
from truetoken.bench.workloads import WORKLOADS
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.config import EngineConfig
from truetoken.kernels.analysis import row_work
from truetoken.kernels.cpu import CpuDevice
from truetoken.kernels.program import Program
from truetoken.kernels.selection import open_kernels
from truetoken.kernels.weights import Weight

pytestmark = pytest.mark.slow


def bench(*arguments):
    return subprocess.run([*COMMAND, "bench", *map(str, arguments)], capture_output=True, text=True)


def test_a_local_model_and_a_url_take_turns(tmp_path, server):
    build(tmp_path / "tiny", "llama", max_position_embeddings=2048)
    file = tmp_path / "results.json"
    done = bench(f"tiny={tmp_path / 'tiny'}", "--runs", 2, "--threads", 1, "--json", file)
    assert done.returncode == 0, done.stderr
    results = {name: row["tiny"] for name, row in json.loads(file.read_text())["results"].items()}
    assert list(results) == [name for name in WORKLOADS if name != "embed"]
    assert all("context" in results.pop(name)["failure"] for name in ("long", "depth"))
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


def test_an_embedder_a_reranker_and_a_classifier_get_passages(tmp_path):
    folders, file = [tiny_encoder(labels, 1024) for labels in (0, 1, 3)], tmp_path / "results.json"
    done = bench(*folders, "--runs", 1, "--threads", 1, "--json", file)
    assert done.returncode == 0, done.stderr
    ((workload, row),) = json.loads(file.read_text())["results"].items()
    assert (workload, [result["failure"] for result in row.values()]) == ("embed", [None] * 3)
    assert all(result["limit"] > 0 for result in row.values())


def test_a_local_model_is_served_with_the_flags_given(tmp_path):
    done = bench(write_llama(tmp_path / "a model.gguf"), "--no-speculation", "--max-model-len", 90)
    assert done.stderr == "error: --max-model-len is 90, but the model's limit is 64\n"


def probe(model, **settings):
    config = EngineConfig(model=str(model), threads=1, weight_packing=False, **settings)
    return open_probe(open_checkpoint(config.model, None, None), config)


def test_a_models_work_is_counted_from_its_shapes(server):
    counts = probe(server.model).counts
    assert counts.products_per_token == 30 * 576 * (960 + 576 + 3 * 1536)
    assert counts.products_per_key == 30 * 2 * 576
    assert counts.weight_bytes == 2 * (counts.products_per_token + 49152 * 576)


def test_a_step_reads_the_experts_that_its_rows_choose(tmp_path):
    counts = probe(build(tmp_path, "qwen3_moe")).counts  # 3 of 7 experts
    assert counts.expert_bytes * 7 == counts.all_expert_bytes * 3
    shared = counts.weight_bytes - counts.expert_bytes
    for rows, share in ((1, 3 / 7), (2, 1 - (4 / 7) ** 2), (100, 1)):
        expected = shared + share * counts.all_expert_bytes
        assert counts.step_weight_bytes(rows) == pytest.approx(expected)


def test_a_window_bounds_the_work_of_attention(tmp_path):
    limits = probe(build(tmp_path, "mistral", sliding_window=16)).measure()
    assert limits.reading_s(1, after=5) < limits.reading_s(1, after=15)
    assert limits.reading_s(1, after=15) == limits.reading_s(1, after=200)


def test_the_peak_is_that_of_the_instructions_that_the_weights_take():
    """Under bfloat16 quantised weights meet floats, and under int8 unquantised ones meet int16."""
    q8_0 = Weight("Q8_0", np.zeros((8, 34), np.uint8))
    floats = np.zeros((8, 32), np.float32)

    def kinds(parts, arithmetic):
        program = Program(CpuDevice(open_kernels(1)), arithmetic)
        x, out = program.buffer(32), program.buffer(8 * len(parts))
        program.decoder.matmul(out, x, program.matrix(*parts))
        return row_work(program).products

    assert kinds([q8_0], "bfloat16") == kinds([floats], "float32")
    assert list(kinds([q8_0, floats], "int8").values()) == [8 * 32, 8 * 32]


def test_a_crowded_table_keeps_the_workloads_names(capsys):
    targets = [Target(f"some server {number}", "") for number in range(7)]
    row = {target.name: Measurement([123.4]) for target in targets}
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
