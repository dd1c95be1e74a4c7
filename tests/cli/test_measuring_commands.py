"""`score --by`, the counts of `classify`, and the dialect of an output."""

import csv
import inspect
import json
from dataclasses import fields

import pytest
from support.commands import run_here
from support.tiny_model import tiny_model

from truetoken import LLM, TruetokenError
from truetoken.cli import commands
from truetoken.cli.parser import CommandParser
from truetoken.config import ClusterConfig, EngineConfig, ServiceConfig

TEXTS = ["Où est le chat?", "=1 -2", "x"]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model(), threads=1) as loaded:
        yield loaded


@pytest.fixture
def job(tmp_path):
    """Runs a command on a file with this content, and returns the output's path."""

    def job(command, content, *flags, suffix=".jsonl"):
        source, output = tmp_path / "in.csv", tmp_path / f"out{suffix}"
        source.write_text(content)
        run_here(command, source, "-o", output, "-m", tiny_model(), *flags)
        return output

    return job


def rows_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("by", ["word", "token"])
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ((), {}),
        (("--entropy", "--temperature", 2), {"entropy": True, "temperature": 2}),
        (("--window", 8, "--stride", 3), {"window": 8, "stride": 3}),
        (("--start-token", r"\n"), {"start_token": "\n"}),
    ],
)
def test_each_word_or_token_has_the_library_s_row(job, llm, by, flags, options):
    content = "id,text\n" + "".join(
        f"{name},{text}\n" for name, text in zip("abc", TEXTS, strict=True)
    )
    assert rows_in(job("score", content, "--by", by, *flags)) == [
        {"token_id" if name == "id" else name: value for name, value in item.items()}
        | {"row": number, "id": "abc"[number - 1], "start_token": result.start_token}
        for number, result in enumerate(llm.score_words(TEXTS, **options), 1)
        for item in result.to_rows(by)
    ]


def test_words_follow_a_context_and_may_be_the_row_s_spans(job, llm):
    content = 'q,text,parts\nWho?,The old man,"[""The old"", [8, 11]]"\nWho?,a b,\nWho?,c,"[""d""]"'
    flags = ("--context-column", "q", "--separator", " ", "--spans-column", "parts")
    *rows, failed = rows_in(job("score", content, "--by", "word", *flags))
    spans = [(row["word"], row["start"], row["end"]) for row in rows]
    assert spans == [("The old", 0, 7), ("man", 8, 11), ("a", 0, 1), ("b", 2, 3)]
    expected = llm.score_words(" The old man", context="Who?", spans=["The old", "man"])
    assert [row["surprisal"] for row in rows[:2]] == [word.surprisal for word in expected]
    assert (failed["row"], failed["word"]) == (3, None)
    assert "spans[0] must be a piece of the text" in failed["error"]


def test_a_separator_takes_the_place_of_the_cells_own_spaces(job, llm):
    flags = ("--context-column", "q", "--separator", " ")
    rows = rows_in(job("score", 'q,text\na,b\n"a ",b\na," b"\n', *flags))
    assert [row["logprob"] for row in rows] == [llm.score("a", [" b"])[0].logprob] * 3


def test_a_text_whose_only_token_is_unscored_has_no_logprob(job):
    [row] = rows_in(job("score", "text\na\n", "--start-token", "none"))
    assert (row["logprob"], row["token_count"], row["unscored"]) == (None, 0, "a")


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_a_job_by_word_resumes_from_any_byte(job, suffix):
    content = "text\n" + "a b c\n" * 11 + '""\nd e\n'
    output = job("score", content, "--by", "word", suffix=suffix)
    whole = output.read_bytes()
    for size in (*range(0, len(whole), len(whole) // 13), len(whole)):
        output.write_bytes(whole[:size])
        job("score", content, "--by", "word", "--resume", suffix=suffix)
        assert output.read_bytes() == whole
    output.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(TruetokenError, match="add --resume"):
        job("score", content, "--by", "word", suffix=suffix)
    with pytest.raises(TruetokenError, match=r"differs .* in --by;"):
        job("score", content, "--by", "token", "--resume", suffix=suffix)


def test_classify_ends_with_the_counts_of_the_whole_output(job, llm, capsys):
    texts, labels = [f"{count} " * count for count in range(1, 20)], ["x", "y, z"]
    content = "id,text\n0,\n" + "".join(f"1,{text}\n" for text in texts)
    flags = ("--label", labels[0], "--label", labels[1])
    output = job("classify", content, *flags, suffix=".csv")
    output.write_bytes(output.read_bytes()[:500])
    capsys.readouterr()
    job("classify", content, *flags, "--resume", suffix=".csv")
    chosen = [result.label for result in llm.classify(map(str.strip, texts), labels)]
    counts = [(label, chosen.count(label)) for label in labels] + [("(no label)", 1)]
    lines = [line.rsplit(None, 2) for line in capsys.readouterr().err.splitlines()[-3:]]
    assert lines == [[label, str(count), f"{count / 20:.1%}"] for label, count in counts]


@pytest.mark.parametrize(
    ("content", "flags", "delimiter", "mark"),
    [
        ("text;price\na;1,5\n", (), ";", ","),
        ("text;price\na;1.5\n", (), ";", "."),
        ("text;price\na;1,5\n", ("--output-format", "csv"), ",", "."),
        ("text,price\na,1.5\n", (), ",", "."),
    ],
)
def test_a_table_comes_back_in_its_own_dialect(job, llm, content, flags, delimiter, mark):
    lines = job("score", content, *flags, suffix=".csv").read_text().splitlines()
    [row] = csv.DictReader(lines, delimiter=delimiter)
    assert row["price"] == content[-4:-1]
    assert row["logprob"] == str(llm.score("", ["a"])[0].logprob).replace(".", mark)


def test_a_missing_column_is_reported_with_the_header_and_not_the_title(job):
    with pytest.raises(TruetokenError, match=r"no column .*id.*review") as caught:
        job("score", "Survey of 2026\n\nid,review\n1,a\n2,b\n")
    assert "Survey" not in str(caught.value)


def test_compare_tidies_a_text_as_score_does(tmp_path, capsys):
    def perplexity(text, *flags):
        (tmp_path / "in.txt").write_text(text)
        run_here("compare", tiny_model(), tiny_model(), tmp_path / "in.txt", "--json", "-", *flags)
        return json.loads(capsys.readouterr().out)["a"]["perplexity"]

    typed = "cafe\u0301\u00a0noir"
    assert perplexity("café noir") == perplexity(typed) != perplexity(typed, "--verbatim")


@pytest.mark.parametrize("name", ["score", "classify", "compare", "chat"])
def test_the_library_takes_each_setting_that_a_command_offers(name):
    settings = {f for kind in (EngineConfig, ServiceConfig, ClusterConfig) for f in fields(kind)}
    offered = CommandParser(name, commands.command_named(name)).settings
    names = {each.field.name for each in offered if each.field in settings}
    # A job paces itself, so its queue refuses nothing, whatever the limit. `chat` passes its seed
    # with each call.
    assert names - inspect.signature(LLM).parameters.keys() <= {"max_queued_seqs", "seed"}
