"""Ten times the input costs at most ten times the work and the memory. Nothing is timed."""

import json
import sys
import tracemalloc
from contextlib import closing

import pytest
from support.serving import MODEL

from truetoken.api.common.body import BodyReader
from truetoken.api.openai.completions import CompletionRequest
from truetoken.config import EngineConfig, ServiceConfig
from truetoken.loading import load
from truetoken.service import Chat, Limits, Options
from truetoken.service.preparation import CallPreparer
from truetoken.text.transcript import Transcript
from truetoken.types import Request, Stopping

pytestmark = pytest.mark.slow

SENTENCE = "The keeper said «again», and opened [the] door. "


@pytest.fixture(scope="module")
def model():
    with closing(load(EngineConfig(model=MODEL, threads=1))) as loaded:
        yield loaded


def cost(work):
    """Lines of Python run, and the peak of the bytes allocated."""
    num_lines, tracer = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal num_lines
        num_lines += 1
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        work()
        return num_lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(tracer)
        tracemalloc.stop()


def parsing(make_body):
    def prepare(model, scale):
        content, reader = json.dumps(make_body(scale)).encode(), BodyReader(Limits())
        return lambda: reader.parse(content, CompletionRequest)

    return prepare


def planning(make_call):
    def prepare(model, scale):
        planner = CallPreparer(model.card, model.tokenizer, ServiceConfig())
        inputs, options = make_call(scale)
        return lambda: planner.prepare(inputs, options, Options(), "call")

    return prepare


def transcribing(model, scale):
    ids = model.tokenizer.encode(SENTENCE * 10 * scale)
    stops = tuple(f"The keeper said {n}" for n in range(16))
    request = Request(call_id="", prompt_ids=(1,), seed=0, stopping=Stopping(strings=stops))

    def work():
        transcript = Transcript(request, model.tokenizer, eos_ids=frozenset(), context_len=8192)
        return [transcript.push(token_id, None) for token_id in ids]

    return work


def chat(num_turns):
    roles = ("user", "assistant") * num_turns
    return Chat(messages=[{"role": role, "content": "Say <|im_end|> now"} for role in roles])


JOBS = {
    "a body of text": parsing(lambda k: {"prompt": SENTENCE * 200 * k}),
    "a body of ids": parsing(lambda k: {"prompt": [[1000] * 20] * 200 * k}),
    "an echoed prompt": planning(lambda k: ([SENTENCE * 30 * k], Options(echo=True, logprobs=1))),
    "prompts": planning(lambda k: ([SENTENCE] * 50 * k, Options())),
    "choices": planning(lambda k: ([SENTENCE], Options(n=12 * k))),
    "messages": planning(lambda k: ([chat(10 * k)], Options())),
    "stops": planning(lambda k: (["a"], Options(stop=[f"stop {n}" for n in range(25 * k)]))),
    "bad words": planning(
        lambda k: (["a"], Options(bad_words=[f"w{n:03}" for n in range(30 * k)]))
    ),
    "a reply": transcribing,
}


@pytest.mark.parametrize("job", JOBS)
def test_cost_grows_with_the_job(model, job):
    usual, large = JOBS[job](model, 1), JOBS[job](model, 10)
    large()  # fills whatever is built on first use
    (usual_lines, usual_bytes), (large_lines, large_bytes) = cost(usual), cost(large)
    assert large_lines <= 10 * usual_lines
    # Lists and tables grow in steps, and small integers and freed tuples cost nothing.
    assert large_bytes <= 11 * usual_bytes
