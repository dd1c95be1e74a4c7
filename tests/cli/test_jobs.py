"""Long jobs: they can be killed, resumed and starved of disk, and a bad row harms no other."""

import csv
import json
import random
import resource
from dataclasses import dataclass
from pathlib import Path

import pytest
from commands import run, run_here, started
from serving import wait_until

from truetoken import TruetokenError

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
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
    assert (list(stored), stored["version"]) == (["version", "settings"], 1)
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
    record.write_text(json.dumps(stored | {"version": 2}))
    refuses("another version")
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
        assert read_lines(output)[0]["logprob"] == llm.score("the", [scored])[0].logprob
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
    assert bodies[2]["data"][0]["logprob"] == llm.score("a", ["b"])[0].logprob
    assert written[3]["error"]["param"] == "top_p"
    assert bodies[-1]["choices"][0]["text"] != bodies[-2]["choices"][0]["text"]
