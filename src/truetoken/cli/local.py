"""What the commands that run a model in their own process share."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from truetoken.cli import INTERRUPTED
from truetoken.cli.flags import Only
from truetoken.config import EngineConfig, ServiceConfig
from truetoken.settings import Topic, flag

if TYPE_CHECKING:
    from truetoken.library.session import Session

OneModelConfig = Annotated[EngineConfig, Only(without=[Topic.ADAPTERS])]


@dataclass(frozen=True)
class StrideFlag:
    stride: int | None = flag(
        None, Topic.COMMAND, "The tokens by which a window moves on; by default all but one.", low=1
    )


@contextmanager
def loading() -> Iterator[None]:
    """Keeps a load quiet, and lets Ctrl-C end it."""
    logging.getLogger("truetoken").setLevel(logging.WARNING)
    try:
        yield
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)  # the threads of a download would hold up a normal exit


def open_session(engine: EngineConfig, config: ServiceConfig) -> "Session":
    with loading():
        from truetoken.library.session import Session

        return Session(engine, config)


def unescape(text: str) -> str:
    """A shell makes line breaks and tabs hard to type."""
    return text.replace(r"\n", "\n").replace(r"\t", "\t")
