"""Arguments, results, long lists and lifetimes, on a tiny model."""

import asyncio
import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import truetoken
from truetoken import LLM, GenerationError, InvalidRequestError, LoadError, progress
from truetoken.backends.native import NativeBackend
from truetoken.service import Limits

# The tiny model's tokens are bytes, and its texts are no words.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*joined with no space")]

ENDLESS = {"max_tokens": 10**6, "ignore_eos": True}
HI = [{"role": "user", "content": "Hi"}]


def stats(llm):
    return llm._session.run(llm._service.stats())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_work_was_cut_short(llm):
    wait_until(lambda: (now := stats(llm)).steps and not now.num_running + now.num_waiting)
    assert stats(llm).generated_tokens < llm.max_model_len // 2
    assert len(llm.generate("a", max_tokens=2, ignore_eos=True).tokens) == 2


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("truetoken-")}


def test_one_input_gives_one_result_and_a_list_gives_a_list(tiny):
    options = {"seed": 3, "max_tokens": 5}
    one = tiny.generate("ab", **options)
    ids = [token.id for token in tiny.score("", ["ab"])[0].tokens]
    assert tiny.generate(ids, **options) == tiny.generate(np.array(ids), **options) == one
    for many in (["ab", ids], np.array([ids, ids]), iter(["ab", "ab"]), np.array(["ab", "ab"])):
        assert tiny.generate(many, **options) == [one, one]
    assert tiny.generate("ab", n=1, **options) == [one]
    reply = tiny.chat(HI, **options)
    assert tiny.chat("Hi", **options) == reply
    assert tiny.chat([HI, "Hi"], **options) == [reply, reply]
    assert tiny.generate([]) == tiny.chat([]) == tiny.score("a", []) == []
    assert tiny.score(["a", HI], ["x", "y"]) == [tiny.score(c, ["x", "y"]) for c in ("a", HI)]
    unseeded = tiny.generate("ab", max_tokens=5)
    assert tiny.generate("ab", max_tokens=5, seed=unseeded.seed) == unseeded


def test_a_stream_adds_up_to_the_whole(tiny):
    options = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "top_logprobs": 2}
    parts, whole = list(tiny.stream(HI, **options)), tiny.chat(HI, **options)
    assert "".join(map(str, parts)) == whole.text
    assert tuple(token for part in parts for token in part.tokens) == whole.tokens
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


def test_reasoning_is_apart_from_the_text(tiny_folder):
    template = "{{ messages[0].content.split('</think>')[-1] }}<think>"
    options = {"seed": 1, "max_tokens": 9, "allowed_token_ids": range(70, 90)}
    with LLM(tiny_folder, threads=1, chat_template=template) as llm:
        reply, parts = llm.chat(HI, **options), list(llm.stream(HI, **options))
        brief = llm.chat(HI, thinking_token_budget=2, seed=1, max_tokens=30, regex="ok")
    assert brief.text == "ok"
    assert (reply.text, reply.reasoning) == ("", "".join(token.text for token in reply.tokens))
    assert "".join(part.reasoning for part in parts) == reply.reasoning


def test_results_print_briefly_and_stay_text_in_a_notebook(tiny):
    score = tiny.score("a", ['<b a="é">'], top_logprobs=1)[0]
    assert repr(score) == (
        f"""Score('<b a="é">', logprob={score.logprob:.4f}, is_greedy=False, tokens=10)"""
    )
    html = score._repr_html_()
    assert ">&lt;</span>" in html
    assert ">é</span>" in html
    assert len(repr(tiny.generate("a", max_tokens=999, ignore_eos=True))) < 1000


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: m.generate("a", max_new_tokens=1), TypeError, "did you mean 'max_tokens'"),
        (lambda m: m.score("a", ["b"], top_p=1), TypeError, "'top_p'"),
        (lambda m: m.generate("a", top_logprobs=-2), InvalidRequestError, "top_logprobs must"),
        (lambda m: m.stream("a", top_p=2), InvalidRequestError, "top_p must"),
        (lambda m: m.stream(["a", "b"]), InvalidRequestError, "one prompt"),
        (lambda m: m.generate("a", regex="("), InvalidRequestError, "^regex cannot be enforced"),
        (lambda m: m.stream("a", choice="ab"), InvalidRequestError, "^choice must be a list"),
        (lambda m: m.generate(None), InvalidRequestError, "prompt must"),
        (lambda m: m.generate(["a"] * 300 + [""]), InvalidRequestError, "item 300: .* empty"),
        (lambda m: m.generate(["a", float("nan")]), InvalidRequestError, "item 1: .* not float"),
        (lambda m: m.generate("a", tools=[{}]), InvalidRequestError, "tools needs messages"),
        (lambda m: m.chat("a", reasoning_effort="x"), InvalidRequestError, "reasoning_effort"),
        (lambda m: m.chat([1, 2]), InvalidRequestError, "messages must"),
        (lambda m: m.score("a", "b"), InvalidRequestError, "continuations must be a list"),
        (lambda m: m.score("a", ["b"] * 200 + [""]), InvalidRequestError, r"\[200\] is empty"),
        (lambda m: m.score(["a", [999]], ["b"]), InvalidRequestError, "item 1: context holds"),
        (lambda m: LLM("x", dtype="quarter"), InvalidRequestError, "dtype must"),
        (lambda m: LLM("x", threads=0), InvalidRequestError, "threads must"),
    ],
)
def test_a_mistake_is_named_before_any_work(tiny, call, error, words):
    with pytest.raises(error, match=words):
        call(tiny)
    assert stats(tiny).steps == 0


