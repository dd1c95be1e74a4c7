"""The work that an input causes is bounded by what the model can read of it."""

import asyncio
import contextlib

import numpy as np
import pytest
from support.tiny_encoders import tiny_encoder

from truetoken import InvalidRequestError
from truetoken.config import EngineConfig, Limits, ServiceConfig
from truetoken.loading import load
from truetoken.service import Service
from truetoken.service.pooling import PoolingCall
from truetoken.service.pooling_inputs import PoolingOptions

LONG = "ab cd " * 150_000 + "ef gh " * 150_000


@contextlib.contextmanager
def serving(folder, **settings):
    """A service, and a list of the length of each text that its tokenizer is given."""
    with contextlib.closing(load(EngineConfig(model=str(folder), threads=1))) as model:
        lengths, encode = [], model.tokenizer.encode
        model.tokenizer.encode = lambda text, **more: (
            lengths.append(len(text)) or encode(text, **more)
        )
        yield (
            Service(model.card, model.tokenizer, model.engine, ServiceConfig(**settings)),
            lengths,
        )


@pytest.mark.parametrize(("side", "kept"), [("right", "ab cd"), ("left", "ef gh")])
def test_only_the_end_that_is_kept_is_tokenised(side, kept):
    with serving(tiny_encoder()) as (service, lengths):
        options = PoolingOptions(truncate_prompt_tokens=6, truncation_side=side)
        rows = asyncio.run(PoolingCall(service, options).embed([LONG, kept])).rows
    assert np.array_equal(*rows)
    assert sum(lengths) < len(LONG) / 10


def test_a_text_that_might_fit_by_its_length_is_refused_from_its_start():
    with serving(tiny_encoder(num_positions=8192)) as (service, lengths):
        service.tokenizer.max_token_chars = 1000
        with pytest.raises(InvalidRequestError, match="input makes at least"):
            asyncio.run(PoolingCall(service, PoolingOptions()).embed([LONG]))
    assert sum(lengths) < len(LONG) / 10


def test_a_query_counts_once_for_each_document():
    with serving(tiny_encoder(1), limits=Limits(max_prompt_chars=400)) as (service, _):
        call = PoolingCall(service, PoolingOptions())
        assert len(asyncio.run(call.score(["a " * 40], ["b"] * 10)).rows) == 10
        with pytest.raises(InvalidRequestError, match=r"40 tokens, .* each of 11 documents"):
            asyncio.run(call.score(["a " * 40], ["b"] * 11))
