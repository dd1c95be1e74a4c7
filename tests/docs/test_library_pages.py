"""The examples of the library's page, the commands' page and the guides."""

import csv
import json
import shlex
from pathlib import Path

import pytest
from support.commands import run_here
from support.gpus import using_gpu
from support.guides import ROOT, blocks, run_examples
from support.serving import MODEL, start_server

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def scratch_folder(monkeypatch, tmp_path):
    """With one thread, as the test server has, so that the two do not compete for cores."""
    monkeypatch.setattr("truetoken.loading.usable_cores", lambda: 1)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


def run_commands(page, server):
    """Runs a page's shell examples, on the small model."""
    for _, block in blocks(page, server, "sh"):
        for line in block.replace("\\\n", "").splitlines():
            _, *arguments = shlex.split(line)
            has_model = MODEL in arguments or "openai-community/gpt2" in arguments
            run_here(*arguments, *(() if has_model else ("-m", MODEL)))


def table(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def test_library(server):
    names = run_examples("docs/library.md", server)
    assert names["paris"].logprob > names["rome"].logprob
    assert [len(story.tokens) for story in names["stories"]] == [4, 6]
    assert names["verdict"].mood in ("happy", "sad")
    assert (names["top"].ids.shape, names["states"].shape) == ((5, 20), (3, 5, 576))
    assert max(names["totals"]) < 0


def test_commands(server):
    run_commands("docs/commands.md", server)
    replies = map(json.loads, Path("replies.jsonl").read_text().splitlines())
    assert [reply["response"]["status_code"] for reply in replies] == [200] * 3


def test_scoring(server):
    names = run_examples("docs/guides/scoring.md", server)
    assert names["paris"].is_greedy
    assert list(names["table"]["word"]) == ["the boats", "."]
    assert " blue" in [token.text for token in names["fillers"]]
    run_commands("docs/guides/scoring.md", server)
    assert len(table("scored.csv")) == 3
    assert [row["word"] for row in table("words.csv")[:2]] == ["The", "café"]


def test_images():
    one_tile = "--mm-processor-kwargs", '{"do_image_splitting": false}'
    with start_server("HuggingFaceTB/SmolVLM-256M-Instruct", *one_tile) as server:
        names = run_examples("docs/guides/images.md", server)
    assert "red" in names["__stdout__"].lower()
    assert "red" in names["reply"].choices[0].message.content.lower()
    assert names["red"].logprob > names["blue"].logprob


def test_classify(server):
    names = run_examples("docs/guides/classify.md", server)
    assert [result.label for result in names["results"]] == ["cooking", "politics"]
    assert names["colour"].label == "red"
    run_commands("docs/guides/classify.md", server)
    assert [row["label"] for row in table("labelled.csv")] == ["sport", "cooking", "politics"]


def test_compare(server):
    assert 0 < run_examples("docs/guides/compare-and-audit.md", server)["comparison"].kl_mean < 0.05
    run_commands("docs/guides/compare-and-audit.md", server)
    assert 0 < json.loads(Path("int8.json").read_text())["kl_mean"] < 0.05
    assert "<svg" in Path("int8.html").read_text()


def test_evaluate(server, monkeypatch, tmp_path):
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


def test_gpus(server):
    with using_gpu():
        assert run_examples("docs/gpus.md", server)["gpu"].fingerprint
