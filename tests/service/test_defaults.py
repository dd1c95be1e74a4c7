import logging
from dataclasses import replace

import pytest

from truetoken.cards import ModelCard
from truetoken.engine.sampling import SamplingState
from truetoken.errors import LoadError
from truetoken.service import Limits, Structured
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


@pytest.fixture
def prepared(make_service, prepare):
    return lambda settings, **options: prepare(
        make_service(generation_config=settings), "one two", **options
    )


def test_settings_that_name_tokens_are_applied(prepared):
    settings = {
        "suppress_tokens": [5],
        "begin_suppress_tokens": [6],
        "bad_words_ids": [[7, 8], [2]],
        "sequence_bias": [[[9], -1.5], [[10], 2.0]],
        "exponential_decay_length_penalty": [3, 1.5],
    }
    call = prepared(settings, logit_bias={10: 1})
    (request,) = call.requests
    state = SamplingState(request, eos_ids=frozenset([2]), forced_first_id=None)
    assert [sorted(state.after(out).banned) for out in ([], [1], [7])] == [[5, 6], [5], [5, 8]]
    assert dict(request.sampling.logit_bias) == {9: -1.5, 10: 1}
    assert (state.after([1] * 4).boost, call.warnings) == (0.5, ())
    forced = SamplingState(request, eos_ids=frozenset([2]), forced_first_id=1)
    assert sorted(forced.after([1]).banned) == [5, 6]
    (allowing,) = prepared(settings, allowed_token_ids=[5, 6]).requests
    assert (allowing.sampling.banned_after([]), allowing.sampling.banned_first_ids) == ([], ())


def test_the_operator_can_lift_a_checkpoints_setting():
    shipped = {"suppress_tokens": [5], "num_beams": 4}
    defaults = server_defaults(shipped, {"suppress_tokens": [], "num_beams": 1}, CHECKS)
    assert (defaults.token_rules.banned, defaults.unapplied) == ((), {"num_beams": 1})


@pytest.mark.parametrize(
    ("settings", "changed", "unchanged"),
    [
        ({"num_beams": 4}, {}, {"max_tokens": 0}),
        ({"no_repeat_ngram_size": 3}, {"temperature": 0}, {"max_tokens": 0}),
        ({"eta_cutoff": 0.1}, {}, {"temperature": 0}),
        ({"penalty_alpha": 0.6}, {"temperature": 0}, {}),
        ({"max_length": 20}, {}, {"max_tokens": 5}),
        ({"min_length": 20}, {}, {"min_tokens": 0}),
        ({"num_return_sequences": 2}, {}, {"n": 1}),
        ({"top_p": 7}, {}, {"top_p": 1}),
        ({"sequence_bias": [[[1, 2], 1.0]]}, {}, {"max_tokens": 0}),
        ({"suppress_tokens": [10**9]}, {}, {"max_tokens": 0}),
        ({"mirostat": 2}, {}, {"max_tokens": 0}),
    ],
)
def test_a_default_that_we_lack_is_named_where_it_would_have_changed_the_reply(
    prepared, settings, changed, unchanged
):
    (warning,) = prepared(settings, **changed).warnings
    assert f"{next(iter(settings))}=" in warning
    assert prepared(settings, **unchanged).warnings == ()


def test_a_default_that_changes_nothing_is_never_named(prepared):
    settings = {"num_beams": 1, "length_penalty": 2.0, "early_stopping": True, "min_length": 1}
    settings |= {"no_repeat_ngram_size": 0, "max_length": 64, "return_dict_in_generate": True}
    assert prepared(settings).warnings == ()


def test_a_default_that_gives_way_to_a_grammar_is_named(prepared):
    (warning,) = prepared({"stop_strings": "a"}, structured=Structured(choice=["a"])).warnings
    assert "default stop was not applied" in warning
