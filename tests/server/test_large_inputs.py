"""Large inputs neither add up in memory nor take the threads that ordinary ones need."""

import asyncio
import threading
from contextlib import closing

from support.tiny_model import tiny_model

from truetoken.config import EngineConfig
from truetoken.loading import load
from truetoken.service import Service
from truetoken.service.prompts import PromptReader


def test_large_inputs_take_turns_and_others_pass_them(monkeypatch):
    started, may_end, tokenize = [], threading.Event(), PromptReader.tokenize

    def held_if_large(self, text, *arguments):
        if len(text) > 100_000:
            started.append(text)
            may_end.wait()
            return []
        return tokenize(self, text, *arguments)

    async def run(service):
        large = asyncio.gather(*(service.tokenize("1" * 200_000) for _ in range(40)))
        try:
            await asyncio.sleep(0)
            assert len((await asyncio.wait_for(service.tokenize("1" * 5000), 20)).ids) == 5000
            assert len(started) <= 1
        finally:
            may_end.set()
            await large

    monkeypatch.setattr(PromptReader, "tokenize", held_if_large)
    with closing(load(EngineConfig(model=str(tiny_model()), threads=1))) as model:
        asyncio.run(run(Service(model.card, model.tokenizer, model.engine)))
