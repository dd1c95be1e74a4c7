"""From a checkpoint to a program for our own kernels."""

from dataclasses import dataclass

from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.kernels import _native
from truetoken.kernels.program import Arithmetic, Program
from truetoken.models.decoder import Decoder
from truetoken.models.families import FAMILIES
from truetoken.models.families.t5 import T5
from truetoken.models.limits import decoder_start_id
from truetoken.models.settings import Settings
from truetoken.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class NativeModel:
    program: Program
    vocab_size: int
    hidden_size: int
    max_context: int
    default_context: int
    decoder_start_id: int | None


def check_supported(checkpoint: Checkpoint) -> None:
    """Raises UnsupportedModelError, or LoadError for nonsense, without touching the weights."""
    describe(checkpoint)


def record(checkpoint: Checkpoint, kernels: _native.Kernels, arithmetic: Arithmetic) -> NativeModel:
    """Packs the weights and records the forward pass. No mapping of the files outlives the call."""
    model = describe(checkpoint)
    start_id = None
    if isinstance(model, T5):
        start_id = decoder_start_id(
            checkpoint.generation_config, checkpoint.config, model.vocab_size
        )
    program = Program(kernels, arithmetic)
    try:
        model.record(program, Weights(checkpoint.tensors, program))
    except ValueError as error:
        raise LoadError(f"{checkpoint.name} has sizes that do not fit together: {error}") from error
    default_context, max_context = model.context_limits()
    return NativeModel(
        program=program,
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        max_context=max_context,
        default_context=default_context,
        decoder_start_id=start_id,
    )


def describe(checkpoint: Checkpoint) -> Decoder | T5:
    config = Settings(checkpoint.config)
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        raise UnsupportedModelError(
            f"the native backend does not support model_type {model_type!r:.80} "
            f"(it runs {', '.join(FAMILIES)})"
        )
    for section in (config, config.section("text_config")):
        section.unsupported_if_set(
            "quantization_config",
            "compression_config",
            "pruned_heads",
            "transformers_weights",
        )
        if not section.flag("is_causal", True):
            section.unsupported("is_causal")
    return FAMILIES[model_type](config)
