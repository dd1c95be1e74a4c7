"""The examples of the library's page and of the scoring guides."""

import pytest
from guides import ROOT, run_examples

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


def test_classify(server):
    names = run_examples("docs/guides/classify.md", server)
    assert [line.split()[0] for line in names["__stdout__"].splitlines()] == ["cooking", "politics"]
    assert names["served"] == names["probabilities"]([s.logprob for s in names["results"][0]])


def test_evaluate(server, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    samples = run_examples("docs/guides/evaluate.md", server)["report"]["samples"]["questions"]
    assert len(samples) == 3
    for sample in samples:
        contexts, choices = zip(*sample["arguments"], strict=True)
        data = server.reply("/v1/loglikelihood", context=contexts[0], continuations=choices)["data"]
        assert [(pytest.approx(x["logprob"], abs=1e-9), x["is_greedy"]) for x in data] == [
            tuple(response) for response in sample["filtered_resps"]
        ]
