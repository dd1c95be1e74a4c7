"""Runs two models over one text, and sums up how they differ."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetoken.cli.comparison.statistics import Curve, Histogram, Moments
from truetoken.library.progress import Progress
from truetoken.library.results import bits_per_byte, finite
from truetoken.library.rolling import distribution_blocks, rows_per_block
from truetoken.service import Service, TokenizedContinuations
from truetoken.service.continuations import Ids
from truetoken.service.scoring import perplexity

Rows = NDArray[np.float32]

_PERCENTILES = (50, 90, 95, 99, 99.9)
_CONTEXT_TOKENS = 16
_LOWEST_LOGPROB = -1e4  # stands for minus infinity, so that 0 times it is 0


def share_tokens(a: Service, b: Service) -> bool:
    """Whether each id means one text to both. Special tokens and padding may have other names."""
    first, second = a.tokenizer, b.tokenizer
    named = first.added_tokens.keys() | second.added_tokens.keys()
    texts = (
        (first.token_bytes(i), second.token_bytes(i))
        for i in range(max(first.vocab_size, second.vocab_size))
        if i not in named
    )
    return all(x == y for x, y in texts)


class Fit:
    """How well one model predicts the text."""

    def __init__(self, service: Service, num_bytes: int) -> None:
        self.service, self._num_bytes = service, num_bytes
        self._logprobs, self._curve = Moments(), Curve(num_bytes)
        self.offset = 0  # in the tokens' own bytes

    def add(self, ids: Ids, logprobs: NDArray[np.float64]) -> NDArray[np.int64]:
        """Returns where each token starts."""
        sizes = np.array([len(self.service.tokenizer.token_bytes(i)) for i in ids], np.int64)
        offsets = self.offset + np.cumsum(sizes) - sizes
        self._logprobs.add(logprobs)
        self._curve.add(offsets, -logprobs / math.log(2), sizes)
        self.offset += int(sizes.sum())
        return offsets

    async def score(self, windows: Iterable[TokenizedContinuations], progress: Progress) -> None:
        for window in windows:
            [result] = await (await self.service.score(window)).whole()
            before = self.offset
            self.add(result.ids, np.array([score.logprob for score in result.scores]))
            progress.advance(self.offset - before)

    def report(self) -> dict[str, Any]:
        count = self._logprobs.count
        return {
            "model": self.service.card.name,
            "system_fingerprint": self.service.card.fingerprint,
            "tokens": count,
            "perplexity": finite(perplexity(self._logprobs.mean, 1)),
            "bits_per_byte": finite(bits_per_byte(self._logprobs.mean * count, self._num_bytes)),
            "bits_per_byte_along_text": self._curve.points(),
        }


class Divergence:
    """KL(A || B) of the distributions before each token, in nats."""

    def __init__(self, a: Fit, b: Fit, num_bytes: int, num_worst: int) -> None:
        self._a, self._b, self._num_worst = a, b, num_worst
        self._kl, self._histogram, self._curve = Moments(), Histogram(), Curve(num_bytes)
        self._log_ratio, self._agreement = Moments(), Moments()
        self._worst: list[tuple[float, int, dict[str, Any]]] = []  # a heap

    async def measure(self, windows: Iterable[TokenizedContinuations], progress: Progress) -> None:
        first, second = self._a.service, self._b.service
        step = min(rows_per_block(first.card), rows_per_block(second.card))
        for window in windows:
            ids, start = window.context + window.continuations[0], len(window.context)
            others = distribution_blocks(second, window, step=step)
            async for rows in distribution_blocks(first, window, step=step):
                before = self._a.offset
                self._add(ids, start, rows, await anext(others))
                progress.advance(self._a.offset - before)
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

    def _add(self, ids: Ids, start: int, a: Rows, b: Rows) -> None:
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

    def _difference(self, ids: Sequence[int], a: Rows, b: Rows) -> dict[str, Any]:
        service, token = self._a.service, ids[-1]

        def view(row: Rows) -> dict[str, Any]:
            best = int(row.argmax())
            return {
                "probability": math.exp(row[token]),
                "top_token": service.chat_token_texts[best],
                "top_probability": math.exp(row[best]),
            }

        context = service.tokenizer.decode(ids[-_CONTEXT_TOKENS - 1 : -1])
        text = service.chat_token_texts[token]
        return {"context": context, "token": text, "a": view(a), "b": view(b)}


def _kl(a: Rows, b: Rows) -> float:
    """Over the ids that both have. Each row is normalised again in float64, since float32's
    rounding of its sum is as large as the divergence of two close models.
    """
    width = min(len(a), len(b))
    log_p, log_q = (np.maximum(row[:width], _LOWEST_LOGPROB, dtype=np.float64) for row in (a, b))
    p, total_q = np.exp(log_p), np.exp(log_q).sum()
    kl = (p * (log_p - log_q)).sum() / p.sum() + np.log(total_q / p.sum())
    return max(float(kl), 0.0)
