"""Sends a service's requests to its base's engine, under an adapter."""

from collections.abc import Sequence
from dataclasses import replace

from truetoken.cards import LoadedAdapter
from truetoken.types import EngineClient, EngineStats, Generation, Request


class AdapterClient:
    def __init__(self, base: EngineClient, adapter: LoadedAdapter) -> None:
        self._base, self._adapter = base, adapter

    @property
    def healthy(self) -> bool:
        return self._base.healthy

    async def stats(self) -> EngineStats:
        return await self._base.stats()

    async def submit(self, requests: Sequence[Request]) -> Generation:
        id_ = self._adapter.card.id
        return await self._base.submit([replace(request, adapter=id_) for request in requests])
