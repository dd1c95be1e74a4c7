"""`truetoken score` and `truetoken chat` as real processes, on a tiny model."""

import csv
import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import time
from contextlib import contextmanager
from math import fsum
from types import SimpleNamespace

import pytest
from support.commands import run, run_here, started
from support.guides import ROOT
from support.serving import COMMAND, start_server

from truetoken import TruetokenError
from truetoken.cli.chat.conversation import Conversation, Piece

pytestmark = pytest.mark.slow

GREEDY = ("--temperature", "0", "--max-tokens", "12")


@contextmanager
def terminal():
    ours, theirs = pty.openpty()
    try:
        yield ours, theirs
    finally:
        os.close(ours)
        os.close(theirs)


def read_until(descriptor, wanted):
    seen, deadline = b"", time.monotonic() + 120
    while wanted not in seen:
        assert time.monotonic() < deadline, seen
        if select.select([descriptor], [], [], 1)[0]:
            seen += os.read(descriptor, 65536)
    return seen


def test_score_adds_the_library_s_numbers_to_each_row(model, llm):
    path = ROOT / "examples/sentences.csv"
    given = list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"))))
    scores = llm.score("", [row["text"] for row in given])
    assert list(csv.DictReader(io.StringIO(run(model, "score", path).stdout))) == [
        row
        | {
            "logprob": str(score.logprob),
            "token_count": str(len(score.tokens)),
            "perplexity": str(score.perplexity),
            "start_token": "<s>",
            "error": "",
        }
        for row, score in zip(given, scores, strict=True)
    ]


def test_score_reads_a_pipe_with_contexts_empty_texts_and_long_ones(model, llm):
    rows = [{"q": "ab ", "text": "c", "n": [1]}, {"q": "a", "text": None}]
    rows.append({"q": "", "text": "abcdefghij"})
    flags = ("--context-column", "q", "--max-model-len", "8")
    done = run(model, "score", "-", *flags, stdin="\n".join(map(json.dumps, rows)))
    first, empty, long = map(json.loads, done.stdout.splitlines())
    assert (first["n"], first["logprob"]) == ([1], llm.score("ab", [" c"])[0].logprob)
    assert empty == rows[1] | {"logprob": None, "token_count": 0, "perplexity": None}
    tokens = (
        llm.score("", ["abcdefg"])[0].tokens + llm.score(llm.tokenize("cdefg"), ["hij"])[0].tokens
    )
    assert (long["logprob"], long["token_count"]) == (fsum(t.logprob for t in tokens), 10)
    assert "line 2: the text is empty" in done.stderr
    assert "line 3: rows longer than" in done.stderr


def test_score_harms_no_file_when_it_fails(model, tmp_path):
    path, link, earlier = tmp_path / "in.csv", tmp_path / "link.csv", tmp_path / "out.csv"
    path.write_text('id,text\n1,a\n2,"b\n')
    link.symlink_to(path)
    earlier.write_text("earlier")
    for output, words in [(link, "is the input"), (earlier, "line 3")]:
        with pytest.raises(TruetokenError, match=words):
            run_here("score", path, "-o", output, "-m", model)
    assert (path.read_text(), earlier.read_text()) == ('id,text\n1,a\n2,"b\n', "earlier")


def test_score_shows_progress_and_keeps_its_rows_at_ctrl_c(model, tmp_path):
    path, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    texts = [f"{i} " + "x" * 200 for i in range(30_000)]
    path.write_text("\n".join(texts))
    with (
        terminal() as (ours, theirs),
        started(model, "score", path, "-o", output, stderr=theirs) as process,
    ):
        read_until(ours, b"/30000")
        while not output.stat().st_size:
            read_until(ours, b"/30000")
        process.send_signal(signal.SIGINT)
        said = read_until(ours, b"were written")
        assert process.wait(60) == 130
    kept = [json.loads(line)["text"] for line in output.read_text().splitlines()]
    assert 0 < len(kept) < len(texts)
    assert kept == texts[: len(kept)]
    assert f"Interrupted: {len(kept):,} of 30,000 rows".encode() in said


