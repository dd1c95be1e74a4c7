"""Answers closed questions about one text, by scoring the label of each possible answer.

A choice's score is the mean of its label's logprob and its gains. A gain is how much likelier the
text makes a label or a description than a content-free text does. The logprob alone favours common
words and the head of a list. Gains alone would cancel whatever the question itself implies.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import fsum
from typing import Literal, NamedTuple

from truetoken.chat.images import ImagePart, by_mark, images_in
from truetoken.errors import InvalidRequestError, field_names
from truetoken.measure.continuations import Likelihood, Scorer, ScoringPlan, ScoringRules
from truetoken.measure.labels import CONTENT_FREE, LabelChooser, likeliest, plan_labels
from truetoken.service import Chat, Message, Options, PromptInput, Service, Usage

MAX_QUESTIONS, MAX_CHOICES, MAX_LEVELS = 400, 255, 10

# The reply is begun for the model, which thus skips its reasoning and any opening words.
_LEAD = "Answer:"
_WITH_NAME, _WITH_NUMBER = "Answer in a word or two.", "Answer with the best option's number."
_MAX_LABEL_CHARS = 100
_MAX_WORDING_CHARS = 200  # each further token adds more noise to a gain than evidence
# Where other routes would name their own fields, and options that decisions lack.
_NAMES = {
    **dict.fromkeys(("context", "messages"), "state"),
    "continuations": "questions",
    **dict.fromkeys(("truncate_prompt_tokens", "stride")),
}


class Phrasing(NamedTuple):
    """One way to put a question, and the text that is scored for each answer."""

    question: str
    answers: Sequence[str]


@dataclass(frozen=True)
class Question:
    """A closed question. Its answers are yes and then no, the choices, or the rising levels."""

    kind: Literal["predicate", "choice", "score"]
    instructions: str
    names: Sequence[str | bool]
    descriptions: Sequence[str | None]

    @cached_property
    def labels(self) -> list[str]:
        """What is scored: the answers' names, or numbers if those cannot serve.

        A small model favours one letter or number whatever it stands for, so names come first.
        """
        if self.kind == "predicate":
            return ["Yes", "No"]
        if not self._is_numbered:
            return self._spelled
        entries, width = self._entries, len(str(len(self.names) - 1))
        order = sorted(range(len(entries)), key=entries.__getitem__)
        numbers = {index: str(number).zfill(width) for number, index in enumerate(order)}
        return [numbers[index] for index in range(len(entries))]

    @cached_property
    def text(self) -> str:
        """The question as the model reads it, which the answers' order does not change.

        A small model copies the first answer of a list. So the answers are listed only if their
        labels do not speak for themselves: if they have descriptions, or are numbers.
        """
        lines = [self._asking]
        if self.kind == "predicate":
            described = zip(self.labels, self.descriptions, strict=True)
            lines += (f"- {label}: {about}" for label, about in described if about)
            return "\n".join([*lines, "Answer Yes or No."])
        if self._is_numbered:
            lines += sorted(map("- {}: {}".format, self.labels, self._entries))
        elif any(self.descriptions):
            lines += sorted(f"- {entry}" for entry in self._entries)
        return "\n".join([*lines, _WITH_NUMBER if self._is_numbered else _WITH_NAME])

    @cached_property
    def phrasings(self) -> list[Phrasing]:
        """The first gives the labels' logprobs. Each gives a gain too, unless it asks yes or no."""
        listed = Phrasing(self.text, self.labels)
        if self.kind == "predicate":
            return [listed]
        bare = f"{self._asking}\n{_WITH_NAME}"
        parts = zip(self.descriptions, self._spelled, self._entries, strict=True)
        wordings = ((about or "").strip() or name or entry for about, name, entry in parts)
        worded = Phrasing(bare, [wording[:_MAX_WORDING_CHARS] for wording in wordings])
        if self._is_numbered:
            return [listed, worded]
        return [listed] if self.text == bare else [Phrasing(bare, self.labels), listed, worded]

    @property
    def _asking(self) -> str:
        return f"Question: {self.instructions or 'Which holds?'}"

    @property
    def _spelled(self) -> list[str]:
        return [name.strip() if isinstance(name, str) else json.dumps(name) for name in self.names]

    @property
    def _is_numbered(self) -> bool:
        names = self._spelled
        are_plain = all(name.isprintable() and 0 < len(name) <= _MAX_LABEL_CHARS for name in names)
        return not are_plain or len(set(names)) < len(names)

    @property
    def _entries(self) -> list[str]:
        """Each answer's name, in quotes if it cannot be its label, and its description."""
        names = self._spelled
        if self._is_numbered:
            names = [json.dumps(name, ensure_ascii=False) for name in self.names]
        return [": ".join(filter(None, x)) for x in zip(names, self.descriptions, strict=True)]


