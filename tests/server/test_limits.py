"""Clients that send too much, too slowly or not at all, on a server with small limits."""

import json
import select
from contextlib import suppress

import psutil
import pytest
from support.serving import COMPLETIONS, wait_until
from support.tiny_model import start_tiny_server

MAX_BODY = 2**20
MAX_CONNECTIONS = 12
ENDLESS = json.dumps({"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True})


@pytest.fixture(scope="module")
def strict():
    flags = (
        f"--max-body-size 1MiB --client-timeout 1 --max-connections {MAX_CONNECTIONS} "
        "--max-prompts 3 --max-choices 4 --max-request-seqs 6 --max-reply-entries 20k"
    )
    with start_tiny_server(*flags.split(), "--max-prompt-chars", "900k") as one:
        yield one
        assert "Traceback" not in one.log(), one.log()


def post(body, length=None, route=COMPLETIONS):
    return f"POST {route} HTTP/1.1\r\nContent-Length: {length or len(body)}\r\n\r\n{body}".encode()


def status(client):
    return int(client.recv(4096).split()[1])


def read_to_the_end(client):
    received = bytearray()
    with suppress(ConnectionResetError):
        while data := client.recv(1 << 16):
            received += data
    return received


def wait_until_idle(server):
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    wait_until(lambda: not any(map(server.metrics().get, gauges)))


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"prompt": ["a"] * 4}, "3"),
        ({"prompt": "a", "n": 5}, "4"),
        ({"prompt": ["a"] * 2, "n": 4}, "6"),
        ({"prompt": "a" * 900_001, "truncate_prompt_tokens": 4}, "900"),
        ({"prompt": "a", "max_tokens": 8000, "n": 3, "ignore_eos": True}, "20"),
    ],
)
def test_each_limit_follows_its_flag(strict, body, limit):
    response = strict.post(COMPLETIONS, **body)
    assert response.status_code == 400
    assert limit in response.json()["error"]["message"]


def test_a_large_body_is_413_whether_declared_or_not(strict, connect):
    assert status(connect(strict, post("", MAX_BODY + 1))) == 413
    assert strict.http.post(COMPLETIONS, content=iter([b" " * MAX_BODY, b" "])).status_code == 413
    full = b'{"prompt": "a"}'.ljust(MAX_BODY)
    assert strict.http.post("/tokenize", content=full).status_code == 200


def test_silent_and_half_sent_requests_are_dropped(strict, connect):
    silent, half_head = connect(strict), connect(strict, b"GET /health HTTP/1.1\r\nA: ")
    half_body = connect(strict, post("{", 100))
    assert read_to_the_end(half_body).startswith(b"HTTP/1.1 408")
    assert read_to_the_end(silent) == read_to_the_end(half_head) == b""


def test_a_trickle_does_not_keep_an_upload_alive(strict, connect):
    client = connect(strict, post("{", 1000))
    for _ in range(300):
        if select.select([client], [], [], 0.1)[0]:
            break
        client.sendall(b" ")
    assert status(client) == 408


@pytest.mark.parametrize("end", [b"", b"\r\n\r\n"])
def test_huge_headers_are_refused(strict, connect, end):
    assert status(connect(strict, b"GET /health HTTP/1.1\r\nA: " + b"a" * 66_000 + end)) == 400


H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
SMALL = '{"prompt": "abc"}'


@pytest.mark.parametrize("offer", [H2C, "Connection: upgrade\r\nUpgrade: websocket\r\n"])
@pytest.mark.parametrize(
    "rest",
    [
        f"Content-Length: {len(SMALL)}\r\n\r\n{SMALL}",
        f"Transfer-Encoding: chunked\r\n\r\n{len(SMALL):x}\r\n{SMALL}\r\n0\r\n\r\n",
    ],
)
def test_an_offer_to_upgrade_is_ignored(strict, connect, offer, rest):
    start = f"POST /tokenize HTTP/1.1\r\n{offer}"
    last = f"{start}Connection: close\r\n{rest}"
    assert (
        read_to_the_end(connect(strict, f"{start}{rest}{last}".encode())).count(b'"count":3') == 2
    )

    head, blank, body = last.partition("\r\n\r\n")
    client = connect(strict, f"{head}\r\nExpect: 100-continue{blank}".encode())
    assert status(client) == 100
    client.sendall(body.encode())
    assert b'"count":3' in read_to_the_end(client)


def test_connect_is_refused(strict, connect):
    assert status(connect(strict, b"CONNECT /health HTTP/1.1\r\n\r\n")) == 400


@pytest.mark.parametrize(
    ("path", "code", "words"),
    [
        ("/v1/v1/chat/completions", 404, "Did you mean /v1/chat/completions?"),
        ("/v1/audio/speech", 404, "There is no route POST /v1/audio/speech. /docs"),
        ("/version", 405, "POST /version. This path takes GET"),
    ],
)
def test_an_unknown_route_is_named(strict, path, code, words):
    response = strict.post(path)
    assert response.status_code == code
    assert words in response.json()["error"]["message"]


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(strict, connect):
    holders = [connect(strict, post(ENDLESS.ljust(MAX_BODY))) for _ in range(8)]
    assert [status(holder) for holder in holders] == [200] * 8
    large = b'{"prompt": "a"}'.ljust(MAX_BODY // 2)
    refusal = strict.http.post("/tokenize", content=large)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert strict.post("/tokenize", prompt="a").status_code == 200
    for holder in holders:
        holder.close()
    wait_until(lambda: strict.http.post("/tokenize", content=large).status_code == 200)
    wait_until_idle(strict)


def test_idle_connections_make_room_and_busy_ones_do_not(strict, connect):
    for _ in range(2 * MAX_CONNECTIONS):
        assert status(connect(strict, b"GET /health HTTP/1.1\r\n\r\n")) == 200
    busy = []
    for _ in range(MAX_CONNECTIONS):
        busy.append(connect(strict, post(ENDLESS)))
        assert status(busy[-1]) == 200
    assert status(connect(strict)) == 429
    for client in busy:
        client.close()
    strict.wait_for_log(r"(?s)(finish=abort.*?){12}")
    wait_until_idle(strict)


def test_a_client_that_leaves_cancels_all_that_it_pipelined(strict, connect):
    client = connect(strict, post(ENDLESS) * 2)
    assert status(client) == 200
    client.close()
    wait_until_idle(strict)


def test_a_reply_that_nobody_reads_is_dropped(strict, connect):
    """It is megabytes long, and so outgrows the sockets' buffers."""
    body = json.dumps({"prompt": "1" * 800_000, "return_token_strs": True})
    client = connect(strict, post(body, route="/tokenize"), receive_buffer=2048)
    assert status(client) == 200
    process, port = psutil.Process(strict.process.pid), client.getsockname()[1]
    wait_until(lambda: all(c.raddr[1:] != (port,) for c in process.net_connections()))
