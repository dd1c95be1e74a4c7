"""Embeddings, classes and relevance: calls that give one vector for each input."""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetoken.cards import PoolingCard
from truetoken.errors import GenerationError, InvalidRequestError
from truetoken.service import checks
from truetoken.service.input_size import input_size
from truetoken.service.listing import can_classify, can_embed, is_cross_encoder
from truetoken.service.pooling_inputs import Input, InputReader, Place, PoolingOptions
from truetoken.service.prompt_only import read_prompts, request_for
from truetoken.service.service import Service
from truetoken.service.softmax import softmax
from truetoken.types import Logprobs

PooledRows = NDArray[np.float32]
Vectors = NDArray[np.float64]
InputRunner = Callable[["PoolingCall", Sequence[Input]], Awaitable[list[PooledRows]]]

_SIZE_OF_AN_INPUT = 64
_PROMPTS_OF_DOCUMENTS = ("document", "passage", "corpus")
# By sentence-transformers' names. A cosine is the dot product of unit vectors.
_SIMILARITIES: dict[str, Callable[[Vectors, Vectors], Vectors]] = {
    "cosine": lambda a, b: (a * b).sum(1),
    "dot": lambda a, b: (a * b).sum(1),
    "euclidean": lambda a, b: -np.sqrt(np.square(a - b).sum(1)),
    "manhattan": lambda a, b: -np.abs(a - b).sum(1),
}


class PoolingResult(NamedTuple):
    rows: PooledRows  # one for each input; a pair's is one number
    num_tokens: int
    cut_unasked: Sequence[Place] = ()  # the inputs that were too long, under `auto_truncate`


async def _in_one_call(call: "PoolingCall", inputs: Sequence[Input]) -> list[PooledRows]:
    return await call.run(inputs)


