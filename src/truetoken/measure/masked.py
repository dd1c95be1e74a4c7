"""Masked language models: the sequences of a pseudo-log-likelihood, and filling a mask."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from truetoken.cards import ModelCard
from truetoken.errors import InvalidRequestError, field_names
from truetoken.measure.ordered import Job, weight_of
from truetoken.measure.windows import Ids
from truetoken.service import Service, checks
from truetoken.service.prompt_only import read_prompts, request_for
from truetoken.types import Alternative, Logprobs, Request

_DEFAULT_FILLERS = 5
_MAX_CANDIDATES = 256
_MAX_PAIRS = 4096  # of a mask and a candidate; each is a row of logits in one step


class MaskedCopy(NamedTuple):
    """A text with its tokens from `position` up to `end` masked. The first of those is scored."""

    text_ids: Ids
    position: int
    end: int

    @property
    def num_tokens(self) -> int:
        return len(self.text_ids)

    @property
    def context_lengths(self) -> Sequence[int]:
        """For the one scored token, how many tokens the model saw round it."""
        return (self.num_tokens - (self.end - self.position),)

    def request(self, options: Request, card: ModelCard) -> Request:
        assert card.mask_id is not None
        ids, position, end = self
        masked = (*ids[:position], *[card.mask_id] * (end - position), *ids[end:])
        return replace(options, prompt_ids=masked, masked=((position, ids[position]),))


class MaskedText(NamedTuple):
    """A text as a masked model reads it: after its context, between the special tokens."""

    all_ids: Ids
    scored: range  # the positions of the text's own tokens
    word_numbers: Sequence[int | None]  # by position, as the tokenizer divides words
    unscored: str  # the text's start, if that went into the context's last token

    @property
    def ids(self) -> Ids:
        return self.all_ids[self.scored.start : self.scored.stop]

    def copies(self, within_word: bool) -> Iterator[MaskedCopy]:
        """One for each token (Salazar et al., 2020).

        `within_word` also masks the word's later tokens, which would give the token away (Kauf
        and Ivanova, 2023).
        """
        words = self.word_numbers
        for position in self.scored:
            end = position + 1
            while within_word and end < self.scored.stop and words[end] == words[position]:
                end += 1
            yield MaskedCopy(self.all_ids, position, end)


def require_masked(service: Service) -> int:
    """The id of the mask token. Refuses a model of another kind."""
    if service.card.mask_id is None:
        raise service.unable_to("score or fill masked tokens")
    return service.card.mask_id


def tokenize_masked(
    service: Service, context: str, text: str, param: str, add_special_tokens: bool | None = None
) -> MaskedText:
    """Raises InvalidRequestError, about `param`, unless both fit the model's context together."""
    whole, card = checks.unicode_text(param, context + text), service.card
    with field_names({"truncate_prompt_tokens": None}):
        service.prompt_reader.check_may_fit(whole, param)
    [encoding] = service.tokenizer.backend.encode_batch(
        [whole], add_special_tokens=add_special_tokens is not False
    )
    ids, offsets = tuple(encoding.ids), encoding.offsets
    if len(ids) > card.context_len:
        raise checks.too_long("the text has", len(ids), card, param)
    checks.require_in_vocabulary(param, ids, card, service.tokenizer)
    boundary = len(context.rstrip())
    own = [
        position
        for position, is_added in enumerate(encoding.special_tokens_mask)
        if not is_added and offsets[position][0] >= boundary
    ]
    scored = range(own[0], own[-1] + 1) if own else range(0)
    unscored = whole[len(context) : offsets[own[0]][0]] if own and context else ""
    return MaskedText(ids, scored, encoding.word_ids, unscored if unscored.strip() else "")


async def fill_mask_job(
    service: Service,
    text: str,
    top_k: int | None,
    candidates: Sequence[str] | None,
    call_id: str,
) -> Job[list[list[Alternative]]]:
    """For each mask, the likeliest tokens, best first, or else the candidates, in their order.

    The masks are filled at once, so none of them sees another's token.
    """
    mask_id, check = require_masked(service), checks.Check(service.card, service.limits)
    if candidates is not None and top_k is not None:
        raise InvalidRequestError("give top_k or candidates, not both", "top_k")
    count = _DEFAULT_FILLERS if top_k is None else checks.integer("top_k", top_k, 1)
    count = 0 if candidates is not None else check.alternatives("top_k", count)
    read = await service.workers.run(len(text), lambda: tokenize_masked(service, "", text, "text"))
    positions = [at for at in read.scored if read.all_ids[at] == mask_id]
    mask = service.tokenizer.backend.id_to_token(mask_id)
    if not positions:
        raise InvalidRequestError(f"text must hold this model's mask, {mask}", "text")
    token_ids: list[Ids] = [(mask_id,)] * len(positions)
    if candidates is not None:
        words = check.words("candidates", checks.items("candidates", candidates, _MAX_CANDIDATES))
        after_space = [before[-1:].isspace() for before in text.split(mask)[: len(positions)]]
        by_space = {x: _candidate_ids(service, words, x) for x in set(after_space)}
        token_ids = [by_space[x] for x in after_space]
    pairs = tuple((at, i) for at, ids in zip(positions, token_ids, strict=True) for i in ids)
    if len(pairs) > _MAX_PAIRS or len(pairs) * count > service.limits.max_reply_entries:
        message = f"text has too many masks, {len(positions)}, for so many tokens each"
        raise InvalidRequestError(message, "text")
    request = replace(request_for(read.all_ids, call_id, Logprobs(prompt=count)), masked=pairs)

    async def run() -> list[list[Alternative]]:
        scores = filter(None, (await read_prompts(service, [request]))[0].prompt_scores)
        if candidates is None:
            return [list(score.top) for score in scores]
        return [[Alternative(i, *next(scores)[:2]) for i in ids] for ids in token_ids]

    return Job(run, weight_of(1, len(read.all_ids) + len(pairs)))


def _candidate_ids(service: Service, words: Sequence[str], after_space: bool) -> Ids:
    """Each word's one token. For many tokenizers, a space before a word is part of that token."""
    ids = []
    for word in words:
        found = service.tokenizer.encode(" " * after_space + word.strip(), add_special_tokens=False)
        if len(found) != 1:
            message = f"candidates must each be one token; {word!r} has {len(found)}"
            raise InvalidRequestError(message, "candidates")
        if service.tokenizer.has_unknown(word, found):
            message = f"candidates: this model has no token for {word!r}"
            raise InvalidRequestError(message, "candidates")
        ids += found
    if not ids:
        raise InvalidRequestError("candidates must not be empty", "candidates")
    checks.require_in_vocabulary("candidates", ids, service.card, service.tokenizer)
    return tuple(ids)
