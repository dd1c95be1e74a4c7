"""The images in messages. In a message's text, a line with a mark stands for each.

A chat can so be rearranged, joined and cut as text, and its images keep their places.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from truetoken.chat.control_tokens import secret_word
from truetoken.images.processors import Processor

IMAGE_KINDS = ("image", "image_url", "input_image", "image_pil")
# Where the protocols, transformers and vLLM put the image in a part. The first two may be objects.
_SOURCE_KEYS = ("image_url", "source", "image", "image_pil", "url", "path", "base64")
_INNER_KEYS = ("url", "data")
IMAGE_KEYS = frozenset({"type", "detail", "file_id", *_SOURCE_KEYS})
MARK_START, _MARK_END = "\ue000image", "\ue001"
_MARK = re.compile(rf"\n?({MARK_START}\d{{31}}{_MARK_END})\n?")


@dataclass(eq=False)
class ImagePart:
    """An image as a caller gave it. Nothing of it is read unless the model takes images."""

    source: object  # inline data; from the library also a path, bytes or a Pillow image
    where: str
    kind: str = "image"
    detail: object = None
    is_asked_about: bool = False  # so it may not be left out
    mark: str = field(default_factory=lambda: MARK_START + secret_word() + _MARK_END, init=False)

    @classmethod
    def of(cls, fields: Mapping[str, Any], where: str) -> "ImagePart":
        source = next((fields[k] for k in _SOURCE_KEYS if fields.get(k) is not None), None)
        if isinstance(source, ImagePart):  # from a protocol that knows its place better
            return source
        detail = fields.get("detail")
        if isinstance(inner := source, Mapping):
            source = next((inner[key] for key in _INNER_KEYS if inner.get(key) is not None), None)
            detail = inner.get("detail", detail)
        return cls(source, where, fields["type"], detail)


class ImageTokens(NamedTuple):
    """A processor's special tokens, as one tokenizer spells them."""

    names: Mapping[str, str]
    placeholder: str  # which a template writes, and an image's layout replaces
    in_template: str  # the placeholder, with what templates write round it

    @classmethod
    def of(cls, processor: Processor, special_tokens: Mapping[str, str]) -> "ImageTokens":
        names = {name: special_tokens.get(name, text) for name, text in processor.tokens.items()}
        texts = processor.placeholder, processor.in_template
        return cls(names, *(text.format_map(names) for text in texts))


def images_in(text: str | None, known: Mapping[str, ImagePart]) -> tuple[ImagePart, ...]:
    """Those of the images, which are known by their marks, that the text holds."""
    return (
        tuple(known[mark] for mark in _MARK.findall(text or "") if mark in known) if known else ()
    )


def pieces_of(text: str, known: Mapping[str, ImagePart]) -> Iterator[str | ImagePart]:
    """The text's images, and the texts between them without the line ends that set a mark apart."""
    start = 0
    for match in _MARK.finditer(text):
        if match[1] in known:
            yield from [text[start : match.start()]] * (start < match.start())
            yield known[match[1]]
            start = match.end()
    yield from [text[start:]] * (start < len(text))


def by_mark(images: Sequence[ImagePart]) -> dict[str, ImagePart]:
    return {image.mark: image for image in images}


def without_marks(text: str) -> str:
    return _MARK.sub(" [image] ", text)
