"""Turns a text, token ids or a chat into the ids that the model reads."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

from truetoken.cards import ModelCard
from truetoken.chat.images import MARK_START
from truetoken.chat.messages import SYSTEM_ROLES, Chat, Message, read_messages
from truetoken.chat.parsers import Parsers
from truetoken.chat.reply_format import ReplyFormat
from truetoken.chat.template import ChatTemplate, RenderedChat, tool_template
from truetoken.config import ServiceConfig
from truetoken.errors import ContextLengthError, InvalidRequestError, LoadError, option, setting
from truetoken.service import checks
from truetoken.service.images import ImageReader
from truetoken.service.input_size import CHARS_PER_VALUE, input_size
from truetoken.service.long_texts import (
    ALWAYS_COUNTED_CHARS,
    fewest_tokens,
    plain_encoder,
    span_for_tokens,
)
from truetoken.service.options import Options
from truetoken.service.turns import recent_turns, without_middles
from truetoken.service.workers import stop_if_abandoned
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.truncation import NO_ADDED_TOKENS, AddedSpecialTokens
from truetoken.types import PlacedView

SYSTEM_PROMPT = "system_prompt"  # the generation setting for chats that bring none
_SHORTENED = "The longest messages lost their middles, to fit the context."


PromptInput = str | Sequence[int] | Chat
# What becomes of an input that is longer than the context. After "shorten" it is still too long,
# but lacks some of the start that a truncation would take.
Overflow = Literal["keep", "refuse", "shorten"]


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """What the model reads. The last three fields are filled only for echo and prompt logprobs."""

    ids: tuple[int, ...]
    views: tuple[PlacedView, ...] = ()  # without these, the ids of an image's rows mean nothing
    awaits_reply: bool = False  # the output opens a new text and does not continue this one
    warnings: tuple[str, ...] = ()
    dropped_messages: int = 0  # to make room for `mean_gen_len`
    lost_first_tokens: bool = False  # likewise, since it was still too long
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)  # for a ReplyReader
    text: str = ""  # the caller's own, whole even where `ids` were truncated
    offsets: Sequence[int] = ()  # of each token, in characters of `text`
    token_bytes: Sequence[bytes] = ()

    @cached_property
    def digest(self) -> str:
        images = b"".join(view.image.digest for view in self.views)
        return hashlib.sha256(array("q", self.ids).tobytes() + images).hexdigest()

    def text_ids(self, what: str) -> tuple[int, ...]:
        """The ids, for a use that has no place for images."""
        if self.views:
            raise InvalidRequestError(f"{what} cannot be combined with images", "messages")
        return self.ids


class _Encoded(NamedTuple):
    text: str  # the text and the offsets may be empty if they were not asked for
    ids: Sequence[int]
    offsets: Sequence[int] = ()
    chat: RenderedChat | None = None


class _Cut(NamedTuple):
    option: str  # the option that asks for the cut
    most: int  # tokens that stay
    side: str | None  # the side that is cut off


class PromptReader:
    """Tokenises and truncates one model's prompts. Any thread may use it."""

    def __init__(self, card: ModelCard, tokenizer: Tokenizer, config: ServiceConfig) -> None:
        self._card, self._tokenizer, self._config = card, tokenizer, config
        self.template_source = config.chat_template or tokenizer.chat_template
        self._system_prompt = config.settings_over(card.generation_config).get(SYSTEM_PROMPT)
        if not isinstance(self._system_prompt, str | None):
            raise LoadError(f"the generation setting {SYSTEM_PROMPT} must be text")
        self._images = ImageReader(card, config.limits) if card.image_processor else None
        parsers = Parsers(config.tool_call_parser, config.reasoning_parser)
        if config.chat_template or (config.default_chat_template_kwargs and self.template_source):
            self._template  # noqa: B018  (the operator's own mistakes must fail at start-up)
        if self.template_source and card.generates:
            parsers.log(tool_template(tokenizer, self.template_source), card.name)

    def read(self, source: PromptInput, options: Options) -> Prompt:
        """The prompt, truncated if `options` say so, and sure to fit the context."""
        param, cuts = _param_of(source), self._cuts(options)
        is_echoed = bool(options.echo) or options.prompt_logprobs is not None
        num_dropped, lost_first_tokens, warnings = 0, False, tuple[str, ...]()
        if options.mean_gen_len is not None and isinstance(source, Chat):
            room = cuts[-1].most
            shorter = self._without_old_turns(source, options, room)
            did_fit, num_dropped = shorter is source, len(source.messages) - len(shorter.messages)
            source = shorter
            if options.auto_truncation == "messages":
                cuts.pop()
                source = shorter if did_fit else self._without_middles(shorter, options, room)
                warnings = (_SHORTENED,) * (source is not shorter)
        # A chat's echo is decoded from its ids, so it needs them all.
        needs_all = cuts and is_echoed and isinstance(source, Chat)
        text, ids, offsets, chat = self._encode(
            source, options, with_offsets=is_echoed, cuts=None if needs_all else cuts
        )
        views = chat.views if chat else ()
        for name, most, side in cuts:
            if len(ids) > most and views and name != "mean_gen_len":
                raise InvalidRequestError(f"{name} cannot cut a chat that has images", name)
            if len(ids) > most and not views:
                added = self.added_tokens(source, ids, options.add_special_tokens)
                if most <= sum(added):
                    message = f"{name} leaves only the tokenizer's own tokens, and none of the text"
                    raise InvalidRequestError(message, name)
                ids, offsets = added.cut(ids, most, side), added.cut(offsets, most, side)
                lost_first_tokens = name == "mean_gen_len"
        if not ids:
            raise InvalidRequestError(f"{param} is empty: it must hold at least one token", param)
        if len(ids) > self._card.context_len:
            raise self._too_long(len(ids), param, has_images=bool(views))
        checks.require_in_vocabulary(param, ids, self._card, self._tokenizer)
        return Prompt(
            ids=tuple(ids),
            views=views,
            awaits_reply=isinstance(source, Chat) and not source.continue_final_message,
            dropped_messages=num_dropped,
            lost_first_tokens=lost_first_tokens,
            warnings=chat.warnings + warnings if chat else (),
            reply_format=chat.reply_format if chat else ReplyFormat(),
            text=text if is_echoed else "",
            offsets=offsets,
            token_bytes=tuple(map(self._tokenizer.token_bytes, ids)) if is_echoed else (),
        )

    def tokenize(
        self,
        source: PromptInput,
        add_special_tokens: bool | None,
        overflow: Overflow,
        cache_salt: str | None = None,
    ) -> Prompt:
        """The ids, of which there may be none, and a chat's warnings."""
        options = Options(add_special_tokens=add_special_tokens, cache_salt=cache_salt)
        most = self._card.context_len
        cuts = {"keep": None, "refuse": (), "shorten": (_Cut("", most, "left"),)}[overflow]
        _, ids, _, chat = self._encode(source, options, with_offsets=False, cuts=cuts)
        views = chat.views if chat else ()
        if overflow == "refuse" and len(ids) > most:
            raise self._too_long(len(ids), _param_of(source), has_images=bool(views))
        return Prompt(ids=tuple(ids), views=views, warnings=chat.warnings if chat else ())

    def render(self, chat: Chat) -> str:
        """The chat as the text that its template writes."""
        return self._render(chat, Options(), None).text

    def check_may_fit(self, text: str, param: str) -> None:
        """Refuses a long text that cannot fit the context, without tokenising all of it."""
        most = self._card.context_len
        is_long = len(text) > ALWAYS_COUNTED_CHARS
        if is_long and (fewest := fewest_tokens(self._tokenizer, text, most)) > most:
            raise self._too_long(fewest, param, is_bound=True)

    def added_tokens(
        self, source: PromptInput, ids: Sequence[int], add_special: bool | None
    ) -> AddedSpecialTokens:
        """The tokens of `ids` that truncation must keep."""
        if isinstance(source, str):
            return (
                NO_ADDED_TOKENS
                if add_special is False
                else AddedSpecialTokens.of(ids, self._tokenizer)
            )
        is_added = isinstance(source, Chat) and add_special
        return AddedSpecialTokens.of(ids, self._tokenizer) if is_added else NO_ADDED_TOKENS

    def _cuts(self, options: Options) -> list[_Cut]:
        cuts, context_len = [], self._card.context_len
        if (most := options.truncate_prompt_tokens) is not None:
            most = max(context_len - 1, 1) if most == -1 else most
            cuts.append(_Cut("truncate_prompt_tokens", most, options.truncation_side))
        if options.mean_gen_len is not None:
            cuts.append(_Cut("mean_gen_len", context_len - options.mean_gen_len, "left"))
        return cuts

    def _without_old_turns(self, chat: Chat, options: Options, room: int) -> Chat:
        """Drops old turns to fit `room`. Returns `chat` itself only if it is known to fit."""
        self._check_size(chat)
        messages, length = read_messages(chat.messages), partial(self._length, chat, options)
        if input_size(chat) <= ALWAYS_COUNTED_CHARS and length(messages) <= room:
            return chat
        per_image = self._images.usual_rows if self._images else 0

        def count(text: str) -> int:
            return fewest_tokens(self._tokenizer, text) + per_image * text.count(MARK_START)

        return replace(chat, messages=recent_turns(messages, room, length, count))

    def _without_middles(self, chat: Chat, options: Options, room: int) -> Chat:
        """Cuts long messages to fit `room`.

        Returns `chat` itself if it fits, or if no cut helps.
        """
        messages, length = read_messages(chat.messages), partial(self._length, chat, options)
        shorter = without_middles(messages, room, length) if length(messages) > room else None
        return replace(chat, messages=shorter) if shorter else chat

    def _length(self, chat: Chat, options: Options, messages: list[Message]) -> int:
        """The tokens of the chat with these messages. Past the context, only a lower bound."""
        other = replace(chat, messages=messages)
        try:
            return len(self._encode(other, options, with_offsets=False, cuts=()).ids)
        except InvalidRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return self._card.context_len + 1

    def _check_size(self, chat: Chat) -> None:
        if input_size(chat, limit := self._config.limits.max_prompt_chars) > limit:
            raise InvalidRequestError(
                f"messages has more than the limit of {limit} characters. That counts roles, keys, "
                f"tools and the template's variables too, and {CHARS_PER_VALUE} for each value.",
                "messages",
            )

    def _encode(
        self,
        source: PromptInput,
        options: Options,
        *,
        with_offsets: bool,
        cuts: Sequence[_Cut] | None = None,
    ) -> _Encoded:
        """Tokenises the input.

        Given the `cuts` to come, a long one is refused or shortened first.
        """
        param, limit = _param_of(source), self._config.limits.max_prompt_chars
        stop_if_abandoned()
        if cuts is not None and not cuts:
            self._refuse_hopeless(source)
        if isinstance(source, Chat):
            self._check_size(source)
        if isinstance(source, str):
            if len(source) > limit:
                message = f"{param} has {len(source)} characters; the limit is {limit}"
                raise InvalidRequestError(message, param)
            start, end = self._needed_span(checks.unicode_text(param, source), param, cuts)
            part, add = source[start:end], options.add_special_tokens is not False
            if not with_offsets:
                return _Encoded("", self._tokenizer.encode(part, add_special_tokens=add))
            found, within = self._tokenizer.encode_with_offsets(part, add_special_tokens=add)
            ends = {len(part): len(source), 0: 0}  # where the tokenizer's own tokens stand
            return _Encoded(source, found, [ends.get(at, start + at) for at in within])
        chat = None
        if isinstance(source, Chat):
            chat = self._render(source, options, cuts)
            ids: Sequence[int] = chat.ids
        else:
            ids = checks.token_ids(param, source, self._card.vocab_size)
        if not with_offsets:
            return _Encoded("", ids, (), chat)
        skip = bool(options.skip_special_tokens)
        if len(ids) > limit:
            message = f"{param} has {len(ids)} tokens; the limit for echoing them is {limit}"
            raise InvalidRequestError(message, param)
        text, offsets = self._tokenizer.decode_with_offsets(ids, skip_special_tokens=skip)
        return _Encoded(text, ids, offsets, chat)

    def _render(self, chat: Chat, options: Options, cuts: Sequence[_Cut] | None) -> RenderedChat:
        try:
            template = self._template
        except LoadError as error:
            message = f"{error.marked}; give one with {setting('chat_template')}"
            raise InvalidRequestError(message, "messages") from None
        messages, images = read_messages(chat.messages), self._images
        if self._system_prompt and messages[0].role not in SYSTEM_ROLES:
            messages.insert(0, Message(role="system", content=self._system_prompt))
        return template.encode(
            replace(chat, messages=messages),
            lay_out=lambda parts: images.lay_out(parts, options.cache_salt) if images else (),
            add_special_tokens=bool(options.add_special_tokens),
            has_answer_form=options.structured is not None,
            needed_span=lambda text: self._needed_span(text, "messages", cuts),
        )

    @cached_property
    def _template(self) -> ChatTemplate:
        """The chat template, compiled on first use so that a broken one spares completions."""
        if self.template_source is None:
            raise LoadError("this model has no chat template")
        return ChatTemplate(self._tokenizer, self.template_source, self._config, self._card)

    def _refuse_hopeless(self, source: PromptInput) -> None:
        if isinstance(source, Chat):  # the template may never write its variables
            source = replace(source, template_kwargs=None)
        size = input_size(source, self._config.limits.max_prompt_chars)
        if size > ALWAYS_COUNTED_CHARS:
            is_text = isinstance(source, str | Chat)
            fewest = size // self._tokenizer.max_token_chars if is_text else size
            if fewest > self._card.context_len:
                raise self._too_long(fewest, _param_of(source), is_bound=is_text)

    def _needed_span(self, text: str, param: str, cuts: Sequence[_Cut] | None) -> tuple[int, int]:
        """The part of a text that the first of `cuts` may leave. With no cut, the text must fit."""
        if cuts is None or len(text) <= ALWAYS_COUNTED_CHARS:
            return 0, len(text)
        if cuts:
            at_end = cuts[0].side != "right"
            return span_for_tokens(
                plain_encoder(self._tokenizer), text, cuts[0].most, at_end=at_end
            )
        self.check_may_fit(text, param)
        return 0, len(text)

    def _too_long(
        self, num_tokens: int, param: str, *, is_bound: bool = False, has_images: bool = False
    ) -> ContextLengthError:
        subject = "the input has" + " at least" * is_bound
        remedy = "" if has_images else option("truncate_prompt_tokens", ", or set ")
        return checks.too_long(subject, num_tokens, self._card, param, remedy)


def _param_of(source: PromptInput) -> str:
    return "messages" if isinstance(source, Chat) else "prompt"
