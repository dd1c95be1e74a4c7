"""Reads whether a checkpoint embeds or classifies, and how."""

import logging
from dataclasses import dataclass, replace

from truetoken.cards import PoolingCard
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.files import content_digest, is_file, short_digest
from truetoken.checkpoints.safetensors import list_tensors
from truetoken.checkpoints.sentence_transformers import Module
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.kernels.program import Program
from truetoken.models.decoder import Decoder
from truetoken.models.families.bert import Encoder
from truetoken.models.jobs import is_bare, native_only_job
from truetoken.models.pooling_settings import max_length, with_settings
from truetoken.models.settings import Settings
from truetoken.models.text_vectors import DENSE_ACTIVATIONS, POOLING_MODES, Dense, StatePooler
from truetoken.models.weights import Weights
from truetoken.text.files import read_config

logger = logging.getLogger(__name__)

_MAX_LABELS = 2**20
# Older files have a flag for each mode, in the order of MODES.
_MODE_FLAGS = (
    *("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens"),
    *("weightedmean_tokens", "lasttoken"),
)


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """How a model pools, as its config files say. `load` then reads the weights."""

    card: PoolingCard
    modes: tuple[str, ...]
    dense: tuple[Module, ...] = ()
    max_length: int | None = None
    is_assumed: bool = False  # no file says how to pool

    def load(self, model: Decoder | Encoder, weights: Weights, program: Program) -> StatePooler:
        if self.is_assumed:
            message = "The model has no modules.json, so for embeddings %s pooling is assumed"
            # A masked model is seldom loaded to embed.
            is_masked = isinstance(model, Encoder) and model.fills_masks
            logger.log(logging.INFO if is_masked else logging.WARNING, message, *self.modes)
        size, layers = model.hidden_size * len(self.modes), []
        if isinstance(model, Encoder) and self.card.labels:
            first, activation, last = model.layout.head
            layers = [
                _dense(weights, first, size, size, activation),
                _dense(weights, last, len(self.card.labels), size),
            ]
        files = [module.folder / "model.safetensors" for module in self.dense]
        for module, file in zip(self.dense, files, strict=True):
            if not is_file(file):
                raise LoadError(f"{file} is missing; pickled weights are not read")
            config, own = _settings(module), Weights(list_tensors(file), program)
            outputs, has_bias = config.count("out_features"), config.flag("bias", True)
            layers.append(_dense(own, "linear", outputs, size, _activation(config), has_bias))
            size = outputs
        dense = [(m.config, content_digest(f)) for m, f in zip(self.dense, files, strict=True)]
        identity = short_digest(_identity_fields(self.card), self.modes, dense)
        return StatePooler(self.card, identity, self.modes, tuple(layers))


def read_pooling(checkpoint: Checkpoint, model: object) -> Pooling | None:
    """Reads how the model embeds or classifies. None for a model that only generates."""
    if not isinstance(model, Decoder | Encoder):
        if native_only_job(checkpoint):
            raise UnsupportedModelError("truetoken does not embed with T5's encoder")
        return None
    pipeline, size = checkpoint.pipeline, model.hidden_size
    if isinstance(model, Encoder) and model.classifies and not pipeline.modules:
        found = Pooling(card=_classifier(Settings(checkpoint.config)), modes=("cls",))
    elif pipeline.modules:
        found = _from_modules(pipeline.modules, size)
    elif isinstance(model, Encoder):
        found = Pooling(card=PoolingCard(size=size), modes=("mean",), is_assumed=True)
    elif is_bare(checkpoint):
        card = PoolingCard(size=size, normalizes=True)
        found = Pooling(card=card, modes=("lasttoken",), is_assumed=True)
    else:
        return None
    card, length = with_settings(found.card, pipeline), max_length(pipeline)
    of_tokenizer = read_config(checkpoint.folder).get("model_max_length")
    if length is None and type(of_tokenizer) is int and of_tokenizer > 0:
        length = of_tokenizer
    return replace(found, card=card, max_length=length)


def _classifier(config: Settings) -> PoolingCard:
    names = config.section("id2label").values
    count = len(names) or config.count("num_labels", 2, most=_MAX_LABELS)
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    problem = config.text("problem_type", "")
    if count == 1 or problem == "multi_label_classification":
        return PoolingCard(size=count, labels=labels, activation="sigmoid")
    activation = "none" if problem == "regression" else "softmax"
    return PoolingCard(size=count, labels=labels, activation=activation)


def _from_modules(modules: tuple[Module, ...], hidden_size: int) -> Pooling:
    modules = tuple(module for module in modules if module.kind != "Dropout")
    normalizes = modules[-1].kind == "Normalize"
    first, *dense = (modules[:-1] if normalizes else modules) or modules
    if first.kind != "Pooling" or any(module.kind != "Dense" for module in dense):
        raise UnsupportedModelError(
            f"modules.json lists {', '.join(module.kind for module in modules):.200} after the "
            "transformer, and truetoken runs Pooling, then any Dense modules, then Normalize"
        )
    config = _settings(first)
    flags = zip(POOLING_MODES, _MODE_FLAGS, strict=True)
    flagged = [mode for mode, flag in flags if config.flag(f"pooling_mode_{flag}", False)]
    named = config.values.get("pooling_mode") or flagged or "mean"
    modes = tuple(map(str, named if isinstance(named, list) else [named]))
    if not POOLING_MODES.keys() >= set(modes):
        config.unsupported("pooling_mode")
    size = hidden_size * len(modes)
    for module in modules[1:]:
        # Older versions save no file for Normalize.
        layer = _settings(module) if is_file(module.folder / "config.json") else Settings({})
        for key in ("module_input_name", "module_output_name"):
            if layer.text(key, "sentence_embedding") != "sentence_embedding":
                layer.unsupported(key)
    for layer in map(_settings, dense):
        layer.unsupported_if_set("use_residual")
        size = layer.count("out_features")
    pools_prompt = config.flag("include_prompt", True)
    card = PoolingCard(size=size, normalizes=normalizes, pools_prompt=pools_prompt)
    return Pooling(card=card, modes=modes, dense=tuple(dense))


def _identity_fields(card: PoolingCard) -> dict[str, object]:
    """The card's fields for the fingerprint. Some count only if set, to keep it stable."""
    later = ("default_size", "similarity", "adds_special_tokens", "chat_input")
    return {k: v for k, v in vars(card).items() if k not in later or v != getattr(PoolingCard, k)}


def _settings(module: Module) -> Settings:
    return Settings(module.config, source=f"{module.folder.name}/config.json")


def _activation(config: Settings) -> str:
    name = config.text("activation_function", "Tanh").rpartition(".")[2]
    if name not in DENSE_ACTIVATIONS:
        config.unsupported("activation_function")
    return name


def _dense(
    weights: Weights,
    name: str,
    num_outputs: int,
    num_inputs: int,
    activation: str = "Identity",
    has_bias: bool = True,
) -> Dense:
    weight = weights.read(f"{name}.weight", num_outputs, num_inputs).to_float32()
    bias = weights.read(f"{name}.bias", num_outputs).to_float32() if has_bias else 0.0
    return Dense(weight, bias, activation)
