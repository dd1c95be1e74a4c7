"""What a reply may hold besides plain text: reasoning, and tool calls."""

from dataclasses import dataclass

from truetoken.chat.formats.base import CallFormat, ReasoningFormat
from truetoken.chat.tools import ToolUse
from truetoken.types import ReasoningMarkers

_CHARS_PER_STEP = 200  # plain text is read in runs of about this length


@dataclass(frozen=True)
class CallRules:
    format: CallFormat
    use: ToolUse
    has_answer_form: bool = False  # a reply without calls must fit a form, so text cannot lead

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar shapes the calls, so that they are sure to parse and can stream."""
        return self.has_answer_form or self.use.needs_grammar


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    reasoning: ReasoningFormat | None = None
    is_reasoning_open: bool = False  # the prompt has written the opener
    max_reasoning_tokens: int | None = None
    calls: CallRules | None = None
    prefill: str = ""  # the answer so far, in a message that the reply continues
    marker_ids: frozenset[int] = frozenset()  # special tokens that the parsers must see as text

    @property
    def outline(self) -> ReasoningMarkers | None:
        return self.reasoning.outline(self.is_reasoning_open) if self.reasoning else None

    @property
    def prefill_steps(self) -> int:
        """About how many reads the parser of calls needs for the prefill."""
        openings = self.calls.format.openings if self.calls else ()
        start = min((at for o in openings if (at := self.prefill.find(o)) >= 0), default=None)
        if start is None:
            return len(self.prefill) // _CHARS_PER_STEP if openings else 0
        num_signs = sum(self.prefill.count(sign, start) for sign in "\"'\\<{}[](),")
        return num_signs + len(self.prefill) // _CHARS_PER_STEP

    @property
    def tags_in_reasoning(self) -> tuple[str, ...]:
        """The tags of a call with which a reply may end, though it never closed its reasoning."""
        if not (self.reasoning and self.calls) or self.reasoning.answer_opener:
            return ()
        form = self.calls.format
        if not self.calls.is_constrained:
            return form.tags
        # A budget forces its closer wherever the grammar allows it, which includes a call's text.
        if self.max_reasoning_tokens is not None or not form.opener:
            return ()
        return (form.opener + form.after_opener,)
