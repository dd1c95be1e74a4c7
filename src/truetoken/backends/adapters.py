"""The LoRA adapters that share one model."""

import logging
from collections.abc import Iterator, Mapping
from weakref import WeakValueDictionary

from truetoken.backends.native import NativeBackend
from truetoken.batch import Backend
from truetoken.cards import AdapterCard, LoadedAdapter
from truetoken.checkpoints.adapter import PeftAdapter
from truetoken.checkpoints.adapter_checkpoint import AdapterCheckpoint
from truetoken.checkpoints.adapter_merging import SERVE_ALONE, check_shareable
from truetoken.checkpoints.checkpoint import Checkpoint, eos_ids
from truetoken.checkpoints.files import short_digest
from truetoken.checkpoints.opening import open_adapter
from truetoken.checkpoints.sentence_transformers import read_pipeline
from truetoken.config import EngineConfig
from truetoken.errors import setting
from truetoken.text import files
from truetoken.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Adapters(Mapping[str, object]):
    """Packed weights by id. Each stays while a LoadedAdapter or a running sequence refers to it."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, tokenizer: Tokenizer, config: EngineConfig
    ) -> None:
        """Loads the adapters that `config` names. They are never unloaded."""
        self._checkpoint, self._backend, self._config = checkpoint, backend, config
        self._tokenizer = tokenizer
        self._by_id: WeakValueDictionary[str, object] = WeakValueDictionary()
        self.configured = [self.load(name, path) for name, path in config.lora_modules]

    def __getitem__(self, id_: str) -> object:
        return self._by_id[id_]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_id)

    def __len__(self) -> int:
        return len(self._by_id)

    def load(self, name: str, path: str) -> LoadedAdapter:
        """Loads and packs an adapter, on any thread, while the engine runs. Raises LoadError."""
        base, config = self._checkpoint, self._config
        adapter = open_adapter(path, config.download_dir)
        if isinstance(base, AdapterCheckpoint):
            adapter.fail(f"{base.name} is an adapter too; put both on their base model")
        if not isinstance(self._backend, NativeBackend):
            adapter.fail(f"{base.name} runs on the torch backend, and adapters need the native one")
        check_shareable(adapter, base.tensors)
        own, shared = (
            [module.kind for module in pipeline.modules]
            for pipeline in (read_pipeline(adapter.folder), base.pipeline)
        )
        if own and own != shared:
            adapter.fail(f"its modules.json pools otherwise than the base does, {SERVE_ALONE}")
        rank = max((module.rank for module in adapter.modules.values()), default=0)
        if rank > (config.max_lora_rank or rank):
            adapter.fail(f"its rank is {rank}, and {setting('max_lora_rank')} is lower")
        self._check_tokens(adapter)
        is_rounded = config.lora_dtype in ("float16", "bfloat16")
        id_ = short_digest(adapter.identity, config.lora_dtype) if is_rounded else adapter.identity
        templates, settings = self._own_templates(adapter), adapter.generation_config
        settings = None if settings == base.generation_config else settings
        if templates is not None or settings is not None:
            id_ = short_digest(id_, templates, settings)
        weights = self._by_id.get(id_) or self._backend.pack_adapter(adapter, config.lora_dtype)
        logger.info("Adapter %s: %d modules, of rank up to %d", name, len(adapter.modules), rank)
        card = AdapterCard(name, path, id_, templates, settings, adapter.changes_tower)
        return LoadedAdapter(card, self._by_id.setdefault(id_, weights))

    def _check_tokens(self, adapter: PeftAdapter) -> None:
        """Refuses an adapter with its own tokens or EOS ids: the engine uses the base's."""
        settings, id_of = files.read_config(adapter.folder), self._tokenizer.backend.token_to_id
        roles = files.name_special_tokens(settings, {}, str)
        named = (adapter.generation_config or {}).get("eos_token_id")
        ends = [*(named if isinstance(named, list) else [named])]
        if (text := roles.get("eos_token")) is not None:
            if id_of(text) is None:
                adapter.fail(f"the base lacks its EOS token {text!r:.80}, {SERVE_ALONE}")
            ends.append(id_of(text))
        known = eos_ids(self._checkpoint, self._tokenizer)
        if others := [i for i in ends if type(i) is int and i not in known]:
            adapter.fail(
                f"it ends replies with the token {others[0]}, unlike the base, {SERVE_ALONE}"
            )

    def _own_templates(self, adapter: PeftAdapter) -> dict[str, str] | None:
        templates = files.read_chat_templates(adapter.folder, files.read_config(adapter.folder))
        return templates if templates and templates != self._tokenizer.chat_templates else None
