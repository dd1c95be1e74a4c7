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
from truetoken.models.classifier import (
    SCORE_HEAD,
    ClassifierHead,
    TokenHead,
    classifier_card,
    score_head_card,
)
from truetoken.models.decoder import Decoder
from truetoken.models.encoder import Encoder
from truetoken.models.families.common import classifies
from truetoken.models.jobs import is_bare, native_only_job
from truetoken.models.pooling_settings import max_length, with_settings
from truetoken.models.settings import Settings
from truetoken.models.text_vectors import (
    DENSE_ACTIVATIONS,
    POOLING_MODES,
    Dense,
    StatePooler,
    VectorLayer,
)
from truetoken.models.weights import Weights
from truetoken.text.files import read_config

logger = logging.getLogger(__name__)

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
    head: ClassifierHead | TokenHead | None = None
    dense: tuple[Module, ...] = ()
    max_length: int | None = None
    is_assumed: bool = False  # no file says how to pool

    def load(
        self, checkpoint: Checkpoint, model: Decoder | Encoder, weights: Weights, program: Program
    ) -> StatePooler:
        if self.is_assumed:
            message = "The model does not say how it pools, so for embeddings %s pooling is assumed"
            # A masked model is seldom loaded to embed.
            is_masked = isinstance(model, Encoder) and model.masked_head
            logger.log(logging.INFO if is_masked else logging.WARNING, message, *self.modes)
        size, head = model.hidden_size * len(self.modes), self.head
        layers: list[VectorLayer] = []
        if isinstance(head, TokenHead) and weights.has(f"{SCORE_HEAD.output}.weight"):
            head = SCORE_HEAD  # the tokens' rows have been made into one already
        if isinstance(head, TokenHead):
            assert isinstance(model, Decoder)
            layers = [head.load(checkpoint, model, weights)]
        elif head:
            layers = head.load(weights, size, self.card.size)
        sources: list[object] = [head.tokens] if isinstance(head, TokenHead) else []
        for module in self.dense:
            config, own, digest = _settings(module), weights, None
            if not module.name_in_model:
                if not is_file(file := module.folder / "model.safetensors"):
                    raise LoadError(f"{file} is missing; pickled weights are not read")
                own, digest = Weights(list_tensors(file), program), content_digest(file)
            name, shape = module.name_in_model or "linear", (config.count("out_features"), size)
            layers.append(
                Dense.read(own, name, shape, _activation(config), config.flag("bias", True))
            )
            sources.append((module.config, digest))
            size = shape[0]
        identity = short_digest(_identity_fields(self.card), self.modes, sources)
        return StatePooler(self.card, identity, self.modes, tuple(layers))


def read_pooling(checkpoint: Checkpoint, model: object) -> Pooling | None:
    """Reads how the model embeds or classifies. None for a model that only generates."""
    if not isinstance(model, Decoder | Encoder):
        if native_only_job(checkpoint):
            raise UnsupportedModelError("truetoken does not embed or rerank with T5")
        return None
    pipeline, size = checkpoint.pipeline, model.hidden_size
    config = Settings(checkpoint.config, source=checkpoint.config_source)
    if tokens := _token_head(config, pipeline.modules):
        if not isinstance(model, Decoder):
            raise UnsupportedModelError("a head that reads tokens' logits needs a decoder")
        found = Pooling(card=score_head_card(config, tokens), modes=("lasttoken",), head=tokens)
    elif pipeline.modules:
        found = _from_modules(pipeline.modules, size)
    elif isinstance(model, Encoder) and (head := model.classifier):
        found = Pooling(card=classifier_card(config), modes=(head.pooling_mode,), head=head)
    elif classifies(config):
        found = Pooling(card=score_head_card(config), modes=("lasttoken",), head=SCORE_HEAD)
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


def _token_head(config: Settings, modules: tuple[Module, ...]) -> TokenHead | None:
    """Reads sentence-transformers' LogitScore module, or vLLM's `classifier_from_token`."""
    if modules and modules[0].kind == "LogitScore":
        own = _settings(modules[0])
        if own.text("module_input_name", "causal_logits") != "causal_logits":
            own.unsupported("module_input_name")
        keys = ("false_token_id",) * own.has("false_token_id") + ("true_token_id",)
        return TokenHead(tuple(own.count(key, least=0) for key in keys), subtracts=len(keys) == 2)
    if modules or not config.has(key := "classifier_from_token"):
        return None
    method, tokens = config.text("method", "from_2_way_softmax"), config.values[key]
    if method not in ("from_2_way_softmax", "no_post_processing"):
        config.unsupported("method")
    if not (isinstance(tokens, list) and tokens and all(isinstance(t, str) for t in tokens)):
        config.invalid(key, "a list of tokens")
    if (subtracts := method == "from_2_way_softmax") and len(tokens) != 2:
        config.invalid(key, "two tokens, the one for false and the one for true")
    return TokenHead(tuple(tokens), subtracts)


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
        is_saved = module.given_config is None and is_file(module.folder / "config.json")
        layer = _settings(module) if is_saved else Settings({})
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
