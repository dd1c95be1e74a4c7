"""Where a context's tokens end and a continuation's begin, by lm-evaluation-harness's rules."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from truetoken.errors import InvalidRequestError, TruetokenWarning, field_names
from truetoken.measure.start_token import TextStart
from truetoken.measure.windows import Ids
from truetoken.service import Chat, Limits, PromptInput, Service, checks
from truetoken.service.prompts import Overflow, Prompt
from truetoken.service.workers import stop_if_abandoned
from truetoken.text.truncation import NO_ADDED_TOKENS, AddedSpecialTokens
from truetoken.types import PlacedView

Continuation = str | Sequence[int]

# A continuation is tokenised behind this much of the context's end, and not behind all of it.
_TAIL_CHARS = 192
_TAIL_TOKENS = 12
_MIN_UNCHANGED_TOKENS = 4  # of those, for a continuation that changes the context's last tokens
_MAX_REPEATED_CHARS = 4_000_000  # of the context, tokenised again; or as many as a prompt may have
_CHARS_PER_BATCH = 64 * 1024


@dataclass(frozen=True)
class TokenizedContinuations:
    """A context's ids and those of each continuation. Any of them may be empty, or too long."""

    context: Ids
    continuations: tuple[Ids, ...]
    unscored: tuple[str, ...]  # of each continuation's text, the start that its ids lack
    added: AddedSpecialTokens = NO_ADDED_TOKENS  # to the context's own text
    warnings: tuple[TruetokenWarning, ...] = ()
    views: tuple[PlacedView, ...] = ()  # of the context


class ContinuationTokenizer:
    """Tokenises contexts with their continuations, on any thread."""

    def __init__(self, service: Service, cache_salt: str | None = None) -> None:
        self._cache_salt = cache_salt
        self._card, self._tokenizer = service.card, service.tokenizer
        self._reader, self._limits = service.prompt_reader, service.limits

    def tokenize(
        self,
        context: PromptInput,
        continuations: Sequence[Continuation],
        start: TextStart,
        *,
        add_special_tokens: bool | None = None,
        overflow: Overflow = "keep",
        must_fit: bool = False,
        apart: bool = False,
    ) -> TokenizedContinuations:
        """`overflow` is the context's. With `must_fit`, a plainly long continuation is refused.

        With `apart`, no token spans the boundary, and so the whole continuation is scored.
        """
        check_continuations(continuations, self._limits)
        context, spaces = _without_trailing_spaces(context, continuations)
        self._check_repeats(len(spaces), len(continuations))
        whole = [spaces + item if isinstance(item, str) else "" for item in continuations]
        texts = [spaces + item for item in continuations if isinstance(item, str)]
        # No cut of the context makes room for these, but windows would.
        remedy = None if self._card.is_encoder_decoder else "stride"
        with field_names({"truncate_prompt_tokens": remedy}):
            for text in texts if must_fit else ():
                self._reader.check_may_fit(text, "continuations")
        if start.is_chosen and isinstance(context, Chat):
            message = "start_token cannot go before messages, which the chat template opens"
            raise InvalidRequestError(message, "start_token")
        adds_special = False if start.is_chosen else add_special_tokens
        prompt = self._read_context(context, adds_special, overflow)
        own = prompt.ids
        ids, added = self._with_start(context, own, start, adds_special)
        shifts: dict[str, int] = {}
        if not own:
            encoded = [row[self._opens_with(row, start) :] for row in self._encode(texts)]
        elif self._card.is_encoder_decoder or _awaits_reply(context):
            encoded = self._encode(texts)
        elif isinstance(context, str) and not apart:
            encoded, shifts = self._after_text(context, ids, texts)
        else:
            encoded = self._after_ids(ids, texts, apart)
        for row in encoded:
            checks.require_in_vocabulary("continuations", row, self._card, self._tokenizer)
        rows, vocab_size = iter(encoded), self._card.vocab_size
        unscored = tuple(text[: max(shifts.get(text, 0), 0)] for text in whole)
        found = _boundary_warnings(unscored, [shifts.get(text, 0) for text in whole])
        if isinstance(context, str) and not (apart or self._card.is_encoder_decoder):
            found += missing_space_warnings(context, ["" if x in shifts else x for x in whole])
        return TokenizedContinuations(
            ids,
            tuple(
                next(rows)
                if isinstance(item, str)
                else checks.token_ids("continuations", item, vocab_size)
                for item in continuations
            ),
            unscored,
            added,
            (*map(TruetokenWarning, prompt.warnings), *found),
            prompt.views,
        )

    def _with_start(
        self, context: PromptInput, ids: Ids, start: TextStart, add_special: bool | None
    ) -> tuple[Ids, AddedSpecialTokens]:
        """The context's ids behind the token that the text starts from, if it needs one."""
        added = self._reader.added_tokens(context, ids, add_special)
        first = start.token_id if start.is_chosen or not ids else None
        if self._lacks_bos(context, ids, add_special):
            first = self._tokenizer.bos_id
        if first is None:
            return ids, added
        return (first, *ids[self._opens_with(ids, start) :]), added._replace(before=1)

    def _opens_with(self, ids: Ids, start: TextStart) -> bool:
        """Whether the caller's own text begins with the start token, which is then not doubled."""
        return bool(ids) and ids[0] == start.token_id and self._tokenizer.is_special(ids[0])

    def _check_repeats(self, num_chars: int, num_continuations: int) -> None:
        limit = max(_MAX_REPEATED_CHARS, self._limits.max_prompt_chars)
        if num_chars * num_continuations > limit:
            raise InvalidRequestError(
                f"context ends in a run that must be tokenised again for each continuation: "
                f"{num_chars} characters, {num_continuations} times, and the limit is {limit}; "
                "send fewer continuations, or token ids",
                "context",
            )

    def _read_context(
        self, context: PromptInput, add_special: bool | None, overflow: Overflow
    ) -> Prompt:
        is_empty = isinstance(context, str) and not context
        if is_empty and not self._card.is_encoder_decoder:
            return Prompt(ids=())
        with field_names({} if isinstance(context, Chat) else {"prompt": "context"}):
            prompt = self._reader.tokenize(context, add_special, overflow, self._cache_salt)
        ids, param = prompt.ids, "messages" if isinstance(context, Chat) else "context"
        checks.require_in_vocabulary(param, ids, self._card, self._tokenizer)
        eos = self._tokenizer.special_tokens.get("eos_token", "")
        # A decoder's text goes on, so an EOS that the tokenizer appended does not belong here.
        if isinstance(context, str) and not (
            self._card.is_encoder_decoder or context.endswith(eos)
        ):
            ids = ids[:-1] if ids[-1:] == (self._tokenizer.eos_id,) else ids
        return replace(prompt, ids=ids)

    def _lacks_bos(self, context: PromptInput, ids: Ids, add_special: bool | None) -> bool:
        """Whether the model needs a BOS that its tokenizer did not put before this text."""
        is_framed_text = isinstance(context, str) and add_special is not False
        needs_bos = is_framed_text and self._tokenizer.adds_bos_to_scored_text
        return needs_bos and bool(ids) and ids[0] != self._tokenizer.bos_id

    def _after_text(
        self, context: str, ids: Ids, texts: Sequence[str]
    ) -> tuple[list[Ids], dict[str, int]]:
        """For each text, the tokens of context + text that lie past the context's count.

        Where those do not start with the text, also by how many characters they start later.
        """
        rows: dict[str, Ids] = {}
        shifts: dict[str, int] = {}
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
                    if rows[text] and row[:count] != tail_ids:
                        shifts[text] = self._offsets(tail + text)[count] - len(tail)
        # Nothing is left of a text that merges wholly into the context's last token.
        return [rows[text] or self._encode([text])[0] for text in texts], shifts

    def _after_ids(self, ids: Ids, texts: Sequence[str], apart: bool) -> list[Ids]:
        """The ids stay as they are. Their text only keeps a dummy space from being added."""
        rows = self._behind(self._tokenizer.decode(ids[-_TAIL_TOKENS:]), texts)
        if apart and self._tokenizer.has_dummy_space and not all(rows):
            rows = [a or b for a, b in zip(rows, self._behind("\n", texts), strict=True)]
        return [row or self._encode([text])[0] for row, text in zip(rows, texts, strict=True)]

    def _behind(self, lead: str, texts: Sequence[str]) -> list[Ids]:
        """Each text's ids after the lead's; none where a token spans the two."""
        (lead_ids,) = self._encode([lead])
        count, joined = len(lead_ids), self._encode_each(lead + text for text in texts)
        return [row[count:] if row[:count] == lead_ids else () for row in joined]

    def _offsets(self, text: str) -> list[int]:
        stop_if_abandoned()
        return self._tokenizer.encode_with_offsets(text, add_special_tokens=False)[1]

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


