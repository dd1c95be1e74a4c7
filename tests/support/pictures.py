"""Pictures that are drawn from a seed, and the forms in which callers send them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw


def picture(width, height, seed=0):
    """Shapes on a noisy gradient, so that a wrong filter, order or position changes the numbers."""
    rng = np.random.default_rng(seed)
    gradient = np.linspace(rng.integers(200, size=3), rng.integers(200, size=3), width)
    image = Image.fromarray((gradient + rng.integers(56, size=(height, width, 3))).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for shape in (draw.ellipse, draw.rectangle) * 3:
        (left, right), (top, bottom) = (np.sort(rng.integers(n, size=2)) for n in (width, height))
        shape((left, top, right, bottom), fill=tuple(rng.integers(256, size=3).tolist()))
    return image


def disc(colour, size=(320, 240)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, fill=colour)
    return image


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def openai_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def user(*pieces):
    """A message of texts and Pillow images, as transformers and the library both take it."""
    parts = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p}
        for p in pieces
    ]
    return {"role": "user", "content": parts}


def claiming(width, height, rows=b"", depth=8):
    """A PNG with this size in its header, whatever its compressed rows hold."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    )
