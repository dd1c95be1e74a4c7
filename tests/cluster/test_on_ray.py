"""`truetoken serve --replicas 2`, with real Ray processes."""

import ipaddress
import json
import re
import socket
import subprocess
import sys

import psutil
import pytest
from support.adapter_files import write_adapter
from support.callers_apart import KEYS, cached_tokens, check_every_route
from support.commands import run
from support.serving import COMMAND, COMPLETIONS, MODEL, start_server, wait_until
from support.tiny_model import tiny_model

from truetoken import LLM

pytestmark = pytest.mark.slow

BODY = {
    "prompt": "A list of the rivers of Europe:",
    "max_tokens": 32,
    "ignore_eos": True,
    "seed": 7,
    "frequency_penalty": 0.5,
    "echo": True,
    "logprobs": 2,
    "stop": ["the end of all things"],
}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def replicated(tmp_path_factory):
    adapter = {"name": "tuned", "path": write_adapter(tmp_path_factory.mktemp("adapter"))}
    lora = "--lora-modules", json.dumps(adapter | {"base_model_name": str(tiny_model())})
    with start_server(MODEL, str(tiny_model()), "--replicas", "2", *lora) as running:
        yield running
        processes = psutil.Process(running.process.pid).children(recursive=True)
        assert "Traceback" not in running.log(), running.log()
    assert not list(filter(is_alive, processes))


def replica_pids(server):
    return [int(pid) for pid in re.findall(r"Replica \d: Process (\d+)", server.log())]


def summed(choices):
    arrays = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    return (
        "".join(choice["text"] for choice in choices),
        [[x for choice in choices for x in (choice["logprobs"] or {}).get(a, [])] for a in arrays],
        choices[-1]["finish_reason"],
    )


def test_ray_keeps_to_loopback_and_runs_no_web_server(replicated):
    server = psutil.Process(replicated.process.pid)
    processes = [server, *server.children(recursive=True)]
    for process in filter(is_alive, processes):
        assert not re.search(r"dashboard\.py|ProxyActor", " ".join(process.cmdline()))
    pids = {process.pid for process in processes}
    connections = [each for each in psutil.net_connections() if each.pid in pids]
    assert len(connections) > 10
    for connection in connections:
        if connection.status == psutil.CONN_LISTEN:
            assert ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback


def test_the_replicas_share_the_memory(replicated):
    first, second, *_ = re.findall(r"up to (\d+) MiB", replicated.log().replace(",", ""))
    assert int(first) + int(second) <= (psutil.virtual_memory().total >> 20) / 4


def test_a_grammar_is_enforced_or_refused_by_the_ingress(replicated):
    asked = {"prompt": "The answer is", "max_tokens": 8}
    assert replicated.post(COMPLETIONS, **asked, guided_regex="(").status_code == 400
    reply = replicated.reply(COMPLETIONS, **asked, guided_choice=["red", "blue"])
    assert reply["choices"][0]["text"] in ("red", "blue")


def test_every_replica_holds_each_model(replicated):
    first, second, _ = (model.id for model in replicated.client.models.list())
    assert (first, second) == (MODEL, str(tiny_model()))
    reply = replicated.reply(COMPLETIONS, model=second, prompt=["four", "three"], max_tokens=1)
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == (second, 9)  # a token is a byte
    assert len(set(replica_pids(replicated))) == 2


def test_the_other_protocols_give_a_single_servers_replies(replicated, server):
    messages = [{"role": "user", "content": "Name a river."}]

    def answers(one):
        first = one.reply("/v1/responses", input=messages, max_output_tokens=3, temperature=0)
        following = {"previous_response_id": first["id"], "max_output_tokens": 3, "temperature": 0}
        second = one.reply("/v1/responses", input="Another.", **following)
        message = one.reply("/v1/messages", messages=messages, max_tokens=3, temperature=0)
        decided = one.reply("/v1/systemone", state="a", questions={"q": {"type": "noul"}})
        texts = [reply["output"][0]["content"] for reply in (first, second)]
        return texts, message["content"], decided["answers"]

    assert answers(replicated) == answers(server)


def test_every_replica_holds_each_adapter(replicated):
    *_, listed = replicated.client.models.list()
    prompts = list("abcdefgh")
    reply = replicated.reply(COMPLETIONS, model="tuned", prompt=prompts, temperature=0, logprobs=0)
    with LLM(listed.root, threads=1) as llm:
        expected = llm.generate(prompts, temperature=0, max_tokens=16)
    for choice, own in zip(reply["choices"], expected, strict=True):
        assert choice["logprobs"]["token_logprobs"] == [token.logprob for token in own.tokens]


