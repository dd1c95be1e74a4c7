"""What the commands that run a model of their own share."""

import inspect
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from truetoken.cli import INTERRUPTED
from truetoken.cli.flags import Only
from truetoken.config import COMPARE_WINDOW, ClusterConfig, EngineConfig, ServiceConfig
from truetoken.settings import Topic, flag

if TYPE_CHECKING:
    from truetoken import LLM

OneModelConfig = Annotated[EngineConfig, Only(without=[Topic.ADAPTERS])]
JOB_CACHE_TOKENS = 4096  # enough for the prefixes that neighbouring rows share


def unescape(text: str) -> str:
    """A shell makes line breaks and tabs hard to type."""
    return text.replace(r"\n", "\n").replace(r"\t", "\t")


@dataclass(frozen=True)
class WindowFlags:
    window: int | None = flag(
        None,
        Topic.COMMAND,
        f"Tokens read at once; by default the context, or for compare at most {COMPARE_WINDOW}.",
        low=2,
    )
    stride: int | None = flag(
        None,
        Topic.COMMAND,
        "The tokens by which a window moves on: by default all but one, or with score --by half.",
        low=1,
    )


@dataclass(frozen=True)
class StartFlag:
    start_token: str | None = flag(
        None,
        Topic.COMMAND,
        "What a text follows: a token, none, bos or eos. With no context, by default document: the "
        "token that begins one.",
        parse=unescape,
        metavar="TEXT",
    )


@contextmanager
def quiet_loading(*, is_orderly: bool = False) -> Iterator[None]:
    """Keeps a load quiet, and lets Ctrl-C end it. Only Ray needs an orderly stop."""
    logging.getLogger("truetoken").setLevel(logging.WARNING)
    try:
        yield
    except KeyboardInterrupt:
        if is_orderly:
            raise
        os._exit(INTERRUPTED)  # the threads of a download would hold up a normal exit


def open_llm(
    engine: EngineConfig, service: ServiceConfig | None = None, cluster: ClusterConfig | None = None
) -> "LLM":
    """The library's model, with the settings that its arguments share with these flags."""
    with quiet_loading(is_orderly=bool(cluster and cluster.has_replicas)):
        from truetoken import LLM

        given = {k: v for each in (engine, service, cluster) if each for k, v in vars(each).items()}
        taken = inspect.signature(LLM).parameters
        return LLM(**{name: value for name, value in given.items() if name in taken})
