import asyncio

import pytest
from support.scripted import shared_tokenizer

from truetoken.cards import ModelCard
from truetoken.service import Limits, Options, Service, ServiceConfig


@pytest.fixture(scope="session")
def make_service():
    """A service with no model behind it, for what happens before a call is submitted."""

    def make(tokenizer=None, engine=None, limits=None, config=None, **card):
        tokenizer = tokenizer or shared_tokenizer()
        usual = {
            "name": "m",
            "vocab_size": tokenizer.vocab_size,
            "context_len": 64,
            "eos_ids": frozenset([2]),
            "is_encoder_decoder": False,
            "fingerprint": "",
        }
        config = config or ServiceConfig(limits=limits or Limits())
        return Service(ModelCard(**usual | card), tokenizer, engine, config)

    return make


@pytest.fixture(scope="session")
def prepare():
    return lambda service, source, **options: asyncio.run(
        service.prepare([source], Options(**options))
    )
