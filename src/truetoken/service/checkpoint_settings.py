"""transformers' generation settings that are no option of ours: what each does to a reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from truetoken.service import checks
from truetoken.service.checks import Check
from truetoken.service.options import Options
from truetoken.types import LengthPenalty, Sampling

# A checkpoint's token ids are read by the loader, and the rest changes no output.
WITHOUT_EFFECT = frozenset({
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("forced_bos_token_id", "transformers_version", "use_cache", "cache_implementation"),
    *("cache_config", "max_cache_len", "compile_config", "disable_compile", "low_memory"),
    *("continuous_batching_config", "prefill_chunk_size", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("renormalize_logits", "remove_invalid_values", "use_mtp", "speculation_type"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
})  # fmt: skip


class CallSettings(NamedTuple):
    """What decides whether a setting would have changed a reply."""

    given: Options  # by the caller
    settled: Options  # with the defaults
    settings: Mapping[str, Any]  # all that are not applied
    prompt_len: int  # 0 if the prompt is an encoder's
    context_len: int

    @property
    def is_sampled(self) -> bool:
        return self.settled.temperature != 0 and self.settled.top_k != 1

    @property
    def has_beams(self) -> bool:
        return bool(self.settings.get("num_beams", 1) != 1)

    @property
    def has_limit(self) -> bool:
        return self.given.max_tokens is not None or self.settled.max_tokens is not None


# The settings that we lack, each with whether its value would change a reply.
NOT_OFFERED: dict[str, Callable[[Any, CallSettings], object]] = {
    "max_length": lambda value, r: not r.has_limit and value < r.context_len,
    "min_length": lambda value, r: r.settled.min_tokens is None and value > r.prompt_len,
    "num_return_sequences": lambda value, r: value != 1 and r.given.n is None,
    "forced_eos_token_id": lambda value, r: r.settled.max_tokens is not None,
    "num_beams": lambda value, r: value != 1,
    "num_beam_groups": lambda value, r: r.has_beams and value != 1,
    "length_penalty": lambda value, r: r.has_beams and value != 1,
    "diversity_penalty": lambda value, r: r.has_beams and value,
    "early_stopping": lambda value, r: r.has_beams and value,
    "epsilon_cutoff": lambda value, r: r.is_sampled and value,
    "eta_cutoff": lambda value, r: r.is_sampled and value,
    "top_h": lambda value, r: r.is_sampled and value,
    "penalty_alpha": lambda value, r: not r.is_sampled and value,
    "encoder_repetition_penalty": lambda value, r: value != 1,
    "guidance_scale": lambda value, r: value != 1,
    **dict.fromkeys(
        (
            *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"),
            *("dola_layers", "constraints", "force_words_ids", "watermarking_config"),
        ),
        lambda value, r: value,
    ),
}


def would_change(name: str, value: Any, reply: CallSettings) -> bool:
    """Whether an unapplied setting would have changed the reply.

    An unknown setting is assumed to, unless its value is empty or 0.
    """
    try:
        return bool(NOT_OFFERED[name](value, reply) if name in NOT_OFFERED else value)
    except TypeError:  # a value that is no number
        return True


@dataclass(frozen=True)
class TokenRules:
    """The settings that name tokens by id. The methods that read one raise InvalidRequestError."""

    banned: tuple[tuple[int, ...], ...] = ()
    banned_first: tuple[int, ...] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    length_penalty: LengthPenalty | None = None

    NAMES = (
        *("suppress_tokens", "bad_words_ids", "begin_suppress_tokens", "sequence_bias"),
        "exponential_decay_length_penalty",
    )

    def with_setting(self, name: str, value: Any, check: Check) -> "TokenRules":
        entries = list(checks.items(name, value))
        match name:
            case "suppress_tokens":
                return replace(self, banned=(*self.banned, *zip(check.ids(name, entries))))
            case "bad_words_ids":
                words = (checks.token_ids(name, ids, check.card.vocab_size) for ids in entries)
                ends = {(), *zip(check.card.eos_ids)}  # transformers never bans these
                return replace(self, banned=(*self.banned, *(w for w in words if w not in ends)))
            case "begin_suppress_tokens":
                return replace(self, banned_first=check.ids(name, entries))
            case "sequence_bias":
                return replace(self, bias=dict(_bias(entry, check) for entry in entries))
        if len(entries) != 2:
            raise checks.refusal(name, "a start and a factor", value)
        penalty = LengthPenalty(start_index=entries[0], decay_factor=entries[1])
        return replace(self, length_penalty=check.length_penalty(name, penalty))

    def applied_to(self, sampling: Sampling) -> Sampling:
        """What a caller says of a token, by allowing it or biasing it, wins over these."""
        allowed = set(sampling.allowed_token_ids or ())
        banned = (ids for ids in self.banned if ids[-1] not in allowed)
        return replace(
            sampling,
            banned_sequences=(*sampling.banned_sequences, *banned),
            banned_first_ids=tuple(i for i in self.banned_first if i not in allowed),
            logit_bias=tuple({**self.bias, **dict(sampling.logit_bias)}.items()),
            length_penalty=sampling.length_penalty or self.length_penalty,
        )


def _bias(entry: Any, check: Check) -> tuple[int, float]:
    match entry:
        case [[token_id], bias]:
            (token_id,) = check.ids("sequence_bias", [token_id])
            return token_id, checks.number("sequence_bias", bias, -100, 100)
    raise checks.refusal("sequence_bias", "a list of single tokens, each with its bias", entry)
