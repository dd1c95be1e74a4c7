"""Where a context's tokens end and a continuation's begin, by lm-evaluation-harness's rules."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from truetoken.chat.messages import Chat
from truetoken.config import Limits
from truetoken.errors import InvalidRequestError, field_names
from truetoken.service import checks
from truetoken.service.prompts import PromptInput, PromptReader
from truetoken.service.workers import stop_if_abandoned
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.truncation import NO_FRAME, Frame
from truetoken.types import ModelCard

Ids = tuple[int, ...]
Continuation = str | Sequence[int]

# A continuation is tokenised behind this much of the context's end, and not behind all of it.
_TAIL_CHARS = 192
_TAIL_TOKENS = 12
_MIN_UNCHANGED_TOKENS = 4  # of those, for a continuation that changes the context's last tokens
_MAX_REPEATED_CHARS = 4_000_000  # of the context, tokenised again; or as many as a prompt may have
_CHARS_PER_BATCH = 64 * 1024


@dataclass(frozen=True)
class Split:
    """Valid ids, of any length. The context is not empty, but a continuation may be."""

    context: Ids
    continuations: tuple[Ids, ...]
    warnings: tuple[str, ...] = ()
    frame: Frame = NO_FRAME  # of the context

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
        *,
        must_fit: bool = False,
    ) -> Split:
        """With `must_fit`, a context that is too long is refused before any more work."""
        self._check(continuations)
        context, spaces = _without_trailing_spaces(context, continuations)
        self._check_repeats(len(spaces), len(continuations))
        texts = [spaces + item for item in continuations if isinstance(item, str)]
        ids = self._context_ids(context, add_special_tokens, must_fit)
        frame = self._reader.frame(context, ids, add_special_tokens)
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
        for row in encoded:
            checks.embedded("continuations", row, self._card, self._tokenizer)
        return Split(
            ids,
            tuple(
                next(rows)
                if isinstance(item, str)
                else checks.token_ids("continuations", item, vocab_size)
                for item in continuations
            ),
            frame=frame,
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

    def _check_repeats(self, num_chars: int, num_continuations: int) -> None:
        limit = max(_MAX_REPEATED_CHARS, self._limits.max_prompt_chars)
        if num_chars * num_continuations > limit:
            raise InvalidRequestError(
                f"context ends in a run that must be tokenised again for each continuation: "
                f"{num_chars} characters, {num_continuations} times, and the limit is {limit}; "
                "send fewer continuations, or token ids",
                "context",
            )

    def _context_ids(self, context: PromptInput, add_special: bool | None, must_fit: bool) -> Ids:
        is_empty = isinstance(context, str) and not context
        if is_empty and not self._card.is_encoder_decoder:
            return ()
        with field_names({} if isinstance(context, Chat) else {"prompt": "context"}):
            ids = tuple(self._reader.context_ids(context, add_special, must_fit=must_fit))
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
        rows: dict[str, Ids] = {}
        tail_chars = _TAIL_CHARS
        while pending := [text for text in dict.fromkeys(texts) if text not in rows]:
            tail, is_whole = context[-tail_chars:], len(context) <= tail_chars
            tail_chars *= 8
            (tail_ids,) = self._encode([tail])
            if not is_whole and tail_ids[-_TAIL_TOKENS:] != ids[-_TAIL_TOKENS:]:
                continue
            self._check_repeats(len(tail), len(pending))
            count = len(tail_ids)
            num_shared = count - _TAIL_TOKENS + _MIN_UNCHANGED_TOKENS
            joined = self._encode_each(tail + text for text in pending)
            for text, row in zip(pending, joined, strict=True):
                if is_whole or row[:num_shared] == tail_ids[:num_shared]:
                    rows[text] = row[count:]
        # Nothing is left of a text that merges wholly into the context's last token.
        return [rows[text] or self._encode([text])[0] for text in texts]

    def _after_ids(self, ids: Ids, texts: Sequence[str]) -> list[Ids]:
        """The ids stay as they are. Their text only keeps a dummy space from being added."""
        lead = self._tokenizer.decode(ids[-_TAIL_TOKENS:])
        (lead_ids,) = self._encode([lead])
        count = len(lead_ids)
        return [
            (row[count:] if row[:count] == lead_ids else ()) or self._encode([text])[0]
            for text, row in zip(texts, self._encode_each(lead + t for t in texts), strict=True)
        ]

    def _encode_each(self, texts: Iterable[str]) -> Iterator[Ids]:
        """In batches, each of which releases the GIL once."""
        batch, num_chars = [], 0
        for text in texts:
            batch.append(text)
            if (num_chars := num_chars + len(text)) > _CHARS_PER_BATCH:
                yield from self._encode(batch)
                batch, num_chars = [], 0
        yield from self._encode(batch)

    def _encode(self, texts: Sequence[str]) -> list[Ids]:
        stop_if_abandoned()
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
