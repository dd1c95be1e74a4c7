"""The checks of one route. Each returns what it saw, or raises FaultError or UntestedError."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from math import exp, fsum
from statistics import fmean

from truetoken.audit import numbers
from truetoken.audit.client import AuditClient, FaultError, UntestedError
from truetoken.audit.numbers import EXACT, Pair, Scored
from truetoken.audit.probes import Probes
from truetoken.audit.reference import Reference
from truetoken.audit.replies import AuditReply, AuditRequest

_STOP_CHARS = 6  # enough to span two tokens, as a rule
_FEW_TOKENS = 3
# The first of two equal requests may be the only one that is computed in full.
_MAY_BE_CACHED = "if a prompt cache is the cause, these show it only on a fresh server"


class RouteChecks:
    """The checks of one route. Making it sends the probes, and so may raise as a check does."""

    def __init__(
        self, client: AuditClient, reference: Reference, probes: Probes, tolerance: float
    ) -> None:
        self._client, self._reference, self._tolerance = client, reference, tolerance
        self._probes = probes
        try:
            self.replies = [client.send(request) for request in probes.greedy]
        except UntestedError:  # it may be the logprobs that are refused
            self.replies = [client.send(_without_logprobs(request)) for request in probes.greedy]

    @cached_property
    def pairs(self) -> list[Pair]:
        return numbers.pairs_of(self._reference, self._scored)

    @cached_property
    def _scored(self) -> list[Scored]:
        return [numbers.score_output(self._reference, reply) for reply in self._answered]

    @property
    def _answered(self) -> list[AuditReply]:
        return [r for r in self.replies if r.entries or r.text or r.reasoning] or self.replies

    @cached_property
    def _second_replies(self) -> list[AuditReply]:
        return [self._client.send(reply.request) for reply in self.replies]

    def logprobs(self) -> str:
        return numbers.judge(self.pairs, self._tolerance)

    def alignment(self) -> str:
        if not any(reply.entries for reply in self.replies):
            raise UntestedError("the server sends no logprobs")
        for reply in self._answered:
            if fault := self._misalignment(reply):
                raise FaultError(fault, reply.request)
        with suppress(UntestedError):
            numbers.check_shift(self._scored)
        return "one entry for each token, in its place"

    def prompt_logprobs(self) -> str:
        request = self._probes.echo.changed(echo=True, max_tokens=1)
        reply, ids = self._client.send(request), self._reference.prompt_ids(request)
        if len(reply.entries) <= 1:
            raise UntestedError("the server accepts echo, but sends no logprobs for the prompt")
        entries = reply.entries[:-1] if reply.completion_tokens != 0 else reply.entries
        hides_bos = self._reference.tokenizer.is_special(ids[0]) and len(entries) == len(ids) - 1
        if len(entries) != len(ids) and not hides_bos:
            raise FaultError(f"{len(entries)} entries for a prompt of {len(ids)} tokens", request)
        first = len(ids) - len(entries) + 1
        scored = [Scored(request, entries[1:], self._reference.scores(ids[:first], ids[first:]))]
        numbers.check_shift(scored)
        return numbers.judge(numbers.pairs_of(self._reference, scored), self._tolerance)

    def greedy(self) -> str:
        """Checks that greedy replies take the reference's likeliest tokens.

        It needs no logprobs.
        """
        if self._reference.card.generation_config.get("repetition_penalty") not in (None, 1):
            raise UntestedError("the checkpoint has a repetition penalty, which a server may apply")
        losses = []
        for reply in self.replies:
            if reply.text.strip() and not reply.reasoning:
                context = self._reference.prompt_ids(reply.request)
                text = reply.text[: 32 * reply.request.body["max_tokens"]]
                scores = self._reference.scores(
                    context, self._reference.continuation_ids(context, text)
                )
                # A server may have trimmed the first token's space.
                losses += [(s.top[0].logprob - s.logprob, reply.request) for s in scores[1:]]
        if not losses:
            raise UntestedError("the replies hold no plain text")
        mean, count = fmean(loss for loss, _ in losses), sum(loss == 0 for loss, _ in losses)
        figures = f"{count} of {len(losses)} tokens are the reference's likeliest"
        if mean > self._tolerance:
            worst = max(losses, key=lambda item: item[0])[1]
            raise FaultError(
                f"at temperature 0, only {figures}: another model, prompt or sampler", worst
            )
        return figures

    def repeats(self) -> str:
        for first, second in zip(self.replies, self._second_replies, strict=True):
            if difference := _difference(first, second):
                summary = f"sent twice, {difference}; {_MAY_BE_CACHED}"
                raise FaultError(summary, first.request, first.request)
        return "a request that is sent twice gets the same reply"

    def load(self) -> str:
        requests = [reply.request for reply in self.replies]
        alone = zip(self.replies, self._second_replies, strict=True)
        for (first, second), busy in zip(alone, self._client.send_together(requests), strict=True):
            if _difference(first, busy) and (difference := _difference(second, busy)):
                summary = f"with {len(requests)} requests at once, {difference}"
                raise FaultError(summary, *requests, are_together=True)
        return f"{len(requests)} requests at once get the replies that they get alone"

    def seeds(self) -> str:
        request = _without_logprobs(self._probes.open_ended).changed(temperature=1, seed=7)
        other = request.changed(seed=8)
        first, between, again = (self._client.send(r) for r in (request, other, request))
        if difference := _difference(first, again):
            raise FaultError(f"with one seed, {difference}; {_MAY_BE_CACHED}", request, request)
        if not _difference(first, between):
            raise FaultError("at temperature 1, two seeds give the same text", request, other)
        return "one seed repeats its sample, and another gives another"

    def streams(self) -> str:
        emoji = self._client.send(_without_logprobs(self._probes.emoji))
        for whole in (self._second_replies[0], emoji):
            stream = self._client.send(whole.request.changed(stream=True))
            fault = None if stream.is_closed else "the stream does not end with [DONE]"
            if whole is not emoji and not _difference(self.replies[0], stream):
                whole = self.replies[0]  # if the two whole replies differ, either will do
            fault = fault or _difference(whole, stream)
            if not fault and len(stream.entries) != len(whole.entries):
                fault = f"{len(whole.entries)} logprobs became {len(stream.entries)}"
            if not fault and stream.finish_reason != whole.finish_reason:
                fault = f"{whole.finish_reason!r:.40} became {stream.finish_reason!r:.40}"
            if fault and stream.is_closed and _difference(whole, self._client.send(whole.request)):
                raise UntestedError("whole replies differ from each other too")
            if fault:
                raise FaultError(f"streamed, {fault}", whole.request, stream.request)
        return "the chunks add up to the whole reply"

    def stops(self) -> str:
        whole = max(self._second_replies, key=lambda reply: len(reply.text))
        if whole.reasoning or not (stop := _stop_in(whole.text)):
            raise UntestedError("no reply has a text to stop in")
        expected = whole.text[: whole.text.index(stop)]
        # A stop must not match in the prompt.
        stops = [stop, *(text for text in self._probes.prompt_pieces if text not in whole.text)]
        request = _without_logprobs(whole.request).changed(stop=stops[:4])
        for asked in (request, request.changed(stream=True)):
            reply = self._client.send(asked)
            common = min(len(reply.text), len(expected))
            if stop not in reply.text and reply.text[:common] != expected[:common]:
                raise UntestedError("the text changes from one request to the next")
            if reply.text != expected:
                ends = f"ends {reply.text[-30:]!r}, and should end {expected[-30:]!r}"
                raise FaultError(f"with the stop {stop!r}, the text {ends}", asked)
            if reply.finish_reason != "stop":
                raise FaultError(f"a stop gives the reason {reply.finish_reason!r:.40}", asked)
        return "the text ends just before a stop, whole and streamed"

    def finish_reasons(self) -> str:
        longest = max(self.replies, key=lambda reply: len(reply.text + reply.reasoning))
        cut = self._client.send(longest.request.changed(max_tokens=_FEW_TOKENS))
        is_cut = len(cut.text + cut.reasoning) < len(longest.text + longest.reasoning)
        if is_cut and cut.finish_reason != "length":
            raise FaultError(f"max_tokens gives the reason {cut.finish_reason!r:.40}", cut.request)
        brief = self._client.send(_without_logprobs(self._probes.brief))
        for reply in (cut, brief, *self.replies):
            count, most = (
                reply.completion_tokens or len(reply.entries),
                reply.request.body["max_tokens"],
            )
            if count > most:
                raise FaultError(f"{count} tokens pass max_tokens, which is {most}", reply.request)
            allowed = ("stop",) if 0 < count < most else ("stop", "length")
            if reply.finish_reason not in allowed:
                summary = (
                    f"{count} of {most} tokens end with the reason {reply.finish_reason!r:.40}"
                )
                raise FaultError(summary, reply.request)
        return "length at the limit, and stop before it"

    def prompt_length(self) -> str:
        if any(reply.prompt_tokens is None for reply in self.replies):
            raise UntestedError("the server sends no usage")
        for reply in self.replies:
            if (count := len(self._reference.prompt_ids(reply.request))) != reply.prompt_tokens:
                summary = f"the prompt counts {reply.prompt_tokens} tokens, and should have {count}"
                raise FaultError(summary, reply.request)
        return f"{len(self.replies)} prompts have the reference's number of tokens"

    def _misalignment(self, reply: AuditReply) -> str | None:
        entries, count = reply.entries, reply.completion_tokens
        # OpenAI counts an EOS token, and gives it no entry.
        missing = (0, 1) if reply.finish_reason == "stop" else (0,)
        if count is not None and count - len(entries) not in missing and not reply.reasoning:
            return f"{len(entries)} entries for {count} tokens"
        for entry in entries:
            if entry.logprob is None or not entry.logprob <= EXACT:
                return f"a sampled token has the logprob {entry.logprob}"
            own = [value for data, value in entry.top if data == entry.data]
            if entry.data and own and all(abs(value - entry.logprob) > EXACT for value in own):
                return f"{entry.data!r:.60} has {entry.logprob}, but {own[0]} as an alternative"
            if (total := fsum(exp(min(value, 1)) for _, value in entry.top)) > 1.02:
                return f"the probabilities of one token's alternatives add up to {total:.3f}"
        shown = [entry for entry in entries if not self._reference.is_special(entry.data)]
        joined = b"".join(entry.data for entry in shown).decode(errors="replace")
        if reply.reasoning or not reply.text.isascii():
            return None
        if joined.strip() != reply.text.strip():
            return f"the tokens spell {joined!r:.80}, and the text is {reply.text!r:.80}"
        starts = accumulate((len(entry.data) for entry in shown), initial=0)
        bases = {
            e.offset - start
            for e, start in zip(shown, starts, strict=False)
            if e.offset is not None
        }
        # Offsets may count from the prompt's start, as OpenAI's do.
        if joined == reply.text and bases not in (
            set(),
            {0},
            {len(reply.request.body.get("prompt", ""))},
        ):
            return "text_offset does not point at the tokens"
        return None


def _without_logprobs(request: AuditRequest) -> AuditRequest:
    return request.changed(logprobs=None, top_logprobs=None)


def _stop_in(text: str) -> str | None:
    """A piece from the middle that first occurs there, after a character that nobody trims."""
    for start in range(len(text) // 3, len(text) - _STOP_CHARS):
        stop = text[start : start + _STOP_CHARS]
        if (
            text[start - 1 : start + 1].isalnum()
            and not stop.isalnum()
            and text.index(stop) == start
        ):
            return stop
    return None


def _difference(one: AuditReply, other: AuditReply) -> str | None:
    # A limit may cut a character, whose remains a server may drop or replace.
    texts = [(reply.reasoning + reply.text).rstrip("\ufffd") for reply in (one, other)]
    if texts[0] != texts[1]:
        at = next(
            (i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b),
            min(map(len, texts)),
        )
        was, now = (text[max(at - 10, 0) : at + 20] for text in texts)
        return f"the text {was!r} became {now!r}"
    largest = max(_moves(one, other), default=0.0)
    return f"a logprob moved by {largest:.2g}" if largest > EXACT else None


def _moves(one: AuditReply, other: AuditReply) -> Sequence[float]:
    moves = []
    for a, b in zip(one.entries, other.entries, strict=False):
        ranked = (sorted((value for _, value in entry.top), reverse=True) for entry in (a, b))
        moves += [abs(x - y) for x, y in zip(*ranked, strict=False)]
        moves.append(abs((a.logprob or 0) - (b.logprob or 0)))
    return moves
