"""The fields that completions and chat share, and their translation into Options."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, SkipValidation

from truetoken.api.body import NOT_BOOLEAN, Body, Integer, Number, Objects, Strings
from truetoken.api.openai.structured import StructuredFields
from truetoken.errors import InvalidRequestError
from truetoken.service import Chat, Options

# The service checks ids, much faster than a validator for each item would.
TokenIds = SkipValidation[list[int]]

_OPTION_NAMES = frozenset(field.name for field in fields(Options))
_TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "max_gen_len")


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _with_integer_keys(value: object) -> object:
    """Whatever is not an integer stays as it is, for the service to refuse."""
    if not isinstance(value, dict):
        return value
    return {int(k) if k.isdecimal() and len(k) < 20 else k: bias for k, bias in value.items()}


class StreamOptions(Body):
    include_usage: bool | None = Field(None, description="Adds a last chunk with the usage.")
    continuous_usage_stats: bool | None = Field(None, description="Puts it on every chunk too.")


class GenerationFields(StructuredFields):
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
    n: Integer | None = Field(None, description="Choices for each prompt.")
    best_of: Integer | None = Field(None, description="Candidates; the n likeliest are returned.")
    seed: Integer | None = Field(None, description="Repeats a reply exactly. -1 is unseeded.")

    temperature: Annotated[float | None, Field(ge=0, le=2), NOT_BOOLEAN] = None
    top_k: Integer | None = Field(None, description="0 and -1 are off.")
    top_p: Number | None = None
    min_p: Number | None = None
    typical_p: Number | None = None
    repetition_penalty: Number | None = None
    repetition_penalty_scope: Literal["all", "output"] | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    logit_bias: Annotated[
        Any, BeforeValidator(_with_integer_keys, json_schema_input_type=dict[str, float] | None)
    ] = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Strings | None = None

    max_tokens: Integer | None = Field(None, description="0 scores the prompt and samples nothing.")
    max_completion_tokens: Integer | None = Field(None, description="Another name of max_tokens.")
    max_gen_len: Integer | None = Field(None, description="Another name of max_tokens.")
    min_tokens: Integer | None = None
    max_time: Number | None = Field(None, description="In seconds.")
    stop: Annotated[Strings | None, BeforeValidator(_as_list, str | list[str] | None)] = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None

    logprobs: SkipValidation[int | bool | None] = None
    prompt_logprobs: SkipValidation[int | bool | None] = Field(
        None, description="Alternatives for each prompt token; true is as many as the output gets."
    )
    logprob_token_ids: TokenIds | None = Field(None, description="Reported whatever their rank.")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    echo: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Integer | None = None
    truncation_side: Literal["left", "right"] | None = None
    mean_gen_len: Integer | None = Field(
        None, description="Room kept for the reply: a prompt too long loses its oldest part."
    )
    cache_salt: str | None = Field(None, description="Only equal salts share cached prefixes.")
    request_id: str | None = Field(None, max_length=256, description="Goes into the reply's id.")
    user: str | None = Field(None, description="A label; it changes nothing.")

    def num_alternatives(self) -> int | None:
        """For each output token. None turns logprobs off."""
        if isinstance(self.logprobs, bool):
            return 1 if self.logprobs else None
        return self.logprobs

    def options(self) -> Options:
        self._check_streaming()
        values = {name: getattr(self, name) for name in self.model_fields_set & _OPTION_NAMES}
        values["max_tokens"] = getattr(self, self._tightest_limit())
        values["structured"] = self.structured()
        values["logprobs"] = self.num_alternatives()
        if isinstance(self.prompt_logprobs, bool):
            values["prompt_logprobs"] = (values["logprobs"] or 0) if self.prompt_logprobs else None
        return Options(**values)

    def field_names(self) -> dict[str, str]:
        """The caller's names of options, for errors."""
        return {"max_tokens": self._tightest_limit(), "structured": self.structured_field()}

    def _tightest_limit(self) -> str:
        given = {name: v for name in _TOKEN_LIMITS if (v := getattr(self, name)) is not None}
        return min(given, key=given.__getitem__, default="max_tokens")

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

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Objects | None = None

    def chat(self, messages: Objects, tools: Objects | None = None) -> Chat:
        return Chat(
            messages=messages,
            tools=tools or None,
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=self.chat_template_kwargs,
        )