class Answer(NamedTuple):
    probabilities: list[float]  # in the order of the question's answers; they sum to 1
    best: int  # the index of the likeliest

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
    service: Service,
    state: str,
    questions: Sequence[Question],
    cache_salt: str | None = None,
    images: Sequence[ImagePart] = (),
) -> tuple[list[Answer], Usage]:
    """Each question has its own prompts. They begin with the state, and so share its prefill.

    The state has the mark of each of its `images`.
    """
    prompt_of = partial(_prompt, service, by_mark(images))
    limit = service.limits.max_sequences
    if (count := sum(len(question.names) for question in questions)) > limit:
        message = f"questions have {count} answers in all; the limit is {limit}"
        raise InvalidRequestError(message, "questions")
    choosers = [
        LabelChooser(labels=x.labels, context_of=partial(prompt_of, x.phrasings[0].question))
        for x in questions
    ]
    with field_names(_NAMES):
        service.check_generates()
        rules = ScoringRules(options=Options(cache_salt=cache_salt), tokenize_apart=True)
        scorer = Scorer(service, rules)
        # By a phrasing's number, and by whether its text is the content-free one.
        rounds = defaultdict[tuple[int, bool], _Round](partial(_Round, scorer))
        for number, (question, chooser) in enumerate(zip(questions, choosers, strict=True)):
            await rounds[0, False].add(number, chooser.plan(scorer, state))
            for key, text, phrasing in _further_phrasings(question, state):
                prompt = prompt_of(phrasing.question, text)
                await rounds[key].add(number, plan_labels(scorer, prompt, phrasing.answers))
        usages = [await each.run() for each in rounds.values()]
    answers = []
    for number, (question, chooser) in enumerate(zip(questions, choosers, strict=True)):
        gains = [
            _gains(rounds[index, False].results[number], rounds[index, True].results[number])
            for index in range(len(question.phrasings))
            if question.kind != "predicate"
        ]
        shares = chooser.probabilities(rounds[0, False].results[number], gains)
        answers.append(Answer(shares, likeliest(shares, chooser.labels)))
    return answers, Usage(
        prompt_tokens=sum(usage.prompt_tokens for usage in usages),
        completion_tokens=0,
        cached_tokens=sum(usage.cached_tokens for usage in usages),
    )


def _further_phrasings(
    question: Question, state: str
) -> Iterator[tuple[tuple[int, bool], str, Phrasing]]:
    """What the gains need beyond the labels' logprobs, each with its round and its text."""
    for index, phrasing in enumerate(question.phrasings if question.kind != "predicate" else ()):
        yield (index, True), CONTENT_FREE, phrasing
        if index:
            yield (index, False), state, phrasing


def _gains(found: Sequence[Likelihood], baseline: Sequence[Likelihood]) -> list[float]:
    return [own.logprob - base.logprob for own, base in zip(found, baseline, strict=True)]


class _Round:
    """At most one plan for each question, by its number. They are admitted together."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._num_ids = scorer, 0
        self._plans: dict[int, ScoringPlan] = {}
        self.results: dict[int, list[Likelihood]] = {}

    async def add(self, number: int, planning: Awaitable[ScoringPlan]) -> None:
        """Refuses too much at once, before the state is read again for the next question."""
        self._plans[number] = plan = await planning
        self._num_ids = self._scorer.checked_size(plan, self._num_ids)
        await asyncio.sleep(0)  # a short prompt is tokenised on the event loop

    async def run(self) -> Usage:
        results, usage = await self._scorer.score_at_once(list(self._plans.values()))
        self.results = dict(zip(self._plans, results, strict=True))
        return usage


def _prompt(
    service: Service, known: Mapping[str, ImagePart], question: str, state: str
) -> PromptInput:
    text, images = f"{state}\n\n{question}", images_in(state, known)
    if not images and (service.chat_template is None or service.card.is_encoder_decoder):
        return f"{text}\n{_LEAD}"
    return Chat(
        messages=[
            Message(role="user", content=text, images=images),
            Message(role="assistant", content=_LEAD),
        ],
        continue_final_message=True,
        template_kwargs={"enable_thinking": False},
    )
