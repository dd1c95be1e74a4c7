"""Divides a scored text into words: what stands between whitespace, or the caller's own spans."""

import math
import string
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from truetoken.errors import InvalidRequestError, TruetokenWarning
from truetoken.measure.continuations import Likelihood, PlannedText, Scorer
from truetoken.measure.offsets import CharRange, token_ranges
from truetoken.measure.space_correction import Shifts, SpaceCorrection
from truetoken.measure.tokenizing import is_spaced_letter
from truetoken.service import checks
from truetoken.service.service import size_of_inputs
from truetoken.service.workers import stop_if_abandoned

Spans = Sequence[CharRange] | None  # None: the words are what stands between whitespace

_SPACES = frozenset(string.whitespace)


class WordPlace(NamedTuple):
    """Where a word stands in its text, and among the scored tokens."""

    start: int
    end: int
    tokens: range
    is_scored: bool  # its first token has a score, and is no other word's


class WordLayout(NamedTuple):
    """A text's words, which are known before the model has run."""

    words: Sequence[WordPlace]
    warnings: tuple[TruetokenWarning, ...] = ()


class WordScorer:
    """Finds the words in the texts that a Scorer scores."""

    def __init__(self, scorer: Scorer, correct_spaces: bool | None) -> None:
        self._service = scorer.service
        corrects = checks.optional_boolean("correct_spaces", correct_spaces)
        self._correction = SpaceCorrection(scorer) if corrects else None

    @property
    def extra_weight(self) -> int:
        """What a text's job weighs beyond its scoring."""
        return self._correction.weight if self._correction else 0

    async def read_spans(self, texts: Sequence[Any], spans: Sequence[Any]) -> list[Spans]:
        """Each text's `spans` are None, pairs of offsets into it, or pieces of it, in order.

        Call it before the texts are tokenised, which costs far more. Raises InvalidRequestError.
        """

        def read(text: object, own: object) -> Spans:
            stop_if_abandoned()
            if own is not None and not isinstance(text, str):
                raise InvalidRequestError("spans need a text, and not token ids", "spans")
            return None if own is None else _read_spans(str(text), own)

        size = size_of_inputs(texts)
        return await self._service.workers.run(size, lambda: list(map(read, texts, spans)))

    async def layouts(
        self, texts: Sequence[PlannedText], spans: Sequence[Spans]
    ) -> list[WordLayout]:
        def layout(text: PlannedText, own: Spans) -> WordLayout:
            stop_if_abandoned()
            ranges = token_ranges(self._service.tokenizer, text.text, text.ids)
            if own is None:
                return WordLayout(_between_spaces(text, ranges))
            return _in_spans(text, ranges, own)

        size = sum(len(text.text) for text in texts)
        return await self._service.workers.run(size, lambda: list(map(layout, texts, spans)))

    async def shifts(self, text: PlannedText) -> Shifts | None:
        """For `word_logprobs`. It runs the model again, if spaces are corrected."""
        return await self._correction.shifts(text) if self._correction and text.ids else None


def word_logprobs(layout: WordLayout, result: Likelihood, shifts: Shifts | None) -> list[float]:
    """Each word's, which is NaN for a word that is not scored."""
    return [
        math.fsum(result.scores[i].logprob for i in word.tokens)
        + (shifts(word.tokens) if shifts else 0.0)
        if word.is_scored
        else math.nan
        for word in layout.words
    ]


