"""Faults in a request and in the engine, and the two ways to stop."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.serving import COMPLETIONS, wait_until
from support.tiny_model import start_tiny_server

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}
USUAL = {"prompt": "Once upon a", "max_tokens": 2, "temperature": 0, "logprobs": 1}
SECRET = "my confidential plan"


def last_events(lines):
    *_, last, done = filter(None, lines)
    assert done == "data: [DONE]"
    return json.loads(last.removeprefix("data: "))


def test_a_fault_fails_its_own_request_and_one_of_the_engine_ends_the_process():
    with start_tiny_server() as server, ThreadPoolExecutor() as pool:
        usual = server.reply(COMPLETIONS, **USUAL)["choices"]
        waiter = pool.submit(server.post, COMPLETIONS, **ENDLESS)
        with server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as stream:
            for fault in ("fault in a route", "fault in a sequence"):
                response = server.post(COMPLETIONS, prompt=SECRET, stop=[fault])
                assert response.status_code == 500
                assert SECRET not in response.text
                server.wait_for_log(f" 500 id={response.headers['x-request-id']}")
                assert server.reply(COMPLETIONS, **USUAL)["choices"] == usual
            wait_until(lambda: server.metrics()["vllm:num_requests_running"] == 2)

            fatal = server.post(COMPLETIONS, prompt=SECRET, stop=["fault in the engine"])
            assert server.http.get("/health").status_code == 503
            assert server.post(COMPLETIONS, **USUAL).status_code == 503
            assert 'finished_reason="error"' in server.http.get("/metrics").text
            assert (fatal.status_code, waiter.result().status_code) == (503, 503)
            assert last_events(stream.iter_lines())["error"]["type"] == "server_error"
        assert server.process.wait(30) == 1
        assert server.log().count("\nKeyError") == 3
        assert "confidential" not in server.log()
        assert server.log().splitlines()[-1].startswith("error: the engine has died")


def refuses_connections(server):
    try:
        httpx.get(f"{server.url}/health", trust_env=False)
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)


def test_sigterm_lets_a_running_request_finish_and_takes_no_new_one():
    with start_tiny_server("--shutdown-timeout", "600", "--no-request-log") as server:
        body = ENDLESS | {"stream": True, "max_tokens": 100}
        with server.http.stream("POST", COMPLETIONS, json=body) as stream:
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: refuses_connections(server))
            assert last_events(stream.iter_lines())["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(30) == 0
        assert COMPLETIONS not in server.log()


def test_sigterm_ends_what_outlives_the_deadline_over_http_and_grpc():
    grpc = pytest.importorskip("grpc")
    from google.protobuf.message_factory import GetMessageClass

    from truetoken.api.caikit.descriptors import NLP_SERVICE, load_pool

    name = "ServerStreamingTextGenerationTaskPredict"
    method = load_pool().FindServiceByName(NLP_SERVICE).FindMethodByName(name)
    message = GetMessageClass(method.input_type)(text="A", min_new_tokens=8000, max_new_tokens=8000)
    with (
        start_tiny_server("--shutdown-timeout", "1", "--grpc-port", "0") as server,
        grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
        server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as stream,
    ):
        replies = channel.unary_stream(f"/{NLP_SERVICE}/{name}")(
            message.SerializeToString(), metadata=[("mm-model-id", server.model)]
        )
        next(replies)
        server.process.send_signal(signal.SIGTERM)
        assert "shut down" in last_events(stream.iter_lines())["error"]["message"]
        with pytest.raises(grpc.RpcError) as caught:
            list(replies)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert "shut down" in caught.value.details()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log()


def raw_post(**body):
    content = json.dumps(body)
    return (
        f"POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
    )


def test_a_client_that_leaves_ends_its_route_and_no_thread_or_route_outlasts_a_signal(connect):
    with start_tiny_server("--shutdown-timeout", "600") as server:
        client = connect(server, raw_post(prompt="a", stop="wait in a route"))
        server.wait_for_log("The route waits")
        client.close()
        server.wait_for_log(f"POST {COMPLETIONS} 499")
        connect(server, raw_post(prompt="a", stop="hold the loop"))
        server.wait_for_log("The loop is held")
        server.process.send_signal(signal.SIGTERM)
        server.process.send_signal(signal.SIGINT)  # it brings the deadline forward
        assert server.process.wait(60) == 0
        assert "did not stop in time" in server.log()
        assert "Traceback" not in server.log()
