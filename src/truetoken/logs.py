"""Keeps what clients sent out of the log: an exception's text may quote a prompt."""

import logging
import traceback


def hide_exception_text() -> None:
    """From now on, a logged traceback has its frames and its type, but no message."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(_replace_traceback)


def _replace_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and (error := record.exc_info[1]) is not None:
        record.exc_info, record.exc_text = None, _describe(error)
    return True


def _describe(last: BaseException) -> str:
    chain: list[BaseException] = []
    error: BaseException | None = last
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return "\n\nThat led to:\n\n".join(
        "Traceback (most recent call last):\n"
        + "".join(traceback.format_tb(link.__traceback__))
        + f"{type(link).__name__} (its text may quote a request, and is not logged)"
        for link in reversed(chain)
    )