def _between_spaces(planned: PlannedText, ranges: Sequence[CharRange]) -> list[WordPlace]:
    """Whitespace goes with the word after it. A token that holds parts of two words joins them."""
    text, num_lost = planned.text, bool(planned.unscored.strip())
    # The start that has no score counts as a token, number -1.
    pieces = [(0, max(ranges[0][0], 1) if ranges else len(text))] * num_lost + list(ranges)
    groups, first, has_text = [], 0, False
    for index, (start, end) in enumerate(pieces):
        is_at_space = not _SPACES.isdisjoint(text[max(start - 1, 0) : start + 1])
        if has_text and is_at_space and start >= pieces[index - 1][1]:
            groups.append((first, index))
            first, has_text = index, False
        has_text = has_text or not _SPACES.issuperset(text[start:end])
    groups += [(first, len(pieces))] * has_text
    words = []
    for first, end in groups:
        start = pieces[first][0]
        whole = text[start : pieces[end - 1][1]]
        start += len(whole) - len(whole.lstrip())
        tokens = range(max(first - num_lost, 0), end - num_lost)
        words.append(WordPlace(start, start + len(whole.strip()), tokens, first >= num_lost))
    return words


def _in_spans(
    planned: PlannedText, ranges: Sequence[CharRange], spans: Sequence[CharRange]
) -> WordLayout:
    """A token belongs to the span that holds the first of its characters that is no whitespace.

    A token of whitespace alone goes with the token after it.
    """
    text, anchors, following = planned.text, [0] * len(ranges), len(planned.text)
    for index, (start, end) in reversed(list(enumerate(ranges))):
        own = text[start:end].lstrip()
        anchors[index] = following = min(end - len(own), following) if own else following
    words, crossed = [], []
    for start, end in spans:
        tokens = range(bisect_left(anchors, start), bisect_left(anchors, end))
        covered = ranges[tokens.start - 1][1] if tokens.start else len(planned.unscored)
        is_whole = bool(tokens) and not text[start : min(covered, end)].strip()
        overhang = text[end : ranges[tokens.stop - 1][1]] if tokens else ""
        if overhang.strip() or (tokens.start and not is_whole):
            crossed.append(text[start:end])
        words.append(WordPlace(start, end, tokens, is_whole))
    if not crossed:
        return WordLayout(words)
    more = f" and {len(crossed) - 1} more" if len(crossed) > 1 else ""
    message = (
        f"spans: a token crosses an edge of {crossed[0][:40]!r}{more}; it counts for the span in "
        "which it begins, and a span that begins inside it has no score"
    )
    return WordLayout(words, (TruetokenWarning(message, "span_crossed"),))


def _read_spans(text: str, spans: Any) -> list[CharRange]:
    """Pieces are whole words of the text if they all can be, so "man" is not found in "woman"."""
    try:
        return _placed_spans(text, spans, partial(_find_word, text))
    except InvalidRequestError:
        return _placed_spans(text, spans, text.find)


def _find_word(text: str, piece: str, start: int) -> int:
    """As `str.find`, for a match that divides no run of letters or digits."""

    def divides(at: int) -> bool:
        return at > 0 and at < len(text) and all(map(is_spaced_letter, text[at - 1 : at + 1]))

    while (at := text.find(piece, start)) >= 0 and (divides(at) or divides(at + len(piece))):
        start = at + len(piece)
    return at


def _placed_spans(text: str, spans: Any, find: Callable[[str, int], int]) -> list[CharRange]:
    found, end = [], 0
    for index, span in enumerate(checks.items("spans", spans, len(text))):
        name = f"spans[{index}]"
        if isinstance(span, str):
            if not span.strip() or (start := find(span, end)) < 0:
                message = f"{name} must be a piece of the text after character {end}: {span!r:.60}"
                raise InvalidRequestError(message, "spans")
            end = start + len(span)
        elif isinstance(span, Sequence) and len(span) == 2:
            try:
                start = checks.integer(name, span[0], end, len(text))
                end = checks.integer(name, span[1], start + 1, len(text))
            except InvalidRequestError:
                message = (
                    f"{name} must lie after the span before it, and within the text's "
                    f"{len(text)} characters: {span!r:.60}"
                )
                raise InvalidRequestError(message, "spans") from None
        else:
            message = f"{name} must be a start and an end, or a piece of the text"
            raise InvalidRequestError(message, "spans")
        found.append((start, end))
    return found
