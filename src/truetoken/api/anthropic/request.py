"""The bodies of POST /v1/messages and of its count_tokens, and their translation."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, SkipValidation

from truetoken.api.anthropic.blocks import read_system, read_turn
from truetoken.api.body import Body, Integer, Objects, Strings
from truetoken.api.store import Conversation
from truetoken.api.turns import Json, TurnFields, fault, function_tool, objects, text_field
from truetoken.service import Chat, Message, Options, Structured

_HELLO: Any = [{"role": "user", "content": "Hello!"}]


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Integer | None = Field(None, description="Ends the reasoning there.")
    display: Literal["summarized", "omitted"] | None = None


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

    def conversation(self, earlier: Conversation | None) -> Conversation:
        """A thread keeps the system prompt and the tools that it was created with."""
        if earlier and (self.system or self.tools):
            raise fault("thread", "keeps its system and tools; do not send them again")
        messages = list(earlier.messages) if earlier else read_system(self.system)
        for turn, where in objects(self.messages, "messages"):
            messages += read_turn(turn, where)
        if not self.messages and not earlier:
            raise fault("messages", "must hold at least one message")
        return Conversation(messages=messages, tools=earlier.tools if earlier else self._tools())

    def chat(self, conversation: Conversation) -> Chat:
        *earlier, last = messages = conversation.messages
        effort, thinking = self.output_config.effort, self.thinking
        if thinking:
            effort = "none" if thinking.type == "disabled" else effort or "medium"
        is_prefill = last.role == "assistant" and not last.tool_calls
        return Chat(
            messages=earlier if is_prefill and not last.content else messages,
            tools=conversation.tools,
            tool_choice=self._tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=is_prefill and bool(last.content),
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=effort,
            thinking_token_budget=thinking.budget_tokens if thinking else None,
        )

    def _tools(self) -> list[Json]:
        functions = []
        for tool, where in objects(self.tools, "tools"):
            if tool.get("type") not in (None, "custom"):
                kind = reprlib.repr(tool["type"])
                self.warn(f"The tool {kind} was left out: only tools with an input_schema work.")
                continue
            details = map(tool.get, ("description", "input_schema", "strict"))
            functions.append(function_tool(text_field(tool, "name", where), *details))
        return functions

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
        match self.output_config.format:
            case {"type": "json_schema", "schema": dict(schema)}:
                structured = Structured(json=schema)
            case dict():
                raise fault("output_config.format", "must be json_schema, with a schema")
        stop = self.stop_sequences or None
        return Options(
            **self.sampling(), max_tokens=self.max_tokens, stop=stop, structured=structured
        )


def with_reply(conversation: Conversation, chat: Chat, content: list[Json]) -> Conversation:
    """The conversation that a later request of the thread continues."""
    (reply,) = read_turn({"role": "assistant", "content": content}, "content")
    messages = [message for message in chat.messages if isinstance(message, Message)]
    if chat.continue_final_message:
        reply = replace(reply, content=f"{messages.pop().content}{reply.content or ''}")
    return replace(conversation, messages=[*messages, reply])
