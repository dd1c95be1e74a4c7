"""How long a model's sequences may be, and where its decoder starts. Both backends ask here."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from truetoken.errors import LoadError

logger = logging.getLogger(__name__)


def context_limits(context: int, ropes: Iterable[Mapping[str, Any]]) -> tuple[int, int]:
    """The default context and the longest, from max_position_embeddings and the rotary settings."""
    caps, reach = [], context
    for rope in ropes:
        kind = str(rope.get("rope_type") or rope.get("type"))
        original = rope.get("original_max_position_embeddings") or context
        if "dynamic" in kind:
            caps.append(context)
        elif kind in ("longrope", "su"):
            caps.append(min(context, original))
        elif kind == "yarn":
            reach = max(reach, min(int(original * (rope.get("factor") or 1)), 2**31 - 1))
    if not caps:
        return context, reach
    logger.warning(
        "The context is capped at %d tokens: past that, this model's rotary scaling depends "
        "on the total length, so a token's logprobs would depend on what follows it",
        min(caps),
    )
    return min(caps), min(caps)


def decoder_start_id(
    generation_config: Mapping[str, Any], config: Mapping[str, Any], vocab_size: int
) -> int:
    """The first token of an encoder-decoder's output. Where no file names one, it is id 0."""
    for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
        for source in (generation_config, config):
            if (token_id := source.get(key)) is None:
                continue
            if type(token_id) is not int or not 0 <= token_id < vocab_size:
                raise LoadError(f"{key} must be an id below {vocab_size}, and is {token_id!r:.80}")
            return token_id
    return 0
