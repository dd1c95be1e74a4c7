"""Chooses among labels by how likely each is after a prompt, for `classify` and for decisions.

No probability depends on the order in which the labels were given.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from truetoken.errors import InvalidRequestError
from truetoken.measure.continuations import Likelihood, Scorer, ScoringPlan
from truetoken.measure.windows import Ids
from truetoken.service import Chat, PromptInput
from truetoken.service.softmax import softmax

CONTENT_FREE = "N/A"  # a text that favours no label; Zhao et al., "Calibrate Before Use" (2021)
_LEAST_SHARE = 2.0**-24  # a float32 logprob cannot tell a smaller one from none


@dataclass(kw_only=True)
class LabelChooser:
    """Scores the labels after each text's prompt, and turns the scores into probabilities."""

    labels: Sequence[str]  # they differ, and have no spaces round them
    context_of: Callable[[Any], PromptInput]  # the prompt with a text or an image in it
    # What the model says of this input is its bias, of which `calibrate` removes this share.
    calibration_input: str | bytes = CONTENT_FREE
    calibration_share: float = 0.0
    normalize: str | None = None  # divides a logprob by its label's "tokens" or "characters"
    separates_labels: bool = True  # see _without_longer
    spaces_reply: bool = False  # a label follows a space even where it opens a reply
    _biases: Sequence[float] = field(default=(), init=False)

    async def plan(self, scorer: Scorer, item: object) -> ScoringPlan:
        plan = await plan_labels(scorer, self.context_of(item), self.labels, self.spaces_reply)
        if len({each.ids for each in plan.texts}) < len(self.labels):
            message = "this model's tokenizer gives two of the labels the same tokens"
            raise InvalidRequestError(message, "continuations")
        return plan

    def calibrate(self, results: Sequence[Likelihood]) -> None:
        """Takes the labels' scores after `calibration_input`."""
        self._biases = [self.calibration_share * value for value in self._values(results)]

    def probabilities(
        self, results: Sequence[Likelihood], gains: Sequence[Sequence[float]] = ()
    ) -> list[float]:
        """From the labels' scores after one text. They add up to 1.

        Each of `gains` has a further score for each label, and a label's scores are averaged.
        """
        values, biases = self._values(results), self._biases or [0.0] * len(results)
        values = [value - bias for value, bias in zip(values, biases, strict=True)]
        return softmax([fmean(scores) for scores in zip(values, *gains, strict=True)])

    def _values(self, results: Sequence[Likelihood]) -> list[float]:
        ids, logprobs = [x.ids for x in results], [x.logprob for x in results]
        if self.separates_labels:
            logprobs = _without_longer(ids, logprobs)
        lengths = [1] * len(results)
        if self.normalize:
            lengths = list(map(len, self.labels if self.normalize == "characters" else ids))
        return [logprob / length for logprob, length in zip(logprobs, lengths, strict=True)]


async def plan_labels(
    scorer: Scorer, context: PromptInput, labels: Sequence[str], spaces_reply: bool = False
) -> ScoringPlan:
    """A label follows a space, unless it opens a reply or the prompt has its own."""
    if isinstance(context, Chat):
        is_spaced = spaces_reply or context.continue_final_message
    else:
        is_spaced = not (scorer.service.card.is_encoder_decoder or str(context)[-1:].isspace())
    return await scorer.plan(context, [" " * is_spaced + label for label in labels])


def likeliest(probabilities: Sequence[float], labels: Sequence[str]) -> int:
    """The best label's index. The alphabet breaks a tie, so that the labels' order does not."""
    return min(range(len(labels)), key=lambda index: (-probabilities[index], labels[index]))


def _without_longer(labels: Sequence[Ids], logprobs: Sequence[float]) -> list[float]:
    """Each label's logprob without that of the labels that begin with its tokens.

    "art" is at least as likely as "art history", which could otherwise never win.
    """
    numbers = {ids: number for number, ids in enumerate(labels)}
    taken: list[list[float]] = [[] for _ in labels]
    for ids, logprob in zip(labels, logprobs, strict=True):
        starts = (numbers.get(ids[:end]) for end in range(len(ids) - 1, 0, -1))
        nearest = next((number for number in starts if number is not None), None)
        if nearest is not None and logprob > -math.inf:
            taken[nearest].append(math.exp(logprob - logprobs[nearest]))
    shares = (max(1 - math.fsum(parts), _LEAST_SHARE) for parts in taken)
    return [logprob + math.log(share) for logprob, share in zip(logprobs, shares, strict=True)]
