"""Reads an image file as upright RGB pixels. Importing this module imports Pillow."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

# By their first bytes. Image.open would also try formats that start other programs, and would warn
# of a size that only our own limit should judge.
_READERS: dict[tuple[bytes, ...], Callable[[io.BytesIO], Image.Image]] = {
    (b"\x89PNG",): PngImagePlugin.PngImageFile,
    (b"\xff\xd8\xff",): JpegImagePlugin.JpegImageFile,
    (b"RIFF",): WebPImagePlugin.WebPImageFile,
    (b"GIF8",): GifImagePlugin.GifImageFile,
    (b"BM",): BmpImagePlugin.BmpImageFile,
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): TiffImagePlugin.TiffImageFile,
    (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"): PpmImagePlugin.PpmImageFile,
}
_FORMATS = "PNG, JPEG, WebP, GIF, BMP, TIFF, PNM or AVIF"
_WHITE = (255, 255, 255, 255)


class BadImageError(ValueError):
    """Its text completes a sentence that begins with the image's name."""


def open_image(data: bytes) -> Image.Image:
    """Reads only the header. Raises BadImageError."""
    reader = next((reader for starts, reader in _READERS.items() if data.startswith(starts)), None)
    if data[4:12] in (b"ftypavif", b"ftypavis"):
        reader = AvifImagePlugin.AvifImageFile
    if reader is None:
        raise BadImageError(f"is {_other_kind(data)}; give {_FORMATS}")
    with _explaining_damage():
        return reader(io.BytesIO(data))


def has_more_frames(image: Image.Image) -> bool:
    """Whether it is an animation, or has several pages. Raises BadImageError."""
    with _explaining_damage():
        return bool(getattr(image, "is_animated", False))


def upright_rgb(image: Image.Image) -> Image.Image:
    """Decodes it, turned as its EXIF says and laid on white. Raises BadImageError."""
    with _explaining_damage():
        # Pillow gives a PNM file's 16 bits the mode of 32.
        if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
            raise BadImageError("has 32-bit pixels, whose range is unknown; give 8 or 16 bits")
        if getattr(image, "tile", None) and getattr(image, "fp", True) is None:
            raise BadImageError("was closed before it was read; call its load() first")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            image = _from_16_bits(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, _WHITE)
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def pixel_digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256(f"{image.width} {image.height} ".encode())
    digest.update(image.tobytes())
    return digest.digest()


def as_file(image: Image.Image) -> bytes:
    """An RGB image in the format that takes the least time to write and to read."""
    image.save(file := io.BytesIO(), "PPM")
    return file.getvalue()


def _other_kind(data: bytes) -> str:
    if data.startswith(b"%PDF"):
        return "a PDF"
    if data[4:8] == b"ftyp":
        return "HEIC"
    return "of no known format" if data else "empty"


def _from_16_bits(image: Image.Image) -> Image.Image:
    """Takes the high byte, as Pillow does for colour. For grey it would clip each value to 255."""
    values = np.asarray(image)
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear).convert("L"))
    return grey


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except Image.DecompressionBombError:  # the readers of GIF, WebP and TIFF have a limit too
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise BadImageError(f"has too many pixels; its format's limit is {most:,} in all") from None
    except Exception as error:  # Pillow's readers raise errors of many classes
        raise BadImageError(f"is damaged: {str(error)[:200] or type(error).__name__}") from None
