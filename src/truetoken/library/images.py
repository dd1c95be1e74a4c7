"""Finds the images among a library call's inputs, where a text may be an image's path."""

import io
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from truetoken.errors import InvalidRequestError, TruetokenWarning
from truetoken.images.file_names import is_image_name, names_image_file

_DATA_URL = "data:image/"
_URL = re.compile(r"data:|\w+://")
_OF_A_PATH = re.compile(r"[/\\]|\.\w{2,4}$")
_KINDS = "paths, bytes, open files or Pillow's, such as Image.fromarray(array)"


def is_image(value: object) -> bool:
    """Whether it is a path, a file's bytes, an open file or a Pillow image."""
    pillow = sys.modules.get("PIL.Image")  # whoever has such an image has imported it
    return isinstance(value, os.PathLike | bytes | io.BufferedIOBase) or bool(
        pillow and isinstance(value, pillow.Image)
    )


def read_if_open(item: Any) -> Any:
    """An open file is read from its start, as Pillow reads it, so a later turn can use it again."""
    if not isinstance(item, io.BufferedIOBase):
        return item
    if item.seekable():
        item.seek(0)
    return item.read()


def present_frame(item: Any) -> Any:
    """Pillow's iterator over frames yields one image again and again, which it moves on."""
    return item.copy() if is_image(item) and getattr(item, "is_animated", False) else item


def with_local_images(message: Any) -> Any:
    """A content may list bare texts and images, and an `image` part may name its file."""
    if not isinstance(message, Mapping):
        return message
    if isinstance(images := message.get("images"), list) and images:
        raise InvalidRequestError('a message has "images"; list them in its content', "messages")
    content = [content] if is_image(content := message.get("content")) else content
    is_list = isinstance(content, list | tuple)
    return {**message, "content": list(map(_as_part, content or ()))} if is_list else message


def _as_part(item: Any) -> Any:
    match item:
        case str() if image := _image_in(item):
            return {"type": "image", "image": image}
        case str() if is_image_name(item) or _holds_images(item):
            raise _no_image(item, "messages", 'give {"type": "text", "text": ...}')
        case str():
            return {"type": "text", "text": item}
        case {"type": "image"}:
            names = (key for key in ("image", "path", "url") if isinstance(item.get(key), str))
            return {**item, **{k: Path(item[k]) for k in names if not _URL.match(item[k])}}
        case Mapping():
            return item
    if not is_image(item):
        kind = type(item).__name__
        message = f"a message's content holds {kind}; it takes texts, parts, and images as {_KINDS}"
        raise InvalidRequestError(message, "messages")
    return {"type": "image", "image": read_if_open(item)}


def paths_as_texts(prompts: Iterable[object]) -> list[TruetokenWarning]:
    """Warns of a prompt, or a message's whole content, that is only the name of an image's file."""
    texts = (
        part.get("content") if isinstance(part, Mapping) else part
        for prompt in prompts
        for part in (prompt[-1:] if isinstance(prompt, list) else [prompt])
    )
    return [
        TruetokenWarning(
            f"only the name {text!r} was read, as a text; an image goes in a list, as in "
            '[{"role": "user", "content": [path, question]}]'
        )
        for text in texts
        if isinstance(text, str) and names_image_file(text)
    ]


class ImagesAmongTexts:
    """Tells which of a call's texts stand for images, where it takes both.

    What looks like a path and names no image is a text only if most of the inputs are texts. Of an
    iterator, those so far count.
    """

    def __init__(self, items: Iterable[object], *, is_lazy: bool) -> None:
        self._is_lazy = is_lazy
        self._images_less_texts = 0 if is_lazy else sum(map(_vote, items))

    def image_in(self, item: object) -> object:
        """The image that the next input is or names, or else None. Raises InvalidRequestError."""
        if self._is_lazy:
            self._images_less_texts += _vote(item)
        if is_image(item):
            return item
        if not isinstance(item, str):
            message = f"texts holds {type(item).__name__}; it takes texts, and images as {_KINDS}"
            raise InvalidRequestError(message, "texts")
        if image := _image_in(item):
            return image
        lead = self._images_less_texts
        seems_an_image = lead >= 0 and (is_image_name(item) or _holds_images(item))
        if seems_an_image or (lead > 0 and _may_be_path(item.strip())):
            raise _no_image(item, "texts", "give a prompt with {text}")
        return None


def _vote(item: object) -> int:
    """1 for what seems an image. A name that has spaces and names no file may be a sentence."""
    if not isinstance(item, str):
        return 1 if is_image(item) else -1
    is_one_name = is_image_name(item) and " " not in item.strip()
    return 1 if is_one_name or _image_in(item) or _holds_images(item) else -1


def _may_be_path(word: str) -> bool:
    """An empty one stands where a path is missing."""
    return not word or (" " not in word and bool(_OF_A_PATH.search(word)))


def _image_in(text: str) -> str | Path | None:
    if text.startswith(_DATA_URL):
        return text
    return Path(text.strip()) if names_image_file(text) else None


def _holds_images(text: str) -> bool:
    """Whether it names a PDF file, or is a path to a folder that has images."""
    if text[-4:].lower() == ".pdf":
        return os.path.isfile(text)  # noqa: PTH113  (it takes any text)
    is_folder = "/" in text and os.path.isdir(text) and os.access(text, os.R_OK)  # noqa: PTH112
    return is_folder and any(is_image_name(path.name) for path in Path(text).iterdir())


def _no_image(text: str, param: str, remedy: str) -> InvalidRequestError:
    """`remedy` says how to pass it as a text."""
    if _URL.match(name := text.strip()):
        problem = "is a URL; download the image"
    elif os.path.isdir(name):  # noqa: PTH112
        problem = "is a folder; list its images, as sorted(Path(folder).glob('*.jpg')) does"
    elif os.path.isfile(name):  # noqa: PTH113
        problem = "does not end in an image's extension; convert it, or give it as a Path"
    else:
        problem = "names no file" + f" in {Path.cwd()}" * (not Path(name).is_absolute())
    return InvalidRequestError(f"{name[-200:]!r} {problem}. If it is a text, {remedy}", param)
