"""Tokenises a text for a pooling model: with its prompt, and in its special tokens or its chat."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from truetoken.cards import ChatInput, PoolingCard, ScoreHeadCard
from truetoken.chat.jinja import Template
from truetoken.errors import InvalidRequestError, LoadError, setting
from truetoken.service.long_texts import ALWAYS_COUNTED_CHARS, span_for_tokens
from truetoken.service.workers import stop_if_abandoned
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.truncation import framing_ids

_NUM_KEPT_TEXTS = 8  # a query, the prompt and the probes come again with each document
_PAIR_ROLES = ("query", "document")
_STAND_INS = ("\ue000query\ue000", "\ue000document\ue000")  # which no template holds

_compiled = lru_cache(8)(Template)


class Framed(NamedTuple):
    """A text's ids, in parts. Truncation takes only from `inner`."""

    before: Sequence[int]
    inner: Sequence[int]
    after: Sequence[int]
    num_of_prompt: int = 0  # how many of the first ids of `inner` are the prompt's


class FramedPair(NamedTuple):
    """The ids of a query and a document, in parts. Truncation takes only from the two texts."""

    before: Sequence[int]
    query: Sequence[int]
    between: Sequence[int]
    document: Sequence[int]
    after: Sequence[int]
    num_of_prompt: int = 0  # how many of the first ids of `query` are the prompt's
    num_of_first_type: int | None = None  # ids of `between` with token type 0; None without types


