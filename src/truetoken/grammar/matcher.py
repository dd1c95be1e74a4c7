"""One sequence's place in its grammar."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from truetoken.grammar.compiler import CompiledGrammar
from truetoken.grammar.sandbox import matcher_error

if TYPE_CHECKING:
    from llguidance import LLMatcher


class GrammarMatcher:
    """Says which tokens may follow an output. Each answer depends on that output alone.

    The matcher follows whichever output came last, and steps back as needed. So neither draft
    tokens nor preemption can leave it in the wrong place.
    """

    def __init__(
        self, grammar: CompiledGrammar, eos_ids: frozenset[int], *, num_forced: int
    ) -> None:
        self._grammar = grammar
        self._eos_ids = eos_ids
        self._num_forced = num_forced  # opening tokens that are no part of the text
        self._matcher: LLMatcher | None = None  # copied once the sequence runs
        self._consumed: list[int] = []
        self._past_reasoning: list[int] = []  # an output known to be so, if there is one yet

    def mask_after(self, output: list[int]) -> NDArray[np.int32]:
        """The tokens that may follow. If the matcher fails there are none, and sampling fails."""
        matcher = self._move_to(output)
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32).copy()
        if matcher.is_error():
            mask[:] = 0
        # Inside a character the grammar forbids the closer, which then waits for a token or two.
        elif (token := self._closing_token(output)) is not None and matcher.validate_tokens(
            [token]
        ):
            mask[:] = 0
            mask.view(np.uint32)[token // 32] = 1 << token % 32
        return mask

    def num_allowed(self, output: list[int], drafts: list[int]) -> int:
        """How many of the drafts could follow, short of the end. The rest are not worth a row."""
        end = next((n for n, token in enumerate(drafts) if token in self._eos_ids), len(drafts))
        return self._move_to(output).validate_tokens(drafts[:end]) if end else 0

    def fault_after(self, output: list[int]) -> str | None:
        """Why no token may follow, if the grammar is the cause."""
        matcher = self._move_to(output)
        matcher.compute_bitmask()
        if not matcher.is_error():
            return None
        self._grammar.has_failed.set()
        return f"the grammar cannot go on after {len(output)} tokens: {matcher_error(matcher)}"

    def _closing_token(self, output: list[int]) -> int | None:
        """The token that must come next, because the reasoning has used up its budget."""
        closing, past = self._grammar.closing, self._past_reasoning
        if closing is None or len(output) < closing.budget.num_tokens:
            return None
        if past and output[: len(past)] == past:
            return None
        _, opener, closer = closing.budget
        text = b"".join(map(closing.token_bytes, output)).decode(errors="replace").lstrip()
        if text.startswith(opener) and closer not in text:
            ids = closing.ids
            return ids[next((n for n in range(len(ids) - 1, 0, -1) if output[-n:] == ids[:n]), 0)]
        if not opener.startswith(text):
            self._past_reasoning = list(output)
        return None

    def _move_to(self, output: list[int]) -> "LLMatcher":
        wanted, consumed, matcher = output[self._num_forced :], self._consumed, self._matcher
        common = min(len(wanted), len(consumed))
        while wanted[:common] != consumed[:common]:
            common -= 1
        if matcher is not None and common < len(consumed):
            matcher.rollback(len(consumed) - common)
        # An error is for good, and may have come from a draft token or from a step back.
        if matcher is None or matcher.is_error():
            matcher, common = self._grammar.matcher.deep_copy(), 0
        if common < len(wanted):
            matcher.consume_tokens(wanted[common:])
        self._matcher, self._consumed = matcher, wanted
        return matcher