def test_load_errors_name_arguments_and_leave_no_thread(tiny_folder):
    before = our_threads()
    with pytest.raises(LoadError, match=r"^max_model_len is"):
        LLM(tiny_folder, max_model_len=2**20)
    for name in ("tool_call_parser", "reasoning_parser"):
        with pytest.raises(LoadError, match=f"^{name}"):
            LLM(tiny_folder, threads=1, **{name: "unknown"})
    with pytest.raises(LoadError):
        LLM(tiny_folder, threads=1, chat_template="{% if %}")
    assert our_threads() <= before


def test_lists_may_be_longer_than_the_server_s_limits(tiny):
    prompts = [str(i) for i in range(Limits.max_prompts + 1)]
    results = tiny.generate(prompts, max_tokens=1, temperature=0, seed=0)
    assert results[::512] == [
        tiny.generate(p, max_tokens=1, temperature=0, seed=0) for p in prompts[::512]
    ]
    labels = [chr(33 + i % 90) for i in range(Limits.max_sequences + 1)]
    scores = tiny.score("a", labels)
    assert [score.tokens[0].text for score in scores] == labels
    assert scores[90:] == scores[:-90]


def test_labels_share_their_context(tiny):
    labels = [f" {i}" for i in range(100)]
    tiny.score("abcdefghij" * 100, labels)
    assert 1000 <= stats(tiny).prefill_tokens <= 1000 + sum(len(label) - 1 for label in labels)


def test_truncation_keeps_as_much_as_fits_beside_each_continuation(tiny_folder):
    with LLM(tiny_folder, threads=1, max_model_len=8) as llm:
        cut = llm.score("abcdefghij", ["k", "klm"], truncate_prompt_tokens=-1)
        assert cut == llm.score("defghij", ["k"]) + llm.score("fghij", ["klm"])
        with pytest.raises(InvalidRequestError, match="have 9 tokens"):
            llm.score("cdefghij", ["k"])


