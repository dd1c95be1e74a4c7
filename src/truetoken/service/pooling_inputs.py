"""Turns texts, token ids and pairs of texts into the ids that a pooling model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from truetoken.cards import PoolingCard, ScoreHeadCard
from truetoken.errors import InvalidRequestError, option
from truetoken.service import checks
from truetoken.service.long_texts import ALWAYS_COUNTED_CHARS
from truetoken.service.pooling_texts import Framed, TextEncoder
from truetoken.service.service import Service
from truetoken.service.workers import stop_if_abandoned
from truetoken.text.truncation import NO_ADDED_TOKENS
from truetoken.types import Pooled

_TRUNCATE = "truncate_prompt_tokens"
_LANGCHAIN = (
    "If LangChain's OpenAIEmbeddings sent these, they are tiktoken's ids: "
    "give it check_embedding_ctx_length=False, and it sends text."
)


@dataclass(frozen=True, kw_only=True)
class PoolingOptions:
    """The options of a call that embeds, reranks or classifies. None takes the model's default."""

    truncate_prompt_tokens: int | None = None  # -1: as many as fit
    auto_truncate: bool | None = None  # without the above: cuts what does not fit, and says so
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


class Place(NamedTuple):
    """Where an input stands in its call."""

    param: str
    index_text: str = ""  # such as "[2]"; empty where the field holds one input

    def __str__(self) -> str:
        return option(self.param) + self.index_text


