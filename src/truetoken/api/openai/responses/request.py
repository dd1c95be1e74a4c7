"""The body of POST /v1/responses, and its translation."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import orjson
from pydantic import ConfigDict, Field, SkipValidation

from truetoken.api.common.body import Body, Integer, Objects, Strings
from truetoken.api.common.fields import NO_CACHE_KEY
from truetoken.api.common.tool_set import Json
from truetoken.api.common.turns import TurnFields
from truetoken.api.openai.responses.items import ItemReader
from truetoken.api.openai.responses.tools import echoed_tools
from truetoken.chat.json_fields import fault
from truetoken.service import Chat, Message, Options, Structured

_TRUNCATIONS: dict[str, Literal["off", "messages"]] = {"auto": "messages", "disabled": "off"}
_LOGPROBS = "message.output_text.logprobs"
_MAX_METADATA_CHARS = 2**16  # as JSON; OpenAI's own limits allow about 10,000
# Hints that ask for something, with the values that ask for no more than is done anyway.
_HINTS: Mapping[str, tuple[object, ...]] = {
    "service_tier": ("auto", "default"),
    "prompt_cache_options": ({}, {"mode": "implicit"}),
    "prompt_cache_retention": ("in_memory", "in-memory"),
    "stream_options": ({}, {"include_obfuscation": False}),
}
_ECHOED = (
    *("instructions", "previous_response_id", "store", "max_output_tokens", "max_tool_calls"),
    *("truncation", "metadata", "safety_identifier", "prompt_cache_key"),
)


class ReasoningOptions(Body):
    effort: str | None = Field(None, description="none turns reasoning off.")
    summary: str | None = Field(None, description="The summary is always the reasoning itself.")


class TextOptions(Body):
    format: dict[str, Any] | None = Field(None, description="text, json_object or json_schema.")
    verbosity: str | None = Field(None, description="It changes nothing.")


class ResponsesRequest(TurnFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello!"}]})
    field_names: ClassVar[Mapping[str, str | None]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "logprobs": "top_logprobs",
        "structured": "text.format",
        "reasoning_effort": "reasoning.effort",
        "truncate_prompt_tokens": "truncation",
    }
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "moderation": (),
        "context_management": ([],),
    }

    input: SkipValidation[str | list[dict[str, Any]]] = Field([], description="A text, or items.")
    instructions: str | None = Field(None, description="A system message, for this request alone.")
    previous_response_id: str | None = Field(None, description="A stored response to continue.")
    store: bool = Field(True, description="Keeps the response in memory for a while.")
    tools: Objects = Field(
        [], description="Functions, namespaces, and others that the client runs."
    )
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_tool_calls: Integer | None = Field(None, description="Only 1 has an effect.")
    max_output_tokens: Integer | None = None
    text: TextOptions = Field(default_factory=TextOptions.model_construct)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions.model_construct)
    thinking_token_budget: Integer | None = Field(None, description="Ends the reasoning there.")
    include: Strings = Field([], description=f"{_LOGPROBS} turns logprobs on.")
    top_logprobs: Integer | None = Field(None, description="Alternatives for each token.")
    truncation: Literal["auto", "disabled"] = Field("disabled", description="auto drops old turns.")

    # Labels and hints. They change nothing.
    metadata: dict[str, Any] = Field(default_factory=dict)
    client_metadata: dict[str, Any] | None = None
    user: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    stream_options: dict[str, Any] | None = None

    def chat(self, reader: ItemReader) -> Chat:
        if self.max_tool_calls not in (None, 1):
            self.warn("max_tool_calls is not enforced, unless it is 1.")
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        choice = reader.tools.choice(self.tool_choice)  # first, since it may load deferred tools
        return Chat(
            messages=system + reader.messages,
            tools=reader.tool_set.listed,
            tool_choice=choice,
            parallel_tool_calls=False if self.max_tool_calls == 1 else self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            date=self.chat_template_date,
            reasoning_effort=reader.effort or self.reasoning.effort,
            thinking_token_budget=self.thinking_token_budget,
        )

    def options(self, reader: ItemReader, context_len: int) -> Options:
        # Reasoning comes back in the clear, so there is nothing to encrypt.
        for name in set(self.include[:64]) - {_LOGPROBS, "reasoning.encrypted_content"}:
            self.warn(f"{reprlib.repr(name)} in include has no effect.")
        if self.text.verbosity not in (None, "medium"):
            self.warn("text.verbosity has no effect.")
        if self.prompt_cache_key:
            self.warn(NO_CACHE_KEY)
        for name, usual in _HINTS.items():
            if getattr(self, name) not in (None, *usual):
                self.warn(f"{name} has no effect.")
        has_logprobs = _LOGPROBS in self.include or bool(self.top_logprobs)
        sets_truncation = "truncation" in self.model_fields_set
        room = min(max(self.max_output_tokens or context_len, 1), context_len // 4)
        return Options(
            **self.sampling(),
            max_tokens=self.max_output_tokens,
            structured=self._structured(reader.format or self.text.format),
            logprobs=(self.top_logprobs or 0) if has_logprobs else None,
            mean_gen_len=room if self.truncation == "auto" else None,
            auto_truncation=_TRUNCATIONS[self.truncation] if sets_truncation else None,
        )

    def echo(self) -> Json:
        """The response's fields that repeat the request."""
        form = self.text.format or {"type": "text"}
        if form.get("type") == "json_schema":
            form = {
                "name": "response",
                "description": None,
                **form,
                "strict": form.get("strict") is True,
            }
        fields = {name: getattr(self, name) for name in _ECHOED} | {
            "tools": echoed_tools(self.tools),
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": form},
            "reasoning": {"effort": self.reasoning.effort, "summary": self.reasoning.summary},
        }
        written = {}
        for name, value in fields.items():
            try:  # orjson refuses huge integers and lone surrogates, which a caller may have sent
                text = json.dumps(value, allow_nan=False)
            except ValueError:
                raise fault(name, "holds a number that JSON cannot") from None
            if name == "metadata" and len(text) > _MAX_METADATA_CHARS:
                raise fault(name, f"must be at most {_MAX_METADATA_CHARS} characters as JSON")
            written[name] = orjson.Fragment(text)
        return written

    def _structured(self, form: Json | None) -> Structured | None:
        self.name_others(form or {}, ("type", "name", "schema", "strict"), "text.format")
        match form:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return Structured(json_object=True)
            case {"type": "json_schema", "schema": dict(schema)} as given:
                strict = given.get("strict") is True or None
                return Structured(
                    json=schema, disable_relaxing=strict, disable_additional_properties=strict
                )
        raise fault("text.format", "must be text, json_object, or json_schema with a schema")
