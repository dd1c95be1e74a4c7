"""A stopped job is finished as it began: on another day, and by a later release."""

import datetime
import json
import math
import os

import pytest
from support.commands import run_here

from truetoken import TruetokenError

pytestmark = pytest.mark.slow

TEXTS = ["'- guarded", "plain", "'=1", "- bare"]
PRINTS_THE_DATE = "{{ strftime_now('%d %m %Y') }}{{ messages[0].content }}"


def stop_after(output, num_lines):
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:num_lines]))


def as_version_1(output):
    """Rewrites a record as 0.2.0 wrote it."""
    path = output.with_name(f".{output.name}.resume")
    settings = json.loads(path.read_text())["settings"]
    settings["the model"] = [f"truetoken-0.2.0-{each}" for each in settings["the model"]]
    later = (
        *("--chat-template-date", "--max-body-size", "--max-prompts", "--max-choices"),
        *("--by", "--start-token", "--temperature", "--window", "--within-word"),
        *("--spans-column", "--entropy", "--correct-spaces", "the output's dialect"),
    )
    settings = {name: value for name, value in settings.items() if name not in later}
    path.write_text(json.dumps({"version": 1, "settings": settings}))
    return path


@pytest.fixture
def old_job(model, llm, tmp_path):
    """A command, its stopped output, and what 0.2.0 would have written in all."""
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("\n".join(["text", *TEXTS]))
    run_here(*(command := ("score", source, "-o", output, "--model", model)))
    as_version_1(output)
    # It had no error column here, and scored an apostrophe that it had not put there itself.
    whole = "text,logprob,token_count,perplexity\n"
    for text, score in zip(TEXTS, llm.score("", TEXTS, start_token="harness"), strict=True):
        cell = f"'{text}" if text[0] == "-" else text
        whole += f"{cell},{score.logprob},{len(score.tokens)},{score.perplexity}\n"
    output.write_text(whole)
    stop_after(output, 3)
    return command, output, whole


def test_a_job_of_0_2_0_is_finished_as_that_release_would_have(old_job):
    command, output, whole = old_job
    with pytest.raises(TruetokenError, match=r"differs .* in the model;"):
        run_here(*command, "--resume", "--dtype", "int8")
    run_here(*command, "--resume")
    assert output.read_text() == whole


def test_a_job_of_0_2_0_is_erased_unasked_only_if_it_is_known_to_be_finished(old_job):
    command, output, whole = old_job
    with pytest.raises(TruetokenError, match="holds 2 of the 4 rows"):
        run_here(*command)
    output.write_text(whole)
    source, texts = command[1], command[1].read_text()
    source.write_text("text\nother")
    with pytest.raises(TruetokenError, match="holds 4 rows of a run that may be unfinished"):
        run_here(*command)
    source.write_text(texts)
    run_here(*command)
    assert output.read_text().partition("\n")[0].endswith(",error")


def test_a_record_does_not_hold_the_release(model, tmp_path, monkeypatch):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("a\nb\n")
    run_here(*(command := ("score", source, "-o", output, "--model", model)))
    whole = output.read_text()
    stop_after(output, 1)
    monkeypatch.setattr("truetoken.loading.__version__", "9.1.0rc1")
    run_here(*command, "--resume")
    assert output.read_text() == whole


@pytest.mark.parametrize("version", [1, 2])
def test_a_job_keeps_the_date_on_which_it_began(model, llm, tmp_path, version):
    def row(**more):
        body = {"messages": [{"role": "user", "content": "!"}], **more}
        return json.dumps({"custom_id": "a", "url": "/tokenize", "body": body}) + "\n"

    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(row() + row() + row(chat_template_date="2001-02-03"))
    command = ("run-batch", "-i", source, "-o", output, model, "--chat-template", PRINTS_THE_DATE)
    run_here(*command, "--chat-template-date", "2020-05-06")
    stop_after(output, 1)
    if version == 1:
        began = datetime.datetime(2020, 5, 6, 23, 59).timestamp()
        os.utime(as_version_1(output), (began, began))
    else:
        with pytest.raises(TruetokenError, match=r"differs .* in --chat-template-date;"):
            run_here(*command, "--resume", "--chat-template-date", "2020-05-07")
    run_here(*command, "--resume")
    replies = [json.loads(line)["response"]["body"] for line in output.read_text().splitlines()]
    prompts = [llm.detokenize(reply["tokens"]) for reply in replies]
    assert prompts == ["06 05 2020!", "06 05 2020!", "03 02 2001!"]


def test_a_job_of_0_2_0_keeps_its_prompt_and_its_way_with_labels(model, llm, tmp_path):
    prompt = "Give each text one of these labels: {labels}.\n\nText: {text}\nLabel:"
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"text": "a"}\n{"text": "a"}\n')
    command = ("classify", source, "-o", output, "--model", model, "--labels", "10,1")
    run_here(*command, "--prompt", prompt, "--no-calibrate")  # the record is then as 0.2.0's was
    as_version_1(output)
    stop_after(output, 1)
    run_here(*command, "--resume")
    scores = llm.score(prompt.format(labels="10, 1", text="a"), [" 10", " 1"])
    long, short = (math.exp(score.logprob) for score in scores)
    resumed = json.loads(output.read_text().splitlines()[1])
    assert resumed["p_10"] == pytest.approx(long / (short + long))
