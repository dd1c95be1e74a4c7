"""When torch or transformers fails: at load, or in a step."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers.utils import logging as their_logging

from truetoken.errors import LoadError

logger = logging.getLogger(__name__)

_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;]*m")
_MAX_CHARS = 400


def describe_error(error: Exception) -> str:
    text = " ".join(_TERMINAL_STYLE.sub("", str(error)).split())
    if len(text) > _MAX_CHARS:
        text = text[:_MAX_CHARS] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def report_step_failure(error: Exception) -> str:
    """Logs an error that ends one sequence, and returns what its caller is told.

    Some errors leave CUDA unusable. Those are raised again here, and stop the engine.
    """
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    logger.error("The model failed on a sequence", exc_info=error)
    return f"the model failed: {type(error).__name__}"


@contextmanager
def guarded_load(failure: str) -> Iterator[None]:
    """Keeps transformers' reports off the log, and turns any error into a LoadError."""
    verbosity, had_bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity(logging.CRITICAL)
    their_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    except (LoadError, MemoryError):
        raise
    except Exception as error:  # a model's code may raise anything
        raise LoadError(f"{failure}: {describe_error(error)}") from error
    finally:
        their_logging.set_verbosity(verbosity)
        if had_bars:
            their_logging.enable_progress_bar()  # type: ignore[no-untyped-call]
