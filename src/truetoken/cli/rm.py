"""`truetoken rm`."""

from dataclasses import dataclass
from typing import Annotated

from truetoken.cli.flags import Only
from truetoken.config import MODEL_FLAGS, EngineConfig
from truetoken.machine import size_text
from truetoken.settings import REQUIRED, Topic, flag


@dataclass(frozen=True)
class RmFlags:
    model: str = flag(
        REQUIRED, Topic.MODEL, "A name that `models` lists.", *MODEL_FLAGS, is_positional=True
    )


def rm(flags: RmFlags, config: Annotated[EngineConfig, Only("download_dir")]) -> None:
    """Remove a downloaded model and its prepared weights.

    Of a path, or of a model in Ollama's store, only the prepared weights are removed.
    """
    from truetoken.pulling import remove

    downloaded, prepared = remove(flags.model, config.download_dir)
    if downloaded is None:
        what = f"{size_text(prepared)} of prepared weights" if prepared else "nothing"
        print(f"Removed {what}. The files of {flags.model} are not in the cache, and they stay.")
    else:
        print(f"Removed {flags.model}, which took {size_text(downloaded + prepared)}.")
