"""Tokenises a text for a pooling model: with its prompt, and in its special tokens or its chat."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from truetoken.cards import ChatInput, PoolingCard
from truetoken.chat.jinja import Template
from truetoken.errors import InvalidRequestError, LoadError, setting
from truetoken.service.long_texts import ALWAYS_COUNTED_CHARS, span_for_tokens
from truetoken.service.workers import stop_if_abandoned
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.truncation import framing_ids

_NUM_KEPT_TEXTS = 8  # a query, the prompt and the probes come again with each document

_compiled = lru_cache(8)(Template)


class Framed(NamedTuple):
    """A text's ids, in parts. Truncation takes only from `inner`."""

    before: Sequence[int]
    inner: Sequence[int]
    after: Sequence[int]
    num_of_prompt: int = 0  # how many of the first ids of `inner` are the prompt's


class TextEncoder:
    """Tokenises the texts of one pooling call, on any thread."""

    def __init__(
        self, card: PoolingCard, tokenizer: Tokenizer, template: str | None, adds_special: bool
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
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
            self.encode(self._render(self._chat, content, prompt, task))
            for content in (text, "0", "1 2")
        )
        # The template's own tokens are those that two unlike texts have in common.
        num_before = _shared_length(first, second, ids)
        num_after = _shared_length(*(row[num_before:][::-1] for row in (first, second, ids)))
        end = len(ids) - num_after
        return Framed(ids[:num_before], ids[num_before:end], ids[end:])

    def _render(self, chat: ChatInput, text: str, prompt: str, task: str | None) -> str:
        """Renders the text as a chat.

        As in sentence-transformers, the prompt is a system message.
        """
        turns = [("system", prompt), ("user", text)] if prompt else [("user", text)]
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
