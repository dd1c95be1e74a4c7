"""Every error that truetoken raises on purpose. Each message is one line for the user.

A message refers to a request's option with `option()`, and to an operator's setting with
`setting()`. Each front end then spells those as its callers know them, with `field_names`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import SequenceMatcher

# Unicode's noncharacters for internal use. A reference is MARK name SEPARATOR detail MARK.
_MARK, _SEPARATOR = "\ufdd0", "\ufdd1"


def option(name: str, lead: str = "") -> str:
    """Refers to an option. A front end that lacks it drops it, with the words that `lead` to it."""
    return f"{_MARK}{name}{_SEPARATOR}{lead}{_MARK}"


def setting(name: str, value: object = None) -> str:
    """Refers to a setting, which shows as `--dtype bfloat16` or as `dtype='bfloat16'`."""
    flag = ("--no-" if value is False else "--") + name.replace("_", "-")
    flag += "" if isinstance(value, bool | None) else f" {value}"
    return option(flag, name if value is None else f"{name}={value!r}")


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """The end of a message that suggests the models whose names are nearest. It may be empty."""

    def core(text: str) -> str:
        return re.sub(r"[\W_]|latest$", "", text[-200:].rpartition("/")[2].lower())

    def likeness(other: str) -> float:
        ratio = SequenceMatcher(None, core(name), core(other)).ratio()
        return max(ratio, 0.8) if len(core(name)) > 3 and core(name) in core(other) else ratio

    scores = {other: likeness(other) for other in names if other != name}
    best = max((0.8, *scores.values()))
    nearest = [other for other, score in scores.items() if score == best][:3]
    return f"; did you mean {' or '.join(nearest)}?" if nearest else ""


def _references(marked: str) -> Iterator[tuple[str, str, str]]:
    """Each run of plain text, with the name and the detail of the reference after it."""
    pieces = [*marked.split(_MARK), ""]
    for text, reference in zip(pieces[::2], pieces[1::2], strict=False):
        name, _, detail = reference.partition(_SEPARATOR)
        yield text, name, detail


def plain(marked: str, *, flags: bool = True) -> str:
    """The text with each reference written out. Without `flags`, settings are Python arguments."""
    return "".join(
        text + ((name if flags else detail) if name.startswith("--") else detail + name)
        for text, name, detail in _references(marked)
    )


def renamed(marked: str, names: Mapping[str, str | None]) -> str:
    """The same text with these names in its references. One whose name is None is dropped."""
    return "".join(
        text + (option(own, detail) if (own := names.get(name, name)) else "")
        for text, name, detail in _references(marked)
    )


@contextmanager
def field_names(names: Mapping[str, str | None], *, flags: bool = True) -> Iterator[None]:
    """Makes errors use a front end's own names: `{"max_tokens": "max_new_tokens"}`.

    None is an option that the front end lacks. Without `flags`, settings are Python arguments.
    """
    try:
        yield
    except TruetokenError as error:
        error.marked = renamed(error.marked, names)
        error.args = (plain(error.marked, flags=flags),)
        if isinstance(error, InvalidRequestError) and error.param:
            error.param = names.get(error.param, error.param)
        raise


class TruetokenError(Exception):
    """The root of our errors."""

    def __init__(self, message: str = "") -> None:
        super().__init__(plain(message))
        self.marked = message  # with its references, for quoting in another error


class TruetokenWarning(UserWarning):
    """Something that was asked for was relaxed or left out. A reply lists these in `warnings`.

    A `code` tells a program the kind of a warning about a scored text.
    """

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class UsageError(TruetokenError):
    """The command line is wrong."""


class LoadError(TruetokenError):
    """The model or the server cannot start."""


class UnknownModelError(LoadError):
    """A name is no path, and the Hub does not answer to it."""


class UnsupportedModelError(LoadError):
    """The checkpoint is sound, but this backend cannot give its true numbers."""


class MissingExtraError(LoadError):
    """A feature needs an optional part of the package."""

    @classmethod
    def naming(cls, extra: str, reason: str) -> "MissingExtraError":
        return cls(f'{reason}; in a clone of truetoken, run: pip install ".[{extra}]"')


class DeviceError(TruetokenError):
    """A GPU is missing, or has failed. While a model loads, this becomes a LoadError."""


class DeviceMemoryError(DeviceError, MemoryError):
    """A GPU has too little memory. It can still be used."""


class InvalidRequestError(TruetokenError, ValueError):
    """The caller's mistake. `param` names the field, and `code` is OpenAI's where one fits.

    A message that opens with `param` refers to it, and needs no `option()` there.
    """

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        if param and message.startswith(tuple(param + mark for mark in " .:[")):
            message = option(param) + message.removeprefix(param)
        super().__init__(message)
        self.param = param
        self.code = code


class ContextLengthError(InvalidRequestError):
    """The prompt has `num_tokens` tokens, or at least that many, and the context holds `limit`."""

    def __init__(
        self, message: str, param: str | None = None, *, num_tokens: int = 0, limit: int = 0
    ) -> None:
        super().__init__(message, param, "context_length_exceeded")
        self.num_tokens = num_tokens
        self.limit = limit


class ModelNotFoundError(InvalidRequestError):
    """The request names a model that is not the one served."""


class OverloadedError(TruetokenError):
    """The queue is full. The same request may succeed later."""


class GenerationError(TruetokenError):
    """A fault of ours ended a request."""


class EngineDeadError(GenerationError):
    """The engine has stopped and serves nothing more."""
