"""From a checkpoint to a program for our own kernels."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.errors import LoadError, UnsupportedModelError, plain, setting
from truetoken.kernels.program import Arithmetic, Device, MatrixStore, Program, ProgramExecutor
from truetoken.models.decoder import Decoder
from truetoken.models.encoder import Encoder
from truetoken.models.families import ENCODERS, FAMILIES, encoder_family
from truetoken.models.families.common import classifies
from truetoken.models.families.t5 import T5
from truetoken.models.jobs import check_unused
from truetoken.models.limits import decoder_start_id
from truetoken.models.pooling import read_pooling
from truetoken.models.settings import Settings
from truetoken.models.sight import Sight, find_sight
from truetoken.models.text_vectors import StatePooler
from truetoken.models.weights import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NativeModel:
    program: Program
    executor: ProgramExecutor
    vocab_size: int
    hidden_size: int
    max_context: int
    default_context: int
    decoder_start_id: int | None
    encoder: Encoder | None  # set for a model that is only an encoder
    generates: bool
    has_long_rotary: bool  # `longrope`'s long factors were chosen
    pooler: StatePooler | None
    sight: Sight | None
    why_no_images: str
    joined_rows: int


def check_supported(checkpoint: Checkpoint) -> None:
    """Checks the config, without the weights. Raises UnsupportedModelError or LoadError."""
    read_pooling(checkpoint, describe(checkpoint))


def record(
    checkpoint: Checkpoint,
    device: Device,
    arithmetic: Arithmetic,
    store: MatrixStore | None = None,
    max_model_len: int | None = None,
    processor_overrides: Mapping[str, Any] | None = None,
) -> NativeModel:
    """Packs the weights, records the forward pass and has the device build it."""
    model = describe(checkpoint, max_model_len)
    if isinstance(model, Decoder):
        _explain_long_rotary(model)
    start_id = None
    if isinstance(model, T5):
        start_id = decoder_start_id(
            checkpoint.generation_config, checkpoint.config, model.vocab_size
        )
    program = Program(device, arithmetic, store)
    weights, pooling = Weights(checkpoint.tensors, program), read_pooling(checkpoint, model)
    generates, pooler = not isinstance(model, Encoder), None
    if pooling and isinstance(model, Decoder) and not model.tied:
        generates = any(weights.has(f"{name}.weight") for name in model.layout.output)
        model = replace(model, tied=not generates)  # the embedding stands in, and is never asked
    if classifies(Settings(checkpoint.config)):
        generates = False
    if isinstance(model, Encoder) and (
        checkpoint.pipeline.modules or not model.has_masked_head(weights)
    ):
        model = replace(model, masked_head=None)
    sight: Sight | str = ""
    if isinstance(model, Decoder) and not pooling:
        sight = find_sight(checkpoint, model.hidden_size, processor_overrides or {})
        if isinstance(sight, Sight) and sight.scope is None:
            sight = "its files lack the tower's weights"
        model = sight.tower.adapted(model) if isinstance(sight, Sight) else model
    try:
        model.record(program, weights)
        executor = program.build()
    except ValueError as error:
        raise LoadError(f"{checkpoint.name} has sizes that do not fit together: {error}") from error
    default_context, max_context = model.context_limits()
    if pooling and not isinstance(model, T5):
        pooler = pooling.load(checkpoint, model, weights, program)
        default_context = min(default_context, pooling.max_length or default_context)
    check_unused(checkpoint, weights.unused)
    return NativeModel(
        program=program,
        executor=executor,
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        max_context=max_context,
        default_context=default_context,
        decoder_start_id=start_id,
        encoder=model if isinstance(model, Encoder) else None,
        generates=generates,
        has_long_rotary=isinstance(model, Decoder) and model.has_long_rotary,
        pooler=pooler,
        sight=sight if isinstance(sight, Sight) else None,
        why_no_images=sight if isinstance(sight, str) else "",
        joined_rows=model.joined_rows if isinstance(model, Decoder) else 0,
    )


def _explain_long_rotary(model: Decoder) -> None:
    """Says which of `longrope`'s two sets of factors serves all requests."""
    if model.has_long_rotary:
        logger.warning(
            "Every request uses longrope's long factors. Within the model's original context "
            "transformers takes the short ones, and so gives other logprobs"
        )
    elif first := model.long_rotary_from:
        message = "For a context of up to %d tokens, set %s above %d; that changes every logprob"
        logger.warning(message, model.context, plain(setting("max_model_len")), first - 1)


def describe(checkpoint: Checkpoint, max_model_len: int | None = None) -> Decoder | T5 | Encoder:
    config = Settings(checkpoint.config, source=checkpoint.config_source)
    model_type = config.text("model_type")
    read = encoder_family(config.values) or FAMILIES.get(model_type)
    if read is None:
        raise UnsupportedModelError(
            f"the native backend does not support model_type {model_type!r:.80} "
            f"(it runs {', '.join((*FAMILIES, *ENCODERS))})"
        )
    for section in (config, config.section("text_config")):
        section.unsupported_if_set(
            "quantization_config",
            "compression_config",
            "pruned_heads",
            "transformers_weights",
        )
        if not section.flag("is_causal", True) and not encoder_family(config.values):
            section.unsupported("is_causal")
    model = read(config)
    return model.for_context(max_model_len) if isinstance(model, Decoder) else model
