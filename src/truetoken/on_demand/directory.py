"""The models that a server may load: those that its operator named, and every local one."""

import logging
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from truetoken.checkpoints.hub_errors import offline
from truetoken.checkpoints.local_models import LocalModel, local_models
from truetoken.config import ModelConfigs
from truetoken.errors import LoadError
from truetoken.on_demand.preview import Stamps, preview, stamps_of
from truetoken.service import Listing
from truetoken.service.models import find_name

logger = logging.getLogger(__name__)


class Offer(NamedTuple):
    """A model that a request may name."""

    configs: ModelConfigs
    is_named: bool  # by the operator, who thereby allows its downloads
    local: LocalModel | None = None

    @property
    def name(self) -> str:
        return self.configs.service.served_model_names[0]

    def reading(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_named else offline()


class _Described(NamedTuple):
    offer: Offer
    source: Path | None
    stamps: Stamps
    result: Listing | LoadError


class Directory:
    """Its methods read the disk, and may be called from any thread."""

    def __init__(
        self,
        named: Sequence[ModelConfigs],
        shared: ModelConfigs,
        models_dir: Path | None,
        context_bytes: int,
    ) -> None:
        """Raises LoadError."""
        self._named, self._shared, self._models_dir = named, shared, models_dir
        self._context_bytes = context_bytes
        self._described: dict[str, _Described] = {}
        self._describing = threading.Lock()
        self.offers: dict[str, Offer] = {}  # by each of their names, as of the last scan
        self._scan()

    def find(self, name: str, *, afresh: bool = False) -> Offer | None:
        """Without `afresh`, it goes by the last scan, and does not read the disk."""
        if afresh:
            self.scan()
        offers = self.offers
        return offers.get(find_name(name, offers) or "")

    def scan(self) -> None:
        try:
            self._scan()
        except LoadError as error:  # the models that were found before may still be there
            logger.warning("The list of models is not renewed: %s", error)

    def listings(self) -> dict[str, Listing]:
        """By name, the models that would run."""
        self.scan()
        listings = {}
        for offer in {offer.name: offer for offer in self.offers.values()}.values():
            with suppress(LoadError):
                listings[offer.name] = self.listing(offer)
        return listings

    def listing(self, offer: Offer) -> Listing:
        """Raises LoadError if the model would not run."""
        with self._describing:
            known = self._described.get(offer.name)
            if not (known and known.offer == offer and known.stamps == _stamps(known.source)):
                known = self._described[offer.name] = self._describe(offer)
        if isinstance(known.result, LoadError):
            raise LoadError(known.result.marked)
        return known.result

    def _describe(self, offer: Offer) -> _Described:
        try:
            with offer.reading():
                listing, source = preview(*offer.configs, self._context_bytes)
        except LoadError as error:
            logger.info("%s is not listed: %s", offer.name, error)
            # Whatever could mend it, such as the end of a download, changes its files' folder.
            folder = offer.local.files[0].parent if offer.local else None
            return _Described(offer, folder, _stamps(folder), LoadError(error.marked))
        return _Described(offer, source, _stamps(source), listing)

    def _scan(self) -> None:
        found = local_models(self._shared.engine.download_dir, self._models_dir)
        by_name, offers = {local.name: local for local in found}, dict[str, Offer]()
        for engine, service in self._named:
            names = service.served_model_names or (engine.model,)
            if local := by_name.get(engine.model):
                engine = replace(engine, model=local.model)
            configs = ModelConfigs(engine, replace(service, served_model_names=names))
            offers |= dict.fromkeys(names, Offer(configs, is_named=True, local=local))
        for local in found:
            configs = ModelConfigs(
                replace(self._shared.engine, model=local.model),
                replace(self._shared.service, served_model_names=(local.name,)),
            )
            offers.setdefault(local.name, Offer(configs, is_named=False, local=local))
        self.offers = offers


def _stamps(source: Path | None) -> Stamps:
    with suppress(LoadError):
        return stamps_of(source) if source else ()
    return ()
