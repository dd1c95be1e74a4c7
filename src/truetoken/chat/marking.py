"""Copies a caller's data for a template, with the control tokens in it marked as text."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from truetoken.chat.calls import CallStyle
from truetoken.chat.control_tokens import ControlTokens
from truetoken.chat.formats import call_formats, reasoning_formats
from truetoken.chat.messages import SYSTEM_ROLES, Message, MessageToolCall, ParsedArguments
from truetoken.errors import InvalidRequestError
from truetoken.text.tokenizer import Tokenizer, require_unicode

_TAG = re.compile(r"<\S+>|\[\S+\]")
_BARRED_TAG = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>")  # no ordinary text has this shape


class Marker:
    """Marks the control tokens that must stay text. Which those are depends on the author.

    A special token stays text everywhere. A format's other markers, such as Qwen's `<think>`, are
    often ordinary added tokens. Instructions may use any of those, and an assistant's message may
    hold those that the model writes. In everything else they stay text.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: str, *, is_trusting: bool, placeholder: str = ""
    ) -> None:
        """`placeholder` is what the template writes for an image."""
        added = {token.content: token_id for token_id, token in tokenizer.added_tokens.items()}
        calls = call_formats()
        written = {tag for form in calls for tag in (*form.tags, form.closer, *form.markers)}
        written |= {t for f in reasoning_formats() for t in (f.opener, f.closer, *f.markers)}
        known = written | {tag for form in calls for tag in form.result_tags}
        # Harmony's markers also open and close turns, and its parser leaves none in a message.
        written -= {tag for f in reasoning_formats() if f.answer_opener for tag in f.markers}
        markers = {
            text
            for text in added
            if _TAG.fullmatch(text)
            and (text in known or _BARRED_TAG.fullmatch(text) or text in template)
        }
        special = {tokenizer.added_tokens[token_id].content for token_id in tokenizer.special_ids}
        special |= {placeholder} & added.keys()
        self.controls = ControlTokens(tokenizer, {added[text] for text in special | markers})

        def marking(texts: Collection[str]) -> Callable[[str], str]:
            return str if is_trusting else self.controls.marking(texts)

        self._in_instructions = marking(special)
        self._in_replies = marking(special | (markers - written))
        self._in_data = marking(special | markers)

    def data(self, value: object, param: str) -> Any:
        return _marked(value, param, self._in_data)

    def instructions(self, value: object, param: str) -> Any:
        return _marked(value, param, self._in_instructions)

    def message(self, message: Message) -> Message:
        mark = self._in_replies if message.role == "assistant" else self._in_data
        mark = self._in_instructions if message.role in SYSTEM_ROLES else mark
        return replace(
            message,
            content=_marked(message.content, "messages", mark),
            reasoning=_marked(message.reasoning, "messages", mark),
            tool_calls=tuple(map(self._call, message.tool_calls)),
            tool_call_id=self.data(message.tool_call_id, "messages"),
            extra=_marked(message.extra, "messages", mark),
        )

    def _call(self, call: MessageToolCall) -> MessageToolCall:
        """Marks a call. Its arguments are parsed first, since an escape may spell a token."""
        value = self.data(call.value, "messages")
        is_verbatim = CallStyle.of(call.id).is_verbatim or not call.is_whole
        return MessageToolCall(
            id=self.data(call.id, "messages"),
            name=self.data(call.name, "messages"),
            arguments=ParsedArguments(value, self.data(call.text, "messages"), is_verbatim),
        )


def _marked(value: object, param: str, mark: Callable[[str], str]) -> Any:
    """A copy of JSON data in which control tokens are marked, in keys too."""
    match value:
        case str():
            require_unicode(value, param)
            return mark(value)
        case None | int() | float():
            return value
        case Mapping():
            return {_marked(k, param, mark): _marked(v, param, mark) for k, v in value.items()}
        case list() | tuple():
            return [_marked(item, param, mark) for item in value]
    message = f"{param} holds a {type(value).__name__}, which is not JSON data."
    raise InvalidRequestError(message, param)
