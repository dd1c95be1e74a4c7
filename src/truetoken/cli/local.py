"""What the commands that run a model in their own process share."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from truetoken.cli import INTERRUPTED
from truetoken.config import DEFAULT_MODEL, EngineConfig
from truetoken.service import ServiceConfig

if TYPE_CHECKING:
    from truetoken.library.session import Session

ModelOption = Annotated[str | None, Option("--model", "-m", help="Another way to give MODEL.")]
StrideOption = Annotated[
    int | None, Option(help="The tokens by which a window moves on; by default all but one.", min=1)
]


@contextmanager
def loading() -> Iterator[None]:
    """Keeps a load quiet, and lets Ctrl-C end it."""
    logging.getLogger("truetoken").setLevel(logging.WARNING)
    try:
        yield
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)  # the threads of a download would hold up a normal exit


def open_session(engine: EngineConfig, model: str | None, config: ServiceConfig) -> "Session":
    if model is not None and engine.model not in (model, DEFAULT_MODEL):
        raise BadParameter(f"give MODEL or --model, not both {engine.model} and {model}")
    with loading():
        from truetoken.library.session import Session

        return Session(replace(engine, model=model or engine.model), config)


def unescape(text: str) -> str:
    """A shell makes line breaks and tabs hard to type."""
    return text.replace(r"\n", "\n").replace(r"\t", "\t")
