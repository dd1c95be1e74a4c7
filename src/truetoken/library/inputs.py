"""Reads what people have at hand as a call's inputs: one, a list, an array or an iterator."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import repeat
from numbers import Integral
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

from truetoken.errors import InvalidRequestError
from truetoken.library.calls import Inputs, Lazy, warn
from truetoken.library.images import (
    is_image,
    paths_as_texts,
    present_frame,
    read_if_open,
    with_local_images,
)
from truetoken.library.options import CHAT_OPTIONS
from truetoken.service import Chat, PromptInput

if TYPE_CHECKING:
    from PIL.Image import Image

Messages = Sequence[Mapping[str, Any]]
TextOrIds = str | Sequence[int]
TextOrImage: TypeAlias = "str | os.PathLike[str] | bytes | BinaryIO | Image"

_END = object()


def as_list(name: str, value: Any) -> list[Any]:
    """Takes tuples, generators, arrays and a data frame's column."""
    return list(each_of(name, value))


def each_of(name: str, value: Any) -> Iterator[Any]:
    """As `as_list`, one item at a time."""
    if hasattr(value, "columns"):  # iterating would give the columns or their names
        message = f'{name} must be one column of a table, such as table["text"], not the table'
        raise InvalidRequestError(message, name)
    if is_image(value) and not isinstance(value, bytes):
        message = f"{name} must be a list, not {type(value).__name__}; an image goes in a message"
        raise InvalidRequestError(message, name)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidRequestError(f"{name} must be a list, not {type(value).__name__}", name)
    return map(_plain, _plain(value))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def read_list(name: str, value: Any) -> Inputs:
    """Inputs that always come as many."""
    if isinstance(value, Lazy):
        return Inputs(each_of(name, value.items), lazy=value)
    return Inputs(as_list(name, value))


def read_texts(name: str, value: Any) -> Inputs:
    """One text, or many inputs."""
    return Inputs([value], is_single=True) if isinstance(value, str) else read_list(name, value)


def read_texts_or_images(name: str, value: Any) -> Inputs:
    """One text or image, or many inputs."""
    if isinstance(value, str) or is_image(value):
        return Inputs([read_if_open(value)], is_single=True)
    lazy = value if isinstance(value, Lazy) else None
    items = map(read_if_open, each_of(name, given := lazy.items if lazy else value))
    if isinstance(given, Iterator):
        items = map(present_frame, items)
    return Inputs(items if lazy else list(items), lazy=lazy)


def read_sources(name: str, value: Any) -> Inputs:
    """One text, list of ids or list of messages; or many inputs."""
    inputs = read_texts(name, value)
    items = inputs.items
    is_one = isinstance(items, list) and items and isinstance(items[0], Integral | Mapping)
    inputs = Inputs([items], is_single=True) if is_one else inputs
    warn(() if inputs.lazy else paths_as_texts(inputs.items))
    return inputs


def with_own(inputs: Inputs, name: str, value: Any, is_shared: bool) -> Inputs:
    """Pairs each input with an argument's value: the one that all share, or its own."""
    if is_shared or inputs.is_single:
        values: Iterator[Any] = repeat(_plain(value))
    else:
        values = each_of(name, value)
    wrong_count = InvalidRequestError(f"{name} must have one value for each input", name)

    def pairs() -> Iterator[tuple[Any, Any]]:
        for item in inputs.items:
            if (own := next(values, _END)) is _END:
                raise wrong_count
            yield item, own
        # An iterator, such as itertools.count(), may go on.
        if isinstance(value, Sized) and not isinstance(values, repeat) and any(1 for _ in values):
            raise wrong_count

    return inputs._replace(items=pairs() if inputs.lazy else list(pairs()))


def as_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{name} must be a text, not {type(value).__name__}", name)
    return value


def as_prompt(name: str, value: Any, options: Mapping[str, Any]) -> PromptInput:
    """A text, token ids, or messages with the options that belong to a chat."""
    value = _plain(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        given = (name for name in CHAT_OPTIONS if options.get(name) is not None)
        messages = list(map(with_local_images, value))
        return Chat(messages=messages, **{CHAT_OPTIONS[name]: options[name] for name in given})
    if not isinstance(value, str | list | tuple):
        message = f"{name} must be a text, token ids or messages, not {type(value).__name__}"
        raise InvalidRequestError(message, name)
    for option in CHAT_OPTIONS:
        if options.get(option):
            raise InvalidRequestError(f"{option} needs messages", option)
    return value


def as_template(name: str, value: Any) -> str | list[Any] | None:
    """A prompt that is yet to be filled in: a text, or messages."""
    if isinstance(value, str | None):
        return value
    return list(map(with_local_images, each_of(name, value)))


def as_chat(value: Any, options: Mapping[str, Any]) -> Chat:
    """Messages, or a text as the user's message."""
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else _plain(value)
    if isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping):
        chat = as_prompt("messages", messages, options)
        assert isinstance(chat, Chat)
        return chat
    message = 'messages must be a list of objects such as {"role": "user", "content": "Hi"}'
    raise InvalidRequestError(message, "messages")