class TextEncoder:
    """Tokenises the texts of one pooling call, on any thread."""

    def __init__(
        self, card: PoolingCard, tokenizer: Tokenizer, template: str | None, adds_special: bool
    ) -> None:
        self._tokenizer, self._template, self._card = tokenizer, template, card
        self._chat = card.chat_input if adds_special else None
        self.frame = framing_ids(tokenizer) if adds_special and not self._chat else ([], [])
        self._encode = lru_cache(_NUM_KEPT_TEXTS)(partial(_encode, tokenizer, card.lowercases))

    def encode(self, text: str, prompt: str = "") -> list[int]:
        """The ids of the prompt and the text, without special tokens."""
        return self._encode(text, prompt)

    def shortened(self, text: str, most: int, side: str) -> str:
        """The text, or an end of it that still has more than `most` tokens. `side` loses the rest.

        Tokenising takes hundreds of bytes for each character, so what cannot be read is spared.
        """
        if len(text) <= ALWAYS_COUNTED_CHARS:
            return text
        start, end = span_for_tokens(self.encode, text, most, at_end=side == "left")
        # Of a pair, the longer text is cut first, so a long one must stay longer than the rest.
        size = max(end - start, ALWAYS_COUNTED_CHARS)
        return text[-size:] if side == "left" else text[:size]

    def framed(self, text: str, prompt: str, task: str | None) -> Framed:
        """The text's ids, with the special tokens or the chat template's tokens round them.

        `task` is "query" or "document", for a chat template that tells them apart.
        """
        if self._chat is None:
            before, after = self.frame
            return Framed(before, self.encode(text, prompt), after, len(self.encode(prompt)))
        ids, first, second = (
            self.encode(self._render(self._chat, [("user", content)], prompt, task))
            for content in (text, "0", "1 2")
        )
        # The template's own tokens are those that two unlike texts have in common.
        num_before = _shared_length(first, second, ids)
        num_after = _shared_length(*(row[num_before:][::-1] for row in (first, second, ids)))
        end = len(ids) - num_after
        return Framed(ids[:num_before], ids[num_before:end], ids[end:])

    @property
    def tokenizes_pairs_whole(self) -> bool:
        """Whether a query is tokenised anew with each document."""
        joins = isinstance(self._card, ScoreHeadCard) and self._card.joins_pairs
        return joins or self._pair_chat is not None

    def pair(self, query: str, document: str, prompt: str) -> FramedPair:
        """A cross-encoder's input: in its chat template, or else in the tokenizer's own frame."""
        num_of_prompt = len(self.encode(prompt))
        if not self.tokenizes_pairs_whole:
            return self._pair_frame._replace(
                query=self.encode(query, prompt),
                document=self.encode(document),
                num_of_prompt=num_of_prompt,
            )
        if self._card.lowercases:
            query, document, prompt = query.lower(), document.lower(), prompt.lower()
        if self._pair_chat:
            return self._templated_pair(self._pair_chat, query, document, prompt)
        query = prompt + query
        first, second = self._split_at(query + document, [len(query)])
        return FramedPair(self.frame[0], first, (), second, self.frame[1], num_of_prompt)

    @cached_property
    def _pair_chat(self) -> ChatInput | None:
        """How pairs go through the chat template, if they do.

        A reranker often keeps its base model's template, which must not be used. One that was
        written for pairs names their roles.
        """
        if self._chat or self._template is None:
            return self._chat
        try:
            names_roles = _compiled(self._template).constants.issuperset(_PAIR_ROLES)
        except LoadError:
            return None
        return ChatInput(has_parts=False, variables={}) if names_roles else None

    def _templated_pair(
        self, chat: ChatInput, query: str, document: str, prompt: str
    ) -> FramedPair:
        text, outline = (
            self._render(chat, list(zip(_PAIR_ROLES, said, strict=True)), prompt, None)
            for said in ((query, document), _STAND_INS)
        )
        before, _, rest = outline.partition(_STAND_INS[0])
        between, has_both, after = rest.partition(_STAND_INS[1])
        if not has_both:
            raise InvalidRequestError(
                "the chat template must write a message of the role query, and then one of the "
                f"role document; give such a one with {setting('chat_template')}",
                "model",
            )
        # The template may trim the query.
        query_end = text.find(between, len(before) + len(query.strip()))
        edges = len(before), query_end, query_end + len(between), len(text) - len(after)
        before_ids, first, between_ids, second, after_ids = self._split_at(text, edges)
        return FramedPair(before_ids, first, between_ids, second, after_ids)

    def _split_at(self, text: str, edges: Sequence[int]) -> list[list[int]]:
        """The text's ids, cut before each token that holds one of the characters at `edges`."""
        stop_if_abandoned()
        ids, offsets = self._tokenizer.encode_with_offsets(text, add_special_tokens=False)
        cuts = [0]
        for edge in edges:
            count = bisect_right(offsets, edge)
            if count and edge < len(text):  # several tokens may share a character
                count = bisect_left(offsets, offsets[count - 1])
            cuts.append(max(count, cuts[-1]))
        return [ids[start:end] for start, end in pairwise([*cuts, len(ids)])]

    @cached_property
    def _pair_frame(self) -> FramedPair:
        """The special tokens that the tokenizer puts round two texts."""
        probe = self._tokenizer.backend.encode("a", "a")
        added = list(probe.special_tokens_mask)
        start = added.index(0)
        length = added.count(0) // 2
        second = added.index(0, start + length)
        ids, types = probe.ids, probe.type_ids
        names = self._tokenizer.config.get("model_input_names") or ["token_type_ids"]
        has_types = types[second] and "token_type_ids" in names
        return FramedPair(
            ids[:start],
            (),
            ids[start + length : second],
            (),
            ids[second + length :],
            num_of_first_type=types[start + length : second].count(0) if has_types else None,
        )

    def _render(
        self, chat: ChatInput, turns: list[tuple[str, str]], prompt: str, task: str | None
    ) -> str:
        """Renders roles and their texts as a chat.

        As in sentence-transformers, the prompt is a system message.
        """
        turns = [("system", prompt), *turns] if prompt else turns
        messages = [
            {"role": role, "content": [{"type": "text", "text": said}] if chat.has_parts else said}
            for role, said in turns
        ]
        variables: dict[str, object] = {
            "add_generation_prompt": False,
            "tools": None,
            "documents": None,
        }
        variables |= {"task": task} if task else {}
        try:
            if self._template is None:
                raise LoadError("this model reads texts through a chat template, and has none")
            template = _compiled(self._template)
        except LoadError as error:
            message = f"{error.marked}; give one with {setting('chat_template')}"
            raise InvalidRequestError(message, "model") from None
        tokens = self._tokenizer.special_tokens
        return template.render({**tokens, **variables, **chat.variables, "messages": messages})


def _encode(tokenizer: Tokenizer, lowercases: bool, text: str, prompt: str) -> list[int]:
    stop_if_abandoned()
    read = prompt + text
    return tokenizer.encode(read.lower() if lowercases else read, add_special_tokens=False)


def _shared_length(*rows: Sequence[int]) -> int:
    """How many first ids all the rows have in common."""
    differences = (at for at, ids in enumerate(zip(*rows, strict=False)) if len(set(ids)) > 1)
    return next(differences, min(map(len, rows)))
