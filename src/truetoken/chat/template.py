"""Chat messages to a prompt, as transformers renders them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain
from typing import Any

from truetoken.cards import ModelCard
from truetoken.chat.control_tokens import secret_word
from truetoken.chat.dialect import Dialect, Rendering
from truetoken.chat.effort import SWITCHES, checked_budget, effort_variables
from truetoken.chat.image_rows import ExpandedChat, LaidOutImage
from truetoken.chat.images import ImagePart, ImageTokens, without_marks
from truetoken.chat.jinja import RefusedError, Template, limited_rendering
from truetoken.chat.marking import Marker
from truetoken.chat.messages import Chat, Message, read_messages, without_images
from truetoken.chat.parsers import Parsers
from truetoken.chat.reply_format import CallRules, ReplyFormat
from truetoken.chat.tool_listing import listed_tools
from truetoken.chat.tools import choice_warnings, tool_use
from truetoken.chat.unknown_fields import bounded, ignored
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError, LoadError, setting
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.truncation import framing_ids
from truetoken.types import PlacedView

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
    views: tuple[PlacedView, ...] = ()


def tool_template(tokenizer: Tokenizer, source: str) -> str:
    """The template for chats with tools: the checkpoint's `tool_use` one, or else `source`."""
    is_own = source == tokenizer.chat_template
    return tokenizer.chat_templates.get("tool_use", source) if is_own else source


class ChatTemplate:
    """A template with its tokenizer. Any thread may use it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        config: ServiceConfig | None = None,
        card: ModelCard | None = None,
    ) -> None:
        """Raises LoadError if the template is broken, or a setting does not fit it."""
        config = config or ServiceConfig()
        self._tokenizer, self._default_kwargs = tokenizer, config.default_chat_template_kwargs
        parsers = Parsers(config.tool_call_parser, config.reasoning_parser)
        self._image_tokens = images = None
        self._why_no_images = "this model reads only text"
        if card and card.why_no_images:
            self._why_no_images = f"this model reads no images, since {card.why_no_images}"
        if card and card.image_processor:
            self._image_tokens = images = ImageTokens.of(
                card.image_processor, tokenizer.special_tokens
            )
            # A GGUF file's vocabulary may lack this token, whose rows are never looked up.
            found = tokenizer.backend.token_to_id(images.names["image_token"]) or 0
            self._row_id = found if found < card.vocab_size else 0
        self._dialect = self._tool_dialect = Dialect(Template(source), parsers, images)
        if (for_tools := tool_template(tokenizer, source)) != source:
            self._tool_dialect = Dialect(Template(for_tools), parsers, images)
        self._date = config.chat_template_date
        self._trust_special_tokens = config.trust_special_tokens
        self._marker = Marker(
            tokenizer,
            source + for_tools,
            is_trusting=config.trust_special_tokens,
            placeholder=images.placeholder if images else "",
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
        lay_out: Callable[[Sequence[ImagePart]], Sequence[LaidOutImage]] = lambda parts: (),
    ) -> RenderedChat:
        """Renders and tokenises a chat. Raises InvalidRequestError if it is bad or refused.

        Tokenising costs far more memory than rendering. So `needed_span` first sees the text, and
        may refuse it or pick the part that a truncation will leave. A chat with images stays whole.
        """
        continues = chat.continue_final_message
        if chat.add_generation_prompt and continues:
            message = "continue_final_message needs add_generation_prompt to be false."
            raise InvalidRequestError(message, "continue_final_message")
        use = tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        dialect = self._tool_dialect if use else self._dialect
        messages = read_messages(chat.messages)
        if not self._image_tokens:
            messages = [without_images(m, self._why_no_images) if m.images else m for m in messages]
        try:
            with limited_rendering(self._max_chars):
                text, warnings, parts = self._render(
                    dialect, chat, messages, has_tools=use is not None
                )
        except RecursionError:
            raise InvalidRequestError("The request is nested too deeply.", "messages") from None
        except RefusedError as error:  # a template's complaint may quote the caller's text
            complaint = self._marker.controls.unmark(str(error))[0]
            complaint = without_marks(complaint)[:_MAX_COMPLAINT_CHARS]
            raise InvalidRequestError(complaint, "messages") from None
        reasoning = dialect.reasoning
        if chat.reasoning_effort == "none" and reasoning and not continues:
            # A template that has no switch may still open the reasoning.
            is_open = text.rstrip().endswith(reasoning.opener)
            text += f"\n{reasoning.closer}{reasoning.gap}" if is_open else ""
        plain, marked_at = self._marker.controls.unmark(text)
        (start, end), views = needed_span(plain), list[PlacedView]()
        if parts and (tokens := self._image_tokens):
            expanded = ExpandedChat.of(text, images := lay_out(parts), tokens)
            ids, views = expanded.encoded(
                lambda piece: self._encode(*self._marker.controls.unmark(piece)), self._row_id
            )
            plain = self._marker.controls.unmark(expanded.joined(tokens.names["image_token"]))[0]
            warnings = bounded(chain(warnings, *(image.warnings for image in images)))
        else:
            ids = self._encode(plain[start:end], {at - start for at in marked_at})
        before, after = self._frame(ids, add_special_tokens)
        ids, views = before + ids + after, [v._replace(start=v.start + len(before)) for v in views]
        calls = CallRules(dialect.calls, use, has_answer_form) if use else None
        # A marker that stayed text, at the end of a user's message, must not open the reasoning.
        form = self._reply_format(
            dialect, calls, plain if continues else text, messages[-1] if continues else None
        )
        budget = checked_budget(chat.thinking_token_budget)
        form = replace(form, max_reasoning_tokens=budget)
        return RenderedChat(plain, ids, form, warnings, tuple(views))

    def _encode(self, text: str, marked_at: Collection[int]) -> list[int]:
        if self._trust_special_tokens:
            return self._tokenizer.encode(text, add_special_tokens=False)
        return self._marker.controls.encode(text, marked_at)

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
        text, of_keys, images = dialect.render(marked, tools or None, variables)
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
        return Rendering(
            self._cut_at_end_word(text) if continues else text, bounded(warnings), images
        )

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

    def _frame(self, ids: list[int], add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a chat, unless the template wrote it already."""
        bos, first, last = self._tokenizer.bos_id, [], []
        if self._tokenizer.adds_bos_to_chats and bos is not None and ids[:1] != [bos]:
            first = [bos]
        if add_special_tokens:
            before, after = framing_ids(self._tokenizer)
            first = first if (first + ids)[: len(before)] == before else before + first
            last = [] if ids[len(ids) - len(after) :] == after else after
        return first, last
