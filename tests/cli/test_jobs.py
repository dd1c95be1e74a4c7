"""Long jobs: they can be killed, resumed and starved of disk, and a bad row harms no other."""

import csv
import json
import os
import random
import resource
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet
import pytest
from support.commands import run, run_here, started
from support.serving import wait_until
from support.tiny_encoders import tiny_encoder

from truetoken import TruetokenError
from truetoken.progress import Progress

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RECORD_KEYS = ["version", "settings", "num_rows", "date"]
TEXTS = [f'{i} "é",\nx' + "y" * (i % 40) for i in range(700)]


def request(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def write_lines(path, rows):
    path.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in rows))
    return path


def read_lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


@dataclass
class Case:
    name: str
    source: Path
    flags: tuple
    suffix: str
    unbroken: bytes = b""

    def arguments(self, output, *more):
        return [self.name, *self.flags, self.source, "-o", output, *more]

    def results(self, data):
        """A reply's id and time, and what the cache happened to hold, are no results."""
        if self.name != "run-batch":
            return data
        rows = list(map(json.loads, data.splitlines()))
        for body in (row["response"]["body"] for row in rows):
            del body["id"], body["created"], body["usage"]["prompt_tokens_details"]
        return rows


@pytest.fixture(scope="module", params=["score", "classify", "run-batch"])
def case(request, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    case = make_case(request.param, folder / "in.jsonl")
    run_here(*case.arguments(folder / f"out{case.suffix}", "--model", model))
    case.unbroken = (folder / f"out{case.suffix}").read_bytes()
    return case


def make_case(name, source):
    if name == "run-batch":  # sampled, and with no seed
        rows = [request(str(i), COMPLETIONS, prompt="a", max_tokens=4) for i in range(320)]
        return Case(name, write_lines(source, rows), ("-i",), ".jsonl")
    write_lines(source, [{"text": text} for text in TEXTS])
    if name == "score":
        return Case(name, source, (), ".csv")
    return Case(name, source, ("--labels", "a,b", "--prompt", "{text}:"), ".jsonl")


def test_a_killed_run_ends_with_the_unbroken_results(case, model, tmp_path):
    output = tmp_path / f"out{case.suffix}"
    size = random.Random(case.name).randrange(len(case.unbroken) // 4)
    with started(model, *case.arguments(output, "--resume")):
        wait_until(lambda: output.exists() and output.stat().st_size > size)
    run_here(*case.arguments(output, "--resume", "--model", model))
    assert case.results(output.read_bytes()) == case.results(case.unbroken)

    # A kill may fall inside any write, or after the last.
    whole = output.read_bytes()
    for cut in (len(whole) - 1, whole.rindex(b"\n", 0, -1) + 1, len(whole) - 300, len(whole)):
        output.write_bytes(whole[:cut])
        run_here(*case.arguments(output, "--resume", "--model", model))
        assert case.results(output.read_bytes()) == case.results(case.unbroken)


def test_a_full_disk_is_named_and_loses_no_row(case, model, tmp_path):
    output, room = tmp_path / f"out{case.suffix}", len(case.unbroken) * 9 // 10

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    said = run(model, *case.arguments(output), status=1, preexec_fn=limit).stderr
    assert f"cannot write {output}: file too large; the finished rows are kept" in said
    kept = output.read_bytes()
    assert room - 1000 < len(kept) <= room
    assert kept.endswith(b"\n")
    run_here(*case.arguments(output, "--resume", "--model", model))
    assert output.read_bytes().startswith(kept)
    assert case.results(output.read_bytes()) == case.results(case.unbroken)


def test_another_run_is_not_resumed(model, tmp_path):
    source, output = write_lines(tmp_path / "in.txt", "abc"), tmp_path / "out.jsonl"
    record = tmp_path / ".out.jsonl.resume"

    def refuses(words, *flags):
        before = output.read_bytes()
        with pytest.raises(TruetokenError, match=words):
            run_here("score", source, "-o", output, "--resume", "--model", model, *flags)
        assert output.read_bytes() == before

    run_here("score", source, "-o", output, "--model", model)
    stored, whole = json.loads(record.read_text()), output.read_text()
    assert (list(stored), stored["version"]) == (RECORD_KEYS, 2)
    assert stored["settings"]["its input"] == (
        "880553fca8fcea94e325ee2cfb48e5a985cc797f39a14cc6d3cedecfeb2ae4d2"  # SHA-256
    )
    refuses("differs .* in --verbatim;", "--verbatim")
    refuses("differs .* in the model;", "--quantization", "int8")
    refuses("differs .* in --max-model-len;", "--max-model-len", "32")
    output.write_text(whole.split("\n", 1)[1])
    refuses("its row 1 is not the one")
    output.write_text(whole)
    write_lines(source, "abd")
    refuses("differs .* in its input;")
    record.write_text(json.dumps(stored | {"version": 3}))
    refuses("a later version")
    record.unlink()
    refuses("is lost")
    with pytest.raises(TruetokenError, match="--resume needs a file"):
        run_here("score", source, "--resume")


def test_score_gives_a_bad_row_its_error_and_goes_on(model, llm, tmp_path, caplog):
    source = write_lines(tmp_path / "in.csv", ["id,text", "1,a", "2,b,c", "3,d"])
    run_here("score", source, "-o", tmp_path / "out.csv", "--model", model)
    first, bad, last = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [float(row["logprob"]) for row in (first, last)] == [
        score.logprob for score in llm.score("", ["a", "d"])
    ]
    assert (bad["logprob"], bad["error"][:7], last["error"]) == ("", "3 cells", "")
    assert "in.csv, line 3: 3 cells" in caplog.text


def test_score_warns_of_cells_that_touch_and_takes_a_separator(model, llm, tmp_path, caplog):
    source, output = write_lines(tmp_path / "in.csv", ["q,text", "the,key"]), tmp_path / "o.jsonl"
    for flags, scored in [
        (["--separator", " "], " key"),
        (["--separator", r"\n"], "\nkey"),
        ([], "key"),
    ]:
        assert not caplog.text
        run_here("score", source, "-o", output, "--context-column", "q", "--model", model, *flags)
        assert (
            read_lines(output)[0]["logprob"] == llm.score(llm.tokenize("the"), [scored])[0].logprob
        )
    assert "line 2: context and text were joined with no space" in caplog.text


def test_classify_adds_the_library_s_labels(model, llm, tmp_path):
    rows = [{"text": "ab", "label": "x"}, {"text": "c" * 99}, {"text": ""}, {"text": "d"}]
    source, output = write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    prompt = write_lines(tmp_path / "prompt.txt", ["{labels}", "{text}?"])
    flags = ("--labels", "x, yy", "--label", "z,z", "--prompt-file", prompt, "--chat")
    flags += ("--calibrate", "--normalize", "tokens", "--max-model-len", 64)
    run_here("classify", source, "-o", output, "--model", model, *flags)
    first, long, empty, last = read_lines(output)
    chat = [{"role": "user", "content": "{labels}\n{text}?"}]
    labels, options = ["x", "yy", "z,z"], {"calibrate": True, "normalize": "tokens"}
    for row in (first, last):
        result = llm.classify(row["text"], labels, prompt=chat, **options)
        assert {label: row[f"p_{label}"] for label in labels} == result.probabilities
        assert (row["label_2"], row["probability"]) == (result.label, row[f"p_{result.label}"])
    assert (first["label"], long["label_2"], empty["label_2"]) == ("x", None, None)
    assert "maximum context length is 64" in long["error"]


def test_run_batch_answers_each_route_and_each_bad_row(model, llm, tmp_path):
    hi, options = [{"role": "user", "content": "Hi"}], {"seed": 1, "max_tokens": 5}
    rows = [
        request("chat", CHAT, messages=hi, **options),
        '{"custom_id": "cut", "body": {',
        request("score", "/v1/loglikelihood", context="a", continuations=["b"]),
        request("range", COMPLETIONS, prompt="a", top_p=7),
        request("stream", COMPLETIONS, prompt="a", stream=True),
        request("route", "/v1/nothing"),
        request("host", "http://localhost/v1/completions", prompt="a"),
        request("model", COMPLETIONS, prompt="a", model="other"),
        *(request(name, COMPLETIONS, prompt="a", max_tokens=20) for name in "xy"),
    ]
    output = tmp_path / "out.jsonl"
    run_here("run-batch", "-i", write_lines(tmp_path / "in", rows), "-o", output, "--model", model)
    written = read_lines(output)
    assert [(row["custom_id"], row["response"]["status_code"]) for row in written] == [
        *[("chat", 200), (None, 400), ("score", 200), ("range", 400), ("stream", 400)],
        *[("route", 404), ("host", 400), ("model", 404), ("x", 200), ("y", 200)],
    ]
    bodies = [row["response"]["body"] for row in written]
    assert [body is None for body in bodies] == [bool(row["error"]) for row in written]
    assert bodies[0]["choices"][0]["message"]["content"] == llm.chat(hi, **options).text
    assert bodies[2]["data"][0]["logprob"] == llm.score(llm.tokenize("a"), ["b"])[0].logprob
    assert written[3]["error"]["param"] == "top_p"
    assert bodies[-1]["choices"][0]["text"] != bodies[-2]["choices"][0]["text"]


def test_an_unfinished_run_is_erased_only_if_that_is_asked_for(case, model, tmp_path):
    output = tmp_path / f"out{case.suffix}"
    run_here(*case.arguments(output, "--model", model))
    run_here(*case.arguments(output, "--model", model))  # a finished one is replaced
    output.write_bytes(kept := case.unbroken[: len(case.unbroken) // 2])
    with pytest.raises(
        TruetokenError, match=r"holds \d+ of the \d+ rows .* --resume .* --overwrite"
    ):
        run_here(*case.arguments(output, "--model", tmp_path / "not even loaded"))
    assert output.read_bytes() == kept
    run_here(*case.arguments(output, "--overwrite", "--model", model))
    assert case.results(output.read_bytes()) == case.results(case.unbroken)


def replace_file(path):
    write_lines(other := path.with_name("other"), ["text", "new"])
    other.replace(path)


def edit_in_place(path):
    with path.open("r+b") as file:
        file.seek(-3, 2)
        file.write(b"zz")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("in.csv", lambda path: os.truncate(path, 20_000), "in.csv was changed during the run"),
        ("in.csv", edit_in_place, "in.csv was changed during the run"),
        ("in.csv", replace_file, "in.csv was changed during the run"),
        ("out.csv", Path.unlink, "out.csv was deleted or moved during the run"),
        ("out.csv", replace_file, "another program changed .*out.csv"),
        ("out.csv", lambda path: os.truncate(path, 10), "another program changed .*out.csv"),
        ("in.csv", Path.touch, None),
    ],
)
def test_a_file_that_changes_under_a_job_ends_it(model, tmp_path, monkeypatch, name, change, words):
    texts = [f"{number:04} {'x' * 25}" for number in range(1000)]
    source, output = write_lines(tmp_path / "in.csv", ["text", *texts]), tmp_path / "out.csv"
    advance = Progress.advance

    def advance_and_change(progress, count):
        advance(progress, count)
        if progress.done == 3:
            change(tmp_path / name)

    monkeypatch.setattr(Progress, "advance", advance_and_change)
    with pytest.raises(TruetokenError, match=words) if words else nullcontext():
        run_here("score", source, "-o", output, "--model", model)
    if name == "in.csv":
        written = [row["text"] for row in csv.DictReader(output.read_text().splitlines())]
        assert written == texts[: len(written) if words else None]


@pytest.mark.parametrize("flags", [(), ("--verbatim",)])
@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_a_text_keeps_its_score_through_our_own_table(model, tmp_path, suffix, flags):
    texts = ["- app crashes", "'- quoted", "''=1", "'tis", "=A1", "@all", "-5", "'-5"]
    source = write_lines(tmp_path / "in.jsonl", [{"text": text, "=note": text} for text in texts])
    table, again = tmp_path / f"scored{suffix}", tmp_path / "again.jsonl"
    run_here("score", source, "-o", table, "--model", model, *flags)
    header, first, *_ = table.read_text().replace("\t", ",").splitlines()
    assert header == "text,'=note,logprob,token_count,perplexity,start_token,error"
    assert first.startswith("'- app crashes,'- app crashes,")
    run_here("score", table, "-o", again, "--model", model, *flags)
    rows = read_lines(again)
    assert [row["text"] for row in rows] == [row["=note"] for row in rows] == texts
    assert [float(row["logprob"]) for row in rows] == [row["logprob_2"] for row in rows]


def test_a_parquet_cell_that_is_not_text_is_its_rows_error(model, llm, tmp_path):
    cells = ["café".encode(), "café".encode("latin-1")]
    pyarrow.parquet.write_table(pyarrow.table({"text": cells}), source := tmp_path / "in.parquet")
    run_here("score", source, "-o", tmp_path / "out.jsonl", "--model", model)
    good, bad = read_lines(tmp_path / "out.jsonl")
    assert good["logprob"] == llm.score("", ["café"])[0].logprob
    assert (bad["logprob"], "non-UTF-8 bytes" in bad["error"]) == (None, True)


def test_a_model_that_cannot_score_leaves_an_earlier_output_alone(model, tmp_path):
    source, output = write_lines(tmp_path / "in.jsonl", [{"text": "a"}]), tmp_path / "out.jsonl"
    run_here("score", source, model, "-o", output)
    before = output.read_bytes()
    with pytest.raises(TruetokenError, match="cannot generate text or give logprobs"):
        run_here("score", source, tiny_encoder(0), "-o", output)
    assert output.read_bytes() == before
