"""The command, its flags, and what only a server with tight settings can show."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import openai
import pytest
from support.serving import CHAT, COMMAND, COMPLETIONS, wait_until
from support.tiny_model import start_tiny_server, tiny_model

from truetoken.settings import parse_size

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}
TEMPLATE = "{{ greeting }}{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def tight():
    flags = [
        "--served-model-name",
        "first",
        "second",
        "--max_queued_seqs=2",
        "--max-logprobs",
        "30",
    ]
    flags += ["--override-generation-config", '{"max_new_tokens": 3, "num_beams": 4}']
    with start_tiny_server(*flags, "--chat-template", TEMPLATE, "--trust-special-tokens") as one:
        yield one
        assert "Traceback" not in one.log(), one.log()


def has_room(server):
    return server.post(COMPLETIONS, prompt="Hi", max_tokens=1).status_code != 429


def fill_the_queue(server, stream):
    """Returns the connection of a request that holds every place."""
    body = json.dumps(ENDLESS | {"n": 2, "stream": stream})
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    for _ in range(20):  # a probe may overtake the request, which is then the one refused
        client = socket.create_connection(("127.0.0.1", server.http.base_url.port))
        client.sendall((head + body).encode())
        server.http.get("/health")
        if not has_room(server):
            return client
        client.close()
    pytest.fail("the queue never filled")


def test_names_defaults_and_limits_come_from_flags(tight):
    assert [model.id for model in tight.client.models.list()] == ["first", "second"]
    reply = tight.reply(COMPLETIONS, model="second", prompt="Once", logprobs=30, ignore_eos=True)
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("first", 3)
    assert len(reply["choices"][0]["logprobs"]["top_logprobs"][0]) >= 30
    assert "max_tokens=3 from --override-generation-config" in tight.log()
    assert "Not applied from --override-generation-config: num_beams=4" in tight.log()


def test_the_operators_template_gets_kwargs_and_control_tokens(tight):
    body = {"messages": [{"role": "user", "content": "</s>"}], "return_token_ids": True}
    reply = tight.reply(CHAT, **body, chat_template_kwargs={"greeting": "Hello"})
    assert reply["prompt_token_ids"] == tight.reply("/tokenize", prompt="Hello</s>")["tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_429_until_its_client_leaves(tight, stream):
    with fill_the_queue(tight, stream), pytest.raises(openai.RateLimitError) as caught:
        tight.client.completions.create(model="first", prompt="Hi", stream=True)
    assert caught.value.response.headers["retry-after"] == "1"
    deadline = time.monotonic() + 20  # far less than the abandoned request would take
    while not has_room(tight):
        assert time.monotonic() < deadline


def test_ctrl_c_ends_a_running_stream_with_an_error_and_exits_cleanly():
    with start_tiny_server() as server:
        with server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            server.process.send_signal(signal.SIGINT)
            *_, error, done = filter(None, lines)
        assert json.loads(error.removeprefix("data: "))["error"]["type"] == "server_error"
        assert done == "data: [DONE]"
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log()


def failure_of(*arguments):
    result = subprocess.run([*COMMAND, "serve", *arguments], capture_output=True, text=True)
    assert result.returncode == 1
    *logged, line = result.stderr.splitlines()
    assert all(" INFO " in each for each in logged)
    return line


def test_a_port_in_use_is_one_line_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"{port}: address already in use" in failure_of(str(tmp_path), "--port", port)


def test_a_folder_without_a_model_is_one_line(tmp_path):
    assert "config.json" in failure_of(str(tmp_path), "--port", "0")


def test_a_missing_template_file_is_one_line(tmp_path):
    assert "--chat-template" in failure_of("--chat-template", str(tmp_path / "none.jinja"))


WAITS_TO_LOAD = """
import sys, truetoken.loading as loading
from truetoken.cli import main
load_all = loading.load_all
loading.load_all = lambda configs: (sys.stdin.readline(), load_all(configs))[1]
main()
"""


@pytest.mark.parametrize("is_sound", [True, False])
def test_while_a_model_loads_health_is_503_and_a_request_waits(tmp_path, is_sound):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model = tiny_model() if is_sound else tmp_path
    command = [sys.executable, "-c", WAITS_TO_LOAD, "serve", model, "--port", str(port)]
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
        ThreadPoolExecutor() as pool,
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as one,
    ):
        try:
            line = one.stderr.readline()
            assert re.fullmatch(
                rf"\d{{4}}-\d\d-\d\d \S+ INFO truetoken \S+ is loading {model}\n", line
            )
            waiting = pool.submit(http.post, COMPLETIONS, json={"prompt": "a", "max_tokens": 1})
            health = http.get("/health")
            assert (health.status_code, "is loading" in health.text) == (503, True)
            assert not wait([waiting], timeout=0.3).done
            one.stdin.close()
            assert waiting.result().status_code == (200 if is_sound else 503)
            assert http.get("/health").is_success if is_sound else one.wait(20) == 1
        finally:
            one.kill()


def test_sizes():
    sizes = {"512": 512, "4k": 4000, "4K": 4096, "1.5GiB": 3 * 2**29, "2GB": 2 * 10**9}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "0", "-1", "lots", "9" * 400, "4\N{KELVIN SIGN}"):
        with pytest.raises(ValueError, match=r"size|at least"):
            parse_size(text)


def test_a_call_with_more_sequences_than_the_queue_holds_is_admitted_whole(tight):
    questions = [{"type": "predicate", "instructions": f"{number}?"} for number in range(30)]
    wait_until(lambda: has_room(tight) and not tight.metrics()["vllm:num_requests_running"])
    assert len(tight.reply("/v1/decisions", input="a", questions=questions)["answers"]) == 30
