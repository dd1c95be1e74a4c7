"""The service in process, on a real encoder-decoder model."""

import asyncio
from contextlib import closing
from dataclasses import replace

import httpx
import numpy as np
import pytest

from truetoken.config import EngineConfig
from truetoken.errors import InvalidRequestError
from truetoken.loading import load
from truetoken.server.app import build_app
from truetoken.service import Chat, Options, ServedModels, Service, ServiceConfig, field_names
from truetoken.types import Finish

pytestmark = pytest.mark.slow

CONFIG = EngineConfig(model="google/flan-t5-small", threads=1)
QUESTION = "At what temperature does liquid Nitrogen boil?"


@pytest.fixture(scope="module")
def model():
    with closing(load(CONFIG)) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def service(model):
    return Service(model.card, model.tokenizer, model.engine)


def prepare(service, source=QUESTION, **options):
    return asyncio.run(service.prepare([source], Options(**options)))


def test_an_answer_starts_its_own_text_and_echo_shifts_its_offsets(service):
    async def answer(**options):
        call = await service.start([QUESTION], Options(temperature=0, **options))
        return (await call.whole())[0]

    plain, echoed = asyncio.run(answer()), asyncio.run(answer(echo=True))
    assert (plain.text, plain.finish) == ("74 degrees F", Finish.EOS_TOKEN)
    assert echoed.text == QUESTION + plain.text
    assert [t.offset - len(QUESTION) for t in echoed.tokens] == [t.offset for t in plain.tokens]


def test_cancelling_finishes_every_choice(service):
    async def cancelled():
        call = await service.start([QUESTION], Options(n=2, ignore_eos=True))
        call.cancel()
        return [choice.finish for choice in await call.whole()]

    assert asyncio.run(cancelled()) == [Finish.CANCELLED] * 2


def test_special_tokens_are_added_to_text_only(service):
    (eos_id,) = service.card.eos_ids
    bare = prepare(service, add_special_tokens=False).prompts[0].ids
    assert prepare(service).prompts[0].ids == (*bare, eos_id)
    assert prepare(service, bare).prompts[0].ids == bare


def test_numpy_values_become_plain_ones(service):
    (request,) = prepare(service, np.array([5, 6]), top_k=np.int64(3), seed=-2).requests
    assert {type(value) for value in (*request.prompt_ids, request.sampling.top_k)} == {int}
    assert request.seed == 2**64 - 2


def test_minus_one_truncates_to_the_context_less_one(service):
    prompt = prepare(service, "word " * 30_000, truncate_prompt_tokens=-1).prompts[0]
    assert len(prompt.ids) == service.card.context_len - 1


@pytest.mark.parametrize("options", [{"logprobs": 0, "echo": True}, {"prompt_logprobs": 0}])
def test_an_encoders_input_has_no_logprobs(service, options):
    with pytest.raises(InvalidRequestError, match="encoder-decoder") as caught:
        prepare(service, **options)
    assert caught.value.param == list(options)[-1]


def test_a_model_without_a_template_points_to_the_flag(service):
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        prepare(service, Chat(messages=[{"role": "user", "content": "Hello"}]))


def test_errors_can_use_a_front_ends_names(service):
    names = {"min_tokens": "min_new_tokens", "max_tokens": "max_new_tokens"}
    with pytest.raises(InvalidRequestError) as caught, field_names(names):
        prepare(service, min_tokens=3, max_tokens=2)
    assert str(caught.value) == "min_new_tokens (3) must not exceed max_new_tokens (2)"
    assert caught.value.param == "min_new_tokens"


def test_the_caller_beats_the_server_which_beats_the_front_end(model):
    card = replace(model.card, generation_config={"top_k": 5, "min_new_tokens": 4})
    config = ServiceConfig(override_generation_config={"stop": ["x"], "top_p": 0.5})
    service = Service(card, model.tokenizer, model.engine, config)
    given, fallback = Options(stop=[], max_tokens=2), Options(top_k=9, min_p=0.1)
    (request,) = asyncio.run(service.prepare([QUESTION], given, fallback)).requests
    assert (request.sampling.top_k, request.sampling.top_p, request.sampling.min_p) == (5, 0.5, 0.1)
    assert (request.stopping.strings, request.stopping.min_tokens) == ((), 2)


def test_a_stopped_engine_is_503():
    async def statuses(app):
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            health = await http.get("/health")
            completion = await http.post("/v1/completions", json={"prompt": "a", "stream": True})
            return health.status_code, completion.status_code

    with closing(load(CONFIG)) as model:
        app = build_app(ServedModels([Service(model.card, model.tokenizer, model.engine)]))
    assert asyncio.run(statuses(app)) == (503, 503)
