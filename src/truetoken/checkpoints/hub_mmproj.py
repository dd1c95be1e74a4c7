"""The mmproj file of a GGUF model on the Hub."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from truetoken.checkpoints import hub, layouts
from truetoken.checkpoints.gguf.header import Header
from truetoken.checkpoints.gguf.mmproj import names
from truetoken.checkpoints.gguf.mmproj.beside import read_mmproj
from truetoken.checkpoints.gguf.mmproj.projectors import may_have_tower
from truetoken.checkpoints.gguf.mmproj.translation import TextModel
from truetoken.errors import LoadError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubMmproj:
    """It is downloaded with the model or by `truetoken pull`, so a later start needs no network."""

    snapshot: hub.Snapshot
    name: str  # of the model, as it was asked for
    first_part: str

    def file(self, model_type: object) -> str | None:
        """The best that is on disk, or else the best. Raises LoadError if it is in doubt."""
        if not may_have_tower(model_type):
            return None
        own = names.in_repository(self.first_part, self._sizes())
        return next(filter(self.snapshot.has, own), own[0] if own else None)

    def missing_bytes(self, model_type: object) -> int:
        return self._sizes()[file] if (file := self._missing(model_type)) else 0

    def fetch(self, model_type: object) -> None:
        """Raises LoadError."""
        if may_have_tower(model_type):
            self.snapshot.fetch_if_listed([])  # a cache that another tool filled has no list
        if file := self._missing(model_type):
            self.snapshot.fetch([file])

    def fetch_or_warn(self, model_type: object) -> None:
        try:
            self.fetch(model_type)
        except LoadError as error:
            logger.warning("The mmproj file of %s is missing: %s", self.name, error)

    def header(self, text: TextModel) -> Header | None:
        """Asks nothing of the Hub. Raises LoadError."""
        if (file := self.file(text.model_type)) is None:
            if names.mmprojs_among(self._sizes()) and not may_have_tower(text.model_type):
                raise LoadError(f"truetoken runs no tower for a {text.model_type} model")
            return None
        if not self.snapshot.has(file):
            raise LoadError(f"its {file} is not downloaded; run `truetoken pull {self.name}`")
        return read_mmproj(self.snapshot.folder / file)

    def _missing(self, model_type: object) -> str | None:
        with suppress(LoadError):  # the doubt is reported when the model loads
            if (file := self.file(model_type)) and not self.snapshot.has(file):
                return file
        return None

    def _sizes(self) -> dict[str, int]:
        on_disk = layouts.weight_files(self.snapshot.folder) if self.snapshot.is_cached else {}
        return self.snapshot.listed_or(on_disk)
