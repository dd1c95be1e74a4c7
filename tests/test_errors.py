import pickle

import pytest

from truetoken.errors import InvalidRequestError, LoadError, field_names, option, setting


def spelled(error, names, **more):
    with pytest.raises(type(error)) as caught, field_names(names, **more):
        raise pickle.loads(pickle.dumps(error))  # as from a replica
    return caught.value


def test_only_references_are_renamed_and_never_the_callers_data():
    error = InvalidRequestError(f"stop holds 'stop', and {option('seed')} is 'seed'", "stop")
    assert str(error) == "stop holds 'stop', and seed is 'seed'"
    error = spelled(error, {"stop": "stop_sequences", "seed": "random_seed"})
    assert str(error) == "stop_sequences holds 'stop', and random_seed is 'seed'"
    assert error.param == "stop_sequences"


def test_a_longer_word_is_not_the_param():
    assert (
        str(spelled(InvalidRequestError("no such thing", "n"), {"n": "count"})) == "no such thing"
    )


def test_advice_about_an_option_that_the_front_end_lacks_is_dropped():
    error = InvalidRequestError(f"Shorten it{option('cut', ', or set ')}.")
    assert str(error) == "Shorten it, or set cut."
    assert str(spelled(error, {"cut": None})) == "Shorten it."


def test_settings_are_flags_or_arguments():
    references = [setting("max_model_len"), setting("dtype", "int8"), setting("speculation", False)]
    quoted = LoadError(", ".join(references))
    error = LoadError(f"models/--dtype: {quoted.marked}")
    assert str(error) == "models/--dtype: --max-model-len, --dtype int8, --no-speculation"
    as_arguments = "models/--dtype: max_model_len, dtype='int8', speculation=False"
    assert str(spelled(error, {}, flags=False)) == as_arguments
