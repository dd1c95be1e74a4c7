"""A chat completion's request and reply."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import Integer, Objects
from truetoken.api.common.fields import NO_CACHE_KEY, ChatFields, GenerationFields
from truetoken.api.common.logprobs import chat_logprobs, prompt_logprobs
from truetoken.api.common.waiting import Resolving, answer_once_loaded
from truetoken.api.openai.envelope import CHUNK_STREAM, finish_fields, respond_with_choices
from truetoken.api.openai.message import ChatMessageWriter
from truetoken.chat.messages import read_message
from truetoken.errors import InvalidRequestError
from truetoken.service import Chat, Choice, Options, Service
from truetoken.text.token_texts import TokenTexts, spell_id


class ChatCompletionRequest(GenerationFields, ChatFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationFields.not_offered,
        **ChatFields.not_offered,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
        "modalities": (["text"],),
        "audio": (),
        "prediction": (),
        "web_search_options": (),
        "moderation": (),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "prompt_cache_options": ({},),
        "prompt_cache_retention": ("in_memory", "in-memory"),
    }

    messages: Objects = Field(description="Each has a role, and text or text parts as content.")
    tools: Objects | None = Field(None, description="Functions that the model may call.")
    tool_choice: str | dict[str, Any] | None = Field(
        None, description="auto, none, required, or an object that names a function."
    )
    parallel_tool_calls: bool | None = Field(None, description="False allows one call at most.")
    include_reasoning: bool = Field(True, description="False leaves it out of the reply.")
    top_logprobs: Integer | None = Field(None, description="Alternatives for each token.")
    metadata: dict[str, Any] | None = Field(None, description="Labels; they change nothing.")
    safety_identifier: str | None = Field(None, description="A label; it changes nothing.")
    prompt_cache_key: str | None = Field(None, description="No effect; see cache_salt.")

    def chat(self, messages: Objects, tools: Objects | None = None) -> Chat:
        return replace(
            super().chat(messages, tools or self.tools),
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def num_alternatives(self) -> int | None:
        if self.logprobs is True:
            return self.top_logprobs or 0
        if self.logprobs is None or self.logprobs is False:
            if self.top_logprobs:
                raise InvalidRequestError("top_logprobs needs logprobs: true", "top_logprobs")
            return None
        if self.top_logprobs is None:
            return self.logprobs
        if self.logprobs not in (1, self.top_logprobs):
            message = "with top_logprobs, logprobs must be true or the same number"
            raise InvalidRequestError(message, "logprobs")
        return self.top_logprobs

    def options(self) -> Options:
        """The service's options. As in vLLM, `echo` also scores the prompt."""
        options = super().options()
        if self.prompt_cache_key:
            self.warn(NO_CACHE_KEY)
        if self.echo and self.prompt_logprobs is None:
            options = replace(options, prompt_logprobs=options.logprobs)
        return replace(options, echo=None) if self.echo else options

    def field_names(self) -> dict[str, str]:
        names = {} if self.top_logprobs is None else {"logprobs": "top_logprobs"}
        return super().field_names() | names

    def echoed_text(self) -> str:
        """The last message's text, if `echo` repeats it. The messages must have been checked."""
        last = read_message(self.messages[-1], f"messages[{len(self.messages) - 1}]")
        return (last.content or "") if self.echo and last.role == "assistant" else ""


class ChatWriter:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        body: ChatCompletionRequest,
        options: Options,
        token_texts: TokenTexts,
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self._options, self._sends_ids, self._token_bytes = (
            options,
            body.return_token_ids,
            token_bytes,
        )
        self._token_texts = TokenTexts(spell_id) if body.return_tokens_as_token_ids else token_texts
        self._echoed_text, self._includes_reasoning = body.echoed_text(), body.include_reasoning
        self.has_empty_chunks = options.prompt_logprobs is None
        self._writers: dict[int, ChatMessageWriter] = {}

    def whole(self, choice: Choice) -> dict[str, Any]:
        message = self._writer(choice).whole()
        return {"index": choice.number, "message": message, **self._details(choice)}

    def chunk(self, part: Choice) -> dict[str, Any]:
        delta = self._writer(part).delta(part)
        return {"index": part.number, "delta": delta, **self._details(part)}

    def top_level(self, choice: Choice) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if (k := self._options.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = prompt_logprobs(choice, k, self._token_texts)
        if self._sends_ids:
            fields["prompt_token_ids"] = choice.prompt.ids
        if self._options.mean_gen_len is not None:
            fields["dropped_messages"] = choice.prompt.dropped_messages
        return fields

    def more_usage(self) -> dict[str, Any]:
        count = sum(writer.reasoning_tokens for writer in self._writers.values())
        return {"completion_tokens_details": {"reasoning_tokens": count}}

    def _writer(self, part: Choice) -> ChatMessageWriter:
        if part.is_first:
            self._writers[part.number] = ChatMessageWriter(
                part, self._echoed_text, self._includes_reasoning
            )
        return self._writers[part.number]

    def _details(self, choice: Choice) -> dict[str, Any]:
        details = {"logprobs": None, **finish_fields(choice)}
        if (k := self._options.logprobs) is not None:
            details["logprobs"] = chat_logprobs(
                choice.tokens, k, self._token_texts, self._token_bytes
            )
        if self._sends_ids:
            details["token_ids"] = [token.id for token in choice.tokens]
        return details


async def answer_chat(request: Request, model: Resolving, body: ChatCompletionRequest) -> Response:
    async def answer(service: Service) -> Response:
        def make_writer(options: Options) -> ChatWriter:
            texts, token_bytes = service.chat_token_texts, service.tokenizer.token_bytes
            return ChatWriter(body, options, texts, token_bytes)

        starting = service.start([body.chat(body.messages)], body.options())
        return await respond_with_choices(request, service, body, starting, make_writer)

    return await answer_once_loaded(model, answer, CHUNK_STREAM if body.stream else None)
