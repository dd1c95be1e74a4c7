"""Ties what a request holds, such as a loaded model, to the request's end."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

_releases: ContextVar[ExitStack] = ContextVar("releases")


@contextmanager
def request_scope() -> Iterator[None]:
    """Surrounds one request, with the tasks that it starts."""
    with ExitStack() as stack:
        stack.callback(_releases.reset, _releases.set(stack))
        yield


def at_request_end(release: Callable[[], object]) -> None:
    _releases.get().callback(release)
