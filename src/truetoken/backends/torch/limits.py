"""How long a model's sequences may be, and where its decoder starts."""

from typing import Any

import torch
from transformers import PreTrainedModel

from truetoken.models import limits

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


def model_context_limits(model: PreTrainedModel) -> tuple[int, int]:
    """The default context, and the most that may be asked for."""
    config = model.config
    text = config.get_text_config(decoder=True)
    parts = (config, text, getattr(config, "encoder", None))
    lengths = [getattr(part, key, None) for part in parts for key in _LENGTH_KEYS]
    lengths = [*lengths, *_table_lengths(model)]
    context = min((n for n in lengths if type(n) is int and n > 0), default=None)
    if context is None:
        return _OPEN_DEFAULT, _OPEN_MAX
    return limits.context_limits(context, _rotary_settings(text))


def model_decoder_start_id(model: PreTrainedModel, vocab_size: int) -> int | None:
    """The first token of an encoder-decoder's output. None for a decoder-only model."""
    if not model.config.is_encoder_decoder:
        return None
    generation = getattr(model, "generation_config", None)
    named = generation.to_dict() if generation else {}
    return limits.decoder_start_id(named, model.config.to_dict(), vocab_size)


def _rotary_settings(config: Any) -> list[dict[str, Any]]:
    """The rotary settings: one set for the model, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    sets = [settings, *(value for value in settings.values() if isinstance(value, dict))]
    key = "original_max_position_embeddings"  # Phi-3 keeps it outside them
    return [{**rope, key: getattr(config, key, None) or rope.get(key)} for rope in sets]


def _table_lengths(model: PreTrainedModel) -> list[int]:
    """The usable lengths of position tables that start past the padding id, as RoBERTa's does."""
    return [
        table.num_embeddings - table.padding_idx - 1
        for name, table in model.named_modules()
        if name.endswith(".position_embeddings")
        and isinstance(table, torch.nn.Embedding)
        and table.padding_idx is not None
    ]
