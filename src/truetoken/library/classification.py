"""Labels texts by how likely each label is after a prompt."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetoken.cards import ModelCard
from truetoken.errors import InvalidRequestError
from truetoken.library import notebook
from truetoken.library.arguments import Messages, as_list
from truetoken.library.results import Score, finite, shortened
from truetoken.service import Chat, Likelihood, PromptInput, checks

DEFAULT_PROMPT = "Give each text one of these labels: {labels}.\n\nText: {text}\nLabel:"
NORMALIZATIONS = ("tokens", "characters")

_CONTENT_FREE = "N/A"  # as in Zhao et al., "Calibrate Before Use" (2021)
_LEAST_SHARE = 2.0**-24  # a float32 logprob cannot tell a smaller one from none
_PLACEHOLDER = re.compile(r"\{(text|labels)\}")


@dataclass(frozen=True, slots=True, repr=False)
class Classification:
    """How a text divides between the labels."""

    text: str
    label: str
    """The likeliest; the first, in a tie."""
    probabilities: dict[str, float]
    """In the labels' order. They add up to 1."""
    logprobs: dict[str, float]
    """Each label's own, before it is parted from longer labels, normalised or calibrated."""

    def to_dict(self) -> dict[str, Any]:
        logprobs = {label: finite(logprob) for label, logprob in self.logprobs.items()}
        shares = {"probabilities": dict(self.probabilities), "logprobs": logprobs}
        return {"text": self.text, "label": self.label, **shares}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    def to_rows(self) -> list[dict[str, Any]]:
        """One for each label."""
        return [
            {"label": label, "probability": share, "logprob": self.logprobs[label]}
            for label, share in self.probabilities.items()
        ]

    def __repr__(self) -> str:
        share = self.probabilities[self.label]
        return f"Classification({shortened(self.text)}, {self.label!r}, probability={share:.4f})"

    def _repr_html_(self) -> str:
        return notebook.bars(self.text, self.probabilities)


class Classifier:
    """Writes the questions and reads their scores. Its caller runs the model."""

    def __init__(
        self,
        labels: object,
        prompt: str | Messages | None,
        normalize: str | None,
        calibrate: bool | str,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.labels: list[str] = as_list("labels", labels)
        if not all(isinstance(label, str) and label.strip() for label in self.labels):
            raise checks.refusal("labels", "texts that are not blank", self.labels)
        self._bare = [label.strip() for label in self.labels]  # a stray space changes the tokens
        if len(set(self._bare)) < max(len(self._bare), 2):
            raise checks.refusal("labels", "two or more different texts", self.labels)
        if normalize is not None:
            checks.one_of("normalize", normalize, NORMALIZATIONS)
        if not isinstance(calibrate, bool | str):
            raise checks.refusal("calibrate", "true, false or a content-free text", calibrate)
        self.content_free = _CONTENT_FREE if calibrate else None
        if isinstance(calibrate, str):
            self.content_free = calibrate
        self._normalize, self._template_kwargs = normalize, template_kwargs
        self._offsets = [0.0] * len(self.labels)
        self.separates_labels = True  # see _apart; a job that 0.2.0 began goes on without it
        self._prompt = DEFAULT_PROMPT if prompt is None else prompt
        if not isinstance(self._prompt, str):
            self._prompt = as_list("prompt", prompt)
        elif template_kwargs:
            message = "chat_template_kwargs needs a prompt of messages"
            raise InvalidRequestError(message, "chat_template_kwargs")
        if self._context("a") == self._context("b"):
            raise InvalidRequestError("prompt must hold {text}, where each text goes", "prompt")

    def question(self, text: str, card: ModelCard) -> tuple[PromptInput, list[str]]:
        """A label follows a space, unless it opens a reply or the prompt has its own."""
        context = self._context(text)
        goes_on = isinstance(context, str) and not card.is_encoder_decoder
        space = " " if goes_on and not str(context)[-1:].isspace() else ""
        return context, [space + label for label in self._bare]

    def calibrate(self, scores: Sequence[Score | Likelihood]) -> None:
        """Takes the scores of `content_free`, by which those of every text are then divided."""
        self._offsets = self._values(scores)

    def result(self, text: str, scores: Sequence[Score | Likelihood]) -> Classification:
        values = [x - offset for x, offset in zip(self._values(scores), self._offsets, strict=True)]
        best = max(values)
        weights = [math.exp(value - best) for value in values]
        total = math.fsum(weights)
        return Classification(
            text,
            self.labels[values.index(best)],
            {label: weight / total for label, weight in zip(self.labels, weights, strict=True)},
            {label: score.logprob for label, score in zip(self.labels, scores, strict=True)},
        )

    def _values(self, scores: Sequence[Score | Likelihood]) -> list[float]:
        ids = [tuple(t.id for t in x.tokens) if isinstance(x, Score) else x.ids for x in scores]
        logprobs, lengths = [score.logprob for score in scores], [1] * len(scores)
        if self.separates_labels:
            logprobs = _apart(ids, logprobs)
        if self._normalize == "characters":
            lengths = list(map(len, self._bare))
        elif self._normalize == "tokens":
            lengths = list(map(len, ids))
        return [logprob / length for logprob, length in zip(logprobs, lengths, strict=True)]

    def _context(self, text: str) -> PromptInput:
        values = {"text": text, "labels": ", ".join(self._bare)}

        def filled(value: Any) -> Any:
            if isinstance(value, str):  # in one pass, so that braces in a text stay as they are
                return _PLACEHOLDER.sub(lambda match: values[match[1]], value)
            if isinstance(value, Mapping):
                return {key: filled(item) for key, item in value.items()}
            return list(map(filled, value)) if isinstance(value, list | tuple) else value

        if isinstance(self._prompt, str):
            return str(filled(self._prompt))
        return Chat(messages=filled(self._prompt), template_kwargs=self._template_kwargs)


def _apart(labels: Sequence[tuple[int, ...]], logprobs: Sequence[float]) -> list[float]:
    """Each label's logprob without that of the labels that begin with its tokens.

    "art" is at least as likely as "art history", which could otherwise never win.
    """
    numbers, taken = {ids: number for number, ids in enumerate(labels)}, [0.0] * len(labels)
    for ids, logprob in zip(labels, logprobs, strict=True):
        starts = (numbers.get(ids[:end]) for end in range(len(ids) - 1, 0, -1))
        nearest = next((number for number in starts if number is not None), None)
        if nearest is not None and logprob > -math.inf:
            taken[nearest] += math.exp(logprob - logprobs[nearest])
    shares = (max(1 - share, _LEAST_SHARE) for share in taken)
    return [logprob + math.log(share) for logprob, share in zip(logprobs, shares, strict=True)]
