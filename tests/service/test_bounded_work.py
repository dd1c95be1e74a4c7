"""No request holds the event loop, or a thread, for a time that its caller chooses."""

import asyncio
import threading

import pytest

from truetoken.errors import InvalidRequestError
from truetoken.measure.start_token import TextStart
from truetoken.measure.tokenizing import ContinuationTokenizer
from truetoken.service import Chat, Options
from truetoken.service.prompts import PromptReader

ENDS_INSIDE_A_WORD = "It was a long day. " * 7000 + "The hous"


def split(service, context, continuations, **rules):
    return ContinuationTokenizer(service).tokenize(context, continuations, TextStart(0), **rules)


@pytest.fixture
def tokenised(monkeypatch):
    """The lengths of the texts that splitting tokenises, beside the context itself."""
    sizes, encode = [], ContinuationTokenizer._encode
    spy = lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts)  # noqa: E731
    monkeypatch.setattr(ContinuationTokenizer, "_encode", spy)
    return sizes


def test_a_context_that_cannot_fit_is_refused_before_any_continuation(make_service, tokenised):
    service = make_service(context_len=8192)
    with pytest.raises(InvalidRequestError) as caught:
        split(service, ENDS_INSIDE_A_WORD, ["e"] * 8192, overflow="refuse")
    assert (caught.value.param, caught.value.code) == ("context", "context_length_exceeded")
    assert not tokenised


def test_a_continuation_that_merges_with_the_context_needs_only_its_end(make_service, tokenised):
    split(make_service(), ENDS_INSIDE_A_WORD, [f"e {i}" for i in range(50)])
    assert max(tokenised) < 250


def test_an_end_that_each_continuation_repeats_is_limited(make_service):
    with pytest.raises(InvalidRequestError, match="tokenised again for each"):
        split(make_service(), "a" + " " * 100_000, ["b"] * 8192)


def test_a_huge_list_in_a_chat_is_refused_without_a_walk(make_service, prepare):
    class Unwalkable(list):
        __iter__ = None

    variables = {"x": Unwalkable([0] * 8_000_000)}
    chat = Chat(messages=[{"role": "user", "content": "Hi"}], template_kwargs=variables)
    with pytest.raises(InvalidRequestError, match="counts roles, keys"):
        prepare(make_service(), chat)


@pytest.mark.parametrize("last", [0.5, "1", True, [1], None, 10**9])
def test_the_last_of_many_ids_is_checked(make_service, prepare, last):
    with pytest.raises(InvalidRequestError, match="not a token id"):
        prepare(make_service(), [1] * 1000 + [last], truncate_prompt_tokens=1)


def test_work_stops_when_nobody_waits(make_service, monkeypatch):
    service, read, threads = make_service(), PromptReader.read, []
    begun, left = threading.Event(), threading.Event()

    def slow_read(*arguments):
        threads.append(threading.current_thread())
        begun.set()
        left.wait(30)
        return read(*arguments)

    async def leave():
        task = asyncio.create_task(service.prepare(["a " * 50] * 2000, Options()))
        await asyncio.to_thread(begun.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        left.set()
        await service.workers.run(10**9, lambda: None)  # next in line on the same thread

    monkeypatch.setattr(PromptReader, "read", slow_read)
    asyncio.run(leave())
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_echo_of_a_long_text_that_is_cut_has_its_offsets_in_the_whole(
    make_service, prepare, side
):
    service, text = make_service(), " ".join(map(str, range(50_000)))
    options = {"echo": True, "truncate_prompt_tokens": 50, "truncation_side": side}
    (prompt,) = prepare(service, text, **options).prompts
    ids, offsets = service.tokenizer.encode_with_offsets(text)
    kept = slice(-50, None) if side == "left" else slice(50)
    assert (prompt.text, list(prompt.ids), list(prompt.offsets)) == (text, ids[kept], offsets[kept])


def test_a_long_context_that_will_be_cut_keeps_its_end(make_service):
    service, context = make_service(), " ".join(map(str, range(50_000)))
    whole, short = (
        split(service, context, [" a"], overflow=overflow) for overflow in ("keep", "shorten")
    )
    count = service.card.context_len
    assert count < len(short.context) < len(whole.context)
    assert short.context[-count:] == whole.context[-count:]
    assert short.continuations == whole.continuations
