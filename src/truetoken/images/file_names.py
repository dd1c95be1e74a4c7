"""Tells an image's file by its name, without importing Pillow."""

import os

# HEIC cannot be read, but a phone's photograph should get that as its error, and not be skipped.
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".pnm", ".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)


def is_image_name(text: str) -> bool:
    """Whether it is one line that ends in an image's extension, in any letter case."""
    return text.lower().endswith(_SUFFIXES) and "\n" not in text


def names_image_file(text: str) -> bool:
    # Unlike Path's, these take any text.
    return is_image_name(text) and os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113
