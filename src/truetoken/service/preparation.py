"""Checks a call as a whole, and fans it out into one Request for each sequence."""

import random
import sys
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any

from truetoken.cards import ModelCard
from truetoken.chat.reply_format import ReplyFormat
from truetoken.chat.reply_grammar import write_grammar
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError, option
from truetoken.service.checks import Check
from truetoken.service.copies import check_prefill_copies, check_suffix_copies
from truetoken.service.defaults import cut_warnings, generation_settings, server_defaults
from truetoken.service.options import Options
from truetoken.service.prompts import Prompt, PromptInput, PromptReader
from truetoken.service.reply_size import room_for_output
from truetoken.service.workers import stop_if_abandoned
from truetoken.text.infill import Infill
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Grammar, Logprobs, Request, Sampling, Stopping

# Each could forbid the one token that a grammar allows next.
_AGAINST_GRAMMARS = ("allowed_token_ids", "bad_words", "min_tokens", "ignore_eos")
_SAMPLING_FIELDS = {field.name for field in fields(Sampling)}
# Set by a task whose unseeded requests must repeat, whatever other tasks do.
SEEDS_OF_TASK: ContextVar[random.Random] = ContextVar("seeds")


@dataclass(frozen=True, kw_only=True)
class PreparedCall:
    """A call that is ready to run. `requests[prompt * best_of + candidate]` is one sequence."""

    options: Options  # checked, with the server's defaults filled in
    prompts: tuple[Prompt, ...]
    requests: tuple[Request, ...]
    n: int
    best_of: int
    output_room: int = sys.maxsize  # the most tokens that its sequences may generate together
    warnings: tuple[str, ...] = ()  # what was relaxed or left out, in plain sentences


