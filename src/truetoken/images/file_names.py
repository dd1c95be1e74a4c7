"""Tells an image's file by its name, without importing Pillow."""

import os

from truetoken.paths import expand_user

# HEIC cannot be read, but a phone's photograph should get that as its error, and not be skipped.
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".pnm", ".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)


class PlainText(str):
    """A text that is known to be no path, whatever it looks like."""

    __slots__ = ()


def is_image_name(text: str) -> bool:
    """Whether it is one line that ends in an image's extension, or a URL whose path does.

    Letter case and outer whitespace do not matter.
    """
    name = text.strip()
    if name.startswith(("http://", "https://")) and " " not in name:
        name = name.partition("?")[0]
    return name[-8:].lower().endswith(_SUFFIXES) and "\n" not in name


def names_image_file(text: str) -> bool:
    # Unlike Path's, this isfile takes any text.
    return is_image_name(text) and os.path.isfile(expand_user(text.strip()))  # noqa: PTH113
