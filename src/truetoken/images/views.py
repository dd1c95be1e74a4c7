"""Cuts an image into the views that its processor lays out."""

import numpy as np
from numpy.typing import NDArray

from truetoken.images.decoding import open_image, upright_rgb
from truetoken.images.processors import Processor, Size, View
from truetoken.types import PromptImage


def view_pixels(image: PromptImage, processor: Processor) -> list[NDArray[np.uint8]]:
    """Each view of the image, as [height, width, 3]."""
    original = upright_rgb(open_image(image.file))
    resized = {tuple[Size, ...](): original}
    found = []
    for view in processor.layout(*original.size):
        if isinstance(view, View):
            for count, size in enumerate(view.resizes, 1):
                if (steps := view.resizes[:count]) not in resized:
                    resized[steps] = resized[steps[:-1]].resize(size, processor.resample)
            (left, top), (width, height) = view.corner, view.size
            box = left, top, left + width, top + height
            found.append(np.asarray(resized[view.resizes].crop(box)))
    return found


def normalized(pixels: NDArray[np.uint8], processor: Processor) -> NDArray[np.float32]:
    """The tower's inputs, rounded where transformers rounds them. The last axis is the channel."""
    levels = (np.arange(256) * processor.rescale_factor).astype(np.float32)[:, None]
    mean, std = (np.array(values, np.float32) for values in (processor.mean, processor.std))
    inputs: NDArray[np.float32] = ((levels - mean) / std)[pixels, np.arange(3)]
    return inputs