def test_a_replica_killed_in_mid_stream_changes_no_bit(replicated, server):
    # Unrelated prompts go to different replicas, so whichever is killed has one of them.
    body = BODY | {"prompt": [BODY["prompt"], "Why is the sky blue? Because"]}
    expected = server.reply(COMPLETIONS, **body)
    victim, choices = replica_pids(replicated)[0], ([], [])
    with replicated.http.stream("POST", COMPLETIONS, json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                assert chunk["system_fingerprint"] == expected["system_fingerprint"]
                for choice in chunk["choices"]:
                    choices[choice["index"]].append(choice)
            if victim and all(choices):
                assert not any(parts[-1]["finish_reason"] for parts in choices)
                psutil.Process(victim).kill()
                victim = None
    assert [summed(parts) for parts in choices] == [summed([c]) for c in expected["choices"]]
    assert "is lost: its process has ended" in replicated.log()

    wait_until(lambda: replicated.log().count(" is up") == 2 * 3, 120)
    assert replicated.reply(COMPLETIONS, **body)["choices"] == expected["choices"]


def refusal(*flags, command=COMMAND):
    arguments = [*command, "serve", str(tiny_model()), "--port", "0", *flags]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    [line] = [line for line in result.stderr.splitlines() if " INFO " not in line]
    return line


def test_a_replica_that_cannot_load_is_one_line():
    line = refusal("--replicas", "1", "--max-model-len", "9000")
    assert line == "error: --max-model-len is 9000, but the model's limit is 8192"


def test_an_address_where_nobody_listens_is_one_line():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert f"cannot reach a Ray cluster at {address}" in refusal("--ray-address", address)
        assert "HOST:PORT" in refusal("--ray-address", f"ray://{address}")


def test_the_missing_extra_is_one_line():
    program = "import sys; sys.modules['ray'] = None; from truetoken.cli import main; main()"
    line = refusal("--replicas", "2", command=(sys.executable, "-c", program))
    assert 'pip install ".[ray]"' in line


def test_replicas_keep_keys_apart_and_share_a_cache_folder(tmp_path):
    flags = "--kv-cache-dir", str(tmp_path), "--api-key", *KEYS
    last = "POST /v1/completions", {"prompt": [7] * 2000, "max_tokens": 1}, KEYS[0]
    with start_server(tiny_model(), "--replicas", "2", *flags) as server:
        check_every_route(server)
        assert cached_tokens(server, *last) == 0
    with start_server(tiny_model(), *flags) as server:
        assert cached_tokens(server, *last) == 2000


@pytest.mark.parametrize("command", ["score", "run-batch"])
def test_a_job_on_replicas_writes_one_process_s_rows(command, tmp_path):
    source, texts = tmp_path / "in.jsonl", [f"{count} " * (1 + count % 30) for count in range(900)]
    bodies = ({"prompt": text, "max_tokens": 3} for text in texts)
    rows = ({"text": x["prompt"], "custom_id": "a", "url": COMPLETIONS, "body": x} for x in bodies)
    source.write_text("\n".join(map(json.dumps, rows)))
    flags = (source, "--by", "word") if command == "score" else ("-i", source)
    alone, spread = (
        run(tiny_model(), command, *flags, "-o", "-", *more).stdout
        for more in ((), ("--replicas", 2))
    )
    incidental = re.compile(r'"id": "cmpl[^"]+"|"(created|cached_tokens)": \d+')
    assert incidental.sub("", spread) == incidental.sub("", alone)
    assert alone.count("\n") >= len(texts)


def test_what_ray_says_of_a_dead_node_stays_out_of_standard_output():
    program = """if True:
        import logging, sys, threading
        from truetoken.cluster.runtime import local_ray

        logged, logger = threading.Event(), logging.getLogger("truetoken.cluster.runtime")
        logger.setLevel(logging.INFO)
        logger.addFilter(lambda record: "A node died" in record.getMessage() and logged.set())
        with local_ray(1, use_gpus=False):
            from ray._private import utils, worker

            for _ in range(30):  # Ray subscribes in the background
                utils.push_error_to_driver(worker.global_worker, "node_removed", "A node died")
                if logged.wait(1):
                    break
        sys.exit(not logged.is_set())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.stdout, done.returncode) == (b"", 0)
