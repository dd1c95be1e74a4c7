"""Holds a chat's images to the limits, decodes them and lays them out."""

import binascii
import hashlib
import os
import re
import reprlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import NamedTuple

from truetoken.cards import ModelCard
from truetoken.chat.image_rows import LaidOutImage
from truetoken.chat.images import ImagePart, ImageTokens
from truetoken.chat.json_fields import fault
from truetoken.config import Limits
from truetoken.errors import ContextLengthError, InvalidRequestError, setting
from truetoken.paths import expand_user
from truetoken.service import checks
from truetoken.service.callers import CALLER
from truetoken.service.workers import stop_if_abandoned
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import PromptImage, Request

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_NOT_BASE64 = re.compile(r"[^\w\s+/=-]", re.ASCII)
_URL_SAFE = str.maketrans("-_", "+/")
_INLINE = "give the file's bytes in base64, as in data:image/png;base64,iVBOR..."
_WHOLE_DETAIL = (None, "auto", "high", "original")
_MOST_REMEMBERED = 4096
_FEWEST_ROWS = 4
_USUAL_SIZE = (1024, 768)


class _Decoded(NamedTuple):
    digest: bytes
    size: tuple[int, int]
    has_more_frames: bool


class ImageReader:
    """Reads images for one model that takes them. Any thread may use it."""

    def __init__(self, card: ModelCard, limits: Limits) -> None:
        assert card.image_processor
        self._card, self._processor, self._limits = card, card.image_processor, limits
        # A call may render its chat many times, and a later turn brings its files again.
        self._files = weakref.WeakKeyDictionary[ImagePart, bytes]()
        self._decoded = OrderedDict[object, _Decoded]()
        self._lock = threading.Lock()

    @property
    def usual_rows(self) -> int:
        """About the tokens that an image takes."""
        return LaidOutImage(PromptImage(b"", b""), self._processor.layout(*_USUAL_SIZE)).num_rows

    def lay_out(self, parts: Sequence[ImagePart], cache_salt: str | None) -> list[LaidOutImage]:
        """Holds a chat's images to the limits by their headers, and then decodes them.

        Raises InvalidRequestError.
        """
        if len(parts) > (most := self._limits.max_images):
            limit = f"the limit is {most} ({setting('max_images')})"
            message = f"messages has {len(parts)} images, and {limit}"
            raise ContextLengthError(message, "messages")
        for part in parts:
            stop_if_abandoned()
            if part not in self._files:
                with _naming(part):
                    self._files[part] = self._checked_file(part.source)
        images, num_rows = [], 0
        for part in parts:
            images.append(self._read(part, cache_salt))
            if (num_rows := num_rows + images[-1].num_rows) > self._card.context_len:
                remedy = f": send fewer, or make each smaller with {setting('mm_processor_kwargs')}"
                subject = "the images have" + " at least" * (len(images) < len(parts))
                raise checks.too_long(subject, num_rows, self._card, "messages", remedy)
        return images

    def _read(self, part: ImagePart, cache_salt: str | None) -> LaidOutImage:
        stop_if_abandoned()
        file = self._files[part]
        with _naming(part):
            digest, size, has_more_frames = self._decode(file, cache_salt)
            layout = self._processor.layout(*size)
        warnings = [f"Only the first frame or page of {part.where} was read."] * has_more_frames
        if _shows_one_of_several(part.source):
            warnings.append(f"Only the present frame or page of {part.where} was read.")
        if part.detail not in _WHOLE_DETAIL:
            warnings.append(
                f"An image's detail {reprlib.repr(part.detail)} has no effect: "
                "the model's own processor sets its size."
            )
        return LaidOutImage(PromptImage(digest, file), layout, tuple(warnings))

    def _checked_file(self, source: object) -> bytes:
        from PIL import Image

        from truetoken.images.decoding import as_file, open_image, upright_rgb

        if isinstance(source, Image.Image):
            self._check_pixels(*source.size)
            return as_file(upright_rgb(source))
        file = self._bytes_of(source)
        self._check_bytes(len(file))
        self._check_pixels(*open_image(file).size)
        return file

    def _bytes_of(self, source: object) -> bytes:
        """JSON holds no path object, so no request over a network can name a file."""
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, os.PathLike):
            try:
                with (path := expand_user(os.fsdecode(source))).open("rb") as file:
                    self._check_bytes(path.stat().st_size)
                    return file.read(self._limits.max_image_bytes + 1)
            except OSError as error:
                raise ValueError(f"cannot be read: {error.strerror}") from None
        if not isinstance(source, str):
            raise ValueError(f"holds no image, and no file is known by an id; {_INLINE}")
        head = _DATA_URL.match(source)
        if _NOT_BASE64.search(text := source[head.end() :] if head else source):
            kind = (
                "is not in base64"
                if head
                else "is a URL or a path, and none is ever read from such a part"
            )
            raise ValueError(f"{kind}; {_INLINE}")
        try:
            return binascii.a2b_base64(text.translate(_URL_SAFE) + "==")
        except binascii.Error:
            raise ValueError(f"is not in base64; {_INLINE}") from None

    def _check_bytes(self, count: int) -> None:
        if count > (most := self._limits.max_image_bytes):
            raise ValueError(f"has {count:,} bytes; the limit is {most:,}, so shrink it")

    def _check_pixels(self, width: int, height: int) -> None:
        if not 0 < width * height <= (most := self._limits.max_image_pixels):
            raise ValueError(
                f"has {width} by {height} pixels; the limit is {most:,} in all, so shrink it"
            )

    def _decode(self, file: bytes, cache_salt: str | None) -> _Decoded:
        from truetoken.images import decoding

        # Apart for each caller, whose times would otherwise show what others have sent.
        key = CALLER.get().own_salt(cache_salt), hashlib.sha256(file).digest()
        if (found := self._decoded.get(key)) is None:
            has_more_frames = decoding.has_more_frames(opened := decoding.open_image(file))
            image = decoding.upright_rgb(opened)
            found = _Decoded(decoding.pixel_digest(image), image.size, has_more_frames)
        with self._lock:
            self._decoded[key] = found
            self._decoded.move_to_end(key)
            if len(self._decoded) > _MOST_REMEMBERED:
                self._decoded.popitem(last=False)
        return found


