"""`truetoken compare`, against a float64 computation in transformers."""

import io
import json
import math
import os
import shutil
import subprocess
from contextlib import closing

import numpy as np
import pytest
from support import random_models
from support.commands import run_here
from support.serving import COMMAND, MODEL

from truetoken import LLM, TruetokenError
from truetoken.config import EngineConfig, ServiceConfig
from truetoken.files.lines import open_source
from truetoken.files.whole_text import WholeText
from truetoken.library.session import Session
from truetoken.measure import text_stream
from truetoken.measure.start_token import TextStart
from truetoken.measure.statistics import Histogram
from truetoken.measure.windows import RollingWindows

pytestmark = pytest.mark.slow

TEXT = "<script>é\x1b[0m and\nso on, " * 26


@pytest.fixture
def compare(tmp_path):
    def compare(a, b, *flags):
        (tmp_path / "in.txt").write_text(TEXT)
        files = ("--json", tmp_path / "out.json", "--html", tmp_path / "out.html")
        run_here("compare", a, b, tmp_path / "in.txt", *files, *flags)
        return json.loads((tmp_path / "out.json").read_text()), (tmp_path / "out.html").read_text()

    return compare


def test_a_model_does_not_differ_from_itself(compare, model, llm):
    report, page = compare(model, model, "--window", 50, "--stride", 20)
    assert (report["kl_mean"], report["kl_max"], report["top1_agreement"]) == (0, 0, 1)
    assert (report["perplexity_ratio"], report["largest_differences"]) == (1, [])
    [score] = llm.score("", [TEXT], window=50, stride=20)
    assert report["a"] == report["b"]
    assert report["a"]["perplexity"] == pytest.approx(score.perplexity, rel=1e-6)
    assert report["a"]["bits_per_byte"] == pytest.approx(score.bits_per_byte, rel=1e-6)
    assert "the same distribution at every token" in page


def test_the_figures_are_those_of_transformers(compare, model, llm, tmp_path, capfd):
    other = random_models.build(tmp_path / "other", seed=1, max_position_embeddings=1024)
    report, page = compare(model, other, "--differences", 300)
    ids = [random_models.BOS_ID, *llm.tokenize(TEXT)]
    a, b = (
        random_models.reference_logprobs(random_models.load_reference(x).double(), ids)[:-1]
        for x in (model, other)
    )
    kl = (np.exp(a) * (a - b)).sum(1)
    expected = {
        "kl_mean": kl.mean(),
        "kl_mean_error": kl.std(ddof=1) / math.sqrt(len(kl)),
        "kl_max": kl.max(),
        "top1_agreement": (a.argmax(1) == b.argmax(1)).mean(),
        "perplexity_ratio": math.exp((a - b)[range(len(kl)), ids[1:]].mean()),
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    percentiles = {p: np.percentile(kl, float(p)) for p in report["kl_percentiles"]}
    assert report["kl_percentiles"] == pytest.approx(percentiles, rel=1e-3)
    worst = report["largest_differences"]
    assert [found["kl"] for found in worst] == pytest.approx(sorted(kl)[::-1][:300], rel=1e-4)
    at = worst[0]["position"]
    assert (at, worst[0]["context"]) == (kl.argmax(), llm.detokenize(ids[: at + 1][-16:]))
    assert worst[0]["b"]["top_probability"] == pytest.approx(math.exp(b[at].max()), rel=1e-4)
    assert sum(bar["tokens"] for bar in report["kl_histogram"]) == len(kl) == report["b"]["tokens"]

    printed = capfd.readouterr().out
    assert f"{report['kl_mean']:.4g}" in printed
    assert "\x1b" not in printed
    assert (page.count("<svg"), "&lt;script" in page) == (3, True)
    assert "<script" not in page
    assert "http" not in page


def test_b_can_have_settings_of_its_own(compare, model):
    report, _ = compare(model, model, "--b-quantization", "int8")
    assert 0 < report["kl_mean"] < 0.1
    assert report["b"]["name"] == f"{model} (quantization int8)"
    with pytest.raises(TruetokenError, match=r"--b-dtype: .* not one of"):
        compare(model, model, "--b-dtype", "int3")
    with pytest.raises(TruetokenError, match=r"--stride must be .* 1 to 7"):
        compare(model, model, "--window", 8, "--stride", 8)


def test_other_tokenizers_are_compared_by_bits_per_byte(compare, model, tmp_path, capfd):
    other = shutil.copytree(model, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["so"], tokenizer["model"]["merges"] = len(vocab), [["s", "o"]]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    report, page = compare(model, other)
    assert (report["same_tokenizer"], report["kl_mean"]) == (False, None)
    assert report["a"]["tokens"] - report["b"]["tokens"] == TEXT.count("so")
    with LLM(other, threads=1) as llm:
        assert report["b"]["bits_per_byte"] == pytest.approx(llm.score("", [TEXT])[0].bits_per_byte)
    assert "different tokenizers" in page
    assert "different tokenizers" in capfd.readouterr().out


def test_a_text_has_the_same_tokens_in_pieces(monkeypatch):
    monkeypatch.setattr(text_stream, "_PIECE_CHARS", 37)
    text = "It's 1234,  said\n\n  the cat… 猫 (twice) = x.\n" * 30
    parts = WholeText(open_source("f", io.BytesIO(text.encode("utf-16")), None), None)
    with closing(Session(EngineConfig(model=MODEL, threads=1), ServiceConfig())) as session:
        service, rolling = session.service(), RollingWindows(50, 20)
        stream = text_stream.WindowStream(service, TextStart(0), rolling)
        found = [
            x for piece in (*text_stream.in_pieces(parts), None) for x in stream.windows(piece)
        ]
        assert found == list(rolling.over((0,), tuple(service.tokenizer.encode(text))))
    rows = open_source("f.csv", io.BytesIO(b"id,Text\n1,a\n2,\n3,b\n"), None)
    assert "".join(WholeText(rows, None)) == "a\n\nb"


def test_percentiles_of_few_values_and_of_zeros():
    histogram = Histogram()
    histogram.add(np.array([0, 0, 0, 1e-9, 2.0]))
    found = [histogram.percentile(percent) for percent in (50, 75, 90, 100)]
    assert found == pytest.approx([0, 1e-9, 1.2, 2], rel=1e-3, abs=0)


def test_an_ascii_locale_loses_no_report(model, tmp_path):
    (tmp_path / "in.txt").write_text(TEXT)
    command = [*COMMAND, "compare", model, model, tmp_path / "in.txt", "--b-dtype", "int8"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run(
        [*command, "--json", tmp_path / "out"], env=ascii_only, capture_output=True
    )
    assert (done.returncode, b"\\x" in done.stdout) == (0, True), done.stderr
    assert json.loads((tmp_path / "out").read_bytes())["kl_mean"] > 0
