"""The examples of the library's pages and guides."""

import csv
import json
import shlex
from pathlib import Path

import pytest
from support.commands import run_here
from support.guides import ROOT, blocks, run_examples
from support.serving import MODEL

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """As the test server has, so that the two do not compete for cores."""
    monkeypatch.setattr("truetoken.loading.usable_cores", lambda: 1)


def test_library(server):
    names = run_examples("docs/library.md", server)
    assert names["paris"].is_greedy
    assert names["paris"].logprob > names["rome"].logprob


def test_generating(server):
    assert run_examples("docs/library/generating.md", server)["verdict"].mood in ("happy", "sad")


def test_scoring(server):
    assert run_examples("docs/library/scoring.md", server)["paris"].is_greedy


def test_inspecting(server):
    names = run_examples("docs/library/inspecting.md", server)
    assert names["__stdout__"].startswith(" Paris")
    assert names["states"].shape == (3, 5, 576)


def test_surprisal(server):
    table = run_examples("docs/guides/surprisal.md", server)["table"]
    assert list(table["word"][:7]) == ["The", "keys", "to", "the", "cabinet", "are", "here."]
    assert (table["surprisal"] > 0).all()


@pytest.fixture
def run_commands(server, monkeypatch, tmp_path):
    """Runs a page's shell examples in a scratch folder, on the small model."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def run_commands(page):
        for _, block in blocks(page, server, "sh"):
            for line in block.replace("\\\n", "").splitlines():
                _, *arguments = shlex.split(line)
                has_model = MODEL in arguments or "openai-community/gpt2" in arguments
                run_here(*arguments, *(() if has_model else ("-m", MODEL)))

    return run_commands


def test_classify(server, run_commands):
    names = run_examples("docs/guides/classify.md", server)
    assert [result.label for result in names["results"]] == ["cooking", "politics"]
    run_commands("docs/guides/classify.md")
    rows = list(csv.DictReader(Path("labelled.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == ["sport", "cooking", "politics"]


def test_files(run_commands):
    run_commands("docs/library/files.md")
    assert len(Path("scored.csv").read_text().splitlines()) == 4
    replies = map(json.loads, Path("replies.jsonl").read_text().splitlines())
    assert [reply["response"]["status_code"] for reply in replies] == [200] * 3


def test_quantization(run_commands):
    run_commands("docs/guides/quantization.md")
    assert 0 < json.loads(Path("int8.json").read_text())["kl_mean"] < 0.05
    assert "<svg" in Path("int8.html").read_text()


def test_evaluate(server, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    names = run_examples("docs/guides/evaluate.md", server)
    samples = [x for name in ("report", "served") for x in names[name]["samples"]["questions"]]
    assert len(samples) == 6
    for sample in samples:
        contexts, choices = zip(*sample["arguments"], strict=True)
        data = server.reply("/v1/loglikelihood", context=contexts[0], continuations=choices)["data"]
        assert [(pytest.approx(x["logprob"], abs=1e-9), x["is_greedy"]) for x in data] == [
            tuple(response) for response in sample["filtered_resps"]
        ]
