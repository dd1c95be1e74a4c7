"""How Megatron's /completions and /chat/completions differ from OpenAI's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import orjson
from pydantic import Field, field_validator

from truetoken.api.common.body import Number
from truetoken.api.common.fields import GenerationFields
from truetoken.api.openai.chat import ChatCompletionRequest
from truetoken.api.openai.completions import CompletionRequest, CompletionWriter
from truetoken.errors import InvalidRequestError
from truetoken.service import Choice, Options

_MAX_CONVERTED = 2**18  # items of a list of ids; a longer one must hold real numbers
_NOT_OFFERED: Mapping[str, tuple[object, ...]] = {
    "debug_fname": (),  # it would name a file on the server
    "streaming_interval": (1, "1"),
}


def _as_number(value: object) -> object:
    """Parses a string that spells a number. Any other value stays, to be refused later."""
    try:
        number = orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value
    return number if type(number) in (int, float) else value


class MegatronFields(GenerationFields):
    model: Any = Field(None, description="Not read.")
    temperature: Number | None = None
    top_p: Number | None = Field(None, description="0 is off.")

    @field_validator("model")
    @classmethod
    def _forget(cls, value: object) -> None:
        return None

    @field_validator(
        "logprobs",
        "prompt_logprobs",
        "logit_bias",
        "allowed_token_ids",
        "stop_token_ids",
        "logprob_token_ids",
        mode="before",
    )
    @classmethod
    def _read_numbers(cls, value: object) -> object:
        """Parses numbers sent as strings, in the fields that Pydantic leaves to the service."""
        if isinstance(value, dict | list) and len(value) > _MAX_CONVERTED:
            return value
        if isinstance(value, dict):
            return {key: _as_number(item) for key, item in value.items()}
        return list(map(_as_number, value)) if isinstance(value, list) else _as_number(value)

    @field_validator("top_p")
    @classmethod
    def _off_at_zero(cls, value: float | None) -> float | None:
        return 1.0 if value == 0 else value


class MegatronCompletionRequest(MegatronFields, CompletionRequest):
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **CompletionRequest.not_offered,
        **_NOT_OFFERED,
    }

    def num_alternatives(self) -> int:
        """Logprobs are always on."""
        asked = super().num_alternatives()
        return 0 if asked is None else asked

    def options(self) -> Options:
        options = super().options()
        if options.max_tokens == 0 and not options.echo and options.prompt_logprobs is None:
            raise InvalidRequestError("max_tokens 0 scores the prompt, and needs echo", "echo")
        return options


class MegatronChatRequest(MegatronFields, ChatCompletionRequest):
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChatCompletionRequest.not_offered,
        **_NOT_OFFERED,
    }

    add_BOS: bool | None = Field(None, description="Another name of add_special_tokens.")

    def options(self) -> Options:
        options = super().options()
        return replace(options, add_special_tokens=True) if self.add_BOS else options


class MegatronCompletionWriter(CompletionWriter):
    def whole(self, choice: Choice) -> dict[str, Any]:
        item = super().whole(choice)
        logprobs = item["logprobs"]
        if not (self._options.logprobs or self._options.logprob_token_ids):
            logprobs["top_logprobs"] = None
        num_echoed = len(logprobs["tokens"]) - len(choice.tokens)
        return item | {
            "prompt_token_ids": choice.prompt.ids if choice.is_first else None,
            "generation_token_ids": [token.id for token in choice.tokens],
            "generation_log_probs": logprobs["token_logprobs"][num_echoed:],
        }