@dataclass(frozen=True)
class PoolingCall:
    """Every input is checked before any runs. A `runner` may then submit them in parts."""

    service: Service
    options: PoolingOptions
    runner: InputRunner = _in_one_call
    call_id: str = ""

    async def embed(self, sources: Sequence[Any]) -> PoolingResult:
        """Of texts or of lists of token ids."""
        call, _ = self._checked(can_embed(self.service.listing), "make embeddings")
        result = await call._of_singles(sources)
        return await call._finished(result, call._embeddings)

    async def classify(self, sources: Sequence[Any]) -> PoolingResult:
        """Each label's probability, or its logit."""
        call, _ = self._checked(
            can_classify(self.service.listing), "classify with labels of its own"
        )
        return await call._finished(await call._of_singles(sources), call._activated)

    async def score(self, queries: Sequence[Any], documents: Sequence[Any]) -> PoolingResult:
        """One query with each document, or each with its own.

        A cross-encoder reads each pair. An embedding model gives the similarity of the two.
        """
        reads_pairs = is_cross_encoder(self.service.listing)
        call, card = self._checked(
            reads_pairs or can_embed(self.service.listing), "score pairs of texts"
        )
        for name, texts in (("query", queries), ("documents", documents)):
            self._check_count(name, texts)
            for text in texts:
                if not isinstance(text, str):
                    raise checks.refusal(name, "text", text)
        if len(queries) not in (1, len(documents)):
            message = f"query must hold one text or {len(documents)}, not {len(queries)}"
            raise InvalidRequestError(message, "query")
        reader = call._reader()

        def pairs() -> Iterable[Input]:
            if len(queries) == 1:
                reader.check_repeats(
                    Place("query"), queries[0], card.default_prompt, len(documents)
                )
            for index, text in enumerate(documents):
                place, query = Place("documents", f"[{index}]"), queries[index % len(queries)]
                yield reader.pair(place, query, text, card.default_prompt)

        def apart() -> Iterable[Input]:
            for name, texts, roles in (
                ("query", queries, ("query",)),
                ("documents", documents, _PROMPTS_OF_DOCUMENTS),
            ):
                prompt = next(filter(None, map(card.prompts.get, roles)), card.default_prompt)
                for index, text in enumerate(texts):
                    yield reader.text(_place(name, index, texts), text, prompt, roles[0])

        def scores(rows: PooledRows) -> PooledRows:
            if reads_pairs:
                return call._activated(rows)[:, 0]
            if card.similarity == "cosine":
                vectors = _unit(rows[:, : card.default_size])
            else:
                vectors = call._embeddings(rows).astype(np.float64)
            compare = _SIMILARITIES[card.similarity]
            return compare(vectors[: len(queries)], vectors[len(queries) :]).astype(np.float32)

        read = pairs() if reads_pairs else apart()
        return await call._finished(
            await call._vectors(reader, [*queries, *documents], read), scores
        )

    async def run(self, inputs: Sequence[Input]) -> list[PooledRows]:
        """Submits inputs that have been read, and waits for their vectors."""
        salt = self.options.cache_salt
        requests = [
            replace(request_for(ids, self.call_id, Logprobs(), salt), pooled=pooled)
            for ids, pooled in inputs
        ]
        results = await read_prompts(self.service, requests)
        return [result.pooled for result in results if result.pooled is not None]

    @property
    def _card(self) -> PoolingCard:
        assert self.service.card.pooling is not None
        return self.service.card.pooling

    def _checked(self, is_able: bool, job: str) -> tuple["PoolingCall", PoolingCard]:
        """The same call, with an id and with its options in their plain form."""
        if not is_able:
            raise self.service.unable_to(job)
        card, check = self._card, checks.Check(self.service.card, self.service.limits)
        flags = ("add_special_tokens", "normalize", "use_activation", "auto_truncate")
        rules: dict[str, Callable[[str, Any], Any]] = {
            **dict.fromkeys(flags, check.flag),
            "truncate_prompt_tokens": check.kept_tokens,
            "truncation_side": lambda name, x: checks.one_of(name, x, ("left", "right")),
            "prompt_name": self._prompt_name,
            "cache_salt": check.text,
            "dimensions": lambda name, x: checks.integer(name, x, 1, card.size),
            "max_tokens_per_query": lambda name, x: check.count(name, x) or None,
            "max_tokens_per_doc": lambda name, x: check.count(name, x) or None,
        }
        given = {name: value for name, value in vars(self.options).items() if value is not None}
        given.setdefault("auto_truncate", self.service.auto_truncate)
        plain = {name: rules[name](name, value) for name, value in given.items()}
        return replace(self, options=PoolingOptions(**plain), call_id=secrets.token_hex(16)), card

    def _prompt_name(self, name: str, value: Any) -> str:
        if not self._card.prompts:
            raise InvalidRequestError(f"{name} needs a model with prompts; this one has none", name)
        return checks.one_of(name, value, tuple(self._card.prompts))

    def _check_count(self, name: str, items: Sequence[Any]) -> None:
        if not checks.items(name, items, self.service.limits.max_prompts):
            raise InvalidRequestError(f"{name} must not be empty", name)

    def _reader(self) -> InputReader:
        return InputReader(self.service, self._card, self.options)

    async def _of_singles(self, sources: Sequence[Any]) -> PoolingResult:
        self._check_count("input", sources)
        reader, name = self._reader(), self.options.prompt_name
        prompt = self._card.default_prompt if name is None else self._card.prompts[name]
        inputs = (
            reader.single(_place("input", i, sources), x, prompt) for i, x in enumerate(sources)
        )
        return await self._vectors(reader, sources, inputs)

    async def _vectors(
        self, reader: InputReader, sources: Sequence[Any], unread: Iterable[Input]
    ) -> PoolingResult:
        size = sum(_SIZE_OF_AN_INPUT + input_size(source) for source in sources)
        inputs = await self.service.workers.run(size, lambda: list(unread))
        rows = np.stack(await self.runner(self, inputs))
        if not np.isfinite(rows).all():
            raise GenerationError("the model's output is not finite")
        return PoolingResult(rows, sum(len(ids) for ids, _ in inputs), reader.cut_unasked)

    async def _finished(
        self, result: PoolingResult, finish: Callable[[PooledRows], PooledRows]
    ) -> PoolingResult:
        rows = await self.service.workers.run(result.rows.size // 16, lambda: finish(result.rows))
        return result._replace(rows=rows)

    def _embeddings(self, pooled: PooledRows) -> PooledRows:
        card, options = self._card, self.options
        if options.dimensions is None and options.normalize is None:
            # sentence-transformers cuts to the model's own size last, and does not normalise again.
            whole = _unit(pooled).astype(np.float32) if card.normalizes else pooled
            return whole[:, : card.default_size]
        rows = pooled[:, : options.dimensions or card.default_size]
        normalizes = card.normalizes if options.normalize is None else options.normalize
        return _unit(rows).astype(np.float32) if normalizes else rows

    def _activated(self, logits: PooledRows) -> PooledRows:
        kind = self._card.activation
        if kind == "none" or self.options.use_activation is False:
            return logits
        activate = softmax if kind == "softmax" else _sigmoids
        return np.array(list(map(activate, logits.tolist())), np.float32)


def best_first(scores: PooledRows, top_n: int | None) -> list[tuple[int, float]]:
    """Indices with their scores. Ties keep their order, and 0 or None asks for all."""
    return sorted(enumerate(scores.tolist()), key=lambda item: -item[1])[: top_n or None]


def _place(param: str, index: int, items: Sequence[Any]) -> Place:
    return Place(param, f"[{index}]" if len(items) > 1 else "")


def _unit(rows: PooledRows) -> Vectors:
    wide = rows.astype(np.float64)
    return np.asarray(wide / np.maximum(np.sqrt((wide * wide).sum(1, keepdims=True)), 1e-12))


def _sigmoids(logits: list[float]) -> list[float]:
    return [softmax([logit, 0.0])[0] for logit in logits]
