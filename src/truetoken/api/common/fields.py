"""The fields that completions and chat share, and their translation into Options."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, get_args

from pydantic import BeforeValidator, Field, SkipValidation, create_model

from truetoken.api.common.body import NOT_BOOLEAN, Body, Integer, Number, Objects, Strings
from truetoken.api.common.structured import StructuredFields
from truetoken.errors import InvalidRequestError
from truetoken.service import Chat, Options
from truetoken.service.options import DECLARED

# The service checks ids, much faster than a validator for each item would.
TokenIds = SkipValidation[list[int]]

Day = Annotated[
    date,
    BeforeValidator(lambda value: date.fromisoformat(str(value))),
    Field(description="What the template prints as today, as in 2026-01-31."),
]

NO_CACHE_KEY = "prompt_cache_key has no effect: every prefix is cached, and cache_salt parts them."

_TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "max_gen_len", "n_predict")


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _with_integer_keys(value: object) -> object:
    """Turns an object's keys into integers. Other keys stay, for the service to refuse."""
    if not isinstance(value, dict):
        return {} if value == [] else value  # PHP writes an empty map so
    return {int(k) if k.isdecimal() and len(k) < 20 else k: bias for k, bias in value.items()}


class StreamOptions(Body):
    include_usage: bool | None = Field(None, description="Adds a last chunk with the usage.")
    continuous_usage_stats: bool | None = Field(None, description="Puts it on every chunk too.")


def _described(option: str) -> Any:
    return Field(None, description=DECLARED[option].metadata["help"])


def option_fields() -> Iterator[tuple[str, Any]]:
    """A field for each option that declares its help."""
    wire = {int: Integer, float: Number, Sequence[int]: TokenIds, Sequence[str]: Strings}
    for name, declared in DECLARED.items():
        if declared.metadata["help"]:
            kind = get_args(declared.type)[0]
            yield name, (wire.get(kind, kind) | None, _described(name))


if TYPE_CHECKING:

    class OptionFields(Body):
        def __getattr__(self, name: str) -> Any: ...

else:
    OptionFields = create_model("OptionFields", __base__=Body, **dict(option_fields()))


class GenerationFields(StructuredFields, OptionFields):
    """A field that is left out, or null, takes the server's default."""

    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "suffix": ("",),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "early_stopping": (False,),
        "priority": (0,),
        "prompt_embeds": (),
        "logits_processors": ([],),
        "kv_transfer_params": ({},),
        "vllm_xargs": ({},),
        "guided_decoding_backend": ("auto", "guidance"),
        "structural_tag": (),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        # Either way a token's text is its own: tokenizer.json adds no spaces.
        "spaces_between_special_tokens": (True, False),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    # Options whose form on the wire is not the service's own.
    temperature: Annotated[float | None, Field(ge=0, le=2), NOT_BOOLEAN] = _described("temperature")
    logit_bias: Annotated[
        Any, BeforeValidator(_with_integer_keys, json_schema_input_type=dict[str, float] | None)
    ] = _described("logit_bias")
    stop: Annotated[Strings | None, BeforeValidator(_as_list, str | list[str] | None)] = _described(
        "stop"
    )
    logprobs: SkipValidation[int | bool | None] = _described("logprobs")
    prompt_logprobs: SkipValidation[int | bool | None] = _described("prompt_logprobs")

    max_completion_tokens: Integer | None = Field(
        None, description="Another name of max_tokens. Of several names, the smallest holds."
    )
    max_gen_len: Integer | None = Field(None, description="Another name of max_tokens.")
    n_predict: Integer | None = Field(None, description="llama.cpp's name of max_tokens.")
    repeat_penalty: Number | None = Field(
        None,
        description="llama.cpp's name of repetition_penalty. It counts all tokens, not the last "
        "64.",
    )
    return_token_ids: bool = Field(False, description="Adds token_ids and prompt_token_ids.")
    return_tokens_as_token_ids: bool = Field(
        False, description="Writes every token in logprobs as token_id:N."
    )
    request_id: str | None = Field(None, max_length=256, description="Goes into the reply's id.")
    user: str | None = Field(None, description="A label; it changes nothing.")

    def num_alternatives(self) -> int | None:
        """How many alternatives each output token gets. None turns logprobs off."""
        if isinstance(self.logprobs, bool):
            return 1 if self.logprobs else None
        return self.logprobs

    def options(self) -> Options:
        self._check_streaming()
        values = {name: getattr(self, name) for name in self.model_fields_set & DECLARED.keys()}
        values["max_tokens"] = getattr(self, self._tightest_limit())
        if self.repeat_penalty is not None:
            if self.repetition_penalty not in (None, self.repeat_penalty):
                message = "repeat_penalty is another name of repetition_penalty; give one"
                raise InvalidRequestError(message, "repeat_penalty")
            values["repetition_penalty"] = self.repeat_penalty
        values["structured"] = self.structured()
        values["logprobs"] = self.num_alternatives()
        if isinstance(self.prompt_logprobs, bool):
            values["prompt_logprobs"] = (values["logprobs"] or 0) if self.prompt_logprobs else None
        return Options(**values)

    def field_names(self) -> dict[str, str]:
        """The caller's names of options, for errors."""
        names = {"max_tokens": self._tightest_limit(), "structured": self.structured_field()}
        if self.repeat_penalty is not None:
            names["repetition_penalty"] = "repeat_penalty"
        return names

    def _tightest_limit(self) -> str:
        given = {name: v for name in _TOKEN_LIMITS if (v := getattr(self, name)) is not None}
        return min(given, key=lambda name: (given[name] == -1, given[name]), default="max_tokens")

    def _check_streaming(self) -> None:
        if self.stream and self.best_of is not None and self.best_of > (self.n or 1):
            message = "best_of above n cannot be streamed: the best are known only at the end"
            raise InvalidRequestError(message, "best_of")
        if not self.stream and self.stream_options and any(vars(self.stream_options).values()):
            raise InvalidRequestError("stream_options needs stream: true", "stream_options")


class ChatFields(Body):
    """How messages are rendered."""

    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "chat_template": (),
        "mm_processor_kwargs": ({},),
    }

    add_generation_prompt: bool | None = Field(
        None, description="Opens a new assistant turn, unless the last message is continued."
    )
    continue_final_message: bool = Field(
        False, description="Leaves the last message open, so that the reply continues it."
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="More variables for the template. They win over reasoning_effort."
    )
    chat_template_date: Day | None = None
    documents: Objects | None = Field(
        None, description="For templates that show documents. Others refuse it."
    )
    reasoning_effort: str | None = Field(
        None,
        description="Sets the template's enable_thinking and thinking: off for none, and "
        "otherwise on. A template that reads reasoning_effort gets the nearest that "
        "it takes.",
    )
    thinking_token_budget: Integer | None = Field(None, description="Ends the reasoning there.")

    def chat(self, messages: Objects, tools: Objects | None = None) -> Chat:
        return Chat(
            messages=messages,
            tools=tools or None,
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=self.chat_template_kwargs,
            date=self.chat_template_date,
            reasoning_effort=self.reasoning_effort,
            thinking_token_budget=self.thinking_token_budget,
        )
