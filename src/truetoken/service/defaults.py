"""The server's defaults: generation_config.json, then the operator's overrides."""

import logging
from collections.abc import Mapping
from typing import Any

from truetoken.cards import ModelCard
from truetoken.errors import InvalidRequestError, LoadError, field_names
from truetoken.service.checks import Check
from truetoken.service.options import DECLARED, Options

logger = logging.getLogger(__name__)

_CHECKPOINT, _OVERRIDE = "generation_config.json", "--override-generation-config"

_OPTION_OF_SETTING = {
    **{name: name for name, field in DECLARED.items() if "server_default" in field.metadata},
    "max_new_tokens": "max_tokens",
    "max_gen_len": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
# A checkpoint's token ids are read by the loader, and the rest changes no output.
_READ_ELSEWHERE = {
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "transformers_version",
    "use_cache",
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
}
# transformers' settings that we lack. Among a model's other settings, only these draw a warning.
_NOT_APPLIED = {
    *("max_length", "min_length", "epsilon_cutoff", "eta_cutoff", "encoder_repetition_penalty"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "num_return_sequences"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    *("forced_eos_token_id", "exponential_decay_length_penalty", "penalty_alpha"),
}


def generation_settings(card: ModelCard) -> dict[str, Any]:
    """The checkpoint's, with `min_length` as new tokens where it does not count the prompt."""
    settings = dict(card.generation_config)
    if "model_type" in settings:  # an older checkpoint keeps them in its config.json
        known = {"do_sample", *_OPTION_OF_SETTING, *_NOT_APPLIED}
        settings = {key: value for key, value in settings.items() if key in known}
    if card.is_encoder_decoder and type(settings.get("min_length")) is int:
        fewest = max(0, settings.pop("min_length") - 1)  # it counts the decoder's start token
        if settings.get("min_new_tokens") is None:
            settings["min_new_tokens"] = fewest
    return settings


def server_defaults(
    generation_config: Mapping[str, Any], override: Mapping[str, Any], check: Check
) -> dict[str, Any]:
    """Checked values by option name. Logs where each comes from, and what is not applied."""
    shipped = {
        key: value
        for key, value in generation_config.items()
        if key not in _READ_ELSEWHERE and not key.startswith("_")
    }
    overridden = _read(override, _OVERRIDE, check)
    kept = {k: v for k, v in _read(shipped, _CHECKPOINT, check).items() if k not in overridden}
    sources = [
        f"{_listing(values)} from {source}"
        for source, values in ((_CHECKPOINT, kept), (_OVERRIDE, overridden))
        if values
    ]
    logger.info(
        "Defaults: %s", "; ".join([*sources, "otherwise OpenAI's"]) if sources else "OpenAI's"
    )
    return kept | overridden


def _read(settings: Mapping[str, Any], source: str, check: Check) -> dict[str, Any]:
    values, unapplied = dict[str, Any](), {}
    for key, value in settings.items():
        if value is None or key == "do_sample":
            continue
        if (option := _OPTION_OF_SETTING.get(key)) is None:
            unapplied[key] = value
            continue
        try:
            with field_names({option: key}):
                values |= Options(**{option: value}).checked(check)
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
    return values


def _listing(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.60}" for name, value in values.items())
