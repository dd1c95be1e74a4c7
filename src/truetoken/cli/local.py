"""What the commands that run a model in their own process share."""

import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from truetoken.cli import INTERRUPTED
from truetoken.config import DEFAULT_MODEL, EngineConfig
from truetoken.service import ServiceConfig

if TYPE_CHECKING:
    from truetoken.library.session import Session

ModelOption = Annotated[str | None, Option("--model", "-m", help="Another way to give MODEL.")]


def open_session(engine: EngineConfig, model: str | None, config: ServiceConfig) -> "Session":
    if model is not None and engine.model not in (model, DEFAULT_MODEL):
        raise BadParameter(f"give MODEL or --model, not both {engine.model} and {model}")
    logging.getLogger("truetoken").setLevel(logging.WARNING)
    try:
        from truetoken.library.session import Session

        return Session(replace(engine, model=model or engine.model), config)
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)  # the threads of a download would hold up a normal exit
