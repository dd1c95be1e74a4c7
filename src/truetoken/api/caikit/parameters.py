"""caikit's generation parameters, and their translation into Options. HTTP and gRPC share them."""

from dataclasses import replace
from itertools import islice

from pydantic import ConfigDict, model_validator

from truetoken.api.common.body import Body, Integer, Number, Strings
from truetoken.errors import InvalidRequestError
from truetoken.service import Options, checks
from truetoken.types import LengthPenalty

DEFAULTS = Options(max_tokens=20, include_stop_str_in_output=True)
FIELD_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "truncate_prompt_tokens": "truncate_input_tokens",
    "length_penalty": "exponential_decay_length_penalty",
    "stop": "stop_sequences",
}

MAX_FAULTS = 16  # in one error

# The limits of TGIS, caikit's remote engine.
_MIN_TEMPERATURE = 0.05
_MAX_STOPS = 6
_MAX_STOP_BYTES = 240


class ClosedBody(Body):
    """A body that refuses unknown fields, as caikit does. None means left out."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _few_faults(cls, given: object) -> object:
        """Drops surplus keys, since each unknown one makes an error and only a few are reported."""
        most = len(cls.model_fields) + MAX_FAULTS
        return dict(islice(given.items(), most)) if isinstance(given, dict) else given


class DecayPenalty(ClosedBody):
    """After n tokens, an EOS logit x gains abs(x) * (decay_factor ** (n - start_index) - 1)."""

    start_index: Integer | None = None
    decay_factor: Number | None = None


class Parameters(ClosedBody):
    """Fields 2 to 20 of a generation request. For most numbers, 0 means off."""

    max_new_tokens: Integer | None = None  # 0 is the default
    min_new_tokens: Integer | None = None
    truncate_input_tokens: Integer | None = None  # keeps the last ones, and those that were added
    decoding_method: str | None = None
    top_k: Integer | None = None
    top_p: Number | None = None
    typical_p: Number | None = None
    temperature: Number | None = None
    repetition_penalty: Number | None = None
    max_time: Number | None = None
    exponential_decay_length_penalty: DecayPenalty | None = None
    stop_sequences: Strings | None = None
    seed: Integer | None = None
    preserve_input_text: bool | None = None
    input_tokens: bool | None = None
    generated_tokens: bool | None = None
    token_logprobs: bool | None = None
    token_ranks: bool | None = None
    include_stop_sequence: bool | None = None

    @property
    def samples(self) -> bool:
        return self.decoding_method == "SAMPLING"

    def options(self, *, predicts_input: bool) -> Options:
        """The service's options. Without `predicts_input`, as for T5, the input gets no scores."""
        scored = self._wants_scores()
        num_kept = checks.integer("truncate_input_tokens", self.truncate_input_tokens or 0, 0)
        return replace(
            self._decoding(),
            repetition_penalty=_off_at_zero(self.repetition_penalty),
            length_penalty=self._length_penalty(),
            max_tokens=checks.integer("max_new_tokens", self.max_new_tokens or 0, 0) or None,
            min_tokens=self.min_new_tokens,
            max_time=self.max_time or None,
            stop=self._stops(),
            include_stop_str_in_output=self.include_stop_sequence,
            logprobs=0 if scored and self.generated_tokens else None,
            prompt_logprobs=0 if scored and self.input_tokens and predicts_input else None,
            truncate_prompt_tokens=num_kept or None,
        )

    def _decoding(self) -> Options:
        """The sampling options. Under GREEDY their fields are range-checked, and have no effect."""
        checks.one_of("decoding_method", self.decoding_method or "GREEDY", ("GREEDY", "SAMPLING"))
        checks.integer("top_k", self.top_k or 0, 0)
        checks.integer("seed", self.seed or 0, 0, 2**64 - 1)
        checks.number("top_p", self.top_p or 0, 0, 1)
        checks.number("typical_p", self.typical_p or 0, 0, 1)
        coldest = _MIN_TEMPERATURE if self.samples else 0
        if self.temperature and not self.temperature >= coldest:
            message = f"temperature must be at least {coldest}, not {self.temperature}"
            raise InvalidRequestError(message, "temperature")
        if not self.samples:
            return Options(temperature=0)
        return Options(
            # Always given, or a checkpoint that defaults to greedy would overrule SAMPLING.
            temperature=self.temperature or 1.0,
            top_k=self.top_k,
            top_p=_off_at_zero(self.top_p),
            typical_p=_off_at_zero(self.typical_p),
            seed=self.seed,
        )

    def _wants_scores(self) -> bool:
        if not (self.token_logprobs or self.token_ranks):
            return False
        if not (self.input_tokens or self.generated_tokens):
            name = "token_logprobs" if self.token_logprobs else "token_ranks"
            raise InvalidRequestError(f"{name} needs input_tokens or generated_tokens", name)
        return True

    def _length_penalty(self) -> LengthPenalty | None:
        if (given := self.exponential_decay_length_penalty) is None:
            return None
        return LengthPenalty(
            start_index=given.start_index or 0, decay_factor=given.decay_factor or 0
        )

    def _stops(self) -> list[str] | None:
        for stop in checks.items("stop_sequences", self.stop_sequences or (), _MAX_STOPS):
            if not 0 < len(stop.encode()) <= _MAX_STOP_BYTES:
                message = f"each of stop_sequences must have 1 to {_MAX_STOP_BYTES} bytes"
                raise InvalidRequestError(message, "stop_sequences")
        return self.stop_sequences or None


def _off_at_zero(value: float | None) -> float | None:
    return 1.0 if value == 0 else value
