"""A conversation as typed values, and how OpenAI's message objects are read into them."""

import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truetoken.chat.content import MAX_KIND_CHARS, is_question, left_out, read_content
from truetoken.chat.images import IMAGE_KEYS, ImagePart
from truetoken.chat.json_fields import fault
from truetoken.chat.unknown_fields import bounded, ignored
from truetoken.errors import InvalidRequestError

SYSTEM_ROLES = ("system", "developer")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # clients differ, as templates do
# OpenAI's SDK adds `annotations`, `parsed`, `index` and `parsed_arguments` to a reply, which a
# client then sends back.
_READ_KEYS = frozenset(
    {"role", "content", "tool_calls", "tool_call_id", *_REASONING_KEYS, "annotations", "parsed"}
)
_CALL_KEYS = ("id", "type", "function", "index")
_FUNCTION_KEYS = ("name", "arguments", "parsed_arguments")


class ParsedArguments(dict[str, Any]):
    """A call's arguments with their text. If they are verbatim, `tojson` gives that text."""

    def __init__(self, value: Mapping[str, Any], text: str, is_verbatim: bool) -> None:
        super().__init__(value)
        # A template reads `arguments.text` as an attribute first, and as a key only without one.
        self._text, self._is_verbatim = text, is_verbatim

    @staticmethod
    def text_of(value: object, *, only_verbatim: bool = False) -> str | None:
        if isinstance(value, ParsedArguments) and (value._is_verbatim or not only_verbatim):
            return value._text
        return None


@dataclass(frozen=True, kw_only=True)
class MessageToolCall:
    id: str | None = None
    name: str
    arguments: str | Mapping[str, Any]  # JSON text, or the object

    @property
    def text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments or "{}"
        known = ParsedArguments.text_of(self.arguments)
        return known or json.dumps(self.arguments, ensure_ascii=False)

    @property
    def is_whole(self) -> bool:
        """Whether the arguments are an object. Those of a call that a limit cut are not."""
        return self._parsed()[1]

    @property
    def value(self) -> Mapping[str, Any]:
        """The arguments as an object. Cut ones are closed, and any other text is wrapped."""
        return self._parsed()[0]

    def _parsed(self) -> tuple[Mapping[str, Any], bool]:
        if isinstance(self.arguments, Mapping):
            return self.arguments, True
        from pydantic_core import from_json  # here, since it would slow the library's import

        text = self.text.encode(errors="replace")
        try:
            value, is_whole = from_json(text), True
        except ValueError as error:
            value, is_whole = None, False
            if text.lstrip().startswith(b"{") and str(error).startswith("EOF"):
                value = from_json(text, allow_partial="trailing-strings")
        return (value, is_whole) if isinstance(value, dict) else ({"arguments": self.text}, False)


