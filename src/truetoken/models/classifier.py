"""The heads that turn a text's pooled hidden states into a classifier's logits."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from truetoken.cards import PoolingCard, ScoreHeadCard
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.models.decoder import Decoder
from truetoken.models.settings import Settings
from truetoken.models.text_vectors import Dense, LayerNorm, VectorLayer
from truetoken.models.weights import Weights

_MAX_LABELS = 2**20


class HeadTransform(NamedTuple):
    """A square linear module, its activation, and perhaps a layer norm, by their names."""

    dense: str
    activation: str  # one of DENSE_ACTIVATIONS
    has_bias: bool = True
    norm: str | None = None
    norm_eps: float = 0.0
    norm_has_bias: bool = False


@dataclass(frozen=True)
class ClassifierHead:
    """The head of a class that ends in ForSequenceClassification."""

    pooling_mode: str
    transform: HeadTransform | None
    output: str

    def load(self, weights: Weights, size: int, num_labels: int) -> list[VectorLayer]:
        layers: list[VectorLayer] = []
        if first := self.transform:
            layers.append(
                Dense.read(weights, first.dense, (size, size), first.activation, first.has_bias)
            )
            if first.norm:
                layers.append(
                    LayerNorm.read(weights, first.norm, size, first.norm_eps, first.norm_has_bias)
                )
        # A decoder's head has no bias in transformers, and may have one in vLLM.
        has_bias = bool(first) or weights.has(f"{self.output}.bias")
        return [*layers, Dense.read(weights, self.output, (num_labels, size), has_bias=has_bias)]


SCORE_HEAD = ClassifierHead("lasttoken", None, "score")  # of every decoder


@dataclass(frozen=True)
class TokenHead:
    """A head made of some tokens' rows in a language model's output layer."""

    tokens: tuple[int | str, ...]  # by id, or by piece
    subtracts: bool  # its one logit is the second token's less the first's

    @property
    def num_labels(self) -> int:
        return len(self.tokens) - self.subtracts

    def load(self, checkpoint: Checkpoint, model: Decoder, weights: Weights) -> Dense:
        if model.logit_softcap:
            raise UnsupportedModelError(
                "a head made of tokens cannot apply final_logit_softcapping"
            )
        id_of = cache(lambda: checkpoint.read_tokenizer().backend.token_to_id)
        ids = [token if isinstance(token, int) else id_of()(token) for token in self.tokens]
        for token, token_id in zip(self.tokens, ids, strict=True):
            if token_id is None or token_id >= model.vocab_size:
                raise LoadError(
                    f"{checkpoint.name} has no token {token!r:.80}, which its head names"
                )
        names = [f"{module}.weight" for module in model.output_modules]
        name = next(filter(weights.has, names), names[0])
        table = weights.read(name, model.vocab_size, model.hidden_size)
        rows = table[np.array(ids, np.intp)].to_float32().astype(np.float64) * model.logit_scale
        return Dense(rows[1:] - rows[:1] if self.subtracts else rows, 0.0)


def score_head_card(config: Settings, tokens: TokenHead | None = None) -> ScoreHeadCard:
    """The card of a decoder that classifies. The keys about pairs are vLLM's."""
    text = config.section("text_config") if config.has("text_config") else config
    padding = None if tokens else text.values.get("pad_token_id")
    separates = config.flag("use_pad_token", not config.has("classifier_from_token"))
    return ScoreHeadCard(
        **vars(classifier_card(config, tokens.num_labels if tokens else None)),
        padding_id=padding if type(padding) is int else None,
        joins_pairs=not config.flag("use_sep_token", separates),
    )


def classifier_card(config: Settings, num_labels: int | None = None) -> PoolingCard:
    """A classifier's labels and activation. By default, config.json gives their number."""
    names = config.section("id2label").values
    count = num_labels or len(names) or config.count("num_labels", 2, most=_MAX_LABELS)
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    problem = config.text("problem_type", "")
    if count == 1 or problem == "multi_label_classification":
        return PoolingCard(size=count, labels=labels, activation="sigmoid")
    activation = "none" if problem == "regression" else "softmax"
    return PoolingCard(size=count, labels=labels, activation=activation)
