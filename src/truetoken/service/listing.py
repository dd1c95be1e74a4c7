"""What is known of a served model whether or not it is loaded, and the jobs that it can do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from truetoken.cards import ModelFiles, PoolingCard


@dataclass(frozen=True, kw_only=True)
class Listing:
    names: tuple[str, ...]  # replies carry the first
    root: str  # as the operator named it
    parent: str | None = None  # of an adapter: its base's name
    context_len: int | None  # before a model is loaded, the most that it may get
    is_encoder_decoder: bool = False
    pooling: PoolingCard | None = None
    fills_masks: bool = False
    fills_middles: bool = False
    takes_images: bool = False
    chat_template: str | None = None
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # with the operator's
    files: ModelFiles


Task = Callable[[Listing], bool]
"""Says whether a model can do a route's job."""


def can_generate(model: Listing) -> bool:
    """Whether the model is a default for generation. An embedding decoder must be named."""
    return model.pooling is None


def can_chat(model: Listing) -> bool:
    return can_generate(model) and model.chat_template is not None


def can_fill_masks(model: Listing) -> bool:
    return model.fills_masks


def can_tokenize(model: Listing) -> bool:
    return True


def can_embed(model: Listing) -> bool:
    return model.pooling is not None and not model.pooling.labels


def can_classify(model: Listing) -> bool:
    return model.pooling is not None and bool(model.pooling.labels)


def is_cross_encoder(model: Listing) -> bool:
    return model.pooling is not None and len(model.pooling.labels) == 1