def check_continuations(continuations: Sequence[Continuation], limits: Limits) -> None:
    """Refuses items of the wrong type, too many of them, and too much text."""
    name, limit = "continuations", limits.max_prompt_chars
    size = 0
    for index, item in enumerate(checks.items(name, continuations, limits.max_sequences)):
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


def missing_space_warnings(context: str, texts: Sequence[str]) -> tuple[TruetokenWarning, ...]:
    """Names the texts whose first word touches the context's last, in a script that has spaces."""
    last = context[-1:]
    if not (is_spaced_letter(last) or (last and last in ".,:;!?")):
        return ()
    if not (found := [i for i, text in enumerate(texts) if is_spaced_letter(text[:1])]):
        return ()
    message = (
        f"{_which(found)}: context and text were joined with no space, as "
        f"{context[-20:] + texts[found[0]][:20]!r}; begin the text with a space if it is a new word"
    )
    return (TruetokenWarning(message, "no_space"),)


def is_spaced_letter(char: str) -> bool:
    """A letter or digit of a script that puts spaces between its words."""
    return char.isalnum() and unicodedata.east_asian_width(char) != "W"


def _boundary_warnings(
    unscored: Sequence[str], shifts: Sequence[int]
) -> tuple[TruetokenWarning, ...]:
    warnings = []
    for is_late in (True, False):
        if found := [i for i, shift in enumerate(shifts) if shift and (shift > 0) == is_late]:
            what = f"{unscored[found[0]][:40]!r} was not scored"
            what = what if is_late else "the context's end was scored too"
            message = (
                f"{_which(found)}: a token spans the boundary with the context, so {what}; "
                "split between words, or set tokenize_apart"
            )
            code = "text_unscored" if is_late else "context_scored"
            warnings.append(TruetokenWarning(message, code))
    return tuple(warnings)


def _which(indices: Sequence[int]) -> str:
    more = f" and {len(indices) - 1} more" if len(indices) > 1 else ""
    return f"continuations[{indices[0]}]{more}"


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
