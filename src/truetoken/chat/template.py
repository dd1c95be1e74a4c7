"""Chat messages to a prompt, as transformers renders them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain
from typing import Any

from truetoken.chat.control_tokens import secret_word
from truetoken.chat.dialect import Dialect, Rendering
from truetoken.chat.effort import SWITCHES, checked_budget, effort_variables
from truetoken.chat.jinja import RefusedError, Template, limited_rendering
from truetoken.chat.marking import Marker
from truetoken.chat.messages import Chat, Message, read_messages
from truetoken.chat.parsers import Parsers
from truetoken.chat.reply_format import CallRules, ReplyFormat
from truetoken.chat.tool_listing import listed_tools
from truetoken.chat.tools import choice_warnings, tool_use
from truetoken.chat.unknown_fields import bounded, ignored
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError, LoadError, setting
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.truncation import framing_ids

_KWARGS = "chat_template_kwargs"
_MAX_COMPLAINT_CHARS = 1000
_MAX_QUADRATIC_ITEMS = 4096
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
    """The template for chats with tools: the checkpoint's `tool_use` one, or else `source`."""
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
        parsers = Parsers(config.tool_call_parser, config.reasoning_parser)
        self._dialect = self._tool_dialect = Dialect(Template(source), parsers)
        if (for_tools := tool_template(tokenizer, source)) != source:
            self._tool_dialect = Dialect(Template(for_tools), parsers)
        self._date = config.chat_template_date
        self._trust_special_tokens = config.trust_special_tokens
        self._marker = Marker(
            tokenizer, source + for_tools, is_trusting=config.trust_special_tokens
        )
        self._max_chars = 2 * config.limits.max_prompt_chars  # with the template's own text
        self._end_word = secret_word()
        if taken := self._reserved_among(self._default_kwargs):
            raise LoadError(f"{setting('default_chat_template_kwargs')} cannot set {taken}")

    def encode(
        self,
        chat: Chat,
        *,
        add_special_tokens: bool = False,
        has_answer_form: bool = False,
        needed_span: Callable[[str], tuple[int, int]] = lambda text: (0, len(text)),
    ) -> RenderedChat:
        """Renders and tokenises a chat. Raises InvalidRequestError if it is bad or refused.

        Tokenising costs far more memory than rendering. So `needed_span` first sees the text, and
        may refuse it or pick the part that a truncation will leave.
        """
        continues = chat.continue_final_message
        if chat.add_generation_prompt and continues:
            message = "continue_final_message needs add_generation_prompt to be false."
            raise InvalidRequestError(message, "continue_final_message")
        use = tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        dialect = self._tool_dialect if use else self._dialect
        messages = read_messages(chat.messages)
        try:
            with limited_rendering(self._max_chars):
                text, warnings = self._render(dialect, chat, messages, has_tools=use is not None)
        except RecursionError:
            raise InvalidRequestError("The request is nested too deeply.", "messages") from None
        except RefusedError as error:  # a template's complaint may quote the caller's text
            complaint = self._marker.controls.unmark(str(error))[0][:_MAX_COMPLAINT_CHARS]
            raise InvalidRequestError(complaint, "messages") from None
        reasoning = dialect.reasoning
        if chat.reasoning_effort == "none" and reasoning and not continues:
            # A template that has no switch may still open the reasoning.
            is_open = text.rstrip().endswith(reasoning.opener)
            text += f"\n{reasoning.closer}{reasoning.gap}" if is_open else ""
        plain, marked_at = self._marker.controls.unmark(text)
        start, end = needed_span(plain)
        if self._trust_special_tokens:
            ids = self._tokenizer.encode(plain[start:end], add_special_tokens=False)
        else:
            ids = self._marker.controls.encode(plain[start:end], {at - start for at in marked_at})
        bos = self._tokenizer.bos_id
        if self._tokenizer.adds_bos_to_chats and bos is not None and ids[:1] != [bos]:
            ids = [bos, *ids]
        ids = self._add_special_tokens(ids) if add_special_tokens else ids
        calls = CallRules(dialect.calls, use, has_answer_form) if use else None
        # A marker that stayed text, at the end of a user's message, must not open the reasoning.
        form = self._reply_format(
            dialect, calls, plain if continues else text, messages[-1] if continues else None
        )
        budget = checked_budget(chat.thinking_token_budget)
        return RenderedChat(plain, ids, replace(form, max_reasoning_tokens=budget), warnings)

    def _render(
        self, dialect: Dialect, chat: Chat, messages: list[Message], *, has_tools: bool
    ) -> Rendering:
        """The text, in which the caller's control tokens are marked."""
        template, continues = dialect.template, chat.continue_final_message
        if chat.documents and "documents" not in template.variables:
            message = (
                f"The chat template has no place for documents; see {setting('chat_template')}."
            )
            raise InvalidRequestError(message, "documents")
        num_items = len(messages) + sum(len(message.tool_calls) for message in messages)
        if template.is_quadratic and num_items > _MAX_QUADRATIC_ITEMS:
            raise InvalidRequestError(
                f"messages has {num_items} messages and tool calls. This chat template compares "
                f"each with the others, so the limit is {_MAX_QUADRATIC_ITEMS}.",
                "messages",
                "context_length_exceeded",
            )
        effort, of_effort = effort_variables(chat.reasoning_effort, dialect)
        kwargs = self._check_kwargs(chat.template_kwargs or {})
        tools, of_tools = listed_tools(
            self._marker.data(chat.tools, "tools") if has_tools else [],
            dialect.habits,
            template.constants,
        )
        variables = {
            **self._default_kwargs,
            **effort,
            **kwargs,
            **self._tokenizer.special_tokens,
            "strftime_now": self._day_of(chat).strftime,
            "documents": self._check_documents(chat.documents),
            "add_generation_prompt": chat.add_generation_prompt is not False and not continues,
        }
        marked = list(map(self._marker.message, messages))
        if continues:
            if (content := marked[-1].content) is None:
                message = "continue_final_message needs a last message that has content."
                raise InvalidRequestError(message, "continue_final_message")
            marked[-1] = replace(marked[-1], content=f"{content}{self._end_word} ")
        text, of_keys = dialect.render(marked, tools or None, variables)
        # A model that has no switch for its reasoning, and does not reason, is as good as off.
        is_met = {name for name in SWITCHES if kwargs.get(name) is False and not dialect.reasoning}
        warnings = chain(
            of_effort,
            *(message.warnings for message in messages),
            of_keys,
            of_tools,
            choice_warnings(chat.tool_choice),
            ignored(kwargs, template.variables | is_met, _KWARGS),
        )
        return Rendering(self._cut_at_end_word(text) if continues else text, bounded(warnings))

    def _day_of(self, chat: Chat) -> date:
        """The date that the template prints.

        It has no time, so a prompt keeps its tokens all day.
        """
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
        tags += dialect.calls.other_tags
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
        return {name: self._marker.instructions(value, _KWARGS) for name, value in kwargs.items()}

    def _reserved_among(self, names: Iterable[str]) -> str:
        reserved = _RESERVED.union(self._dialect.template.functions, self._tokenizer.special_tokens)
        return ", ".join(sorted(reserved.intersection(names)))

    def _check_documents(self, documents: object) -> Any:
        if not documents:
            return None
        if not isinstance(documents, list | tuple) or not all(
            isinstance(document, Mapping) for document in documents
        ):
            raise InvalidRequestError("documents must be a list of objects.", "documents")
        return self._marker.data(documents, "documents")

    def _add_special_tokens(self, ids: list[int]) -> list[int]:
        """Adds what the tokenizer puts around a text, unless the template wrote it already."""
        before, after = framing_ids(self._tokenizer)
        if ids[: len(before)] != before:
            ids = before + ids
        return ids if ids[len(ids) - len(after) :] == after else ids + after