def refuse_bare_rows(requests: Iterable[Request], card: ModelCard, tokenizer: Tokenizer) -> None:
    """Refuses a chat's ids or text that have lost their images, which would give nonsense."""
    assert card.image_processor
    token = ImageTokens.of(card.image_processor, tokenizer.special_tokens).names["image_token"]
    row_id = tokenizer.backend.token_to_id(token)
    for ids in {id(r.prompt_ids): r.prompt_ids for r in requests if not r.views}.values():
        # A text may well mention the token, but not many times in a row.
        runs = (list(run) for each, run in groupby(ids) if each == row_id)
        if ids.count(row_id or -1) >= _FEWEST_ROWS and max(map(len, runs)) >= _FEWEST_ROWS:
            raise InvalidRequestError(
                f"The prompt has an image's {token} tokens without the image, which neither text "
                "nor token ids can carry. Give the messages that hold it.",
                "prompt",
            )


def _shows_one_of_several(source: object) -> bool:
    """Whether it is a Pillow image with frames. Those of a camera's MPO are only previews."""
    from PIL import Image

    from truetoken.images.decoding import BadImageError, has_more_frames

    with suppress(BadImageError):  # a GIF whose file is closed cannot tell
        return (
            isinstance(source, Image.Image) and source.format != "MPO" and has_more_frames(source)
        )
    return False


@contextmanager
def _naming(part: ImagePart) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except ValueError as error:
        name = f"({os.fspath(part.source)}) " if isinstance(part.source, os.PathLike) else ""
        raise fault(part.where, f"{name}{error}") from None
