"""The bodies of Ollama's /api/chat and /api/generate, as chats and options."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from truetoken.api.common.body import Body, Integer, Objects, Salt, Strings
from truetoken.api.common.fields import TokenIds
from truetoken.api.ollama.messages import chat_messages, with_images
from truetoken.errors import InvalidRequestError
from truetoken.ollama_options import ENGINE_OPTIONS, OWN_NAMES, own_settings
from truetoken.service import Chat, Options, PromptInput, Service, Structured
from truetoken.settings import parse_duration

OLLAMA_DEFAULTS = Options(temperature=0.8, top_k=40, top_p=0.9)
_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "max_tokens"),
    *("repetition_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)
OLLAMA_FIELDS = {own: f"options.{own}" for own in _OPTIONS} | {
    **{own: f"options.{theirs}" for theirs, own in OWN_NAMES.items()},
    "structured": "format",
    "logprobs": "top_logprobs",
    "reasoning_effort": "think",
    "mean_gen_len": "truncate",
    "truncate_prompt_tokens": "truncate",
}
_ROOM_FOR_REPLY = 4  # with `truncate`, a reply gets the context divided by this
_UNOFFERED_SAMPLERS = ("mirostat", "mirostat_tau", "mirostat_eta", "tfs_z", "penalize_newline")

logger = logging.getLogger(__name__)


@cache
def _log_ignored(option: str) -> None:
    """Ollama's clients hide a reply's warnings, so the operator is told once."""
    logger.warning("Ignoring options.%s in requests to Ollama's routes", option)


def _seconds(value: object) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            return parse_duration(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if 0 <= value < 1e18 else math.inf
    raise ValueError("Input should be seconds, or a time such as 5m")


class ModelBody(Body):
    """What every request that runs a model has."""

    model: str | None = None
    keep_alive: Annotated[float, BeforeValidator(_seconds)] | None = Field(
        None, description="Seconds, or a time such as 5m, for which an idle model stays loaded."
    )
    options: dict[str, Any] = Field({}, description="temperature, num_predict, stop and the like.")
    cache_salt: Salt = None

    def read_options(self, service: Service, known: tuple[str, ...] = ()) -> dict[str, Any]:
        """The options that are `known`, by our names. The others draw warnings."""
        given = {name: value for name, value in self.options.items() if value is not None}
        if "num_ctx" in given and given["num_ctx"] != service.card.context_len:
            self.warn(f"options.num_ctx has no effect: the context is {service.card.context_len}.")
        engines = {name: given[name] for name in given if name in ENGINE_OPTIONS}
        self.name_others(engines, ["num_ctx"], "options", because="the operator sets up the engine")
        for name in given.keys() & {*ENGINE_OPTIONS, *_UNOFFERED_SAMPLERS}:
            _log_ignored(name)
        others = {name: value for name, value in given.items() if name not in ENGINE_OPTIONS}
        self.name_others(others, {*known, *(OWN_NAMES if known else ())}, "options")
        return {name: value for name, value in own_settings(given).items() if name in known}


class ReplyBody(ModelBody):
    """What /api/chat and /api/generate share."""

    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {"shift": (False,)}

    stream: bool = True
    format: Literal["json", ""] | dict[str, Any] = Field("", description="json, or a JSON schema.")
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: Integer | None = None
    truncate: bool = Field(False, description="Drops the oldest turns of a chat that does not fit.")

    @property
    def is_empty(self) -> bool:
        """Whether the request only loads or unloads its model."""
        raise NotImplementedError

    async def source(self, service: Service) -> PromptInput:
        raise NotImplementedError

    def call_options(self, service: Service) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs: true", "top_logprobs")
        structured = None
        if self.format != "":
            is_schema = isinstance(self.format, dict)
            structured = Structured(json=self.format) if is_schema else Structured(json_object=True)
        room = max(1, service.card.context_len // _ROOM_FOR_REPLY)
        return Options(
            **self.read_options(service, _OPTIONS),
            structured=structured,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            mean_gen_len=room if self.truncate else None,
            cache_salt=self.cache_salt,
        )

    def chat(self, messages: Objects, tools: Objects | None = None) -> Chat:
        last, think = messages[-1], self.think
        effort = ("medium" if think else "none") if isinstance(think, bool) else think
        is_prefill = last.get("role") == "assistant" and not last.get("tool_calls")
        return Chat(
            messages=messages,
            tools=tools or None,
            continue_final_message=is_prefill and bool(last.get("content")),
            reasoning_effort=effort,
        )


class OllamaChatRequest(ReplyBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )

    messages: Objects = Field(default_factory=list)
    tools: Objects | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    async def source(self, service: Service) -> PromptInput:
        messages = await service.workers.run(
            len(self.messages) * 16, lambda: chat_messages(self.messages)
        )
        return self.chat(messages, self.tools)


class OllamaGenerateRequest(ReplyBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Why is the sky blue?"}]})
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ReplyBody.not_offered,
        "template": ("",),
    }

    prompt: str = ""
    suffix: str = Field("", description="The text after the gap that is to be filled.")
    system: str = ""
    raw: bool = Field(False, description="The prompt does not go through the chat template.")
    context: TokenIds | None = Field(None, description="That of the reply which this one follows.")
    images: Strings = Field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def call_options(self, service: Service) -> Options:
        return replace(super().call_options(service), suffix=self.suffix or None)

    async def source(self, service: Service) -> PromptInput:
        source: str | Chat = self.prompt
        if not (self.raw or self.suffix or service.chat_template is None):
            system = [{"role": "system", "content": self.system}] if self.system else []
            content = (
                with_images(self.prompt, self.images, "images") if self.images else self.prompt
            )
            source = self.chat([*system, {"role": "user", "content": content}])
        elif self.images:
            raise InvalidRequestError(
                "images need a chat template, and so neither raw nor suffix", "images"
            )
        elif unused := [name for name in ("system", "think") if getattr(self, name)]:
            self.warn(f"{' and '.join(unused)} had no effect, since no chat template was applied.")
        if not self.context:
            return source
        if self.suffix or not isinstance(self.context, list):
            raise InvalidRequestError("context must be token ids, with no suffix", "context")
        prompt = await service.tokenize(source, add_special_tokens=False, overflow="refuse")
        ids = prompt.text_ids("context")
        return [*self.context, *ids[ids[:1] == (service.tokenizer.bos_id,) :]]
