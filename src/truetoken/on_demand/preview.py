"""Describes a model for a list, without loading its weights."""

import importlib.util
from pathlib import Path
from typing import Any

from truetoken import __version__
from truetoken.backends.forecast import Forecast, forecast
from truetoken.backends.selection import open_tokenizer
from truetoken.checkpoints.catalog import look_up
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.files import reading, recall, remember
from truetoken.checkpoints.layouts import GENERATOR_CLASS
from truetoken.checkpoints.model_files import describe_files
from truetoken.config import EngineConfig, ServiceConfig
from truetoken.errors import LoadError, MissingExtraError
from truetoken.models.footprint import Footprint
from truetoken.service import Listing
from truetoken.text.infill import Infill

_CONTEXT_STEP = 256
Stamps = tuple[tuple[str, int, int], ...]


def preview(
    engine: EngineConfig, service: ServiceConfig, context_bytes: int
) -> tuple[Listing, Path]:
    """The model's listing, and its source. Raises LoadError if it would not run.

    A default context is cut to what `context_bytes` of cache hold.
    """
    entry = look_up(engine.model, engine.revision, engine.download_dir, engine.mmproj)
    checkpoint, name = entry.checkpoint, service.served_model_names[0]
    if entry.missing_bytes:
        raise LoadError(f"{name} is not fully downloaded; run `truetoken pull {engine.model}`")
    found, classes = forecast(entry, engine, asks_transformers=False), _classes(checkpoint)
    if found.why_torch:
        if classes and not GENERATOR_CLASS.search(classes):
            raise LoadError(f"{name} is no language model: {found.why_torch}")
        if not importlib.util.find_spec("torch"):
            raise MissingExtraError.naming("torch", f"{found.why_torch}, so it needs torch")
        checkpoint.fetch_for_transformers(trust_remote_code=False)
    traits = _tokenizer_traits(checkpoint, engine)
    listing = Listing(
        names=service.served_model_names,
        root=name,
        context_len=_context_len(found, engine.max_model_len, context_bytes),
        is_encoder_decoder=bool(checkpoint.config.get("is_encoder_decoder")),
        pooling=found.pooling,
        fills_masks="ForMaskedLM" in classes and not checkpoint.pipeline.modules,
        fills_middles=traits["fills_middles"],
        takes_images=found.takes_images,
        chat_template=service.chat_template or traits["chat_template"],
        generation_config=service.settings_over(checkpoint.generation_config),
        files=describe_files(checkpoint),
    )
    return listing, checkpoint.source


def stamps_of(source: Path) -> Stamps:
    """Changes whenever a file, or a folder's top-level files, do."""
    with reading(source):
        paths = sorted(filter(Path.is_file, source.iterdir())) if source.is_dir() else [source]
        return tuple((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths)


def _classes(checkpoint: Checkpoint) -> str:
    return str(checkpoint.config.get("architectures") or "")


def _context_len(found: Forecast, asked: int | None, room: int) -> int | None:
    if asked:
        return min(asked, found.max_context or asked)
    if found.cache is None or found.default_context is None:
        return found.default_context
    return min(found.default_context, _tokens_within(found.cache, room))


def _tokens_within(cache: Footprint, room: int) -> int:
    steps = (room - cache.fixed_bytes) // cache.token_bytes // _CONTEXT_STEP
    return max(1, steps) * _CONTEXT_STEP


def _tokenizer_traits(checkpoint: Checkpoint, config: EngineConfig) -> dict[str, Any]:
    """Remembered on disk, since a large vocabulary takes a second to read."""
    key = "tokenizer traits", __version__, stamps_of(checkpoint.source)
    traits: dict[str, Any] | None = None if config.tokenizer else recall(key)
    if traits is None:
        tokenizer = open_tokenizer(checkpoint, config)
        fills_middles = Infill.of(tokenizer) is not None
        traits = {"chat_template": tokenizer.chat_template, "fills_middles": fills_middles}
        if not config.tokenizer:
            remember(key, traits)
    return traits
