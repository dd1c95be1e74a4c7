"""The served models of `truetoken serve --on-demand`."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from truetoken.cards import PullProgress
from truetoken.checkpoints.catalog import look_up
from truetoken.checkpoints.ollama_store import hub_advice
from truetoken.config import Limits, ModelConfigs, OnDemandConfig, ServiceConfig
from truetoken.errors import (
    EngineDeadError,
    InvalidRequestError,
    LoadError,
    ModelNotFoundError,
    TruetokenError,
)
from truetoken.loading import LoadedModel
from truetoken.machine import size_text
from truetoken.on_demand.directory import Directory, Offer
from truetoken.on_demand.downloads import Download, Downloads, hub_name
from truetoken.on_demand.loader import BudgetedLoader, BudgetedModel
from truetoken.on_demand.residency import Loaded, MakeRoom, NobodyWaitsError, Residency
from truetoken.pulling import Pull
from truetoken.service import Listing, ServedModels, Service
from truetoken.service.leases import at_request_end
from truetoken.service.listing import Task
from truetoken.service.models import (
    NO_DOWNLOADS,
    Resident,
    first_able,
    no_progress,
    not_served,
)

logger = logging.getLogger(__name__)

_KEEP_ALIVE_S = 300.0
_NO_MODELS = "There is no model on this machine yet; its operator can run `truetoken pull`."
_PATH = re.compile(r"(?<![^\s'\"(])/[^\s'\",:;)]+")

Serving = Callable[[LoadedModel, ServiceConfig], AbstractContextManager[Service]]
"""Gives a model's Service, for as long as the model is loaded."""


