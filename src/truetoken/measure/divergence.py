"""Runs two models over one text, and sums up how they differ, in constant memory."""

import heapq
import math
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetoken.config import COMPARE_WINDOW, MAX_DIFFERENCES
from truetoken.errors import InvalidRequestError
from truetoken.measure.arrays import ArrayReader, rows_per_block
from truetoken.measure.continuations import Scorer, ScoringRules
from truetoken.measure.start_token import StartToken, TextStart, text_start
from truetoken.measure.statistics import Curve, Histogram, Moments
from truetoken.measure.text_stream import WindowStream
from truetoken.measure.units import bits_per_byte, finite, perplexity
from truetoken.measure.windows import Ids, RollingWindows, Window
from truetoken.service import Service, checks

_Rows = NDArray[np.float32]

_PERCENTILES = (50, 90, 95, 99, 99.9)
_CONTEXT_TOKENS = 16
_LOWEST_LOGPROB = -1e4  # stands for minus infinity, so that 0 times it is 0


class Comparer:
    """Takes a text of `num_bytes` a piece at a time, and gives the figures of models A and B."""

    def __init__(
        self,
        a: Service,
        b: Service,
        num_bytes: int,
        *,
        window: int | None,
        stride: int | None,
        start_token: StartToken,
        num_differences: int,
    ) -> None:
        for service in (a, b):
            service.check_generates()
            if service.card.is_encoder_decoder:
                name = service.card.name
                raise InvalidRequestError(f"compare needs decoder-only models, and {name} is not")
        shorter = min(a.card, b.card, key=lambda card: card.context_len)
        size = min(COMPARE_WINDOW, shorter.context_len) if window is None else window
        self._rolling = RollingWindows.of(shorter, size, stride)
        count = checks.integer("differences", num_differences, 0, MAX_DIFFERENCES)
        is_shared, starts = _share_tokens(a, b), [text_start(a, start_token, None)]
        starts += [] if is_shared else [text_start(b, start_token, None)]
        self._fits = _Fit(a, num_bytes, starts[0]), _Fit(b, num_bytes, starts[-1])
        self._divergence = _Divergence(*self._fits, num_bytes, count) if is_shared else None
        self._streams = [
            WindowStream(service, start, self._rolling)
            for service, start in zip((a, b), starts, strict=False)
        ]
        self._num_bytes = num_bytes

    async def add(self, piece: str | None, advance: Callable[[int], None]) -> None:
        """None ends the text. `advance` is told of the bytes that both models have read."""
        for fit, stream in zip(self._fits, self._streams, strict=False):
            for window in stream.windows(piece):
                before = min(each.offset for each in self._fits)
                await (self._divergence or fit).measure(window)
                advance(min(each.offset for each in self._fits) - before)

    def report(self) -> dict[str, Any]:
        """The figures, by the names of `truetoken compare --json`."""
        if not all(fit.offset for fit in self._fits):
            raise InvalidRequestError("texts must hold a token that can be scored", "texts")
        lost = [stream.num_unscored_bytes for stream in self._streams]
        return {
            "bytes": self._num_bytes,
            "window": self._rolling.size,
            "stride": self._rolling.stride,
            "same_tokenizer": self._divergence is not None,
            **(self._divergence.report() if self._divergence else {}),
            "a": self._fits[0].report(self._num_bytes - lost[0]),
            "b": self._fits[1].report(self._num_bytes - lost[-1]),
        }


def _share_tokens(a: Service, b: Service) -> bool:
    """Whether each id means one text to both. Special tokens and padding may have other names."""
    first, second = a.tokenizer, b.tokenizer
    named = first.added_tokens.keys() | second.added_tokens.keys()
    texts = (
        (first.token_bytes(i), second.token_bytes(i))
        for i in range(max(first.vocab_size, second.vocab_size))
        if i not in named
    )
    return all(x == y for x, y in texts)


class _Fit:
    """How well one model predicts the text."""

    def __init__(self, service: Service, num_bytes: int, start: TextStart) -> None:
        self.service, self._start = service, start
        self._arrays = ArrayReader(service, "compare")
        self._scorer = Scorer(service, ScoringRules())
        self._logprobs, self._curve = Moments(), Curve(num_bytes)
        self.offset = 0  # in the tokens' own bytes

    def blocks(self, window: Window, num_rows: int | None = None) -> AsyncIterator[_Rows]:
        """The distribution behind each token that the window scores, a few rows at a time."""
        ids = (window.context + window.ids)[:-1]
        return self._arrays.distribution_blocks(ids, len(window.context) - 1, num_rows)

    def add(self, ids: Ids, logprobs: NDArray[np.float64]) -> NDArray[np.int64]:
        """Returns where each token starts."""
        sizes = np.array([len(self.service.tokenizer.token_bytes(i)) for i in ids], np.int64)
        offsets = self.offset + np.cumsum(sizes) - sizes
        self._logprobs.add(logprobs)
        self._curve.add(offsets, -logprobs / math.log(2), sizes)
        self.offset += int(sizes.sum())
        return offsets

    async def measure(self, window: Window) -> None:
        [result] = await self._scorer.score(await self._scorer.plan(window.context, [window.ids]))
        self.add(result.ids, np.array([score.logprob for score in result.scores]))

    def report(self, num_scored_bytes: int) -> dict[str, Any]:
        count, start = self._logprobs.count, self._start.token_id
        return {
            "model": self.service.card.name,
            "system_fingerprint": self.service.card.fingerprint,
            "start_token": None if start is None else self.service.chat_token_texts[start],
            "tokens": count,
            "perplexity": finite(perplexity(self._logprobs.mean, 1)),
            "bits_per_byte": finite(bits_per_byte(self._logprobs.mean * count, num_scored_bytes)),
            "bits_per_byte_along_text": self._curve.points(),
        }


