"""The bodies of POST /v1/messages and of its count_tokens, and their translation."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, SkipValidation

from truetoken.api.anthropic.blocks import BlockReader, is_prefill
from truetoken.api.common.body import Body, Integer, Objects, Strings
from truetoken.api.common.tool_set import Json
from truetoken.api.common.turns import TurnFields
from truetoken.chat.json_fields import fault
from truetoken.service import Chat, Options, Structured

_HELLO: Any = [{"role": "user", "content": "Hello!"}]


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = Field(None, description="Ends the reasoning there.")
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Body):
    effort: str | None = None
    format: dict[str, Any] | None = Field(None, description="Its type is json_schema.")


class Thread(Body):
    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class CountTokensRequest(TurnFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": _HELLO}]})
    field_names: ClassVar[Mapping[str, str | None]] = {
        "stop": "stop_sequences",
        "structured": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "thinking_token_budget": "thinking.budget_tokens",
        "continue_final_message": "messages",
        "truncate_prompt_tokens": None,
    }
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "container": (),
        "mcp_servers": ([],),
        "compaction": (),
    }

    messages: Objects = Field(description="A last message of the assistant's is continued.")
    system: SkipValidation[str | list[dict[str, Any]]] = ""
    tools: Objects = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig.model_construct)
    thread: Thread | None = Field(None, description="Keeps the conversation in memory for a while.")

    # Labels and hints. They change nothing.
    metadata: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None
    service_tier: str | None = None

    def chat(self, reader: BlockReader) -> Chat:
        if not (messages := reader.messages):
            raise fault("messages", "must hold at least one message")
        if self.service_tier not in (None, "auto", "standard_only"):
            self.warn("service_tier has no effect.")
        if self.tool_choice.type == "tool" and self.tool_choice.name:
            reader.tool_set.list_deferred(self.tool_choice.name)
        has_prefill, thinking = is_prefill(messages), self.thinking
        if has_prefill and messages[-1].reasoning and not messages[-1].content:
            self.warn("The last message was left out: thinking alone cannot be continued.")
        return Chat(
            messages=messages[:-1] if has_prefill and not messages[-1].content else messages,
            tools=reader.tool_set.listed,
            tool_choice=self._tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=has_prefill and bool(messages[-1].content),
            template_kwargs=self.chat_template_kwargs,
            date=self.chat_template_date,
            reasoning_effort=self._effort(reader),
            thinking_token_budget=thinking.budget_tokens if thinking else None,
        )

    def _effort(self, reader: BlockReader) -> str | None:
        effort = reader.effort or self.output_config.effort
        if self.thinking is None:
            return effort
        if self.thinking.display in ("updates", "titles"):
            self.warn(f"thinking.display {self.thinking.display!r} shows the whole thinking.")
        thinks = self.thinking.type != "disabled"
        if self.thinking.type == "between_tools":
            spoken = (m.role for m in reversed(reader.messages) if m.role != "system")
            thinks = "tool" in takewhile(lambda role: role != "assistant", spoken)
        return (effort or "medium") if thinks else "none"

    def _tool_choice(self) -> str | Json:
        if self.tool_choice.type != "tool":
            return "required" if self.tool_choice.type == "any" else self.tool_choice.type
        if self.tool_choice.name is None:
            raise fault("tool_choice", "of the type tool needs a name")
        return {"function": {"name": self.tool_choice.name}}


class MessagesRequest(CountTokensRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": _HELLO, "max_tokens": 64}]}
    )

    max_tokens: Integer
    stop_sequences: Strings | None = None

    def options(self) -> Options:
        structured = None
        self.name_others(
            self.output_config.format or {}, ("type", "schema"), "output_config.format"
        )
        match self.output_config.format:
            case {"type": "json_schema", "schema": dict(schema)}:
                structured = Structured(json=schema)
            case dict():
                raise fault("output_config.format", "must be json_schema, with a schema")
        stop = self.stop_sequences or None
        return Options(
            **self.sampling(), max_tokens=self.max_tokens, stop=stop, structured=structured
        )
