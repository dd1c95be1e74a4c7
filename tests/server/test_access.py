"""Keys, foreign sites, CORS, a root path and TLS."""

import asyncio
import os
import re
import ssl
import subprocess

import grpc
import httpx
import openai
import pytest
from google.protobuf.message_factory import GetMessageClass
from starlette.responses import Response
from support.commands import server_config
from support.serving import COMPLETIONS
from support.tiny_model import start_tiny_server

from truetoken.api.caikit.descriptors import NLP_SERVICE, load_pool
from truetoken.api.common.errors import ErrorReplies
from truetoken.errors import LoadError, TruetokenError
from truetoken.server.access import ApiKeys, RequireKey
from truetoken.server.config import ServerConfig
from truetoken.server.foreign_sites import RefuseForeignSites
from truetoken.service.callers import CALLER

KEYS = ("first-secret", "-second_secret")
KEY = {"Authorization": f"Bearer {KEYS[0]}"}
FRIEND = "https://app.example.com"
OPEN = {"/health", "/ping", "/version", "/docs", "/openapi.json", "/"}
SMALL = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def guarded():
    flags = [
        *(f"--api-key={key}" for key in KEYS),
        "--allowed-hosts",
        "llm.example.com",
        "--root-path",
        "/api",
    ]
    with start_tiny_server(
        *flags, "--grpc-port", "0", "--allowed-origins", f'["{FRIEND}/"]'
    ) as one:
        yield one
        assert "Traceback" not in one.log(), one.log()
        assert "secret" not in one.log()


