"""Chat messages to a prompt, as transformers renders them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from truetoken.chat.control_tokens import ControlTokens, secret_word
from truetoken.chat.jinja import Template
from truetoken.chat.messages import Message, append_to_last, message_variants, prepare, text_of
from truetoken.chat.reasoning import Thinking, thinking_after
from truetoken.chat.tool_calls import CallFormat
from truetoken.chat.tool_prompts import ToolDialect, with_calls_as_text, with_tools
from truetoken.errors import InvalidRequestError
from truetoken.text.markers import END_THINK, THINK
from truetoken.text.tokenizer import Tokenizer, require_unicode

_KWARGS = "chat_template_kwargs"
_RESERVED = frozenset(
    {"messages", "tools", "documents", "add_generation_prompt", "continue_final_message"}
    | {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
)


@dataclass(frozen=True)
class RenderedChat:
    text: str
    ids: list[int]
    thinking: Thinking
    call_format: CallFormat


class ChatTemplate:
    """A template with its tokenizer. Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, source: str, *, trust_special_tokens: bool = False
    ) -> None:
        """Raises LoadError if the template is broken."""
        self._tokenizer = tokenizer
        self._template = self._tool_template = Template(source)
        if source == tokenizer.chat_template and "tool_use" in tokenizer.chat_templates:
            self._tool_template = Template(tokenizer.chat_templates["tool_use"])
        self._dialects = {t: ToolDialect(t) for t in (self._template, self._tool_template)}
        self._trust_special_tokens = trust_special_tokens
        self._controls = ControlTokens(tokenizer)
        self._end_word = secret_word()

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> RenderedChat:
        """Raises InvalidRequestError if the input is bad or the template refuses it."""
        if add_generation_prompt and continue_final_message:
            message = "continue_final_message needs add_generation_prompt to be false."
            raise InvalidRequestError(message, "continue_final_message")
        template = self._tool_template if tools else self._template
        dialect = self._dialects[template]
        try:
            marked_tools = self._check_objects(tools, "tools")
            if documents and "documents" not in template.variables:
                message = "The chat template has no place for documents; see --chat-template."
                raise InvalidRequestError(message, "documents")
            variables = {
                **self._check_kwargs(template, template_kwargs or {}),
                **self._tokenizer.special_tokens,
                "tools": marked_tools if dialect.shows_tools else None,
                "documents": self._check_objects(documents, "documents"),
                "add_generation_prompt": add_generation_prompt,
            }
            chat = prepare(messages, template)
            if not dialect.shows_calls:
                chat = with_calls_as_text(chat)
            chats = with_tools(chat, tools) if tools and not dialect.shows_tools else [chat]
            text = self._render(template, chats, variables, continue_final_message)
        except RecursionError:
            raise InvalidRequestError("The request is nested too deeply.", "messages") from None
        if self._trust_special_tokens:
            ids = self._tokenizer.encode(text, add_special_tokens=False)
        else:
            text, marked_at = self._controls.unmark(text)
            ids = self._controls.encode(text, marked_at)
        ids = self._add_special_tokens(ids) if add_special_tokens else ids
        thinking = Thinking.OFF
        if THINK in template.source or END_THINK in template.source:
            thinking = _thinking_in(chat[-1]) if continue_final_message else thinking_after(text)
        return RenderedChat(text, ids, thinking, dialect.format)

    def _render(
        self,
        template: Template,
        chats: list[list[Message]],
        variables: dict[str, Any],
        leave_open: bool,
    ) -> str:
        """The marked text of the first spelling of any of `chats` that the template takes."""
        errors = []
        for spelling in chain.from_iterable(map(message_variants, chats)):
            messages = self._mark(spelling, "messages")
            if leave_open:
                messages = append_to_last(messages, self._end_word + " ")
            try:
                text = template.render({**variables, "messages": messages})
            except InvalidRequestError as error:
                errors.append(error)
            else:
                return self._cut_at_end_word(text) if leave_open else text
        # A template's complaint may quote the caller's text.
        raise InvalidRequestError(self._controls.unmark(str(errors[0]))[0], "messages")

    def _cut_at_end_word(self, text: str) -> str:
        head, found, rest = text.rpartition(self._end_word)
        if not found:
            message = "The chat template leaves out the last message, so it cannot be continued."
            raise InvalidRequestError(message, "continue_final_message")
        # A template that trimmed the word's space would have trimmed the message's too.
        head = head.replace(self._end_word + " ", "").replace(self._end_word, "")
        return head if rest.startswith(" ") else head.rstrip()

    def _check_kwargs(self, template: Template, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(kwargs, Mapping):
            raise InvalidRequestError(f"{_KWARGS} must be an object.", _KWARGS)
        reserved = _RESERVED.union(template.functions, self._tokenizer.special_tokens)
        if taken := sorted(reserved.intersection(kwargs)):
            raise InvalidRequestError(f"{_KWARGS} cannot set {', '.join(taken)}.", _KWARGS)
        return {name: self._mark(value, _KWARGS) for name, value in kwargs.items()}

    def _check_objects(self, objects: object, param: str) -> Any:
        if not objects:
            return None
        if not isinstance(objects, list | tuple) or not all(
            isinstance(o, Mapping) for o in objects
        ):
            raise InvalidRequestError(f"{param} must be a list of objects.", param)
        return self._mark(objects, param)

    def _mark(self, value: object, param: str) -> Any:
        """A copy of the caller's JSON data in which control tokens are marked, in keys too."""
        match value:
            case str():
                require_unicode(value, param)
                return value if self._trust_special_tokens else self._controls.mark(value)
            case None | int() | float():
                return value
            case Mapping():
                return {self._mark(k, param): self._mark(v, param) for k, v in value.items()}
            case list() | tuple():
                return [self._mark(item, param) for item in value]
        message = f"{param} holds a {type(value).__name__}, which is not JSON data."
        raise InvalidRequestError(message, param)

    def _add_special_tokens(self, ids: list[int]) -> list[int]:
        """Adds what the tokenizer puts around a text, unless the template wrote it already."""
        probe = self._tokenizer.backend.encode("a")
        num_before = [*probe.special_tokens_mask, 0].index(0)
        num_after = sum(probe.special_tokens_mask) - num_before
        before: list[int] = probe.ids[:num_before]
        after: list[int] = probe.ids[len(probe.ids) - num_after :]
        if ids[:num_before] != before:
            ids = before + ids
        return ids if ids[len(ids) - num_after :] == after else ids + after


def _thinking_in(unfinished: Message) -> Thinking:
    text = text_of(unfinished).lstrip()
    return Thinking.OPEN if text.startswith(THINK) and END_THINK not in text else Thinking.OFF