class _Divergence:
    """KL(A || B) of the distributions before each token, in nats."""

    def __init__(self, a: _Fit, b: _Fit, num_bytes: int, num_worst: int) -> None:
        self._a, self._b, self._num_worst = a, b, num_worst
        self._kl, self._histogram, self._curve = Moments(), Histogram(), Curve(num_bytes)
        self._log_ratio, self._agreement = Moments(), Moments()
        self._worst: list[tuple[float, int, dict[str, Any]]] = []  # a heap

    async def measure(self, window: Window) -> None:
        num_rows = min(rows_per_block(fit.service.card) for fit in (self._a, self._b))
        ids, start = window.context + window.ids, len(window.context)
        others = self._b.blocks(window, num_rows)
        async for rows in self._a.blocks(window, num_rows):
            self._add(ids, start, rows, await anext(others))
            start += len(rows)

    def report(self) -> dict[str, Any]:
        ratio = perplexity(self._log_ratio.mean, 1)
        return {
            "kl_mean": self._kl.mean,
            "kl_mean_error": self._kl.standard_error,
            "kl_percentiles": {f"{p:g}": self._histogram.percentile(p) for p in _PERCENTILES},
            "kl_max": self._histogram.largest,
            "top1_agreement": self._agreement.mean,
            "top1_agreement_error": self._agreement.standard_error,
            "perplexity_ratio": finite(ratio),
            "perplexity_ratio_error": finite(ratio * self._log_ratio.standard_error),
            "largest_differences": [found for *_, found in sorted(self._worst, reverse=True)],
            "kl_histogram": self._histogram.bars(),
            "kl_along_text": self._curve.points(),
        }

    def _add(self, ids: Ids, start: int, a: _Rows, b: _Rows) -> None:
        """Row i of `a` and `b` predicts ids[start + i]."""
        scored, position = ids[start : start + len(a)], self._kl.count
        own_a, own_b = (
            np.maximum(rows[range(len(scored)), scored], _LOWEST_LOGPROB, dtype=np.float64)
            for rows in (a, b)
        )
        offsets = self._a.add(scored, own_a)
        self._b.add(scored, own_b)
        kl = np.array(list(map(_kl, a, b)))
        self._kl.add(kl)
        self._histogram.add(kl)
        self._curve.add(offsets, kl, 1)
        self._log_ratio.add(own_b - own_a)
        self._agreement.add((a.argmax(1) == b.argmax(1)).astype(np.float64))
        for i in map(int, np.argsort(-kl, kind="stable")[: self._num_worst]):
            if kl[i] > 0:
                found = self._difference(ids[: start + i + 1], a[i], b[i])
                found = {"position": position + i, "kl": float(kl[i]), **found}
                heapq.heappush(self._worst, (float(kl[i]), -position - i, found))
            if len(self._worst) > self._num_worst:
                heapq.heappop(self._worst)

    def _difference(self, ids: Sequence[int], a: _Rows, b: _Rows) -> dict[str, Any]:
        service, token = self._a.service, ids[-1]

        def view(row: _Rows) -> dict[str, Any]:
            best = int(row.argmax())
            return {
                "probability": math.exp(row[token]),
                "top_token": service.chat_token_texts[best],
                "top_probability": math.exp(row[best]),
            }

        context = service.tokenizer.decode(ids[-_CONTEXT_TOKENS - 1 : -1])
        text = service.chat_token_texts[token]
        return {"context": context, "token": text, "a": view(a), "b": view(b)}


def _kl(a: _Rows, b: _Rows) -> float:
    """Over the ids that both have. Each row is normalised again in float64, since float32's
    rounding of its sum is as large as the divergence of two close models.
    """
    width = min(len(a), len(b))
    log_p, log_q = (np.maximum(row[:width], _LOWEST_LOGPROB, dtype=np.float64) for row in (a, b))
    p, total_q = np.exp(log_p), np.exp(log_q).sum()
    kl = (p * (log_p - log_q)).sum() / p.sum() + np.log(total_q / p.sum())
    return max(float(kl), 0.0)
