"""Renders a conversation with one template, so that all of it reaches the model."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple

from truetoken.chat import arrangements
from truetoken.chat.calls import CallStyle
from truetoken.chat.control_tokens import secret_word
from truetoken.chat.formats.hermes import HERMES
from truetoken.chat.habits import Fields, Habits
from truetoken.chat.images import ImagePart, ImageTokens, by_mark, images_in
from truetoken.chat.jinja import RefusedError, Template
from truetoken.chat.messages import SYSTEM_ROLES, Message, MessageToolCall
from truetoken.chat.parsers import Parsers
from truetoken.chat.unknown_fields import Watched, bounded, ignored
from truetoken.errors import InvalidRequestError

_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")


class Rendering(NamedTuple):
    text: str
    warnings: tuple[str, ...]  # name the messages' keys that the template did not read
    images: tuple[ImagePart, ...] = ()  # in the order of their placeholders


class Dialect:
    """Renders chats with one template. Tools, calls and results that it would drop become text."""

    def __init__(
        self, template: Template, parsers: Parsers, image_tokens: ImageTokens | None = None
    ) -> None:
        self.template = template
        found = parsers.calls_if_used(template.source)
        self.calls, self.reasoning = found or HERMES, parsers.reasoning(template.source)
        self.habits = Habits(template, is_foreign=False, image_tokens=image_tokens)
        if found is None and self.habits.teaches_own_calls():
            self.habits = Habits(template, is_foreign=True, image_tokens=image_tokens)
        self._anchor = secret_word()  # with a number, it shows where a call's name was rendered

    def render(
        self, messages: list[Message], tools: list[Fields] | None, variables: Mapping[str, Any]
    ) -> Rendering:
        """Tries the ways to write the conversation, the usual one first. Raises RefusedError."""
        variables = {**variables, "tools": tools if self.habits.shows_tools else None}
        refusals, images = [], by_mark([image for m in messages for image in m.images])
        for chat in self._variants(self._fitted(messages, tools)):
            chat, anchored = self._with_anchors(chat)
            # Most templates want a call's arguments as an object, and some as text. Some cannot
            # do without a content.
            parsings = (True, False) if any(m.tool_calls for m in chat) else (True,)
            fillings = (False, True) if any(m.content is None for m in chat) else (False,)
            for parses, fills in product(parsings, fillings):
                asked = defaultdict[int, set[Any]](set)  # by the identity of a message's `extra`
                shaped = []
                for message in chat:
                    each = self.habits.fields(
                        message, parses_arguments=parses, fills_content=fills, images=images
                    )
                    shaped.append(
                        Watched(each, asked[id(message.extra)]) if message.extra else each
                    )
                try:
                    text = self.template.render({**variables, "messages": shaped})
                except RefusedError as error:
                    refusals.append(error.with_traceback(None))
                else:
                    shown = tuple(image for m in chat for image in images_in(m.content, images))
                    return Rendering(
                        self._restored(text, anchored), _unread(messages, asked), shown
                    )
        raise refusals[0]

    def _fitted(self, messages: list[Message], tools: list[Fields] | None) -> list[Message]:
        """The conversation, changed where the template is known to lose a part of it."""
        habits = self.habits
        messages = [self._with_known_role(m, f"messages[{n}]") for n, m in enumerate(messages)]
        num_leading = arrangements.num_leading_systems(messages)
        if any(message.role in SYSTEM_ROLES for message in messages[num_leading:]):
            messages = arrangements.with_later_systems_as_text(messages, habits.keeps_in_place)
        if num_leading > 1 and not habits.shows_two_systems:
            messages = arrangements.with_one_leading_system(messages)
        if any(map(_is_empty_answer, messages)) and habits.refuses_empty_answer:
            messages = [replace(m, content=" ") if _is_empty_answer(m) else m for m in messages]
        messages = self.calls.adapt(messages)
        if any(message.role == "tool" for message in messages) and not habits.shows_results:
            messages = arrangements.with_results_as_text(messages)
        elif _has_orphans(messages) and not habits.shows_result_without_call:
            messages = arrangements.with_results_as_text(messages, only_orphans=True)
        if any(message.tool_calls for message in messages) and not habits.shows_calls:
            messages = arrangements.with_calls_as_text(messages, self.calls)
        if tools and not habits.shows_tools:
            messages = arrangements.with_tools_as_text(messages, tools, self.calls)
        if messages[0].role in SYSTEM_ROLES and habits.drops_system:
            messages = arrangements.with_system_as_user(messages)
        return messages

    def _variants(self, messages: list[Message]) -> Iterator[list[Message]]:
        habits, last = self.habits, None
        for chat in arrangements.fallbacks(messages):
            if chat == last:
                continue
            last = chat
            has_system = chat[0].role in SYSTEM_ROLES
            if has_system and chat[-1].role != "user" and habits.shows_system_only_before_user:
                chat = arrangements.with_system_as_user(chat, in_last=True)
            if any(map(self._loses_text, chat)) and not self._can_restore:
                chat = arrangements.with_text_apart_from_calls(chat)
            if any(len(m.tool_calls) > 1 for m in chat) and not habits.shows_parallel_calls:
                chat = [each for message in chat for each in message.for_each_call()]
            yield chat

    def _loses_text(self, message: Message) -> bool:
        has_both = bool(message.content and message.tool_calls)
        return has_both and not self.habits.shows_text_before_calls

    @cached_property
    def _can_restore(self) -> bool:
        return self.habits.opens_calls_with(self.calls.opener_in_history)

    def _with_anchors(
        self, chat: list[Message]
    ) -> tuple[list[Message], list[tuple[str, MessageToolCall]]]:
        """Marks the calls that the template would not write as the model did, for `_restored`.

        Returns the marked chat and, for each mark, the text that was taken out and the call.
        """
        marked, anchored = [], list[tuple[str, MessageToolCall]]()
        for message in chat:
            if message.tool_calls:
                (first, *others), loses_text = message.tool_calls, self._loses_text(message)
                if (loses_text or CallStyle.of(first.id).opening) and self._can_restore:
                    call = replace(first, name=f"{self._anchor}{len(anchored):07}{first.name}")
                    anchored.append(((message.content or "") if loses_text else "", first))
                    content = None if loses_text else message.content
                    message = replace(message, content=content, tool_calls=(call, *others))
            marked.append(message)
        return marked, anchored

    def _restored(self, text: str, anchored: list[tuple[str, MessageToolCall]]) -> str:
        if not anchored:
            return text
        first, *rest = re.split(f"{self._anchor}([0-9]{{7}})", text)
        pieces, waiting = [first], dict(enumerate(anchored))
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            if found := waiting.pop(int(number), None):  # a result may repeat the name later
                pieces[-1], after = self.calls.restore(pieces[-1], after, *found)
            pieces.append(after)
        return "".join(pieces)

    def _with_known_role(self, message: Message, where: str) -> Message:
        # Templates paste the role between pieces of their own, which could form a control token.
        if message.role not in _ROLES and message.role not in self.template.roles:
            roles = ", ".join(dict.fromkeys((*_ROLES, *sorted(self.template.roles))))
            fault = f"{where} has the role {reprlib.repr(message.role)}; use one of {roles}."
            raise InvalidRequestError(fault, "messages")
        if message.role == "developer" and "developer" not in self.template.constants:
            return replace(message, role="system")
        return message


def _is_empty_answer(message: Message) -> bool:
    return message.role == "assistant" and not (message.content or message.tool_calls)


def _has_orphans(messages: list[Message]) -> bool:
    """Whether some tool's result follows neither a call nor another result."""
    return messages[0].role == "tool" or any(
        message.role == "tool" and before.role != "tool" and not before.tool_calls
        for before, message in pairwise(messages)
    )


def _unread(messages: list[Message], asked: defaultdict[int, set[Any]]) -> tuple[str, ...]:
    def warnings(message: Message) -> tuple[str, ...]:
        repeated = {"name"} if message.role == "tool" else set()  # the result's call has it
        return ignored(message.extra, asked[id(message.extra)] | repeated, "a message")

    return bounded(text for message in messages if message.extra for text in warnings(message))
