"""Adapters on a real server."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.adapter_files import write_adapter
from support.commands import run_here
from support.serving import CHAT, COMPLETIONS, start_server
from support.tiny_model import start_tiny_server, tiny_model

from truetoken import LLM
from truetoken.errors import LoadError

pytestmark = pytest.mark.slow

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
GREEDY = {"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True, "max_tokens": 6}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]


@pytest.fixture(scope="module")
def served(paths):
    second = f'{{"name": "two", "path": "{paths[1]}", "base_model_name": "base"}}'
    flags = ["--served-model-name", "base", "--enable-lora", "--lora-modules", f"one={paths[0]}"]
    flags += [second, "--max-loras", "1", "--max-cpu-loras", "2", "--max-lora-rank", "8"]
    env = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with start_tiny_server(*flags, env=env) as running:
        yield running
        assert "Traceback" not in running.log()


def scores(server, model, **fields):
    reply = server.reply(COMPLETIONS, model=model, logprobs=0, **GREEDY | fields)
    assert reply["model"] == model
    return reply["system_fingerprint"], reply["choices"][0]["logprobs"]["token_logprobs"]


def test_the_model_chooses_the_adapter(served, paths):
    listed = [(model.id, model.root, model.parent) for model in served.client.models.list()]
    expected = [("one", paths[0], "base"), ("two", paths[1], "base")]
    assert listed == [("base", str(tiny_model()), None), *expected]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda name: scores(served, name), ("base", "one", "two")))
    with LLM(tiny_model(), threads=1) as base:
        for llm, found in zip([base, *map(base.with_adapter, paths)], together, strict=True):
            reply = llm.generate(**GREEDY)
            assert found == (llm.fingerprint, [token.logprob for token in reply.tokens])
    assert len({fingerprint for fingerprint, _ in together}) == 3
    chat = served.reply(
        CHAT, model="two", messages=[{"role": "user", "content": "a"}], max_tokens=1
    )
    assert (chat["model"], chat["system_fingerprint"]) == ("two", together[2][0])
    assert served.reply(COMPLETIONS, **GREEDY)["model"] == "base"


def test_load_replace_and_unload(served, paths, tmp_path):
    def post(route, **body):
        response = served.post(route, lora_name="new", **body)
        return response.status_code, response.text

    success = "Success: LoRA adapter 'new' {} successfully."
    assert post(LOAD, lora_path=write_adapter(tmp_path, 3)) == (200, success.format("added"))
    first = scores(served, "new")
    assert post(LOAD, lora_path=paths[0])[0] == 400
    assert post(LOAD, lora_path=str(tiny_model()), load_inplace=True)[0] == 400
    assert scores(served, "new") == first
    assert post(LOAD, lora_path=write_adapter(tmp_path, 1), load_inplace=True)[0] == 200
    assert scores(served, "new") == scores(served, "one") != first
    assert post(UNLOAD) == (200, success.format("removed"))
    assert served.post(COMPLETIONS, model="new", **GREEDY).status_code == 404
    assert post(UNLOAD)[0] == 404
    assert scores(served, "one") != scores(served, "base")


def test_a_reply_outlives_its_adapter(served, tmp_path):
    served.post(LOAD, lora_name="brief", lora_path=write_adapter(tmp_path, 4)).raise_for_status()
    _, expected = scores(served, "brief", max_tokens=30)
    options = {"temperature": 0, "max_tokens": 30, "extra_body": {"ignore_eos": True}}
    stream = served.client.completions.create(
        model="brief", prompt=GREEDY["prompt"], logprobs=0, stream=True, **options
    )
    served.post(UNLOAD, lora_name="brief").raise_for_status()
    assert [x for chunk in stream for x in chunk.choices[0].logprobs.token_logprobs] == expected


def test_bad_requests_to_load(served, paths, tmp_path):
    for route, body, message in [
        (LOAD, {"lora_name": "x"}, "lora_path is required"),
        (LOAD, {"lora_name": "", "lora_path": paths[0]}, "lora_name must be"),
        (LOAD, {"lora_name": "x", "lora_path": "/a\0"}, "lora_path must be"),
        (LOAD, {"lora_name": "x", "lora_path": str(tmp_path / "absent")}, "neither a folder"),
        (LOAD, {"lora_name": "x", "lora_path": write_adapter(tmp_path, rank=9)}, "--max-lora-rank"),
        (LOAD, {"lora_name": "x", "lora_path": paths[0], "base_model_name": "one"}, "an adapter"),
        (LOAD, {"lora_name": "base", "lora_path": paths[0], "load_inplace": True}, "a base model"),
        (UNLOAD, {"lora_name": "base"}, "a base model"),
    ]:
        response = served.post(route, **body)
        assert response.status_code == 400
        assert message in response.json()["error"]["message"]


def test_loading_is_off_by_default_and_an_adapter_can_be_the_model(served, paths):
    with start_server(paths[0], "--enable-lora") as own:
        assert own.post(LOAD, lora_name="x", lora_path=paths[1]).status_code == 404
        assert scores(own, paths[0])[1] == scores(served, "one")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora-modules", "a"], "neither NAME=PATH nor"),
        (["--lora-modules", '{"name": "a", "path": 3}'], "neither NAME=PATH nor"),
        (["--lora-modules", "a=b", "--lora-modules", "a=c"], "'a' twice"),
        (["--allow-runtime-lora-updating", "--enable-lora", "--replicas", "2"], "--replicas"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(LoadError, match=message):
        run_here("serve", tiny_model(), "--port", "0", *flags)
