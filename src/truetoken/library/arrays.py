"""The work of `LLM.tokenize`, `distributions`, `top_k` and `hidden_states`."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from truetoken.errors import TruetokenWarning
from truetoken.library.calls import LibraryCall
from truetoken.library.inputs import as_list, as_prompt, read_sources
from truetoken.measure.arrays import ArrayReader, rows_per_block, weight_of_floats
from truetoken.measure.ordered import Job
from truetoken.measure.windows import Ids
from truetoken.service import Chat, Service, checks

T = TypeVar("T")

_FLOATS_PER_STATE = 4096  # a guess at the hidden size, which only paces the work


class TokenizedCall:
    """A call whose results follow from its prompts' ids alone."""

    def __init__(
        self, call: LibraryCall, service: Service, prompts: object, given: Mapping[str, Any]
    ) -> None:
        self._call, self._service, self._given = call, service, given
        self._inputs = read_sources("prompt", prompts)
        for name, value in given.items():
            checks.optional_boolean(name, value)

    def ids(self) -> Any:
        async def listed(_: object, ids: Ids) -> list[int]:
            return list(ids)

        return self._results(None, listed, lambda _: 0)

    def distributions(self, temperature: float | None) -> Any:
        reader, width = self._logits_reader("distributions", temperature), self._vocab_size
        return self._results(reader, ArrayReader.distributions, lambda length: length * width)

    def top_k(self, k: int, temperature: float | None) -> Any:
        reader = self._logits_reader("top_k", temperature)
        k, rows = checks.integer("k", k, 1, self._vocab_size), rows_per_block(self._service.card)
        return self._results(
            reader,
            partial(ArrayReader.top_k, k=k),
            lambda length: min(length, rows) * self._vocab_size,
        )

    def hidden_states(self, layers: int | Iterable[int] | None) -> Any:
        reader = ArrayReader(self._service, "hidden_states")
        is_one = not isinstance(layers, Iterable | None)
        asked = None if layers is None else as_list("layers", [layers] if is_one else layers)
        chosen = reader.checked_layers(asked)

        async def states(own: ArrayReader, ids: Ids) -> NDArray[np.float32]:
            found = await own.hidden_states(ids, chosen)
            return np.squeeze(found, 0) if is_one else found

        return self._results(reader, states, lambda n: n * len(chosen) * _FLOATS_PER_STATE)

    @property
    def _vocab_size(self) -> int:
        return self._service.card.vocab_size

    def _logits_reader(self, name: str, temperature: float | None) -> ArrayReader:
        self._service.check_generates()
        return ArrayReader(self._service, name, temperature)

    def _results(
        self,
        reader: ArrayReader | None,
        compute: Callable[[Any, Ids], Coroutine[Any, Any, T]],
        count_floats: Callable[[int], int],
    ) -> Any:
        async def prepare(item: object) -> Job[T]:
            source, warnings = as_prompt("prompt", item, self._given), tuple[str, ...]()
            own = reader
            if isinstance(source, str | Chat):
                adds = self._given["add_special_tokens"]
                source = as_written(source) if isinstance(source, Chat) else source
                prompt = await self._service.tokenize(source, add_special_tokens=adds)
                source, warnings = prompt.ids, prompt.warnings
                own = reader and reader.with_views(prompt.views)
            ids = checks.token_ids("prompt", source, self._vocab_size)
            if reader:
                reader.check(ids)
            weight = weight_of_floats(count_floats(len(ids)))
            return Job(partial(compute, own, ids), weight, tuple(map(TruetokenWarning, warnings)))

        return self._call.results(self._inputs, prepare, "prompt")


def as_written(chat: Chat) -> Chat:
    """A chat that ends with the assistant is whole, so by default no further turn is opened."""
    last = chat.messages[-1]
    is_whole = isinstance(last, Mapping) and last.get("role") == "assistant"
    if is_whole and chat.add_generation_prompt is None:
        return replace(chat, add_generation_prompt=False)
    return chat
