"""Answers closed questions about one text, by scoring the label of each possible answer."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, fsum
from typing import Literal, NamedTuple

from truetoken.chat.messages import Chat, Message
from truetoken.errors import InvalidRequestError, field_names
from truetoken.service.call import Usage
from truetoken.service.continuations import TokenizedContinuations
from truetoken.service.options import Options
from truetoken.service.prompts import PromptInput
from truetoken.service.service import Service

MAX_QUESTIONS, MAX_CHOICES, MAX_LEVELS = 400, 255, 10

# The reply is begun for the model, which thus skips its reasoning and any opening words.
_LEAD = "Answer:"
_REQUESTS = {
    "predicate": "Answer Yes or No.",
    "choice": "Answer with the best option.",
    "score": "Answer with the level that fits best.",
}
_MAX_LABEL_CHARS = 100
_IDS_PER_ENTRY = 4  # as in scoring
# Where other routes would name their own fields, and options that decisions lack.
_NAMES = {
    **dict.fromkeys(("context", "messages"), "state"),
    "continuations": "questions",
    "truncate_prompt_tokens": None,
}


@dataclass(frozen=True)
class Question:
    """Its answers are yes and then no, the choices, or the levels from the lowest."""

    kind: Literal["predicate", "choice", "score"]
    instructions: str
    names: Sequence[str | bool]
    descriptions: Sequence[str | None]

    @property
    def labels(self) -> list[str]:
        """What is scored. No label begins another: names end in a quote, and numbers are padded.

        A small model favours one letter or number whatever it stands for, so names come first.
        """
        if self.kind == "predicate":
            return ["Yes", "No"]
        quoted, count = [_quoted(name) for name in self.names], len(self.names)
        if len(set(quoted)) == count and max(map(len, quoted)) <= _MAX_LABEL_CHARS:
            return quoted
        return [str(number).zfill(len(str(count - 1))) for number in range(count)]

    @property
    def text(self) -> str:
        lines = [f"Question: {self.instructions or 'Which holds?'}"]
        for label, name, about in zip(self.labels, self.names, self.descriptions, strict=True):
            parts = [label, _quoted(name) if label.isdecimal() else None, about]
            if about or self.kind != "predicate":
                lines.append("- " + ": ".join(filter(None, parts)))
        return "\n".join([*lines, _REQUESTS[self.kind]])


def _quoted(name: str | bool) -> str:
    return json.dumps(name, ensure_ascii=False)


class Answer(NamedTuple):
    probabilities: list[float]  # in the order of the question's answers; they sum to 1

    @property
    def best(self) -> int:
        return self.probabilities.index(max(self.probabilities))

    @property
    def expected_level(self) -> float:
        return fsum(level * p for level, p in enumerate(self.probabilities))

    @property
    def choice_confidence(self) -> float:
        """0 if all are equally likely, and 1 if one is certain."""
        count = len(self.probabilities)
        return max(0.0, (count * max(self.probabilities) - 1) / (count - 1))

    @property
    def score_confidence(self) -> float:
        """Falls with the expected distance from the likeliest level, to 0 at a uniform spread."""
        count, best = len(self.probabilities), self.best
        spread = fsum(abs(level - best) * p for level, p in enumerate(self.probabilities))
        uniform = fsum(abs(level - (count - 1) / 2) for level in range(count)) / count
        return max(0.0, 1 - spread / uniform)


async def decide(
    service: Service, state: str, questions: Sequence[Question], cache_salt: str | None = None
) -> tuple[list[Answer], Usage]:
    """Each question has its own prompt. They begin with the state, and so share its prefill."""
    options = Options(cache_salt=cache_salt)
    with field_names(_NAMES):
        splits = await _split_all(service, state, questions, options)
        results, usage = await service.score_all(splits, options)
    return [_normalised([item.logprob for item in result]) for result in results], usage


async def _split_all(
    service: Service, state: str, questions: Sequence[Question], options: Options
) -> list[TokenizedContinuations]:
    limits = service.limits
    if (count := sum(len(question.names) for question in questions)) > limits.max_sequences:
        message = f"questions have {count} answers in all; the limit is {limits.max_sequences}"
        raise InvalidRequestError(message, "questions")
    splits, num_ids, most_ids = [], 0, _IDS_PER_ENTRY * limits.max_reply_entries
    for question in questions:
        labels = [f" {label}" for label in question.labels]
        split = await service.split(_prompt(service, state, question), labels, overflow="refuse")
        service.check_scoring(split, options)
        if len(set(split.continuations)) < len(labels):
            message = "questions cannot be asked of this model: its tokenizer confuses the labels"
            raise InvalidRequestError(message, "questions")
        if (num_ids := num_ids + len(split.context) * len(labels)) > most_ids:
            message = f"questions need over {most_ids} tokens, with a prompt for each answer"
            raise InvalidRequestError(message, "questions")
        splits.append(split)
        await asyncio.sleep(0)  # a short prompt is tokenised on the event loop
    return splits


def _prompt(service: Service, state: str, question: Question) -> PromptInput:
    text = f"{state}\n\n{question.text}"
    if service.chat_template is None or service.card.is_encoder_decoder:
        return f"{text}\n{_LEAD}"
    return Chat(
        messages=[Message(role="user", content=text), Message(role="assistant", content=_LEAD)],
        continue_final_message=True,
        template_kwargs={"enable_thinking": False},
    )


def _normalised(logprobs: Sequence[float]) -> Answer:
    highest = max(logprobs)
    weights = [1.0 if logprob == highest else exp(logprob - highest) for logprob in logprobs]
    total = fsum(weights)
    return Answer([weight / total for weight in weights])