def test_chat_keeps_undoes_and_clears_the_history(model, llm):
    def reply(*turns):
        roles = ["system", *["user", "assistant"] * 2]
        messages = [{"role": r, "content": c} for r, c in zip(roles, ("Be", *turns), strict=False)]
        return llm.chat(messages, temperature=0, max_tokens=12).text

    typed = 'a\nb\n/undo\n"""\nc\nd\n"""\n/clear\n/set x 1\n//b\n/exit\nunread\n'
    done = run(model, "chat", "--system", "Be", *GREEDY, stdin=typed)
    first = reply("a")
    replies = [first, reply("a", first, "b"), reply("a", first, "c\nd"), reply("/b")]
    assert "Unknown command: /set x 1" in done.stderr
    assert done.stdout == "".join(printed(text) + "\n" for text in replies)


def test_chat_takes_one_prompt_with_any_piped_text(model, llm):
    def reply(text):
        return printed(llm.chat(text, temperature=0, max_tokens=12).text) + "\n"

    done = run(model, "chat", "/exit", *GREEDY)
    assert done.stdout == reply("/exit")
    assert re.search(r"\(12 tokens, ([\d.]+ tokens/s, )?the first after [\d.]+ s\)", done.stderr)
    assert run(model, "chat", "Sum up:", *GREEDY, stdin="a\nb\n").stdout == reply("Sum up:\n\na\nb")
    done = run(model, "chat", "-", "--no-speed", *GREEDY, stdin="\ufeffa\r\nb")
    assert (done.stdout, "tokens/s" in done.stderr) == (reply("a\nb"), False)
    assert "the prompt is empty" in run(model, "chat", "-", status=2).stderr


def test_chat_with_a_running_server(model):
    def ask(*arguments, stdin="", status=0):
        command = [*COMMAND, "chat", *GREEDY, *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
        assert done.returncode == status, done.stderr
        return done

    typed, small = "one\ntwo\nthree\n", ("--max-model-len", "64")
    with start_server(model, *small, "--served-model-name", "mine", "--api-key", "k") as server:
        there = "--url", server.url.removeprefix("http://"), "--api-key", "k"
        done = ask(*there, stdin=typed)
        assert done.stdout == run(model, "chat", *small, *GREEDY, stdin=typed).stdout
        assert "The oldest turns were left out" in done.stderr
        assert done.stderr.count("(12 tokens") == 3
        assert done.stdout.startswith(ask("mine", "one", *there).stdout)
        assert "Ask for 'mine'" in ask("mien", *there, status=1).stderr
        assert "--api-key" in ask(*there[:2], "-p", "one", status=1).stderr
        assert "--dtype is for a model" in ask(*there, "--dtype", "int8", status=2).stderr
    assert "cannot talk to" in ask(*there, status=1).stderr


def printed(text):
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))


def test_chat_drops_old_turns_to_fit(model):
    done = run(model, "chat", "--max-model-len", "64", *GREEDY, stdin="one\ntwo\nthree\n")
    assert "The oldest turns were left out" in done.stderr
    assert done.stderr.count("reached --max-tokens") == 3


@pytest.mark.parametrize("paste", ["a\rb\r", "\x1b[200~a\rb\x1b[201~\r"])
def test_a_paste_is_one_message(model, llm, paste):
    env = os.environ | {"TERM": "xterm"}
    with (
        terminal() as (ours, theirs),
        started(model, "chat", *GREEDY, stdin=theirs, stdout=theirs, stderr=theirs, env=env),
    ):
        read_until(ours, b">>> ")
        os.write(ours, paste.encode())
        seen = read_until(ours, b"reached --max-tokens").decode().replace("\r\n", "\n")
    assert printed(llm.chat("a\nb", temperature=0, max_tokens=12).text) in seen


def test_a_turn_that_is_stopped_before_its_reply_leaves_the_history():
    asked = []

    def stopped_once(messages):
        asked.append(list(messages))
        if len(asked) == 1:
            raise KeyboardInterrupt
        yield Piece("Hello.")

    conversation = Conversation(SimpleNamespace(reply=stopped_once), None, shows_speed=False)
    with pytest.raises(KeyboardInterrupt):
        conversation.take("hello")
    conversation.take("hello")
    assert asked[1] == asked[0]


def test_in_a_terminal_ctrl_c_stops_only_the_reply(model):
    with (
        terminal() as (ours, theirs),
        started(model, "chat", stdin=theirs, stdout=theirs, stderr=theirs) as process,
    ):
        read_until(ours, b">>> ")
        os.write(ours, b"hello\n")
        read_until(ours, "\ufffd".encode())  # a random model soon writes half a character
        process.send_signal(signal.SIGINT)
        assert b"Stopped." in read_until(ours, b">>> ")
        os.write(ours, b"/exit\n")
        assert process.wait(60) == 0
