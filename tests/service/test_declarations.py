"""Options and settings are declared once. The explicit public types must agree with that."""

import asyncio
import inspect
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import get_args

import pytest

from truetoken import LLM
from truetoken.config import ClusterConfig, EngineConfig, ServiceConfig
from truetoken.errors import InvalidRequestError
from truetoken.library.options import GenerationOptions
from truetoken.library.settings import read_settings
from truetoken.service import Options, Structured
from truetoken.service.options import DECLARED
from truetoken.types import LengthPenalty

# A value for each option whose type suggests none.
SAMPLES = {
    "length_penalty": LengthPenalty(start_index=1, decay_factor=2),
    "logit_bias": {5: 1},
    "structured": Structured(regex="a"),
    "bad_words": ["a"],
    "stop": ["a"],
    "cache_salt": "a",
    "skip_special_tokens": False,
    "repetition_penalty_scope": "output",
    "logprobs_mode": "processed_logprobs",
    "truncation_side": "right",
    "truncate_prompt_tokens": 1,
    "mean_gen_len": 63,
}
NOT_IN_THE_LIBRARY = {
    *("n", "logprobs", "structured"),  # under other names
    *("best_of", "echo", "prompt_logprobs", "prompt_logprobs_start"),
    *("repetition_penalty_scope", "length_penalty", "cache_salt", "auto_truncation"),
}


@pytest.fixture(scope="module")
def service(make_service):
    return make_service()


def prepared(service, **options):
    options = Options(**{"seed": 0, "truncate_prompt_tokens": 3, **options})
    call = asyncio.run(service.prepare(["one two three four"], options))
    return call.prompts, [replace(request, call_id="") for request in call.requests]


# These need another tokenizer or a default, and are in test_preparation.py.
@pytest.mark.parametrize(
    "name",
    sorted(DECLARED.keys() - {"add_special_tokens", "suffix", "auto_truncation"}),
)
def test_every_option_changes_the_prepared_call_and_refuses_nonsense(service, name):
    by_type = {int: 2, float: 0.5, bool: True}.get(get_args(DECLARED[name].type)[0], [5])
    assert prepared(service, **{name: SAMPLES.get(name, by_type)}) != prepared(service)
    with pytest.raises(InvalidRequestError) as caught:
        prepared(service, **{name: object()})
    assert caught.value.param == name


def test_the_library_offers_each_option_with_its_declared_type():
    offered = GenerationOptions.__annotations__
    for name in DECLARED.keys() - NOT_IN_THE_LIBRARY:
        declared = DECLARED[name].type
        for_each_prompt = Iterable[declared] if name in ("seed", "max_tokens") else declared
        assert offered[name] == declared | for_each_prompt, name


def test_the_librarys_arguments_are_settings_with_their_defaults():
    kinds = (EngineConfig, ServiceConfig, ClusterConfig)
    declared = {f.name: f.default for kind in kinds for f in fields(kind)}
    for name in (
        "override_generation_config",
        "default_chat_template_kwargs",
        "mm_processor_kwargs",
    ):
        declared[name] = None  # the setting's own is a new dict
    for name, parameter in inspect.signature(LLM).parameters.items():
        assert name == "progress" or parameter.default == declared[name], name


def test_settings_are_checked_by_their_types(tmp_path):
    given = {"model": tmp_path, "kv_cache_memory": "512MiB", "dtype": "auto", "threads": None}
    assert read_settings(given)[0] == EngineConfig(model=str(tmp_path), kv_cache_memory=2**29)
    wrong = {"kv_cache_memory": "a lot", "backend": "x", "threads": 0, "speculation": 1, "model": 3}
    for name, value in wrong.items():
        with pytest.raises(InvalidRequestError, match=f"^{name}"):
            read_settings({name: value})
