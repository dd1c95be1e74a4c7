"""`truetoken serve A B C`, and the flags that people bring from vLLM."""

import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.commands import parsed
from support.serving import CHAT, COMPLETIONS, start_server
from support.tiny_model import tiny_model

from truetoken.cli import commands
from truetoken.errors import LoadError

GREEDY = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def three():
    base, *others = (str(tiny_model(name, chats=name != "base")) for name in ("base", "b", "c"))
    flags = ("--served-model-name", "a", "b", "c", "--seed", "3", "-tp", "1", "--dtype", "half")
    with start_server(base, *others, *flags) as running:
        yield running
        assert "Traceback" not in running.log(), running.log()


@pytest.mark.slow
def test_a_request_goes_to_the_named_model_or_to_the_first_that_can_do_the_job(three):
    assert [model.id for model in three.client.models.list()] == ["a", "b", "c"]
    replies = [three.reply(COMPLETIONS, model=name, **GREEDY) for name in "abc"]
    assert [reply["model"] for reply in replies] == ["a", "b", "c"]
    assert len({str(reply["choices"]) for reply in replies}) == 3
    assert len({reply["system_fingerprint"] for reply in replies}) == 3
    assert three.reply(COMPLETIONS, **GREEDY)["choices"] == replies[0]["choices"]
    assert three.reply(CHAT, messages=HELLO, max_tokens=1)["model"] == "b"
    assert "--chat-template" in three.post(CHAT, model="a", messages=HELLO).text
    missing = three.post(COMPLETIONS, model="d", prompt="Hi")
    assert missing.status_code == 404
    assert "'a' or 'b' or 'c'" in missing.text


@pytest.mark.slow
def test_metrics_and_the_log_name_the_model(three):
    def generated():
        families = text_string_to_metric_families(three.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        gauges = [s.labels["model_name"] for s in samples if s.name == "vllm:num_requests_running"]
        assert gauges == ["a", "b", "c"]
        return [s.value for s in samples if s.name == "vllm:generation_tokens_total"]

    before = generated()
    response = three.post(COMPLETIONS, model="c", **GREEDY)
    assert [new - old for new, old in zip(generated(), before, strict=True)] == [0, 0, 8]
    three.wait_for_log(f"id={response.headers['x-request-id']} .* model=c\n")


@pytest.fixture
def read(caplog):
    """The configurations that `truetoken serve ARGUMENTS` would load."""

    def configs(*arguments):
        given = parsed("serve", *arguments)
        return [*zip(*given["chosen"].configs(given["engine"], given["service"]), strict=True)]

    caplog.set_level(logging.INFO, "truetoken")
    return configs


def test_what_describes_one_checkpoint_holds_for_the_first_alone(read):
    flags = "--revision v1 --chat-template {{1}} --served-model-name x --threads 3 --max-logprobs 7"
    engines, services = read("A", "B", *flags.split())
    assert [(e.model, e.revision, e.threads) for e in engines] == [("A", "v1", 3), ("B", None, 3)]
    assert [(s.served_model_names, s.chat_template, s.limits.max_logprobs) for s in services] == [
        (("x",), "{{1}}", 7),
        ((), None, 7),
    ]


def test_vllms_flags_take_effect(read, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 4}')
    flags = "--model A --seed 5 --kv-cache-memory-bytes 1G --max-model-len auto --dtype float"
    [engine], [service] = read(*flags.split(), "--generation-config", tmp_path)
    assert (engine.model, engine.kv_cache_memory, engine.max_model_len) == ("A", 2**30, None)
    assert (engine.dtype, service.seed, service.generation_config) == ("float32", 5, {"top_k": 4})
    [engine], [service] = read("--generation-config", "vllm", "--max_model_len=4k")
    assert (engine.max_model_len, service.generation_config) == (4000, {})


@pytest.mark.parametrize(
    "flag",
    [
        "--gpu-memory-utilization 0.9",
        "--tensor-parallel-size 1",
        "--enable-prefix-caching",
        "--enable-chunked-prefill",
        "--enable-auto-tool-choice",
        "--dtype half",
    ],
)
def test_a_flag_with_no_effect_says_why(read, caplog, flag):
    assert read("A", *flag.split()) == read("A")
    [line] = caplog.messages
    assert re.match(rf"{flag.split()[0]}.* changes nothing here: [\w-]", line)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("-tp 2", "--replicas 2"),
        ("--data-parallel-size 4", "--replicas 4"),
        ("--no-enable-prefix-caching", "cache_salt"),
        ("--generation-config nowhere", "cannot read nowhere"),
        ("--config nowhere", "cannot read nowhere"),
        ("A A", "named twice"),
        ("A B C --served-model-name x y", "one for each"),
    ],
)
def test_what_cannot_be_done_is_refused_with_advice(read, arguments, advice):
    with pytest.raises(LoadError, match=advice):
        read(*arguments.split())


def test_a_config_file_gives_flags_that_the_command_line_overrides(read, tmp_path):
    path = tmp_path / "flags.yaml"
    path.write_text(
        "model: A\nmax_model_len: 2048\nthreads: 2\nno-speculation: true\nrevision:\n"
        "served-model-name: [x, 7]\noverride-generation-config: {top_k: 3}\n"
        "trust-remote-code: false\nenable-prefix-caching: true\n"
    )
    [engine], [service] = read("--config", path, "--threads", "5")
    assert (engine.model, engine.max_model_len, engine.threads) == ("A", 2048, 5)
    assert (engine.speculation, engine.trust_remote_code) == (False, False)
    assert service.served_model_names == ("x", "7")
    assert service.override_generation_config == {"top_k": 3}
    assert read("B", "--config", path)[0][0].model == "B"
    for text, words in [("prot: 1", "no flag --prot"), ("- a", "must map"), ("a: [", "not YAML")]:
        path.write_text(text)
        with pytest.raises(LoadError, match=words):
            read("--config", path)


def test_h_is_help(capsys):
    with pytest.raises(SystemExit) as caught:
        commands.run(["serve", "-h"])
    assert (caught.value.code, "--api-key" in capsys.readouterr().out) == (0, True)
