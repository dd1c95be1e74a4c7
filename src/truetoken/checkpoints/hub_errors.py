"""Turns a failure of the Hub's client into one line that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from truetoken.errors import LoadError

_is_offline = ContextVar("is_offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Inside the block, this thread asks nothing of the Hub."""
    token = _is_offline.set(True)
    try:
        yield
    finally:
        _is_offline.reset(token)


@contextmanager
def explaining_failure(
    name: str, revision: str | None, kind: type[LoadError] = LoadError
) -> Iterator[None]:
    """Surrounds every request to the Hub."""
    if _is_offline.get():
        raise LoadError(f"{name} is not fully downloaded; run `truetoken pull {name}`")
    try:
        yield
    except Exception as error:  # the client's transports share no root class
        raise kind(_explain(error, name, revision)) from error


def _explain(error: Exception, name: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated: ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}"
    cause = error.__cause__ or error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"{name} is neither a folder nor a model that the Hugging Face Hub lets you read; "
            "check the name, and for a private model run `hf auth login` or set HF_TOKEN"
        )
    if constants.HF_HUB_OFFLINE:
        return f"{name} is no folder, is not fully downloaded, and HF_HUB_OFFLINE is set"
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return f"cannot download {name}: {reason}"
