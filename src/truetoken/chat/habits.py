"""Finds out what a template does with each kind of message, by rendering made-up chats."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from truetoken.chat.images import ImagePart, ImageTokens, images_in, pieces_of
from truetoken.chat.jinja import Template
from truetoken.chat.messages import Message, MessageToolCall

Fields = dict[str, Any]  # a message or a tool as a template reads it


def _said(role: str, text: str) -> Message:
    return Message(role=role, content=text)


def _call(name: str) -> MessageToolCall:
    return MessageToolCall(id=name, name=name, arguments={"key": f"({name})"})


_TOOL = {
    "type": "function",
    "function": {
        "name": "probeTool",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
# Mistral's templates want ids of nine letters.
_FIRST, _SECOND = "firstCall", "otherCall"
_SYSTEM, _LATER = _said("system", "(system)"), _said("system", "(later)")
_ASK, _AGAIN = _said("user", "(ask)"), _said("user", "(again)")
_ANSWER = _said("assistant", "(answer)")
_CALL = Message(role="assistant", tool_calls=(_call(_FIRST),))
_RESULT = Message(role="tool", content="(result)", tool_call_id=_FIRST)
_IMAGE = {"type": "image"}
# Signs of call formats that we cannot read.
_FOREIGN = ("<function=", "<arg_key>", "<|channel|>", "tool▁call", "<|tool_call")
_NAMED = re.compile(rf"(?<!\(){_FIRST}")
_BARE_JSON = re.compile(rf'(?<!\[)\{{"name": "{_FIRST}"')


class Habits:
    """What one template does with each kind of message. Each is probed when first needed.

    A template that refuses a probe is mostly given the benefit of the doubt: a refusal of the real
    chat is noticed and worked round, whereas text that is dropped in silence is not.
    """

    def __init__(
        self, template: Template, *, is_foreign: bool, image_tokens: ImageTokens | None = None
    ) -> None:
        """With `is_foreign`, the template teaches the model calls that no parser of ours reads."""
        self._template, self._image_tokens = template, image_tokens
        self.shows_tools = "tools" in template.variables and not is_foreign
        self._knows_calls = "tool_calls" in template.source and not is_foreign

    def teaches_own_calls(self) -> bool:
        """For a template of no known format: whether it writes calls that Hermes' parser misses."""
        if any(sign in self._template.source for sign in _FOREIGN):
            return True
        text = self._render(_ASK, _CALL) if self.shows_tools and self._knows_calls else None
        return bool(text and _NAMED.search(text) and not _BARE_JSON.search(text))

    @cached_property
    def shows_calls(self) -> bool:
        if not self._knows_calls:
            return False
        if (text := self._render(_ASK, _CALL, _RESULT)) is None:
            return self.shows_tools  # a template with no tools may name calls only to refuse them
        return _FIRST in text

    @cached_property
    def shows_results(self) -> bool:
        if not (self.shows_calls or self.shows_tools):
            return False
        text = self._render(_ASK, _CALL, _RESULT)
        return self.shows_calls if text is None else "(result)" in text

    @cached_property
    def shows_result_without_call(self) -> bool:
        return "(result)" in (self._render(_ASK, _ANSWER, _RESULT) or "")

    @cached_property
    def shows_parallel_calls(self) -> bool:
        both = Message(role="assistant", tool_calls=(_call(_FIRST), _call(_SECOND)))
        return _SECOND in (self._render(_ASK, both, _RESULT) or "")

    @cached_property
    def shows_text_before_calls(self) -> bool:
        """Whether text before a call is shown, even after an answer (gpt-oss drops it then)."""
        both = Message(role="assistant", content="(remark)", tool_calls=_CALL.tool_calls)
        text = self._render(_ASK, both, _RESULT, _ANSWER, _AGAIN)
        return text is None or _has_in_order(text, "(remark)", _FIRST)

    def opens_calls_with(self, tag: str) -> bool:
        after_question = (self._render(_ASK, _CALL, _RESULT) or "").partition("(ask)")[2]
        return bool(tag) and _has_in_order(after_question, tag, _FIRST)

    @cached_property
    def drops_system(self) -> bool:
        text = self._render(_SYSTEM, _ASK)
        return text is not None and "(ask)" in text and "(system)" not in text

    @cached_property
    def shows_system_only_before_user(self) -> bool:
        """Whether the system message shows only if a user's is last, as with older Mistrals."""
        texts = (self._render(_SYSTEM, _ASK, *more) or "" for more in ((), (_ANSWER,)))
        return [("(ask)" in t, "(system)" in t) for t in texts] == [(True, True), (True, False)]

    @cached_property
    def shows_two_systems(self) -> bool:
        text = self._render(_SYSTEM, _LATER, _ASK) or ""
        return _has_in_order(text, "(system)", "(later)") and text.count("probeTool") < 2

    def keeps_in_place(self, role: str) -> bool:
        return role in self._roles_kept_in_place

    @cached_property
    def refuses_empty_answer(self) -> bool:
        texts = (self._render(_ASK, _said("assistant", text), _AGAIN) for text in ("", " "))
        return [text is None for text in texts] == [True, False]

    @cached_property
    def needs_parts(self) -> bool:
        """Whether content shows only as a list of parts, as in some vision models' templates."""
        texts = (
            self._template.probe([{"role": "user", "content": content}]) or ""
            for content in ("(probe)", [{"type": "text", "text": "(probe)"}])
        )
        return ["(probe)" in text for text in texts] == [False, True]

    def listing(self, tool: Mapping[str, Any]) -> str | None:
        """A short chat with this tool, as the template renders it. None if it refuses."""
        return self._template.probe([self.fields(_ASK)], tools=[tool])

    def fields(
        self,
        message: Message,
        *,
        parses_arguments: bool = True,
        fills_content: bool = False,
        images: Mapping[str, ImagePart] | None = None,
    ) -> Fields:
        """The message as the template reads it. Some templates ask only whether a key is there."""
        content: Any = (message.content or "") if fills_content else message.content
        if images and images_in(content, images):
            content = self._with_images(message.role, pieces_of(content, images))
        if isinstance(content, str) and self.needs_parts:
            content = [{"type": "text", "text": content}]
        fields = {
            "role": message.role,
            "content": content,
            "tool_calls": [_call_fields(c, parses_arguments) for c in message.tool_calls] or None,
            "tool_call_id": message.tool_call_id,
            **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), message.reasoning),
            **message.extra,
        }
        return {key: value for key, value in fields.items() if value is not None}

    def _with_images(self, role: str, pieces: Iterable[str | ImagePart]) -> str | list[Fields]:
        """The content as parts or, if the template shows no image in this role, as a text."""
        assert self._image_tokens
        if role in self._roles_with_images:
            return [{"type": "text", "text": p} if isinstance(p, str) else _IMAGE for p in pieces]
        return "".join(p if isinstance(p, str) else self._image_tokens.in_template for p in pieces)

    @cached_property
    def _roles_with_images(self) -> frozenset[str]:
        chats = {
            "system": (_SYSTEM, _ASK),
            "user": (_ASK,),
            "assistant": (_ASK, _ANSWER, _AGAIN),
            "tool": (_ASK, _CALL, _RESULT),
        }

        def shows(role: str, chat: Sequence[Message]) -> bool:
            assert self._image_tokens
            content = {"content": [_IMAGE, {"type": "text", "text": "(beside)"}]}
            shaped = [self.fields(m) | (content if m.role == role else {}) for m in chat]
            text = self._template.probe(shaped, tools=[_TOOL] if self.shows_tools else None) or ""
            return text.count(self._image_tokens.placeholder) == 1 and "(beside)" in text

        return frozenset(role for role, chat in chats.items() if shows(role, chat))

    @cached_property
    def _roles_kept_in_place(self) -> frozenset[str]:
        """The system roles that may come later in a chat, and change nothing before them."""
        histories = [(_ASK, _ANSWER), (_SYSTEM, _ASK, _ANSWER)]
        histories += [(_ASK, _CALL, _RESULT, _ANSWER)] * self.shows_results

        def keeps(role: str, history: tuple[Message, ...]) -> bool:
            later = _said(role, "(later)")
            without = self._render(*history, _AGAIN) or ""
            text = self._render(*history, later, _AGAIN) or ""
            return (
                _has_in_order(text, "(answer)", "(later)", "(again)")
                and text.partition("(answer)")[0] == without.partition("(answer)")[0]
                and text.count("probeTool") == without.count("probeTool")
                and "(later)" in (self._render(*history[:-1], later) or "")
            )

        roles = ("system", "developer")
        return frozenset(role for role in roles if all(keeps(role, each) for each in histories))

    def _render(self, *messages: Message) -> str | None:
        tools = [_TOOL] if self.shows_tools else None
        texts = (
            self._template.probe(
                [self.fields(m, parses_arguments=parses, fills_content=fills) for m in messages],
                tools=tools,
            )
            for parses in (True, False)
            for fills in (False, True)
        )
        return next((text for text in texts if text is not None), None)


def _call_fields(call: MessageToolCall, parses_arguments: bool) -> Fields:
    function = {"name": call.name, "arguments": call.value if parses_arguments else call.text}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}


def _has_in_order(text: str, *pieces: str) -> bool:
    for piece in pieces:
        _, found, text = text.partition(piece)
        if not found:
            return False
    return True
