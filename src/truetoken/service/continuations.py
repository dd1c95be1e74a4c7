"""Where a context's tokens end and a continuation's begin, by lm-evaluation-harness's rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from truetoken.chat.messages import Chat
from truetoken.config import Limits
from truetoken.errors import InvalidRequestError, field_names
from truetoken.service import checks
from truetoken.service.prompts import PromptInput, PromptReader
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import ModelCard

Ids = tuple[int, ...]
Continuation = str | Sequence[int]

# A continuation is tokenised behind this much of the context's end, and not behind all of it.
_TAIL_CHARS = 192
_TAIL_TOKENS = 12


@dataclass(frozen=True)
class Split:
    """Valid ids, of any length. The context is not empty, but a continuation may be."""

    context: Ids
    continuations: tuple[Ids, ...]
    warnings: tuple[str, ...] = ()

    def windows(self, size: int) -> Iterator["Split"]:
        """The first continuation in rolling windows: each token once, after as many as fit."""
        ids, step = self.context + self.continuations[0], max(size - 1, 1)
        for start in range(len(self.context), len(ids), step):
            end = min(start + step, len(ids))
            yield Split(ids[max(end - size, 0) : start], (ids[start:end],))


class Splitter:
    """Safe to call from any thread."""

    def __init__(
        self, card: ModelCard, tokenizer: Tokenizer, reader: PromptReader, limits: Limits
    ) -> None:
        self._card, self._tokenizer, self._reader, self._limits = card, tokenizer, reader, limits

    def split(
        self,
        context: PromptInput,
        continuations: Sequence[Continuation],
        add_special_tokens: bool | None,
    ) -> Split:
        self._check(continuations)
        context, spaces = _without_trailing_spaces(context, continuations)
        texts = [spaces + item for item in continuations if isinstance(item, str)]
        ids = self._context_ids(context, add_special_tokens)
        if not ids:
            ids = (self._first_id(),)
            encoded = [row[1:] if row[:1] == ids else row for row in self._encode(texts)]
        elif self._card.is_encoder_decoder or _awaits_reply(context):
            encoded = self._encode(texts)
        elif isinstance(context, str):
            encoded = self._after_text(context, ids, texts)
        else:
            encoded = self._after_ids(ids, texts)
        rows, vocab_size = iter(encoded), self._card.vocab_size
        return Split(
            ids,
            tuple(
                next(rows)
                if isinstance(item, str)
                else checks.token_ids("continuations", item, vocab_size)
                for item in continuations
            ),
        )

    def _check(self, continuations: Sequence[Continuation]) -> None:
        name, limit = "continuations", self._limits.max_prompt_chars
        size = 0
        for index, item in enumerate(checks.items(name, continuations, self._limits.max_sequences)):
            if isinstance(item, str):
                size += len(checks.unicode_text(name, item))
            elif isinstance(item, Sequence) and not isinstance(item, bytes):
                size += len(item)
            else:
                raise InvalidRequestError(
                    f"{name}[{index}] must be a text or a list of token ids", name
                )
        if size > limit:
            raise InvalidRequestError(f"{name} have {size} characters; the limit is {limit}", name)

    def _context_ids(self, context: PromptInput, add_special_tokens: bool | None) -> Ids:
        with field_names({} if isinstance(context, Chat) else {"prompt": "context"}):
            if not isinstance(context, str | Chat):
                return checks.token_ids("prompt", context, self._card.vocab_size)
            if context == "" and not self._card.is_encoder_decoder:
                return ()
            ids = tuple(self._reader.tokenize(context, add_special_tokens))
        eos = self._tokenizer.special_tokens.get("eos_token", "")
        # A decoder's text goes on, so an EOS that the tokenizer appended does not belong here.
        if isinstance(context, str) and not (
            self._card.is_encoder_decoder or context.endswith(eos)
        ):
            return ids[:-1] if ids[-1:] == (self._tokenizer.eos_id,) else ids
        return ids

    def _first_id(self) -> int:
        """The token that stands for an empty context."""
        for token_id in (self._tokenizer.bos_id, self._tokenizer.eos_id, *self._card.eos_ids):
            if token_id is not None:
                return token_id
        message = "context is empty, and this model has no BOS or EOS token to stand for it"
        raise InvalidRequestError(message, "context")

    def _after_text(self, context: str, ids: Ids, texts: Sequence[str]) -> list[Ids]:
        """For each text, the tokens of context + text that lie past the context's count."""
        rows: list[Ids | None] = [None] * len(texts)
        if len(context) > _TAIL_CHARS:
            tail = context[-_TAIL_CHARS:]
            tail_ids, clean = self._behind(tail, texts)
            if tail_ids[-_TAIL_TOKENS:] == ids[-_TAIL_TOKENS:]:
                rows = clean
        if None in rows:
            count = len(self._encode([context])[0])
            for index in (index for index, row in enumerate(rows) if row is None):
                rows[index] = self._encode([context + texts[index]])[0][count:]
        # Nothing is left of a text that merges wholly into the context's last token.
        return [row or self._encode([text])[0] for row, text in zip(rows, texts, strict=True)]

    def _after_ids(self, ids: Ids, texts: Sequence[str]) -> list[Ids]:
        """The ids stay as they are. Their text only keeps a dummy space from being added."""
        _, rows = self._behind(self._tokenizer.decode(ids[-_TAIL_TOKENS:]), texts)
        return [row or self._encode([text])[0] for row, text in zip(rows, texts, strict=True)]

    def _behind(self, lead: str, texts: Sequence[str]) -> tuple[Ids, list[Ids | None]]:
        """The lead's ids, and each text's behind it: None where a token spans the two."""
        lead_ids, *joined = self._encode([lead, *(lead + text for text in texts)])
        count = len(lead_ids)
        return lead_ids, [row[count:] if row[:count] == lead_ids else None for row in joined]

    def _encode(self, texts: Sequence[str]) -> list[Ids]:
        # One call for all of them, which releases the GIL once.
        batch = self._tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [tuple(encoding.ids) for encoding in batch]


def _awaits_reply(context: PromptInput) -> bool:
    return isinstance(context, Chat) and not context.continue_final_message


def _without_trailing_spaces(
    context: PromptInput, continuations: Sequence[Continuation]
) -> tuple[PromptInput, str]:
    """A space is part of the next word's token, so it moves to continuations that are text."""
    if _awaits_reply(context) or not any(isinstance(item, str) for item in continuations):
        return context, ""
    match context:
        case str(text):
            kept = text.rstrip()
            bare: PromptInput = kept
        case Chat(messages=[*earlier, {"content": str(text)} as last]) if isinstance(last, dict):
            kept = text.rstrip()
            bare = replace(context, messages=[*earlier, {**last, "content": kept}])
        case _:
            return context, ""
    if kept != text and not all(isinstance(item, str) for item in continuations):
        raise InvalidRequestError(
            "after a context that ends in a space, continuations must be all text or all token ids",
            "continuations",
        )
    return bare, text[len(kept) :]
