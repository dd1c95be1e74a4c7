"""Turns texts, token ids and pairs of texts into the ids that a pooling model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from truetoken.cards import ModelCard, PoolingCard
from truetoken.config import Limits
from truetoken.errors import InvalidRequestError, option
from truetoken.service import checks
from truetoken.service.workers import stop_if_abandoned
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.truncation import NO_FRAME, Frame, framing_ids
from truetoken.types import Pooled

_ALWAYS_COUNTED_CHARS = 100_000  # a longer text that cannot fit is refused without tokenising
_LANGCHAIN = (
    "If LangChain's OpenAIEmbeddings sent these, they are tiktoken's ids: "
    "give it check_embedding_ctx_length=False, and it sends text."
)


@dataclass(frozen=True, kw_only=True)
class PoolingOptions:
    """None leaves the choice to the model."""

    truncate_prompt_tokens: int | None = None  # -1: as many as fit
    truncation_side: str | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None
    cache_salt: str | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None


class Input(NamedTuple):
    ids: tuple[int, ...]
    pooled: Pooled


class _PairFrame(NamedTuple):
    """The special tokens round two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    num_of_first_type: int | None  # of `between`; None if the second text has no type of its own


class InputReader:
    """Reads the inputs of one call, on any thread. `param` names an input's field in errors."""

    def __init__(
        self,
        card: ModelCard,
        pooling: PoolingCard,
        tokenizer: Tokenizer,
        limits: Limits,
        options: PoolingOptions,
    ) -> None:
        self._card, self._pooling, self._tokenizer, self._limits = card, pooling, tokenizer, limits
        self._options, asked = options, options.truncate_prompt_tokens
        self._cuts = asked is not None
        self._most = (
            card.context_len if asked is None or asked < 0 else min(asked, card.context_len)
        )
        self._side = options.truncation_side or "right"
        self._encoded: dict[str, list[int]] = {}  # a query comes with each of its documents

    def single(self, param: str, place: str, source: object, prompt: str) -> Input:
        if not isinstance(source, str):
            return self._from_ids(param, place, source)
        return self.text(param, place, source, prompt)

    def text(
        self, param: str, place: str, text: str, prompt: str, most: int | None = None
    ) -> Input:
        ids = self._cut(self._encode(param, place, prompt + text, cuts=bool(most)), most)
        before, after = self._frame
        num_skipped = 0
        if prompt and not self._pooling.pools_prompt:
            num_skipped = len(before) + len(self._encode(param, place, prompt))
        frame = Frame(len(before), len(after))
        return Input(self._fit(param, place, [*before, *ids, *after], frame), Pooled(num_skipped))

    def pair(self, param: str, place: str, query: str, document: str, prompt: str) -> Input:
        """Where it must be cut, the longer text loses tokens first, as in transformers."""
        before, between, after, num_of_first_type = self._pair_frame
        first, second = (
            self._cut(self._encode(param, place, text, cuts=bool(most)), most)
            for text, most in (
                (prompt + query, self._options.max_tokens_per_query),
                (document, self._options.max_tokens_per_doc),
            )
        )
        room = max(0, self._most - len(before) - len(between) - len(after))
        if self._cuts and len(first) + len(second) > room:
            shorter = min(len(first), len(second), room // 2)
            num_first = shorter if len(first) <= len(second) else room - shorter
            first, second = self._cut(first, num_first), self._cut(second, room - num_first)
        ids = self._fit(param, place, [*before, *first, *between, *second, *after], NO_FRAME)
        if num_of_first_type is None:
            return Input(ids, Pooled())
        return Input(ids, Pooled(second_text_at=len(before) + len(first) + num_of_first_type))

    def _from_ids(self, param: str, place: str, source: object) -> Input:
        """Ids are taken as they are, so they get no prompt."""
        if self._options.prompt_name is not None:
            raise InvalidRequestError("prompt_name needs texts, not token ids", "prompt_name")
        if not isinstance(source, list | tuple) or not source:
            raise checks.refusal(param, "texts, or lists of token ids that are not empty", source)
        stop_if_abandoned()
        try:
            ids = list(checks.token_ids(param, source, self._card.vocab_size))
        except InvalidRequestError as error:
            hint = f". {_LANGCHAIN}" if all(type(item) is int for item in source) else ""
            raise InvalidRequestError(error.marked + hint, param) from None
        before, after = self._frame
        if self._options.add_special_tokens:
            ids = [*before, *ids, *after]
        elif self._options.add_special_tokens is None and not self._look_like_ours(ids):
            raise InvalidRequestError(
                f"{option(param)}{place} has token ids that this model's tokenizer would not make "
                f"of any text. {_LANGCHAIN} If they are meant, set "
                f"{option('add_special_tokens')} to true or false.",
                param,
            )
        return Input(self._fit(param, place, ids, Frame(len(before), len(after))), Pooled())

    def _look_like_ours(self, ids: list[int]) -> bool:
        """They have the special tokens or, where there are none, their text gives them back."""
        before, after = self._frame
        if before or after:
            return ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
        start = ids[: self._most]
        text = self._tokenizer.decode(start)
        # A slice of a longer text may start or end inside a character.
        return "\ufffd" in (text[:1], text[-1:]) or self._tokenizer.encode(text) == start

    def _encode(self, param: str, place: str, text: str, *, cuts: bool = False) -> list[int]:
        if (ids := self._encoded.get(text)) is not None:
            return ids
        stop_if_abandoned()
        if len(text) > (limit := self._limits.max_prompt_chars):
            message = f"{option(param)}{place} has {len(text)} characters; the limit is {limit}"
            raise InvalidRequestError(message, param)
        if len(text) > _ALWAYS_COUNTED_CHARS and not (self._cuts or cuts):
            fewest = len(text) // self._tokenizer.max_token_chars
            if fewest > self._most:
                raise self._too_long(param, place, f"at least {fewest}")
        checks.unicode_text(param, text)
        read = text.lower() if self._pooling.lowercases else text
        ids = self._encoded[text] = self._tokenizer.encode(read, add_special_tokens=False)
        return ids

    def _cut(self, ids: Sequence[int], most: int | None) -> Sequence[int]:
        return ids if most is None else NO_FRAME.cut(ids, most, self._side)

    def _fit(self, param: str, place: str, ids: list[int], frame: Frame) -> tuple[int, ...]:
        if not ids:
            message = f"{option(param)}{place} is empty: it must hold at least one token"
            raise InvalidRequestError(message, param)
        if len(ids) > self._most and not self._cuts:
            raise self._too_long(param, place, str(len(ids)))
        kept = frame.cut(ids, self._most, self._side)
        checks.embedded(param, kept, self._card, self._tokenizer)
        return kept

    def _too_long(self, param: str, place: str, num_tokens: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"This model's maximum context length is {self._most} tokens, but "
            f"{option(param)}{place} makes {num_tokens} tokens. Shorten it, or set "
            f"{option('truncate_prompt_tokens')} to have it cut.",
            param,
            "context_length_exceeded",
        )

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        is_bare = self._options.add_special_tokens is False
        return ([], []) if is_bare else framing_ids(self._tokenizer)

    @cached_property
    def _pair_frame(self) -> _PairFrame:
        probe = self._tokenizer.backend.encode("a", "a")
        added = list(probe.special_tokens_mask)
        start = added.index(0)
        length = added.count(0) // 2
        second = added.index(0, start + length)
        ids, types = probe.ids, probe.type_ids
        names = self._tokenizer.config.get("model_input_names") or ["token_type_ids"]
        has_types = types[second] and "token_type_ids" in names
        return _PairFrame(
            ids[:start],
            ids[start + length : second],
            ids[second + length :],
            types[start + length : second].count(0) if has_types else None,
        )