def test_every_route_but_the_open_ones_needs_the_key(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    closed = [(m, p) for p in paths for m in paths[p] if p not in OPEN and "/playground/" not in p]
    assert {("post", COMPLETIONS), ("post", "/tokenize"), ("get", "/v1/models")} <= set(closed)
    for method, path in closed:
        assert paths[path][method]["security"]
    for method, path in [*closed, ("get", "/nowhere"), ("post", "/"), ("get", "/health/x")]:
        for prefix in ("", "/api"):
            response = guarded.http.request(method, prefix + path)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert {guarded.http.get(path).status_code for path in OPEN} == {200}


def test_each_key_works_and_nothing_near_one_does(guarded):
    for key in KEYS:
        assert guarded.client.with_options(api_key=key).models.list().data
    with pytest.raises(openai.AuthenticationError) as caught:
        guarded.client.models.list()
    assert caught.value.code == "invalid_api_key"
    statuses = {
        f"bearer  {KEYS[0]}".encode(): 200,
        f"Bearer {KEYS[0][:-1]}".encode(): 401,
        f"Bearer {KEYS[0]}x".encode(): 401,
        f"Basic {KEYS[0]}".encode(): 401,
        KEYS[0].encode(): 401,
        b"Bearer": 401,
        b"Bearer \xff\xfe": 401,
    }
    for value, status in statuses.items():
        response = guarded.http.get("/v1/models", headers={"Authorization": value})
        assert response.status_code == status, value


def test_a_route_learns_which_key_called_from_either_header():
    async def route(scope, receive, send):
        await Response(CALLER.get().name)(scope, receive, send)

    async def answers(*all_headers):
        app = RequireKey(route, ApiKeys(ServerConfig(api_keys=KEYS)), ErrorReplies([]))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            replies = [await http.get("http://localhost/v1/x", headers=h) for h in all_headers]
        return [reply.text if reply.is_success else reply.status_code for reply in replies]

    second = {"x-api-key": KEYS[1]}
    sent = (KEY, {"x-api-key": KEYS[0]}, second, second | {"Authorization": "Bearer unset"})
    assert asyncio.run(answers(*sent)) == ["key-1", "key-1", "key-2", "key-2"]
    assert asyncio.run(answers({"x-api-key": "wrong"}, {"x-api-key": ""}, {})) == [401] * 3


def test_the_key_is_checked_before_the_body_is_sent(guarded, connect):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: 999\r\nExpect: 100-continue\r\n\r\n"
    assert connect(guarded, head.encode()).recv(4096).startswith(b"HTTP/1.1 401")


@pytest.mark.parametrize("path", ["/playground/../v1/models", "/playground/%2e%2e/v1/models"])
def test_an_open_prefix_leads_to_no_other_route(guarded, connect, path):
    reply = connect(guarded, f"GET {path} HTTP/1.1\r\n\r\n".encode()).recv(4096)
    assert reply.startswith(b"HTTP/1.1 404")


def test_a_refusal_is_in_the_protocol_of_its_path(guarded):
    assert "details" in guarded.http.post("/api/v1/task/text-generation").json()
    assert "error" in guarded.http.post(COMPLETIONS).json()


def test_a_root_path_may_be_cut_off_by_the_proxy_or_not(guarded):
    for prefix in ("", "/api"):
        assert guarded.http.post(prefix + COMPLETIONS, json=SMALL, headers=KEY).status_code == 200
        assert 'href="openapi.json"' in guarded.http.get(f"{prefix}/docs").text
        own = guarded.http.post(f"{prefix}/api/v1/task/tokenization", headers=KEY)
        assert own.status_code != 404
    assert guarded.http.get("/openapi.json").json()["servers"] == [{"url": "/api"}]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Origin": FRIEND}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_by_default_only_loopbacks_own_pages_may_call(server, headers, status):
    response = server.http.post("/tokenize", json={"prompt": "a"}, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_a_proxys_name_is_allowed_as_host_and_as_origin(guarded):
    def status(**headers):
        return guarded.http.get("/v1/models", headers=KEY | headers).status_code

    assert status(Host="LLM.example.com:443") == 200
    assert status(Origin="https://llm.example.com") == 200
    assert status(Host="example.com") == status(Origin="https://example.com") == 403


def status_off_loopback(flags, path="/v1/models", **headers):
    app = RefuseForeignSites(Response(), server_config(*flags), ErrorReplies([]), on_loopback=False)

    async def status():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return (await http.get(f"http://10.0.0.5:8000{path}", headers=headers)).status_code

    return asyncio.run(status())


@pytest.mark.parametrize("flags", [(), ("--api-key", "k"), ("--allowed-hosts", "*")])
def test_off_loopback_a_foreign_origin_is_refused_too(flags):
    assert status_off_loopback(flags, Origin="https://page.example") == 403
    assert status_off_loopback(flags, Origin="null") == 403
    assert status_off_loopback(flags, Origin="http://10.0.0.5:8000") == 200
    assert status_off_loopback((*flags, "--allowed-origins", FRIEND), Origin=FRIEND) == 200


def test_off_loopback_only_a_key_or_the_operator_lets_a_public_name_in():
    local = ("10.0.0.5", "[fd00::1]:80", "llm:8000", "pc.local", "host.docker.internal", "a.b.svc")
    assert {status_off_loopback((), Host=name) for name in local} == {200}
    for name in ("page.example.com", "10.0.0.5.nip.io", "local.example.com", "example.com."):
        assert status_off_loopback((), Host=name) == 403
        assert status_off_loopback((), "/health", Host=name) == 200
        assert status_off_loopback(("--api-key", "k"), Host=name) == 200
        assert status_off_loopback(("--allowed-hosts", name), Host=name) == 200
        assert status_off_loopback(("--api-key", "k", "--allowed-hosts", "a.org"), Host=name) == 403


def test_metrics_need_a_key_unless_the_operator_opens_them(guarded):
    assert guarded.http.get("/metrics").status_code == 401
    assert guarded.http.get("/metrics", headers=KEY).status_code == 200
    assert ApiKeys(server_config("--api-key", "k", "--public-metrics")).is_open("GET", "/metrics")


def test_the_page_of_routes_loads_nothing(guarded):
    page = guarded.http.get("/docs")
    assert page.headers["content-security-policy"].startswith("default-src 'none'; style-src 'sha")
    assert not re.search(r"<script|<link|src=|//", page.text)
    assert "POST /v1/completions" in page.text
    assert "<code>stream_options.include_usage</code><td>boolean" in page.text


def test_the_log_says_why_a_request_was_refused_and_quotes_none_of_it(guarded):
    for reason, body, headers in (
        ("error=invalid_api_key", "{}", {}),
        ("error=origin_not_allowed", "{}", KEY | {"Origin": "null"}),
        ("key=key-1 error=invalid_json", "{secret", KEY),
        ("key=key-1 error=invalid_request:top_p", '{"prompt": "a", "top_p": "secret"}', KEY),
    ):
        name = guarded.http.post(COMPLETIONS, content=body, headers=headers).headers["x-request-id"]
        guarded.wait_for_log(rf"id={name} client=\S+ ms=\d+ {reason}\n")


def test_an_allowed_origin_gets_cors_without_a_key(guarded):
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    preflight = guarded.http.options(COMPLETIONS, headers={"Origin": FRIEND, **asks})
    refusal = guarded.http.post(COMPLETIONS, headers={"Origin": FRIEND})
    assert (preflight.status_code, refusal.status_code) == (200, 401)
    for response in (preflight, refusal):
        assert response.headers["access-control-allow-origin"] == FRIEND


@pytest.mark.parametrize(
    "flags",
    [
        ("--api-key", ""),
        ("--allowed-origins", "example.com"),
        ("--allowed-origins", '["https://a.example"'),
        ("--allowed-hosts", "https://example.com"),
        ("--root-path", "/a b"),
    ],
)
def test_a_flag_that_could_never_match_is_refused_by_name(flags):
    with pytest.raises(TruetokenError, match=flags[0]):
        server_config(*flags)


def make_certificate(folder, name, *options):
    key, certificate = folder / f"{name}.key", folder / f"{name}.crt"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    subprocess.run([*command.split(), *names, *options], check=True, capture_output=True)
    return key, certificate


def test_bad_tls_files_are_one_line(tmp_path):
    key, certificate = make_certificate(tmp_path, "one", "-nodes")
    other_key, _ = make_certificate(tmp_path, "other", "-nodes")
    locked = make_certificate(tmp_path, "locked", "-passout", "pass:word")
    cases = {
        (key, None): "needs --ssl-certfile",
        (tmp_path / "none", certificate): "--ssl-keyfile: cannot read",
        (other_key, certificate): "mismatch",
        (certificate, key): "must be a PEM certificate and its key",
        locked: "encrypted",
    }
    for (keyfile, certfile), words in cases.items():
        with pytest.raises(LoadError, match=words) as caught:
            ServerConfig(ssl_keyfile=keyfile, ssl_certfile=certfile).checked()
        assert "\n" not in str(caught.value)


@pytest.mark.slow
def test_tls_and_the_key_guard_http_and_grpc(tmp_path):
    key, certificate = make_certificate(tmp_path, "one", "-nodes")
    flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate, "--grpc-port", "0"]
    with start_tiny_server(*flags, env=os.environ | {"VLLM_API_KEY": KEYS[0]}) as server:
        trust = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=server.url, verify=trust, trust_env=False, timeout=60) as http:
            assert server.url.startswith("https://")
            assert http.post(COMPLETIONS, json=SMALL).status_code == 401
            assert http.post(COMPLETIONS, json=SMALL, headers=KEY).status_code == 200
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url.replace("https", "http"), trust_env=False)

        credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
        direct = [("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(server.grpc_address, credentials, direct) as channel:
            tokenize = channel.unary_unary("/caikit.runtime.Nlp.NlpService/TokenizationTaskPredict")
            text, model = b"\n\x02Hi", ("mm-model-id", server.model)
            assert tokenize(text, metadata=[model, ("authorization", KEY["Authorization"])])
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"")
            with pytest.raises(grpc.RpcError) as caught:
                tokenize(text, metadata=[model])
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert "Traceback" not in server.log()


def test_each_grpc_call_has_one_line_with_its_id_and_status(guarded):
    whole, streamed = "TextGenerationTaskPredict", "ServerStreamingTextGenerationTaskPredict"
    methods = load_pool().FindServiceByName(NLP_SERVICE).methods_by_name

    def message(name, length):
        kind = GetMessageClass(methods[name].input_type)
        return kind(
            text="private", min_new_tokens=length, max_new_tokens=length
        ).SerializeToString()

    with grpc.insecure_channel(guarded.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        sound = [("mm-model-id", guarded.model), ("authorization", KEY["Authorization"])]
        generate = channel.unary_unary(f"/{NLP_SERVICE}/{whole}")
        before = guarded.metrics(headers=KEY)["vllm:generation_tokens_total"]
        _, call = generate.with_call(message(whole, 2), metadata=[*sound, ("x-request-id", "t-7")])
        assert dict(call.trailing_metadata())["x-request-id"] == "t-7"
        guarded.wait_for_log(
            f"{whole} OK id=t-7 client=127.0.0.1 .* key=key-1 .* generated_tokens=2 "
        )
        assert guarded.metrics(headers=KEY)["vllm:generation_tokens_total"] == before + 2

        for metadata, status in (([], "UNAUTHENTICATED"), (sound, "INVALID_ARGUMENT")):
            with pytest.raises(grpc.RpcError) as caught:
                generate(b"\xff", metadata=metadata)
            request_id = dict(caught.value.trailing_metadata())["x-request-id"]
            guarded.wait_for_log(f"{whole} {status} id={request_id}")

        stream = channel.unary_stream(f"/{NLP_SERVICE}/{streamed}")
        replies = stream(message(streamed, 8000), metadata=sound)
        next(replies)
        replies.cancel()
        guarded.wait_for_log(f"{streamed} CANCELLED .* finish=abort")

        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        next(watch)
        watch.cancel()
        guarded.wait_for_log("Watch CANCELLED")
        assert guarded.log().count(" gRPC /") == 5
        assert "private" not in guarded.log()