def test_threads_and_a_running_loop_get_the_same_results(tiny):
    def work(seed):
        text = "".join(map(str, tiny.stream("a", seed=seed, max_tokens=9)))
        return text, tiny.chat("b", seed=seed, max_tokens=9), tiny.score("c", [str(seed)])

    async def in_a_loop():
        return [work(0), await asyncio.to_thread(work, 1)]

    alone = list(map(work, range(16)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == alone
    assert asyncio.run(in_a_loop()) == alone[:2]


@pytest.mark.parametrize(
    "call",
    [lambda m: m.generate(["a", "b"] * 400, **ENDLESS), lambda m: list(m.stream("a", **ENDLESS))],
)
def test_ctrl_c_frees_the_work(tiny, call):
    def interrupt():
        wait_until(lambda: stats(tiny).generated_tokens > 20)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            call(tiny)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_work_was_cut_short(tiny)


def test_ctrl_c_while_a_call_is_handed_to_the_loop_frees_the_work(tiny, monkeypatch):
    loop, steps = tiny._session._loop, []

    async def work():
        steps.append("started")
        try:
            await asyncio.Event().wait()
        except BaseException as error:
            steps.append(type(error))
            raise

    def interrupted(*arguments):
        monkeypatch.undo()
        loop.call_soon_threadsafe(*arguments)
        wait_until(lambda: steps)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "call_soon_threadsafe", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny._session.run(work())
    wait_until(lambda: len(steps) == 2)
    assert steps[1] is asyncio.CancelledError


@pytest.mark.parametrize("num_read", [0, 2])
def test_a_dropped_stream_is_freed(tiny, num_read):
    stream = tiny.stream("a", **ENDLESS)
    for _ in range(num_read):
        next(stream)
    wait_until(lambda: stats(tiny).num_running)
    del stream
    assert_work_was_cut_short(tiny)


def test_closing_wakes_those_who_wait(tiny):
    stream = tiny.stream("a", **ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(tiny.generate, "b", **ENDLESS)
        wait_until(lambda: stats(tiny).num_running == 2)
        tiny.close()
        for call in (waiting.result, lambda: list(stream), lambda: tiny.generate("a")):
            with pytest.raises(GenerationError, match="closed"):
                call()


def test_a_model_lives_as_long_as_its_stream(tiny_folder):
    before = our_threads()
    stream = LLM(tiny_folder, threads=1).stream("a", max_tokens=3, ignore_eos=True)
    assert our_threads() - before
    gc.collect()
    assert sum(len(part.tokens) for part in stream) == 3
    assert our_threads() <= before


def test_long_work_shows_a_bar_only_where_asked(tiny_folder, tiny, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_S", 0)
    options = {"max_tokens": 200, "ignore_eos": True}
    tiny.generate(["a"] * 7, **options)
    assert capsys.readouterr().err == ""
    with LLM(tiny_folder, threads=1, progress=True) as llm:
        llm.generate(["a"] * 7, **options)
    assert "/7 " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (lambda llm, text: llm.generate(text, max_tokens=1), "Reading the prompt.*/1500 "),
        (lambda llm, text: next(llm.stream(text)), "Reading the prompt.*/1500 "),
        (lambda llm, text: llm.generate(["a", text], max_tokens=1), r"reading \d+/1500 tokens"),
    ],
)
def test_a_long_prompt_shows_its_progress(tiny_folder, monkeypatch, capsys, call, shown):
    seen, run = [""], NativeBackend.run

    def run_once_shown(backend, batch):
        def is_shown():
            seen[0] += capsys.readouterr().err
            return re.search(shown, seen[0])

        if any(span.start > 600 for span in batch.spans):
            wait_until(is_shown)
        return run(backend, batch)

    monkeypatch.setattr(NativeBackend, "run", run_once_shown)
    with LLM(tiny_folder, threads=1, progress=True) as llm:
        call(llm, [5] * 1500)
    assert re.search(shown, seen[0])


def test_a_script_that_never_closes_its_model_still_saves_the_cache(tiny_folder, tmp_path):
    script = f"""
import time, truetoken
from truetoken.engine.cache.disk.folder import PageFolder
write = PageFolder.write
PageFolder.write = lambda *arguments: time.sleep(0.05) or write(*arguments)
llm = truetoken.LLM({str(tiny_folder)!r}, threads=1, kv_cache_dir={str(tmp_path)!r})
llm.generate([5] * 160, max_tokens=1)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    with LLM(tiny_folder, threads=1, kv_cache_dir=tmp_path, kv_cache_disk="1GiB") as llm:
        llm.generate([5] * 160, max_tokens=1)
        assert stats(llm).prefill_tokens == 0


def test_a_forked_child_can_load_a_model_of_its_own(tiny_folder):
    script = f"""
import os, signal, truetoken
def work():
    with truetoken.LLM({str(tiny_folder)!r}, threads=1) as llm:
        return llm.score("a", list(map(str, range(600))))
scores = work()
if not os.fork():
    signal.alarm(60)
    os._exit(work() != scores)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_import_is_light_and_the_exit_quiet(tiny_folder):
    script = f"""
import sys, truetoken
assert not {{"numpy", "asyncio", "tokenizers"}} & set(sys.modules)
llm = truetoken.LLM({str(tiny_folder)!r}, threads=1)
assert not {{"torch", "starlette", "truetoken.kernels.cuda"}} & set(sys.modules)
stream = llm.stream("a" * 5000, max_tokens=10**6, ignore_eos=True)
next(stream)
"""
    command = [sys.executable, "-W", "error", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(hasattr(truetoken, name) for name in truetoken.__all__)


def test_generation_settings_can_be_overridden(tiny, tiny_folder):
    (usual,) = tiny.generate("a", max_tokens=1, temperature=0).tokens
    settings = {"suppress_tokens": [usual.id]}
    with LLM(tiny_folder, threads=1, override_generation_config=settings) as llm:
        assert llm.generate("a", max_tokens=1, temperature=0).tokens[0].id != usual.id
