"""`truetoken models`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from truetoken.cli.flags import Only
from truetoken.config import MODEL_FLAGS, EngineConfig, OnDemandConfig
from truetoken.errors import LoadError, plain
from truetoken.machine import available_memory, size_text
from truetoken.settings import Topic, flag

_SHORT_CONTEXT = 2048  # what a model needs room for, to be said to fit


@dataclass(frozen=True)
class ModelsFlags:
    model: str | None = flag(
        None, Topic.MODEL, "A model to look at, as for `serve`.", *MODEL_FLAGS, is_positional=True
    )


def models(
    flags: ModelsFlags,
    config: Annotated[
        EngineConfig, Only("revision", "mmproj", "download_dir", "trust_remote_code")
    ],
    demand: Annotated[OnDemandConfig, Only("models_dir")],
) -> None:
    """List the local models, or say how one would run without downloading its weights."""
    folder = demand.models_dir and demand.models_dir.expanduser()
    for line in _listing(config, folder) if flags.model is None else _report(flags.model, config):
        print("".join(char if char.isprintable() else "?" for char in line))


def _listing(config: EngineConfig, models_dir: Path | None) -> Iterator[str]:
    from truetoken.backends.forecast import forecast
    from truetoken.checkpoints import catalog, hub
    from truetoken.checkpoints.local_models import local_models

    rows = []
    for download in local_models(config.download_dir, models_dir):
        kind, source = "?", str(download.path or download.name)
        try:
            entry = catalog.look_up(source, None, None)
            kind = str(entry.checkpoint.config.get("model_type"))
            found = forecast(entry, config, asks_transformers=False)
            backend = "torch" if found.why_torch else "native"
        except LoadError as error:
            backend = "none: " + str(error).replace(source, "it")
        rows.append((download.name, size_text(download.num_bytes), kind, backend))
    if not rows:
        yield f"No models are downloaded in {hub.cache_folder(config.download_dir)}."
        return
    rows.insert(0, ("MODEL", "ON DISK", "TYPE", "BACKEND"))
    name_width, size_width, kind_width = (max(len(row[i]) for row in rows) for i in range(3))
    for name, size, kind, backend in rows:
        yield f"{name:{name_width}}  {size:>{size_width}}  {kind:{kind_width}}  {backend}"


def _report(model: str, config: EngineConfig) -> Iterator[str]:
    """Yields the lines that say how a model would run. Raises LoadError if it would not."""
    from truetoken.backends.forecast import forecast
    from truetoken.checkpoints import catalog

    entry = catalog.look_up(model, config.revision, config.download_dir, config.mmproj)
    found = forecast(entry, config, asks_transformers=True)
    if not (entry.missing_bytes or found.why_torch):
        catalog.check_files(entry.checkpoint)
    needed, available = found.weight_bytes, available_memory()
    yield f"Model:    {model} ({entry.checkpoint.config.get('model_type')})"
    yield f"Backend:  {f'torch, because {plain(found.why_torch)}' if found.why_torch else 'native'}"
    if found.pooling:
        yield f"Job:      it {found.pooling.job}"
    if found.takes_images:
        yield "Images:   it reads them"
    elif found.why_no_images:
        yield f"Images:   it reads none, since {found.why_no_images}"
    yield f"Download: {size_text(entry.download_bytes) if entry.download_bytes else 'nothing more'}"
    yield f"Weights:  about {size_text(found.weight_bytes)} of memory"
    if cache := found.cache:
        whole = cache.fixed_bytes + cache.context * cache.token_bytes
        needed += cache.fixed_bytes + min(cache.context, _SHORT_CONTEXT) * cache.token_bytes
        yield (
            f"Cache:    {size_text(cache.token_bytes)} a token; "
            f"{size_text(whole)} for the whole context of {cache.context:,} tokens"
        )
    sizes = f"it needs about {size_text(needed)}, and {size_text(available)} are available"
    if needed > available:
        raise LoadError(f"{model} would not fit in this machine's memory: {sizes}")
    yield f"It would run: {sizes}."
