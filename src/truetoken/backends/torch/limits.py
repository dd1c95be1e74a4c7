"""How long a model's sequences may be, and where its decoder starts."""

import logging
from typing import Any

import torch
from transformers import PreTrainedModel

from truetoken.errors import LoadError

logger = logging.getLogger(__name__)

_LENGTH_KEYS = (
    "max_position_embeddings",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
    "max_target_positions",
    "max_seq_len",
    "max_sequence_length",
)
# For models whose positions have no end: relative buckets, ALiBi, recurrence.
_OPEN_DEFAULT, _OPEN_MAX = 2048, 1 << 17


def context_limits(model: PreTrainedModel) -> tuple[int, int]:
    """The default context, and the most that may be asked for."""
    config = model.config
    text = config.get_text_config(decoder=True)
    parts = (config, text, getattr(config, "encoder", None))
    lengths = [getattr(part, key, None) for part in parts for key in _LENGTH_KEYS]
    lengths = [*lengths, *_table_lengths(model)]
    context = min((n for n in lengths if type(n) is int and n > 0), default=None)
    if context is None:
        return _OPEN_DEFAULT, _OPEN_MAX

    caps, reach = [], context
    for rope in _rotary_settings(text):
        kind = str(rope.get("rope_type") or rope.get("type"))
        original = rope.get("original_max_position_embeddings") or context
        if "dynamic" in kind:
            caps.append(context)
        elif kind in ("longrope", "su"):
            caps.append(getattr(text, "original_max_position_embeddings", None) or original)
        elif kind == "yarn":
            reach = max(reach, int(original * (rope.get("factor") or 1)))
    if not caps:
        return context, reach
    context = min(context, *caps)
    logger.warning(
        "The context is capped at %d tokens: past that, this model's rotary scaling depends "
        "on the total length, so a token's logprobs would depend on what follows it",
        context,
    )
    return context, context


def decoder_start_id(model: PreTrainedModel) -> int | None:
    """None for a decoder-only model."""
    if not model.config.is_encoder_decoder:
        return None
    for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
        for source in (getattr(model, "generation_config", None), model.config):
            if type(token_id := getattr(source, key, None)) is int:
                return token_id
    raise LoadError("the checkpoint names no decoder_start_token_id")


def _rotary_settings(config: Any) -> list[dict[str, Any]]:
    """There is one set for the model, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [settings, *(value for value in settings.values() if isinstance(value, dict))]


def _table_lengths(model: PreTrainedModel) -> list[int]:
    """RoBERTa and its kin number positions from just past the padding id."""
    return [
        table.num_embeddings - table.padding_idx - 1
        for name, table in model.named_modules()
        if name.endswith(".position_embeddings")
        and isinstance(table, torch.nn.Embedding)
        and table.padding_idx is not None
    ]