@dataclass(frozen=True, kw_only=True)
class Message:
    role: str
    content: str | None = None
    images: tuple[ImagePart, ...] = ()  # `content` has the mark of each
    reasoning: str | None = None
    tool_calls: tuple[MessageToolCall, ...] = ()
    tool_call_id: str | None = None  # of the call that a tool's message answers
    extra: Mapping[str, Any] = field(default_factory=dict)  # such as `name`; the template gets it
    warnings: tuple[str, ...] = ()  # name what was left out in reading

    def for_each_call(self) -> list["Message"]:
        """A message for each call, of which the first keeps the text."""
        others = (Message(role=self.role, tool_calls=(call,)) for call in self.tool_calls[1:])
        return [replace(self, tool_calls=self.tool_calls[:1]), *others]


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation, and how the template is to render it. Mappings have OpenAI's chat shapes."""

    messages: Sequence[Message | Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None  # under "none" the model sees no tools
    parallel_tool_calls: bool | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool | None = None  # left out: yes, unless the last message goes on
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None  # -1 is no limit
    date: datetime.date | None = None  # what the template prints as today


def read_messages(given: Sequence[object]) -> list[Message]:
    if isinstance(given, str) or not isinstance(given, Sequence) or not given:
        raise InvalidRequestError("messages must be a list of at least one message.", "messages")
    roles = [m.get("role") if isinstance(m, Mapping) else getattr(m, "role", None) for m in given]
    newest = max((n for n, role in enumerate(roles) if role == "user"), default=0)
    asks = is_question(roles[newest], follows_tool_result=roles[:newest][-1:] == ["tool"])
    return [
        read_message(message, f"messages[{n}]", is_asked_about=asks and n == newest)
        for n, message in enumerate(given)
    ]


def read_message(given: object, where: str, *, is_asked_about: bool = False) -> Message:
    """Reads one of OpenAI's message objects.

    With `is_asked_about`, a part that the model cannot take is refused instead of being left out.
    """
    if isinstance(given, Message):
        return given
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InvalidRequestError(f"{where} must be an object with a role.", "messages")
    fields = {key: value for key, value in given.items() if value is not None}
    if "function_call" in fields:
        raise InvalidRequestError(f"{where} has a function_call; use tool_calls.", "messages")
    if "content" not in fields and fields["role"] != "assistant":
        raise InvalidRequestError(f"{where} has no content.", "messages")
    content, warnings = fields.get("content"), dict[str, None]()
    images: list[ImagePart] = []
    if not isinstance(content, str | None):
        content = _read_parts(content, f"{where}.content", is_asked_about, images, warnings)
    return Message(
        role=fields["role"],
        content=content,
        images=tuple(images),
        reasoning=next((fields[key] for key in _REASONING_KEYS if key in fields), None),
        tool_calls=_read_calls(fields.get("tool_calls", ()), where, warnings),
        tool_call_id=fields.get("tool_call_id"),
        extra={key: value for key, value in fields.items() if key not in _READ_KEYS},
        warnings=bounded(warnings),
    )


def without_images(message: Message, reason: str) -> Message:
    """Puts a line in place of each image. Raises InvalidRequestError if one is asked about."""
    text, warnings = message.content or "", [*message.warnings]
    for part in message.images:
        if part.is_asked_about:
            raise fault(part.where, f"is an image, and {reason}")
        text = text.replace(part.mark, left_out(part.kind))
        warnings.append(f"A part of the type {part.kind!r} was left out: {reason}.")
    return replace(message, content=text, images=(), warnings=tuple(dict.fromkeys(warnings)))


def _read_parts(
    parts: object,
    where: str,
    is_asked_about: bool,
    images: list[ImagePart],
    warnings: dict[str, None],
) -> str:
    texts = []
    for part in read_content(parts, where):
        if part.text is not None:
            texts.append(part.text)
            warnings |= dict.fromkeys(ignored(part.fields, part.text_keys, "a content part"))
        elif image := part.image():
            image.is_asked_about = is_asked_about
            images.append(image)
            texts.append(image.mark)
            warnings |= dict.fromkeys(ignored(part.fields, IMAGE_KEYS, "an image part"))
        elif is_asked_about:
            raise fault(part.where, "is no text part; only text and image_url parts are supported.")
        else:
            texts.append(left_out(kind := part.kind[:MAX_KIND_CHARS]))
            warnings[f"A part of the type {kind!r} was left out: it is not text."] = None
    return "\n".join(texts)


def _read_calls(calls: Any, where: str, warnings: dict[str, None]) -> tuple[MessageToolCall, ...]:
    if not isinstance(calls, list | tuple) or not all(
        isinstance(call, Mapping) and isinstance(call.get("function"), Mapping) for call in calls
    ):
        message = f"{where}.tool_calls must be a list of objects, each with a function."
        raise InvalidRequestError(message, "messages")
    found = []
    for call in calls:
        function = call["function"]
        name, arguments = function.get("name") or "", function.get("arguments") or "{}"
        if not (isinstance(name, str) and isinstance(arguments, str | Mapping)):
            message = f"{where}.tool_calls needs names that are text, and arguments as JSON text."
            raise InvalidRequestError(message, "messages")
        found.append(MessageToolCall(id=call.get("id"), name=name, arguments=arguments))
        warnings |= dict.fromkeys(ignored(call, _CALL_KEYS, "a tool call"))
        warnings |= dict.fromkeys(ignored(function, _FUNCTION_KEYS, "a tool call's function"))
    return tuple(found)