class CallPreparer:
    """Checks a call's options and prompts, and builds its Requests. Any thread may use it."""

    def __init__(self, card: ModelCard, tokenizer: Tokenizer, config: ServiceConfig) -> None:
        self._card, self._tokenizer, self._limits = card, tokenizer, config.limits
        self._check = Check(card, config.limits)
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        if config.generation_config is not None:
            card = replace(card, generation_config=config.generation_config)
        self._defaults = server_defaults(
            generation_settings(card), config.override_generation_config, self._check
        )
        self.reader = PromptReader(card, tokenizer, config)

    def prepare(
        self, inputs: Sequence[PromptInput], options: Options, fallback: Options, call_id: str
    ) -> PreparedCall:
        given, options = options, self._settle(options, fallback)
        n, best_of = self._fan_out(len(inputs), options)
        logprobs = self._logprobs(options, ranks_candidates=best_of > n)
        check_suffix_copies(options.suffix or "", len(inputs), self._limits.max_prompt_chars)
        prompts = tuple(
            self.reader.read(self._with_suffix(source, options), options) for source in inputs
        )
        check_prefill_copies(prompts, best_of)
        grammars = self._grammars(prompts, options)
        warnings = tuple(dict.fromkeys(text for prompt in prompts for text in prompt.warnings))
        if grammar := next(filter(None, grammars), None):
            settled, options = options, _fit_for_grammar(options, given, grammar.param)
            warnings += self._defaults.against_grammar(settled, options)
        if options.suffix and self.infill and not options.ignore_eos:
            ends = (i for i in self.infill.end_ids if i < self._card.vocab_size)
            options = replace(options, stop_token_ids=(*(options.stop_token_ids or ()), *ends))
        sampling, stopping = self._sampling(options), _stopping(options)
        self._check_something_is_allowed(sampling, stopping)
        logprobs, unapplied = _processed_prompt(logprobs, sampling, given)
        sampling = self._defaults.token_rules.applied_to(sampling)
        sampling.build_tables()
        seeds = [self._seed(options.seed) for _ in prompts]
        requests = tuple(
            Request(
                call_id=call_id,
                prompt_ids=prompt.ids,
                views=prompt.views,
                seed=seed,
                choice=candidate,
                sampling=sampling,
                stopping=stopping,
                logprobs=logprobs,
                grammar=grammar,
                skip_special_tokens=options.skip_special_tokens is not False,
                marker_ids=prompt.reply_format.marker_ids,
                reasoning=prompt.reply_format.outline,
                starts_text=self._starts_text(prompt),
                cache_salt=options.cache_salt,
            )
            for prompt, seed, grammar in zip(prompts, seeds, grammars, strict=True)
            for candidate in range(best_of)
        )
        if given.mean_gen_len is None:
            warnings += cut_warnings(prompts, options)
        shortest = 0 if self._card.is_encoder_decoder else min(len(p.ids) for p in prompts)
        warnings += self._defaults.warnings(given, options, shortest, self._card.context_len)
        return PreparedCall(
            options=options,
            prompts=prompts,
            requests=requests,
            n=n,
            best_of=best_of,
            output_room=room_for_output(
                self._card, prompts, requests, self._limits.max_reply_entries
            ),
            warnings=warnings + unapplied,
        )

    def _settle(self, options: Options, fallback: Options) -> Options:
        """Merges options: the caller's over the server's defaults, and those over `fallback`."""
        given = options.checked(self._check)
        values = fallback.checked(self._check) | self._defaults.options | given
        # Scores are read by position in the caller's prompt, and a cut could lose a suffix's token.
        stays_whole = values.get("echo") or "prompt_logprobs" in values or values.get("suffix")
        if (stays_whole or values.get("auto_truncation") == "off") and "mean_gen_len" not in given:
            values.pop("mean_gen_len", None)
        if values.get("max_tokens") == -1:
            del values["max_tokens"]
        fewest, most = values.get("min_tokens", 0), values.get("max_tokens")
        if most is not None and fewest > most:
            if "min_tokens" not in given:
                values["min_tokens"] = most
            elif "max_tokens" not in given:
                values["max_tokens"] = fewest
            else:
                message = f"min_tokens ({fewest}) must not exceed {option('max_tokens')} ({most})"
                raise InvalidRequestError(message, "min_tokens")
        if values.get("logprob_token_ids"):
            values.setdefault("logprobs", 0)
        return Options(**values)

    @cached_property
    def infill(self) -> Infill | None:
        return Infill.of(self._tokenizer)

    def _with_suffix(self, source: PromptInput, options: Options) -> PromptInput:
        if not options.suffix:
            return source
        if self.infill is None:
            message = "suffix needs a model with fill-in-the-middle tokens, and this one has none"
            raise InvalidRequestError(message, "suffix", "unsupported_parameter")
        if not isinstance(source, str):
            raise InvalidRequestError("suffix needs a prompt that is text", "suffix")
        for name in ("echo", "truncate_prompt_tokens", "mean_gen_len"):
            if getattr(options, name):
                message = f"suffix cannot be combined with {option(name)}"
                raise InvalidRequestError(message, "suffix")
        return self.infill.prompt(source, options.suffix)

    def _starts_text(self, prompt: Prompt) -> bool:
        return prompt.awaits_reply or self._card.is_encoder_decoder

    def _grammars(self, prompts: Sequence[Prompt], options: Options) -> list[Grammar | None]:
        @cache
        def write(reply: ReplyFormat, starts_text: bool) -> Grammar | None:
            return write_grammar(
                options.structured,
                reply,
                drops_first_space=starts_text and self._tokenizer.has_dummy_space,
                max_chars=self._limits.max_schema_chars,
            )

        return [write(prompt.reply_format, self._starts_text(prompt)) for prompt in prompts]

    def _fan_out(self, num_prompts: int, options: Options) -> tuple[int, int]:
        n = options.n or 1
        best_of = options.best_of or n
        if best_of < n:
            raise InvalidRequestError(f"best_of ({best_of}) must be at least n ({n})", "best_of")
        if not 1 <= num_prompts <= self._limits.max_prompts:
            message = f"prompt must hold 1 to {self._limits.max_prompts} prompts, not {num_prompts}"
            raise InvalidRequestError(message, "prompt")
        if num_prompts * best_of > self._limits.max_sequences:
            param = "best_of" if best_of > n else "n"
            raise InvalidRequestError(
                f"{num_prompts} prompts with {option(param)} = {best_of} make "
                f"{num_prompts * best_of} sequences; the limit is {self._limits.max_sequences}",
                param,
            )
        return n, best_of

    def _sampling(self, options: Options) -> Sampling:
        top_k = options.top_k or 0
        values = {name: v for name, v in options.given().items() if name in _SAMPLING_FIELDS}
        values |= {
            "top_k": top_k if 0 < top_k < self._card.vocab_size else None,
            "logit_bias": tuple((options.logit_bias or {}).items()),
            "banned_sequences": self._banned_sequences(options.bad_words or ()),
        }
        return Sampling(**values)

    def _banned_sequences(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """The ids of each banned word, both at the start of a text and after a space."""
        variants = list(words)
        for bare in filter(None, (word.lstrip(" ") for word in words)):
            variants += [bare, f" {bare}"]
        stop_if_abandoned()
        encoded = self._tokenizer.backend.encode_batch_fast(
            list(dict.fromkeys(variants)), add_special_tokens=False
        )
        sequences = dict.fromkeys(tuple(encoding.ids) for encoding in encoded)
        # A word with a token that the model lacks cannot be written anyway.
        return tuple(ids for ids in sequences if ids and max(ids) < self._card.vocab_size)

    def _logprobs(self, options: Options, *, ranks_candidates: bool) -> Logprobs:
        echoed = options.logprobs if options.echo else None
        prompt = max((k for k in (echoed, options.prompt_logprobs) if k is not None), default=None)
        if prompt is not None and self._card.is_encoder_decoder:
            param = "echo" if options.prompt_logprobs is None else "prompt_logprobs"
            raise InvalidRequestError(
                f"{param} asks for logprobs of the input, which an encoder-decoder model reads "
                "but does not predict",
                param,
            )
        return Logprobs(
            output=0 if options.logprobs is None and ranks_candidates else options.logprobs,
            prompt=prompt,
            prompt_start=options.prompt_logprobs_start or 0,
            token_ids=tuple(options.logprob_token_ids or ()),
            processed=options.logprobs_mode == "processed_logprobs",
            entropy=bool(options.entropy),
        )

    def _check_something_is_allowed(self, sampling: Sampling, stopping: Stopping) -> None:
        """Refuses masks that could leave the sampler no token."""
        allowed: Collection[int] = range(self._card.vocab_size)
        if sampling.allowed_token_ids is not None:
            allowed = set(sampling.allowed_token_ids)
        if not allowed:
            raise InvalidRequestError("allowed_token_ids must not be empty", "allowed_token_ids")
        banned = {ids[-1] for ids in sampling.banned_sequences if all(i in allowed for i in ids)}
        if len(banned) == len(allowed):
            message = "bad_words can ban every token that allowed_token_ids leaves"
            raise InvalidRequestError(message, "bad_words")
        enders = {i for i in (*self._card.eos_ids, *stopping.token_ids) if i in allowed}
        if stopping.min_tokens and len(banned | enders) == len(allowed):
            message = "min_tokens cannot be met: every token that is allowed ends the text"
            raise InvalidRequestError(message, "min_tokens")

    def _seed(self, given: int | None) -> int:
        seeds = SEEDS_OF_TASK.get(self._seeds)
        return seeds.getrandbits(64) if given is None or given == -1 else given % 2**64


def _fit_for_grammar(settled: Options, given: Options, param: str) -> Options:
    """Refuses the caller's options that contradict a grammar, and drops such server defaults."""
    for name in _AGAINST_GRAMMARS:
        if getattr(given, name) is not None and getattr(settled, name) not in (0, ()):
            cause = "tool calls that are held to a form" if param == "tools" else option(param)
            raise InvalidRequestError(f"{name} cannot be combined with {cause}", name)
    unasked = (*_AGAINST_GRAMMARS, "stop", "stop_token_ids")
    dropped: dict[str, Any] = {name: None for name in unasked if getattr(given, name) is None}
    return replace(settled, **dropped)


def _processed_prompt(
    logprobs: Logprobs, sampling: Sampling, given: Options
) -> tuple[Logprobs, tuple[str, ...]]:
    """Applies the temperature to processed prompt scores, and names the options that cannot be."""
    if given.logprobs_mode != "processed_logprobs" or logprobs.prompt is None:
        return logprobs, ()
    logprobs = replace(logprobs, temperature=sampling.temperature or 1.0)
    rest = replace(sampling, temperature=1.0) if sampling.temperature else sampling
    unapplied = [
        name for name in _SAMPLING_FIELDS if getattr(rest, name) != getattr(Sampling, name)
    ]
    if not unapplied:
        return logprobs, ()
    if given.max_tokens == 0 and not given.given().keys().isdisjoint(unapplied):
        message = "logprobs_mode applies only a temperature above 0 to a prompt's logprobs"
        raise InvalidRequestError(message, "logprobs_mode")
    return logprobs, ("Only a temperature above 0 was applied to the prompt's logprobs.",)


def _stopping(options: Options) -> Stopping:
    return Stopping(
        max_tokens=options.max_tokens,
        min_tokens=options.min_tokens or 0,
        max_time_s=options.max_time,
        strings=tuple(options.stop or ()),
        token_ids=tuple(options.stop_token_ids or ()),
        ignore_eos=bool(options.ignore_eos),
        include_in_output=bool(options.include_stop_str_in_output),
    )
