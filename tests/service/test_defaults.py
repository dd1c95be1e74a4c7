import logging
from dataclasses import replace

import pytest

from truetoken.cards import ModelCard
from truetoken.errors import LoadError
from truetoken.service import Limits
from truetoken.service.checks import Check
from truetoken.service.defaults import generation_settings, server_defaults

CARD = ModelCard(
    name="m",
    vocab_size=100,
    context_len=99,
    eos_ids=frozenset(),
    is_encoder_decoder=False,
    fingerprint="",
)
CHECKS = Check(CARD, Limits())


def test_of_a_models_own_configuration_only_what_concerns_generation_is_read():
    config = {"model_type": "bart", "d_model": 8, "min_p": 0.1, "num_beams": 4}
    settings = generation_settings(replace(CARD, generation_config=config))
    assert settings == {"min_p": 0.1, "num_beams": 4}


def test_the_override_wins_and_the_log_says_what_holds(caplog):
    shipped = {"temperature": 0.6, "top_k": 20, "top_p": 7, "num_beams": 4, "eos_token_id": 2}
    with caplog.at_level(logging.INFO):
        defaults = server_defaults(shipped, {"temperature": 0.2, "stop": "\n"}, CHECKS)
    assert defaults.options == {"temperature": 0.2, "top_k": 20, "stop": ("\n",)}
    assert caplog.messages == [
        "Not applied from generation_config.json: top_p=7, num_beams=4",
        "Defaults: top_k=20 from generation_config.json; temperature=0.2, stop=('\\n',) from "
        "--override-generation-config; otherwise OpenAI's",
    ]


def test_do_sample_false_is_greedy_unless_overridden():
    shipped = {"do_sample": False, "temperature": 0.6}
    assert server_defaults(shipped, {}, CHECKS).options == {"temperature": 0.0}
    assert server_defaults(shipped, {"temperature": 0.3}, CHECKS).options == {"temperature": 0.3}


@pytest.mark.parametrize(
    ("is_encoder_decoder", "expected"), [(True, {"min_tokens": 55}), (False, {})]
)
def test_min_length_applies_where_it_counts_output_alone(is_encoder_decoder, expected):
    card = replace(
        CARD, is_encoder_decoder=is_encoder_decoder, generation_config={"min_length": 56}
    )
    assert server_defaults(generation_settings(card), {}, CHECKS).options == expected


def test_a_bad_override_stops_the_start():
    with pytest.raises(LoadError, match="--override-generation-config: max_new_tokens must be"):
        server_defaults({}, {"max_new_tokens": "many"}, CHECKS)
