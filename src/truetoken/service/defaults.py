"""The server's defaults: generation_config.json, then the operator's overrides."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetoken.cards import ModelCard
from truetoken.errors import InvalidRequestError, LoadError, field_names
from truetoken.service.checkpoint_settings import (
    NOT_OFFERED,
    WITHOUT_EFFECT,
    CallSettings,
    TokenRules,
    would_change,
)
from truetoken.service.checks import Check
from truetoken.service.options import DECLARED, Options
from truetoken.service.prompts import SYSTEM_PROMPT, Prompt

logger = logging.getLogger(__name__)

_CHECKPOINT, _OVERRIDE = "generation_config.json", "--override-generation-config"

_OPTION_OF_SETTING = {
    **{name: name for name, field in DECLARED.items() if "server_default" in field.metadata},
    "max_new_tokens": "max_tokens",
    "max_gen_len": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}


@dataclass(frozen=True)
class Defaults:
    options: dict[str, Any]  # checked values, by the option's name
    token_rules: TokenRules
    unapplied: dict[str, Any]  # by the setting's name

    def against_grammar(self, before: Options, after: Options) -> tuple[str, ...]:
        """Names the defaults that were taken out of `before`, since they could break a grammar."""
        return tuple(
            f"The default {name} was not applied, since a grammar shapes this reply."
            for name in self.options
            if getattr(before, name) and getattr(after, name) is None
        )

    def warnings(
        self, given: Options, settled: Options, prompt_len: int, context_len: int
    ) -> tuple[str, ...]:
        """Names each default that is not applied, if it would have changed this reply."""
        if settled.max_tokens == 0:
            return ()
        reply = CallSettings(given, settled, self.unapplied, prompt_len, context_len)
        return tuple(
            f"The default {_listing({name: value})} is not supported, and was not applied."
            for name, value in self.unapplied.items()
            if (
                getattr(given, _OPTION_OF_SETTING[name]) is None
                if name in _OPTION_OF_SETTING
                else would_change(name, value, reply)
            )
        )


def cut_warnings(prompts: Sequence[Prompt], options: Options) -> tuple[str, ...]:
    """Names what a default `mean_gen_len` took from the prompts."""
    num_dropped = sum(prompt.dropped_messages for prompt in prompts)
    losses = [f"{num_dropped} oldest messages"] * bool(num_dropped)
    losses += ["first tokens"] * any(prompt.lost_first_tokens for prompt in prompts)
    return tuple(
        f"The prompt lost its {loss} to the server's default mean_gen_len, which keeps "
        f"{options.mean_gen_len} tokens of the context for the reply."
        for loss in losses
    )


def generation_settings(card: ModelCard) -> dict[str, Any]:
    """The checkpoint's, with `min_length` as new tokens where it does not count the prompt."""
    settings = dict(card.generation_config)
    if "model_type" in settings:  # an older checkpoint keeps them in its config.json
        known = {"do_sample", *_OPTION_OF_SETTING, *TokenRules.NAMES, *NOT_OFFERED}
        settings = {key: value for key, value in settings.items() if key in known}
    if card.is_encoder_decoder and type(settings.get("min_length")) is int:
        fewest = max(0, settings.pop("min_length") - 1)  # it counts the decoder's start token
        if settings.get("min_new_tokens") is None:
            settings["min_new_tokens"] = fewest
    return settings


def server_defaults(
    generation_config: Mapping[str, Any], override: Mapping[str, Any], check: Check
) -> Defaults:
    """Logs where each default comes from, and what is not applied."""
    shipped = {
        key: value
        for key, value in generation_config.items()
        if key not in WITHOUT_EFFECT and not key.startswith("_") and override.get(key) is None
    }
    overridden, unknown = _read(override, _OVERRIDE, check)
    kept, unapplied = _read(shipped, _CHECKPOINT, check)
    kept = {name: value for name, value in kept.items() if name not in overridden}
    sources = [
        f"{_listing(values)} from {source}"
        for source, values in ((_CHECKPOINT, kept), (_OVERRIDE, overridden))
        if values
    ]
    logger.info(
        "Defaults: %s", "; ".join([*sources, "otherwise OpenAI's"]) if sources else "OpenAI's"
    )
    options, rules = kept | overridden, TokenRules()
    for name in filter(options.__contains__, TokenRules.NAMES):
        rules = rules.with_setting(name, options.pop(name), check)
    return Defaults(options, rules, unapplied | unknown)


def _read(
    settings: Mapping[str, Any], source: str, check: Check
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that can be applied, and those that cannot."""
    values, unapplied = dict[str, Any](), {}
    for key, value in settings.items():
        if value is None or key in ("do_sample", SYSTEM_PROMPT):
            continue
        try:
            if key in TokenRules.NAMES:
                TokenRules().with_setting(key, value, check)
                values[key] = value
            elif option := _OPTION_OF_SETTING.get(key):
                with field_names({option: key}):
                    values |= Options(**{option: value}).checked(check)
            else:
                unapplied[key] = value
        except InvalidRequestError as error:
            # The operator can mend a flag, but not somebody else's checkpoint.
            if source == _OVERRIDE:
                raise LoadError(f"{source}: {error}") from None
            unapplied[key] = value
    if settings.get("do_sample") is False:
        values["temperature"] = 0.0
    elif settings.get("do_sample") is True and source == _OVERRIDE:
        values.setdefault("temperature", 1.0)
    if unapplied:
        logger.warning("Not applied from %s: %s", source, _listing(unapplied))
    return values, unapplied


def _listing(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.60}" for name, value in values.items())
