"""Everything that a caller can ask for, whichever front end it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from truetoken.types import LengthPenalty

FORMS = ("json", "regex", "choice", "grammar", "json_object")


@dataclass(frozen=True, kw_only=True)
class Structured:
    """The form that the output must have. Exactly one of the FORMS is given."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema, or its text
    regex: str | None = None  # must match the whole output
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None

    # For JSON alone. Whitespace is otherwise a space, or a line break and up to 8 spaces.
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Options:
    """None means left out. Values are unchecked until the service plans the call."""

    n: int | None = None
    best_of: int | None = None
    seed: int | None = None  # -1 is unseeded

    temperature: float | None = None
    top_k: int | None = None  # 0 and -1 are off
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    repetition_penalty_scope: Literal["all", "output"] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    length_penalty: LengthPenalty | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured: Structured | None = None

    max_tokens: int | None = None
    min_tokens: int | None = None
    max_time: float | None = None  # seconds
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None

    # Alternatives for each output token (and each echoed one); -1 is the whole vocabulary.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int | None = None  # earlier prompt tokens are not scored
    logprob_token_ids: Sequence[int] | None = None  # turns `logprobs` on
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None

    echo: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None  # left out: yes for a text, no for a chat
    truncate_prompt_tokens: int | None = None  # -1 is the context less one
    truncation_side: Literal["left", "right"] | None = None  # the side that is cut off
    mean_gen_len: int | None = None  # room kept for the output, at the cost of the prompt's start
    cache_salt: str | None = None

    def given(self) -> dict[str, Any]:
        """The options that were not left out, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}
