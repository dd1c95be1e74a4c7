"""An adapter that is served as the model itself."""

from collections.abc import Collection, Mapping
from functools import cached_property

from truetoken.cards import TOWER_NOT_ADAPTED
from truetoken.checkpoints.adapter import PeftAdapter
from truetoken.checkpoints.adapter_merging import merged_config, merged_tensors
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.files import is_file, short_digest
from truetoken.checkpoints.sentence_transformers import Pipeline, read_pipeline
from truetoken.checkpoints.tensors import StoredTensor, Tensor
from truetoken.checkpoints.vision_files import VisionFiles
from truetoken.errors import LoadError
from truetoken.text.tokenizer import Tokenizer


class AdapterCheckpoint:
    """A base checkpoint with an adapter applied.

    `tensors` has the parts that must be merged. The backend adds the rest of `adapter` to every
    row.
    """

    def __init__(self, adapter: PeftAdapter, base: Checkpoint) -> None:
        self.adapter, self._base = adapter, base
        self.name, self.folder, self.source = adapter.name, base.folder, adapter.folder
        self.holds_base = base.name == adapter.name  # in the adapter's own folder
        self.config = merged_config(adapter, base.config)
        self.config_source = base.config_source
        own = adapter.generation_config
        self.generation_config = base.generation_config if own is None else own

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return merged_tensors(self.adapter, self.config, self._base.tensors)

    @property
    def stored_tensors(self) -> Collection[StoredTensor]:
        return self._base.stored_tensors

    @cached_property
    def pipeline(self) -> Pipeline:
        """The adapter's own sentence-transformers modules if it has any, or else the base's."""
        own = read_pipeline(self.adapter.folder)
        return own if own.modules else self._base.pipeline

    @property
    def weight_bytes(self) -> int:
        return self._base.weight_bytes

    @property
    def identity(self) -> str:
        return short_digest(self._base.identity, self.adapter.identity, self.generation_config)

    def vision_files(self) -> VisionFiles | None:
        if (files := self._base.vision_files()) and self.adapter.changes_tower:
            raise LoadError(TOWER_NOT_ADAPTED)
        return files

    def read_tokenizer(self) -> Tokenizer:
        """The adapter's tokenizer, to which training may have added, or else the base's."""
        if any(is_file(self.adapter.folder / file) for file in ("tokenizer.json", "vocab.json")):
            return Tokenizer.from_folder(self.adapter.folder, self.config)
        return self._base.read_tokenizer().with_settings_of(self.adapter.folder)

    def fetch_weights(self) -> None:
        self._base.fetch_weights()

    def fetch_for_transformers(self, *, trust_remote_code: bool) -> None:
        self._base.fetch_for_transformers(trust_remote_code=trust_remote_code)
