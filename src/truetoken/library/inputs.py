"""Reads what people have at hand as a call's inputs: one, a list, an array or an iterator."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import repeat
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from truetoken.errors import InvalidRequestError
from truetoken.images.file_names import is_image_name, names_image_file
from truetoken.library.calls import Inputs, Lazy
from truetoken.library.options import CHAT_OPTIONS
from truetoken.service import Chat, PromptInput

if TYPE_CHECKING:
    from PIL.Image import Image

Messages = Sequence[Mapping[str, Any]]
TextOrIds = str | Sequence[int]
TextOrImage: TypeAlias = "str | os.PathLike[str] | bytes | Image"

DATA_URL_START = "data:image/"
_END = object()
_URL = re.compile(r"data:|\w+://")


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
    return Inputs([value], is_single=True) if is_image(value) else read_texts(name, value)


def read_sources(name: str, value: Any) -> Inputs:
    """One text, list of ids or list of messages; or many inputs."""
    inputs = read_texts(name, value)
    items = inputs.items
    is_one = isinstance(items, list) and items and isinstance(items[0], Integral | Mapping)
    return Inputs([items], is_single=True) if is_one else inputs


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
        messages = list(map(_with_local_images, value))
        return Chat(messages=messages, **{CHAT_OPTIONS[name]: options[name] for name in given})
    if not isinstance(value, str | list | tuple):
        message = f"{name} must be a text, token ids or messages, not {type(value).__name__}"
        raise InvalidRequestError(message, name)
    for option in CHAT_OPTIONS:
        if options.get(option):
            raise InvalidRequestError(f"{option} needs messages", option)
    return value


def is_image(value: object) -> bool:
    """Whether it is a path, a file's bytes or a Pillow image. Pillow is not imported for this."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(value, os.PathLike | bytes) or bool(
        pillow and isinstance(value, pillow.Image)
    )


def no_such_image(name: str, param: str, remedy: str) -> InvalidRequestError:
    """For a text that ends like an image's name. `remedy` says how to pass it as a text."""
    problem = "is a URL; download the image" if _URL.match(name) else "names no file"
    return InvalidRequestError(f"{name[-200:]!r} {problem}. If it is a text, {remedy}", param)


def _with_local_images(message: Any) -> Any:
    """A content may list bare texts and images, and an `image` part may name its file."""
    if not isinstance(message, Mapping):
        return message
    if isinstance(images := message.get("images"), list) and any(map(is_image, images)):
        raise InvalidRequestError('a message has "images"; list them in its content', "messages")
    content = [content] if is_image(content := message.get("content")) else content
    is_list = isinstance(content, list | tuple)
    return {**message, "content": list(map(_as_part, content or ()))} if is_list else message


def _as_part(item: Any) -> Any:
    match item:
        case str() if names_image_file(item) or item.startswith(DATA_URL_START):
            return _as_part({"type": "image", "image": item})
        case str() if is_image_name(item):
            raise no_such_image(item, "messages", 'give {"type": "text", "text": ...}')
        case str():
            return {"type": "text", "text": item}
        case {"type": "image"}:
            names = (key for key in ("image", "path", "url") if isinstance(item.get(key), str))
            return {**item, **{k: Path(item[k]) for k in names if not _URL.match(item[k])}}
        case Mapping():
            return item
    if not is_image(item):
        raise InvalidRequestError(
            f"a message's content holds {type(item).__name__}; it takes texts, parts, and images "
            "as paths, bytes or Pillow's, such as Image.fromarray(array)",
            "messages",
        )
    return {"type": "image", "image": item}


def as_template(name: str, value: Any) -> str | list[Any] | None:
    """A prompt that is yet to be filled in: a text, or messages."""
    if isinstance(value, str | None):
        return value
    return list(map(_with_local_images, each_of(name, value)))


def as_chat(value: Any, options: Mapping[str, Any]) -> Chat:
    """Messages, or a text as the user's message."""
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else _plain(value)
    if isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping):
        chat = as_prompt("messages", messages, options)
        assert isinstance(chat, Chat)
        return chat
    message = 'messages must be a list of objects such as {"role": "user", "content": "Hi"}'
    raise InvalidRequestError(message, "messages")
