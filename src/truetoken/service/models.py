"""The models that one server offers, by name."""

import math
import re
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import NamedTuple, TypeVar

from truetoken.cards import LoadedAdapter, PullProgress
from truetoken.config import Limits
from truetoken.errors import InvalidRequestError, LoadError, ModelNotFoundError, did_you_mean
from truetoken.service.listing import Listing, Task, can_generate
from truetoken.service.service import Service

T = TypeVar("T")

NO_DOWNLOADS = (
    "This server does not download models. Its operator can run `truetoken pull`, or start it "
    "with --on-demand --allow-downloads."
)
_MOST_NAMES_OFFERED = 6


class Resident(NamedTuple):
    """A model that is in memory."""

    listing: Listing
    num_bytes: int
    is_on_gpu: bool
    seconds_left: float  # until it leaves, if it stays idle


class ServedModels:
    """A server's Services by name: one for each model, and one for each adapter.

    These are all loaded for good. `OnDemandModels` loads and unloads its own.
    """

    loads_on_demand = False

    def __init__(self, services: Iterable[Service]) -> None:
        self._by_name: dict[str, Service] = {}
        for service in services:
            self.add(service)
        for base in self:
            for adapter in base.card.adapters:
                self.add(base.with_adapter(LoadedAdapter(adapter)))
        # By base, what loads an adapter from a name and a path. Empty unless clients may do so.
        self.adapter_loaders: dict[Service, Callable[[str, str], LoadedAdapter]] = {}

    def __iter__(self) -> Iterator[Service]:
        """The loaded ones."""
        return iter(dict.fromkeys(self._by_name.values()))

    @property
    def limits(self) -> Limits:
        return next(iter(self)).limits

    @property
    def healthy(self) -> bool:
        return all(service.healthy for service in self)

    def add(self, service: Service) -> None:
        for name in service.model_names:
            if self._by_name.get(name, service) is not service:
                raise LoadError(f"two models have the name {name!r}; see --served-model-name")
        self._by_name |= dict.fromkeys(service.model_names, service)

    def remove(self, service: Service) -> None:
        self._by_name = {name: one for name, one in self._by_name.items() if one is not service}

    async def resolve(
        self, name: str | None, *tasks: Task, keep_alive_s: float | None = None
    ) -> Service:
        """The named model, or else the first that can do the first task that any can.

        Where none can, or the named one cannot, its Service refuses the call and says why. The
        model stays loaded until the request ends.
        """
        if not name:
            return first_able({service: service.listing for service in self}, tasks)
        if (found := find_name(name, self._by_name)) is None:
            advice = "or start the server with --served-model-name"
            raise not_served(name, [service.model_names[0] for service in self], advice)
        return self._by_name[found]

    async def has(self, name: str) -> bool:
        return find_name(name, self._by_name) is not None

    async def listings(self) -> Sequence[Listing]:
        return [service.listing for service in self]

    async def listing(self, name: str | None) -> Listing:
        """That of the model which `resolve` would give, without loading it."""
        return (await self.resolve(name)).listing

    def residents(self) -> Sequence[Resident]:
        cards = ((service.listing, service.card) for service in self)
        return [Resident(own, card.weight_bytes, card.is_on_gpu, math.inf) for own, card in cards]

    async def unload(self, name: str | None) -> bool:
        """Has the model leave once it is idle. Returns False if it is loaded for good."""
        await self.listing(name)
        return False

    async def pull(self, name: str) -> AsyncIterator[PullProgress]:
        """Starts to make the model one that is listed, and returns the progress of that."""
        if not await self.has(name):
            raise InvalidRequestError(NO_DOWNLOADS, "model", "downloads_not_allowed")
        return no_progress()


async def no_progress() -> AsyncIterator[PullProgress]:
    yield PullProgress("it is here already")


def first_able(models: Mapping[T, Listing], tasks: Sequence[Task]) -> T:
    able = (key for task in tasks or [can_generate] for key, own in models.items() if task(own))
    return next(able, next(iter(models)))


def find_name(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that is meant. Ollama's clients may add `:latest` and `hf.co/`."""

    def plain(text: str) -> str:
        return re.sub(r"^(hf|huggingface)\.co/|:latest$", "", text)

    if name in names:
        return name
    for spelling in (plain, lambda text: plain(text.lower())):
        wanted = spelling(name[:1000])
        if len(found := [other for other in names if spelling(other) == wanted]) == 1:
            return found[0]
    return None


def not_served(name: str, names: Sequence[str], advice: str) -> ModelNotFoundError:
    offered = " or ".join(map(repr, names))
    if len(names) > _MOST_NAMES_OFFERED:
        offered = "one that /v1/models lists"
    hint = did_you_mean(name, names) if len(names) > 1 else ""
    return ModelNotFoundError(
        f"The model {name[:200]!r} is not served here{hint or '.'} Ask for {offered}, {advice}.",
        "model",
        "model_not_found",
    )
