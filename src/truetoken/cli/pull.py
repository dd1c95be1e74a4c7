"""`truetoken pull`."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Annotated

from truetoken.cli.flags import Only
from truetoken.cli.local import quiet_loading
from truetoken.config import MODEL_FLAGS, MODEL_HELP, EngineConfig
from truetoken.errors import UnsupportedModelError
from truetoken.machine import size_text
from truetoken.progress import ByteProgress
from truetoken.settings import REQUIRED, Topic, flag

_SETTINGS = Only(
    *("revision", "download_dir", "trust_remote_code", "tokenizer"),
    *("dtype", "quantization", "weight_packing", "threads"),
)


@dataclass(frozen=True)
class PullFlags:
    model: str = flag(REQUIRED, Topic.MODEL, MODEL_HELP, *MODEL_FLAGS, is_positional=True)


def pull(flags: PullFlags, config: Annotated[EngineConfig, _SETTINGS]) -> None:
    """Download a model, and prepare its weights so that it loads at once.

    Give the --dtype and --quantization that it will run with.
    """
    from truetoken.pulling import Pull

    pulling = Pull(replace(config, model=flags.model))
    with quiet_loading():
        checkpoint = pulling.download()  # the Hub's client draws its own progress
        try:
            with closing(ByteProgress("Preparing", lambda: pulling.progress()[1:])):
                path = pulling.prepare(checkpoint)
        except UnsupportedModelError as error:
            print(f"{flags.model} is downloaded, and runs on torch, since {error}.")
            return
    size = size_text(path.stat().st_size)
    print(f"{flags.model} is ready. Its prepared weights take {size} in {path.parent}.")