class InputReader:
    """Reads the inputs of one call, on any thread."""

    def __init__(self, service: Service, pooling: PoolingCard, options: PoolingOptions) -> None:
        self._card, self._tokenizer, self._limits = service.card, service.tokenizer, service.limits
        self._pooling, self._options = pooling, options
        asked, context_len = options.truncate_prompt_tokens, service.card.context_len
        self._cuts = asked is not None or bool(options.auto_truncate)
        self._most = context_len if asked is None or asked < 0 else min(asked, context_len)
        self._side = options.truncation_side or "right"
        adds_special = options.add_special_tokens
        adds_special = pooling.adds_special_tokens if adds_special is None else adds_special
        self._texts = TextEncoder(pooling, service.tokenizer, service.chat_template, adds_special)
        self._readable: dict[str, str] = {}
        self.cut_unasked: list[Place] = []  # by `auto_truncate`

    def single(self, place: Place, source: object, prompt: str) -> Input:
        if not isinstance(source, str):
            return self._from_ids(place, source)
        return self.text(place, source, prompt)

    def text(self, place: Place, text: str, prompt: str, task: str | None = None) -> Input:
        """Reads one text. `task` is "query" or "document" where the text is one of a pair."""
        readable = self._checked_text(place, text, task)
        framed = self._texts.framed(readable, prompt, task)
        framed = framed._replace(
            inner=self._within_own_limit(framed.inner, framed.num_of_prompt, task)
        )
        num_skipped = 0
        if framed.num_of_prompt and not self._pooling.pools_prompt:
            num_skipped = len(framed.before) + framed.num_of_prompt
        ids = self._fit(place, framed, is_whole=len(readable) == len(text))
        return Input(ids, Pooled(num_skipped))

    def pair(self, place: Place, query: str, document: str, prompt: str) -> Input:
        """Reads a cross-encoder's pair. As in transformers, the longer text is cut first."""
        texts = (
            self._checked_text(place, query, "query"),
            self._checked_text(place, document, "document"),
        )
        pair = self._texts.pair(*texts, prompt)
        before, first, between, second, after, num_of_prompt, num_of_first_type = pair
        first = self._within_own_limit(first, num_of_prompt, "query")
        second = self._within_own_limit(second, 0, "document")
        room = self._most - len(before) - len(between) - len(after)
        if self._cuts and len(first) + len(second) > room:
            shorter = min(len(first), len(second), room // 2)
            num_first = shorter if len(first) <= len(second) else room - shorter
            first = self._cut(first, num_first, num_of_prompt, _TRUNCATE)
            second = self._cut(second, room - num_first, 0, _TRUNCATE)
            self._note_cut(place)
        is_whole = all(len(self._readable[text]) == len(text) for text in (query, document))
        whole = Framed((), [*before, *first, *between, *second, *after], ())
        ids = self._fit(place, whole, is_whole=is_whole)
        if num_of_first_type is None:
            return Input(ids, Pooled())
        return Input(ids, Pooled(second_text_at=len(before) + len(first) + num_of_first_type))

    def check_repeats(self, place: Place, query: str, prompt: str, num_documents: int) -> None:
        """Refuses a query that is too long to be read again with each of the documents."""
        length = len(self._texts.encode(self._checked_text(place, query, "query"), prompt))
        if not self._texts.tokenizes_pairs_whole:
            length = min(length, self._most, self._options.max_tokens_per_query or length)
        if length * num_documents > (limit := self._limits.max_prompt_chars):
            raise InvalidRequestError(
                f"{place} has {length} tokens, which are read with each of {num_documents} "
                f"documents, and the limit is {limit} in all; send fewer documents at a time",
                place.param,
            )

    def _from_ids(self, place: Place, source: object) -> Input:
        """Reads an input of token ids, which are taken as they are and get no prompt."""
        param = place.param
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
        before, after = self._texts.frame
        if self._options.add_special_tokens:
            return Input(self._fit(place, Framed(before, ids, after)), Pooled())
        if self._options.add_special_tokens is None and not self._look_like_ours(ids):
            raise InvalidRequestError(
                f"{place} has token ids that this model's tokenizer would not make of any text. "
                f"{_LANGCHAIN} If they are meant, set {option('add_special_tokens')} to true or "
                "false.",
                param,
            )
        start = len(before)
        end = max(start, len(ids) - len(after))
        return Input(self._fit(place, Framed(ids[:start], ids[start:end], ids[end:])), Pooled())

    def _look_like_ours(self, ids: list[int]) -> bool:
        """Whether ids fit this tokenizer: they have its special tokens, or survive a round trip."""
        before, after = self._texts.frame
        if before or after:
            return ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
        start = ids[: self._most]
        text = self._tokenizer.decode(start)
        again = self._tokenizer.encode(text, add_special_tokens=False)
        # A slice of a longer text may start or end inside a character.
        return "\ufffd" in (text[:1], text[-1:]) or again == start

    def _checked_text(self, place: Place, text: str, task: str | None) -> str:
        """The text, without any of it that lies far past what the model can read."""
        if text not in self._readable:
            if len(text) > (limit := self._limits.max_prompt_chars):
                message = f"{place} has {len(text)} characters; the limit is {limit}"
                raise InvalidRequestError(message, place.param)
            if len(text) > ALWAYS_COUNTED_CHARS and not (self._cuts or self._own_limit(task)[1]):
                fewest = len(text) // self._tokenizer.max_token_chars
                if fewest > self._most:
                    raise self._too_long(place, f"at least {fewest}")
            checks.unicode_text(place.param, text)
            self._readable[text] = self._texts.shortened(text, self._most, self._side)
        return self._readable[text]

    def _own_limit(self, task: str | None) -> tuple[str, int | None]:
        """The name and the value of the option that cuts a query or a document."""
        if task == "query":
            return "max_tokens_per_query", self._options.max_tokens_per_query
        return "max_tokens_per_doc", self._options.max_tokens_per_doc if task else None

    def _within_own_limit(
        self, ids: Sequence[int], num_of_prompt: int, task: str | None
    ) -> Sequence[int]:
        name, most = self._own_limit(task)
        return ids if most is None else self._cut(ids, most, num_of_prompt, name)

    def _cut(self, ids: Sequence[int], most: int, num_of_prompt: int, name: str) -> Sequence[int]:
        """Cuts to `most` ids.

        Refuses to leave none of the text, since all texts would be the same.
        """
        if len(ids) <= most:
            return ids
        if most <= (num_of_prompt if self._side == "right" else 0):
            raise InvalidRequestError(
                f"{name} leaves no room for the text beside the special tokens and the prompt, "
                "so every input would give the same result; raise it",
                name,
            )
        return NO_ADDED_TOKENS.cut(ids, most, self._side)

    def _fit(self, place: Place, framed: Framed, *, is_whole: bool = True) -> tuple[int, ...]:
        before, inner, after, num_of_prompt = framed
        count = len(before) + len(inner) + len(after)
        if not count:
            message = f"{place} is empty: it must hold at least one token"
            raise InvalidRequestError(message, place.param)
        if count > self._most:
            if not self._cuts:
                raise self._too_long(place, f"{'' if is_whole else 'at least '}{count}")
            room = self._most - len(before) - len(after)
            inner = self._cut(inner, room, num_of_prompt, _TRUNCATE)
            self._note_cut(place)
        ids = (*before, *inner, *after)
        checks.require_in_vocabulary(place.param, ids, self._card, self._tokenizer)
        # A decoder's earlier states do not depend on the padding, so it need not be read.
        padding = self._pooling.padding_id if isinstance(self._pooling, ScoreHeadCard) else None
        last = next((at for at in reversed(range(len(ids))) if ids[at] != padding), 0)
        return ids[: last + 1]

    def _note_cut(self, place: Place) -> None:
        if self._options.truncate_prompt_tokens is None:
            self.cut_unasked.append(place)

    def _too_long(self, place: Place, num_tokens: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"This model's maximum context length is {self._most} tokens, but {place} makes "
            f"{num_tokens} tokens. Shorten it, or set {option(_TRUNCATE)} to have it cut.",
            place.param,
            "context_length_exceeded",
        )
