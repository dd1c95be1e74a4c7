"""From a checkpoint to a program for our own kernels."""

import logging
from dataclasses import dataclass

from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.kernels import _native
from truetoken.kernels.program import Arithmetic, Program
from truetoken.models import t5
from truetoken.models.decoder import Decoder, record_decoder
from truetoken.models.families import FAMILIES
from truetoken.models.settings import Settings
from truetoken.models.weights import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NativeModel:
    program: Program
    vocab_size: int
    max_context: int
    default_context: int
    decoder_start_id: int | None = None


def check_supported(checkpoint: Checkpoint) -> None:
    """Raises UnsupportedModelError, or LoadError for nonsense, without touching the weights."""
    _describe(checkpoint)


def record(checkpoint: Checkpoint, kernels: _native.Kernels, arithmetic: Arithmetic) -> NativeModel:
    """Packs the weights and records the forward pass. No mapping of the files outlives the call."""
    model = _describe(checkpoint)
    try:
        if isinstance(model, t5.T5):
            return _record_t5(model, checkpoint, kernels, arithmetic)
        return _record_decoder(model, checkpoint, kernels, arithmetic)
    except ValueError as error:
        raise LoadError(f"{checkpoint.name} has sizes that do not fit together: {error}") from error


def _describe(checkpoint: Checkpoint) -> Decoder | t5.T5:
    config = Settings(checkpoint.config)
    model_type = config.text("model_type")
    if model_type != "t5" and model_type not in FAMILIES:
        raise UnsupportedModelError(
            f"the native backend does not support model_type {model_type!r:.80} "
            f"(it runs {', '.join(FAMILIES)} and t5)"
        )
    for section in (config, config.section("text_config")):
        section.unsupported_if_set(
            "quantization_config",
            "compression_config",
            "per_layer_config",
            "pruned_heads",
            "transformers_weights",
        )
        if not section.flag("is_causal", True):
            section.unsupported("is_causal")
    return t5.read_t5(config) if model_type == "t5" else FAMILIES[model_type](config)


def _record_decoder(
    model: Decoder, checkpoint: Checkpoint, kernels: _native.Kernels, arithmetic: Arithmetic
) -> NativeModel:
    program = Program(
        kernels,
        arithmetic,
        num_layers=len(model.layers),
        num_kv_heads=model.num_kv_heads,
        head_size=model.head_size,
        hidden_size=model.hidden_size,
    )
    record_decoder(model, program, Weights(checkpoint.tensors, program, model.layout.prefixes))
    max_context = _max_context(model)
    return NativeModel(
        program=program,
        vocab_size=model.vocab_size,
        max_context=max_context,
        default_context=min(model.context, max_context),
    )


def _max_context(model: Decoder) -> int:
    rotaries = {layer.rotary for layer in model.layers if layer.rotary}
    if caps := [rotary.fixed_up_to for rotary in rotaries if rotary.fixed_up_to]:
        context = min(model.context, *caps)
        logger.warning(
            "The context is capped at %d tokens: past that, this model's rotary scaling depends "
            "on the total length, so a token's logprobs would depend on what follows it",
            context,
        )
        return context
    return max([model.context, *(rotary.reach for rotary in rotaries if rotary.reach)])


def _record_t5(
    model: t5.T5, checkpoint: Checkpoint, kernels: _native.Kernels, arithmetic: Arithmetic
) -> NativeModel:
    start_id = _decoder_start_id(checkpoint, model.vocab_size)
    program = Program(
        kernels,
        arithmetic,
        num_layers=model.num_decoder_layers,
        num_kv_heads=model.num_heads,
        head_size=model.head_size,
        hidden_size=model.hidden_size,
    )
    t5.record_t5(model, program, Weights(checkpoint.tensors, program))
    return NativeModel(
        program=program,
        vocab_size=model.vocab_size,
        max_context=t5.MAX_CONTEXT,
        default_context=t5.DEFAULT_CONTEXT,
        decoder_start_id=start_id,
    )


def _decoder_start_id(checkpoint: Checkpoint, vocab_size: int) -> int:
    """Where no file names one, T5 starts from its padding token."""
    for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
        for source in (checkpoint.generation_config, checkpoint.config):
            if (token_id := source.get(key)) is None:
                continue
            if type(token_id) is not int or not 0 <= token_id < vocab_size:
                raise LoadError(f"{key} must be an id below {vocab_size}, and is {token_id!r:.80}")
            return token_id
    return 0
