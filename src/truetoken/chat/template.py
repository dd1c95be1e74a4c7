"""Chat messages to a prompt, as transformers renders them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

from truetoken.chat.control_tokens import ControlTokens, secret_word
from truetoken.chat.dialect import Dialect, Fields, tool_variants
from truetoken.chat.effort import checked_budget, effort_variables
from truetoken.chat.jinja import Template
from truetoken.chat.messages import Chat, Message, read_messages
from truetoken.chat.parsers import Parsers
from truetoken.chat.reply import CallRules, ReplyFormat
from truetoken.chat.tools import tool_use
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError, LoadError, setting
from truetoken.text.tokenizer import Tokenizer, require_unicode
from truetoken.text.truncation import framing_ids

_KWARGS = "chat_template_kwargs"
_RESERVED = frozenset(
    {"messages", "tools", "documents", "add_generation_prompt", "continue_final_message"}
    | {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
)


@dataclass(frozen=True)
class RenderedChat:
    text: str
    ids: list[int]
    reply_format: ReplyFormat
    warnings: tuple[str, ...] = ()


def tool_template(tokenizer: Tokenizer, source: str) -> str:
    """A checkpoint may have a second template, for chats with tools."""
    is_own = source == tokenizer.chat_template
    return tokenizer.chat_templates.get("tool_use", source) if is_own else source


class ChatTemplate:
    """A template with its tokenizer. Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, source: str, config: ServiceConfig | None = None
    ) -> None:
        """Raises LoadError if the template is broken, or a setting does not fit it."""
        config = config or ServiceConfig()
        self._tokenizer, self._default_kwargs = tokenizer, config.default_chat_template_kwargs
        mark = partial(self._mark, param="messages")
        parsers = Parsers(config.tool_call_parser, config.reasoning_parser)
        self._dialect = self._tool_dialect = Dialect(Template(source), mark, parsers)
        if (for_tools := tool_template(tokenizer, source)) != source:
            self._tool_dialect = Dialect(Template(for_tools), mark, parsers)
        self._date = config.chat_template_date
        self._trust_special_tokens = config.trust_special_tokens
        self._controls = ControlTokens(tokenizer)
        self._end_word = secret_word()
        if taken := self._reserved_among(self._default_kwargs):
            raise LoadError(f"{setting('default_chat_template_kwargs')} cannot set {taken}")

    def encode(
        self, chat: Chat, *, add_special_tokens: bool = False, has_answer_form: bool = False
    ) -> RenderedChat:
        """Raises InvalidRequestError if the input is bad or the template refuses it."""
        continues = chat.continue_final_message
        if chat.add_generation_prompt and continues:
            message = "continue_final_message needs add_generation_prompt to be false."
            raise InvalidRequestError(message, "continue_final_message")
        use = tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        tools = chat.tools if use else None
        dialect = self._tool_dialect if use else self._dialect
        template, messages = dialect.template, read_messages(chat.messages)
        if chat.documents and "documents" not in template.variables:
            message = (
                f"The chat template has no place for documents; see {setting('chat_template')}."
            )
            raise InvalidRequestError(message, "documents")
        effort, warnings = effort_variables(chat.reasoning_effort, dialect)
        try:
            marked_tools = self._check_objects(tools, "tools")
            variables = {
                **self._default_kwargs,
                **effort,
                **self._check_kwargs(chat.template_kwargs or {}),
                **self._tokenizer.special_tokens,
                "strftime_now": self._day_of(chat).strftime,
                "documents": self._check_objects(chat.documents, "documents"),
                "add_generation_prompt": chat.add_generation_prompt is not False and not continues,
            }
            variants = (
                (variant, shown)
                for variant in dialect.message_variants(messages, tools)
                for shown in tool_variants(marked_tools if dialect.shows_tools else None)
            )
            text = self._render(dialect, variants, variables, continues)
        except RecursionError:
            raise InvalidRequestError("The request is nested too deeply.", "messages") from None
        reasoning = dialect.reasoning
        if chat.reasoning_effort == "none" and reasoning and not continues:
            # A template that has no switch may still open the reasoning.
            is_open = text.rstrip().endswith(reasoning.opener)
            text += f"\n{reasoning.closer}{reasoning.gap}" if is_open else ""
        if self._trust_special_tokens:
            ids = self._tokenizer.encode(text, add_special_tokens=False)
        else:
            text, marked_at = self._controls.unmark(text)
            ids = self._controls.encode(text, marked_at)
        ids = self._add_special_tokens(ids) if add_special_tokens else ids
        calls = CallRules(dialect.calls, use, has_answer_form) if use else None
        unfinished = messages[-1] if continues else None
        form = self._reply_format(dialect, calls, text, unfinished)
        budget = checked_budget(chat.thinking_token_budget)
        return RenderedChat(text, ids, replace(form, max_reasoning_tokens=budget), warnings)

    def _day_of(self, chat: Chat) -> date:
        """A date prints its time as midnight, so a prompt keeps its tokens all day."""
        if not isinstance(chat.date, date | None):
            raise InvalidRequestError("date must be a datetime.date.", "date")
        return chat.date or self._date or date.today()

    def _reply_format(
        self, dialect: Dialect, calls: CallRules | None, prompt: str, unfinished: Message | None
    ) -> ReplyFormat:
        reasoning, is_open, prefill = dialect.reasoning, False, ""
        if unfinished:
            prefill = (unfinished.content or "") if unfinished.role == "assistant" else ""
            if reasoning and prefill.lstrip().startswith(reasoning.opener):
                _, closer, prefill = prefill.partition(reasoning.closer)
                is_open, prefill = not closer, prefill.lstrip("\n")
            reasoning = reasoning if is_open else None
            # The template may have trimmed it.
            trimmed = (prefill, prefill.rstrip(), prefill.strip())
            prefill = next(filter(prompt.endswith, trimmed), prefill)
        elif reasoning:
            is_open = prompt.rstrip().endswith(reasoning.opener)
            reasoning = None if prompt.rstrip().endswith(reasoning.closer) else reasoning
        if not (reasoning or calls):
            return ReplyFormat(prefill=prefill)
        # The same ids for every reply, since a grammar's vocabulary is built once for each set.
        forms = (dialect.calls, dialect.reasoning or dialect.calls)
        tags = [tag for form in forms for tag in (form.opener, form.closer, *form.markers)]
        marker_ids = self._tokenizer.special_ids.intersection(
            map(self._tokenizer.backend.token_to_id, tags)
        )
        return ReplyFormat(
            reasoning=reasoning,
            is_reasoning_open=is_open,
            calls=calls,
            prefill=prefill,
            marker_ids=marker_ids,
        )

    def _render(
        self,
        dialect: Dialect,
        variants: Iterable[tuple[list[Fields], list[Fields] | None]],
        variables: dict[str, Any],
        leave_open: bool,
    ) -> str:
        """The marked text of the first variant that the template takes."""
        errors = []
        for messages, tools in variants:
            if leave_open:
                if "content" not in messages[-1]:
                    message = "continue_final_message needs a last message that has content."
                    raise InvalidRequestError(message, "continue_final_message")
                content = f"{messages[-1]['content']}{self._end_word} "
                messages = [*messages[:-1], messages[-1] | {"content": content}]
            try:
                shaped = list(map(dialect.as_content, messages))
                text = dialect.template.render({**variables, "messages": shaped, "tools": tools})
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

    def _check_kwargs(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(kwargs, Mapping):
            raise InvalidRequestError(f"{_KWARGS} must be an object.", _KWARGS)
        if taken := self._reserved_among(kwargs):
            raise InvalidRequestError(f"{_KWARGS} cannot set {taken}.", _KWARGS)
        return {name: self._mark(value, _KWARGS) for name, value in kwargs.items()}

    def _reserved_among(self, names: Iterable[str]) -> str:
        reserved = _RESERVED.union(self._dialect.template.functions, self._tokenizer.special_tokens)
        return ", ".join(sorted(reserved.intersection(names)))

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
        before, after = framing_ids(self._tokenizer)
        if ids[: len(before)] != before:
            ids = before + ids
        return ids if ids[len(ids) - len(after) :] == after else ids + after