class OnDemandModels(ServedModels):
    loads_on_demand = True

    def __init__(
        self,
        named: Sequence[ModelConfigs],
        shared: ModelConfigs,
        config: OnDemandConfig,
        serving: Serving,
    ) -> None:
        """`shared` holds for the models that the operator has not named. Raises LoadError."""
        self._limits, self._serving = shared.service.limits, serving
        self._downloads = Downloads(shared.engine) if config.allow_downloads else None
        loader = self._loader = BudgetedLoader(shared.engine, config.memory_budget)
        models_dir = config.models_dir and config.models_dir.expanduser()
        self._directory = Directory(named, shared, models_dir, loader.context_bytes)
        keep_alive_s = _KEEP_ALIVE_S if config.keep_alive is None else config.keep_alive
        self._residency = Residency(loader.budget_bytes, config.max_loaded_models, keep_alive_s)
        self._holders: dict[str, list[BudgetedModel]] = {}
        self._downloaded_as: dict[str, str] = {}  # the listed name, by the one that was asked for
        self._is_closed = False
        super().__init__(())
        for offer in self._directory.offers.values():
            if offer.is_named:  # the operator's own mistakes must fail at start-up
                _download_if_missing(offer)
                self._directory.listing(offer)
        count = len({offer.name for offer in self._directory.offers.values()})
        logger.info("Models found: %d. Memory for them: %s", count, size_text(loader.budget_bytes))

    def __iter__(self) -> Iterator[Service]:
        return (slot.service for slot in self._residency if slot.service)

    @property
    def limits(self) -> Limits:
        return self._limits

    def close(self) -> None:
        """Stops every engine. Any thread may call it."""
        self._is_closed = True
        for holder in [*self._holders.values()]:
            for budgeted in holder[:]:
                budgeted.model.close()

    async def resolve(
        self, name: str | None, *tasks: Task, keep_alive_s: float | None = None
    ) -> Service:
        offer = await self._offer(name, tasks, may_download=True)
        lease = self._residency.acquire(offer.name, partial(self._load, offer), keep_alive_s)
        at_request_end(partial(self._residency.release, lease))
        assert lease.granted
        with _refusing(offer):
            return await lease.granted

    async def has(self, name: str) -> bool:
        return await self._find(name) is not None

    async def listings(self) -> Sequence[Listing]:
        listings = await asyncio.to_thread(self._directory.listings)
        return [*(listings | {s.model_names[0]: s.listing for s in self}).values()]

    async def listing(self, name: str | None) -> Listing:
        offer = await self._offer(name, ())
        if loaded := [service for service in self if service.model_names[0] == offer.name]:
            return loaded[0].listing
        with _refusing(offer):
            return await asyncio.to_thread(self._directory.listing, offer)

    def residents(self) -> Sequence[Resident]:
        return [
            Resident(service.listing, slot.num_bytes, service.card.is_on_gpu, slot.seconds_left)
            for slot in self._residency
            if (service := slot.service)
        ]

    async def unload(self, name: str | None) -> bool:
        self._residency.expire((await self._offer(name, ())).name)
        return True

    async def pull(self, name: str) -> AsyncIterator[PullProgress]:
        if (offer := await self._find(name)) and await self._would_run(offer):
            return no_progress()
        if self._downloads is None and offer is None:
            raise InvalidRequestError(NO_DOWNLOADS, "model", "downloads_not_allowed")
        if not (self._downloads and (on_hub := hub_name(name))):
            if offer:
                await self.listing(offer.name)  # which says what is wrong with it
            message = f"Ollama's own library is not reached from here; {hub_advice(name[:100])}"
            raise ModelNotFoundError(message, "model", "model_not_found")
        return self._pulling(self._downloads.start(on_hub), on_hub)

    async def _pulling(self, download: Download, name: str) -> AsyncIterator[PullProgress]:
        try:
            async for progress in download.progress():
                yield progress
        except LoadError as error:
            message = error.marked.replace("https://huggingface.co/" + name, name)
            raise ModelNotFoundError(message, "model", "model_not_found") from None
        source = await download.source()
        await asyncio.to_thread(self._directory.scan)
        for offer in self._directory.offers.values():
            if offer.local and offer.local.path == source and not offer.is_named:
                self._downloaded_as[name] = offer.name

    async def _would_run(self, offer: Offer) -> bool:
        try:
            await asyncio.to_thread(self._directory.listing, offer)
        except LoadError:
            return False
        return True

    async def _offer(
        self, name: str | None, tasks: Sequence[Task], *, may_download: bool = False
    ) -> Offer:
        if not name:
            if not (listings := await asyncio.to_thread(self._directory.listings)):
                raise ModelNotFoundError(_NO_MODELS, "model", "model_not_found")
            name = first_able(listings, tasks)
        offer = await self._find(name)
        if offer is None and may_download and self._downloads and hub_name(name):
            async for _ in await self.pull(name):
                pass
            offer = await self._find(name)
        if offer is None:
            names = [*dict.fromkeys(offer.name for offer in self._directory.offers.values())]
            if not names:
                raise ModelNotFoundError(_NO_MODELS, "model", "model_not_found")
            raise not_served(name, names, "or have the operator run `truetoken pull`")
        return offer

    async def _find(self, name: str) -> Offer | None:
        name = self._downloaded_as.get(hub_name(name) or "", name)
        offer = self._directory.find(name)
        if offer and any(service.model_names[0] == offer.name for service in self):
            return offer
        return await asyncio.to_thread(self._directory.find, name, afresh=True)

    async def _load(self, offer: Offer, make_room: MakeRoom) -> Loaded:
        loop, started, holder = asyncio.get_running_loop(), time.monotonic(), []
        stack = ExitStack()

        async def make_room_if_open(num_bytes: int) -> None:
            await make_room(num_bytes)
            if self._is_closed:
                raise EngineDeadError("the server is stopping")

        def wait_for_room(num_bytes: int) -> None:
            asyncio.run_coroutine_threadsafe(make_room_if_open(num_bytes), loop).result()

        def load() -> Service:
            context_len = self._directory.listing(offer).context_len
            with offer.reading():
                holder.append(self._loader.load(offer.configs.engine, context_len, wait_for_room))
            self._holders[offer.name] = holder
            # A client must not learn the path behind a name.
            model = replace(holder[0].model, card=replace(holder[0].model.card, name=offer.name))
            return stack.enter_context(self._serving(model, offer.configs.service))

        async def unload() -> None:
            stack.close()
            await asyncio.to_thread(self._loader.unload, holder)
            del self._holders[offer.name]
            logger.info("Unloaded %s", offer.name)

        try:
            service = await asyncio.to_thread(load)
        except Exception as error:
            if isinstance(error, LoadError):
                logger.error("%s cannot be loaded: %s", offer.name, error)
            elif not isinstance(error, TruetokenError | NobodyWaitsError):
                logger.exception("%s has failed to load", offer.name)
            if holder:
                await unload()
            raise
        took_s = time.monotonic() - started
        logger.info("%s is ready, %.2f s after its turn came", offer.name, took_s)
        return Loaded(service, holder[0].num_bytes, unload)


def _download_if_missing(offer: Offer) -> None:
    engine = offer.configs.engine
    if look_up(engine.model, engine.revision, engine.download_dir).missing_bytes:
        Pull(engine).download()


@contextmanager
def _refusing(offer: Offer) -> Iterator[None]:
    """Tells a client why its model does not load. The log has the same with its paths."""
    try:
        yield
    except LoadError as error:
        reason = _PATH.sub(
            lambda path: Path(path[0]).name,
            error.marked.replace(offer.configs.engine.model, offer.name),
        )
        message = f"The model {offer.name!r} cannot be loaded: {reason}"
        raise InvalidRequestError(message, "model", "model_not_loadable") from None
