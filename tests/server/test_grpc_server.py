"""The gRPC server in this process, where a test can see how the engine's sequences ended."""

import asyncio
import functools
import subprocess
import sys
import time
from contextlib import asynccontextmanager, closing
from importlib.resources import files

import grpc
import httpx
import pytest
from compat.caikit_callers import (
    GENERATE,
    NO_PROXY,
    QUESTION,
    ROUTES,
    STREAM,
    T5,
    TOKENIZE,
    as_dict,
    rpc,
)
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse
from support.tiny_model import tiny_model

from truetoken.api.caikit.descriptors import NLP_SERVICE, load_pool
from truetoken.config import EngineConfig
from truetoken.engine.client import LocalEngineClient
from truetoken.errors import LoadError, MissingExtraError
from truetoken.loading import load_engine
from truetoken.server.app import build_app
from truetoken.server.config import ServerConfig
from truetoken.server.grpc.server import start_grpc
from truetoken.service import Limits, ServedModels, Service, ServiceConfig
from truetoken.text.transcript import Transcript
from truetoken.types import Finish

Code = grpc.StatusCode
HOST, NAME = "127.0.0.1", "served"
SHORT = {"text": QUESTION, "min_new_tokens": 2, "max_new_tokens": 2}
ENDLESS = {"text": QUESTION, "min_new_tokens": 20_000, "max_new_tokens": 20_000}


class WatchedRunner(LocalEngineClient):
    """Tells how each sequence ended, also where nobody reads the reply any more."""

    def __init__(self, engine):
        super().__init__(engine, max_queued_seqs=1)
        self.admitted, self.finishes = asyncio.Event(), asyncio.Queue()

    async def submit(self, requests):
        mailbox = await super().submit(requests)
        put = mailbox.put

        def watched_put(index, delta):
            put(index, delta)
            if delta.finish:
                self.finishes.put_nowait(delta.finish)

        mailbox.put = watched_put
        self.admitted.set()
        return mailbox


@pytest.fixture(scope="module")
def engines():
    config = {"threads": 1, "max_model_len": 4096, "speculation": False}
    return functools.cache(lambda model: load_engine(EngineConfig(model=model, **config)))


@pytest.fixture
def engine(request, engines, monkeypatch):
    """Each step takes 5 ms at least, so that a long reply outlasts its test."""
    chosen = engines(getattr(request, "param", None) or str(tiny_model()))
    step = chosen.step
    monkeypatch.setattr(chosen, "step", lambda: time.sleep(0.005) or step())
    yield chosen
    for number in list(chosen._sequences):  # a runner that is closed leaves its own behind
        chosen.cancel(number)


both_kinds = pytest.mark.parametrize(
    "engine", [None, pytest.param(T5, marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture
def runner(engine):
    with closing(WatchedRunner(engine)) as running:
        yield running


@pytest.fixture
def service(engine, runner):
    config = ServiceConfig(served_model_names=(NAME,), limits=Limits(max_body_bytes=10_000))
    return Service(engine.card, engine.tokenizer, runner, config)


def start(service, grpc_port=0, **options):
    return start_grpc(ServedModels([service]), ServerConfig(grpc_port=grpc_port, **options))


@asynccontextmanager
async def serving(service, **options):
    server = await start(service, **options)
    try:
        async with (
            asyncio.timeout(120),
            grpc.aio.insecure_channel(f"{HOST}:{server.port}", NO_PROXY) as channel,
        ):
            yield server, channel
    finally:
        await server.stop(0)


def with_channel(service, test, **options):
    async def run():
        async with serving(service, **options) as (_, channel):
            await test(channel)

    asyncio.run(run())


def reflect(channel, version, **question):
    path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    codecs = (ServerReflectionRequest.SerializeToString, ServerReflectionResponse.FromString)
    return channel.stream_stream(path, *codecs)([ServerReflectionRequest(**question)])


def test_the_descriptor_set_is_what_the_proto_files_compile_to(tmp_path):
    folder, fresh = files("truetoken.api.caikit") / "protos", tmp_path / "fresh.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", f"-o{fresh}"]
    subprocess.run([*protoc, "caikit/runtime/nlp_service.proto"], cwd=folder, check=True)
    shipped = FileDescriptorSet.FromString((folder / "descriptors.binpb").read_bytes())
    assert shipped == FileDescriptorSet.FromString(fresh.read_bytes())


@pytest.mark.parametrize(
    ("message", "in_order"),
    [
        *(
            (
                f"caikit.runtime.Nlp.{kind}TextGenerationTaskRequest",
                "text max_new_tokens min_new_tokens truncate_input_tokens decoding_method top_k "
                "top_p typical_p temperature repetition_penalty max_time "
                "exponential_decay_length_penalty stop_sequences seed preserve_input_text "
                "input_tokens generated_tokens token_logprobs token_ranks include_stop_sequence",
            )
            for kind in ("", "ServerStreaming")
        ),
        (
            "caikit_data_model.nlp.GeneratedTextResult",
            "generated_text generated_tokens finish_reason producer_id input_token_count seed "
            "tokens input_tokens",
        ),
        (
            "caikit_data_model.nlp.GeneratedTextStreamResult",
            "generated_text tokens details producer_id input_tokens",
        ),
        (
            "caikit_data_model.nlp.TokenStreamDetails",
            "finish_reason generated_tokens seed input_token_count",
        ),
        ("caikit_data_model.nlp.GeneratedToken", "text - logprob rank"),
        ("caikit_data_model.nlp.TokenizationResults", "results - - token_count"),
    ],
)
def test_field_numbers_are_caikits(message, in_order):
    expected = {number: name for number, name in enumerate(in_order.split(), 1) if name != "-"}
    assert {f.number: f.name for f in load_pool().FindMessageTypeByName(message).fields} == expected


def test_every_finish_has_a_reason_on_the_wire():
    reasons = load_pool().FindEnumTypeByName("caikit_data_model.nlp.FinishReason").values_by_name
    assert set(reasons) == {"NOT_FINISHED", *Finish.__members__}


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_every_service_that_it_lists(service, version):
    async def test(channel):
        (listed,) = [reply async for reply in reflect(channel, version, list_services="")]
        names = [entry.name for entry in listed.list_services_response.service]
        assert {NLP_SERVICE, "grpc.health.v1.Health"} < set(names)
        for name in names:
            (found,) = [r async for r in reflect(channel, version, file_containing_symbol=name)]
            data = found.file_descriptor_response.file_descriptor_proto[0]
            file = FileDescriptorProto.FromString(data)
            assert f"{file.package}.{file.service[0].name}" == name

    with_channel(service, test)


@both_kinds
@pytest.mark.parametrize("method", [GENERATE, STREAM])
def test_a_client_that_leaves_cancels_its_sequence(service, runner, method):
    async def test(channel):
        call = rpc(channel, method, NAME, **ENDLESS)
        await runner.admitted.wait()
        if method == STREAM:
            while not (await call.read()).generated_text:
                pass
            assert runner.finishes.empty()  # text arrives while the rest is being generated
        call.cancel()
        assert await runner.finishes.get() is Finish.CANCELLED

    with_channel(service, test)


@pytest.mark.parametrize("method", [GENERATE, STREAM])
def test_a_deadline_cancels_its_sequence(service, runner, method):
    async def test(channel):
        await channel.channel_ready()
        call = rpc(channel, method, NAME, timeout=0.7, **ENDLESS)
        assert await call.code() == Code.DEADLINE_EXCEEDED
        assert await runner.finishes.get() is Finish.CANCELLED

    with_channel(service, test)


def test_the_time_limit_ends_a_running_sequence_despite_its_minimum(service):
    async def test(channel):
        result = as_dict(await rpc(channel, GENERATE, NAME, max_time=0.3, **ENDLESS))
        assert result["finish_reason"] == "TIME_LIMIT"

    with_channel(service, test)


@both_kinds
def test_a_fault_ends_one_sequence_with_error_over_http_and_grpc(service, runner, monkeypatch):
    def fail(*arguments):
        raise ZeroDivisionError

    async def test(channel):
        body = {"model_id": NAME, "inputs": QUESTION}
        transport = httpx.ASGITransport(build_app(ServedModels([service])))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            with monkeypatch.context() as patch:
                patch.setattr(Transcript, "push", fail)
                whole = await http.post(ROUTES[GENERATE], json=body)
                streamed = await http.post(ROUTES[STREAM], json=body)
                assert await rpc(channel, GENERATE, NAME, text=QUESTION).code() == Code.INTERNAL
                with pytest.raises(grpc.RpcError, match="INTERNAL"):
                    _ = [message async for message in rpc(channel, STREAM, NAME, text=QUESTION)]
        assert whole.status_code == whole.json()["code"] == 500
        assert '"code":500' in streamed.text.split("\n\n")[-2]
        assert [runner.finishes.get_nowait() for _ in range(4)] == [Finish.ERROR] * 4
        later = await rpc(channel, GENERATE, NAME, text="Once", min_new_tokens=2, max_new_tokens=2)
        assert later.generated_tokens == 2

    with_channel(service, test)


def test_a_full_queue_a_large_message_and_a_broken_one_have_their_statuses(service, runner):
    async def test(channel):
        large = rpc(channel, TOKENIZE, NAME, text="a" * 10_001)
        assert await large.code() == Code.RESOURCE_EXHAUSTED
        broken = channel.unary_unary(f"/{NLP_SERVICE}/{GENERATE}")(b"\x0a\x05ab")
        assert await broken.code() == Code.INVALID_ARGUMENT
        running = rpc(channel, GENERATE, NAME, **ENDLESS)
        await runner.admitted.wait()
        queued = rpc(channel, GENERATE, NAME, text=QUESTION)
        assert await queued.code() == Code.RESOURCE_EXHAUSTED
        running.cancel()
        await runner.finishes.get()

    with_channel(service, test)


@pytest.mark.slow
def test_calls_that_send_nothing_are_counted_and_time_out(service):
    async def test(channel):
        silent = [channel.stream_stream(f"/{NLP_SERVICE}/{GENERATE}")() for _ in range(3)]
        codes = sorted([(await call.code()).name for call in silent])
        assert codes == ["DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"]
        assert await rpc(channel, GENERATE, NAME, **SHORT).code() == Code.OK

    with_channel(service, test, max_connections=2, client_timeout_s=1.5)


def test_a_stream_that_nobody_reads_loses_its_sequence(service, runner):
    small_window = [*NO_PROXY, ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 256)]

    async def run():
        async with (
            serving(service, client_timeout_s=0.5) as (server, _),
            grpc.aio.insecure_channel(f"{HOST}:{server.port}", small_window) as channel,
        ):
            call = rpc(channel, STREAM, NAME, **ENDLESS)
            assert await runner.finishes.get() is Finish.CANCELLED
            with pytest.raises(grpc.RpcError, match="has read no message"):
                _ = [message async for message in call]

    asyncio.run(run())


@pytest.mark.slow
def test_connections_are_limited_and_a_silent_one_is_dropped(service):
    async def run():
        async with serving(service, max_connections=2, client_timeout_s=2) as (server, _):
            clients = [await asyncio.open_connection(HOST, server.port) for _ in range(3)]
            received = [await reader.read() for reader, _ in clients]  # to the end
            assert sorted(map(bool, received)) == [False, True, True]  # HTTP/2's settings
            for _, writer in clients:
                writer.close()

    asyncio.run(run())


def test_large_messages_share_a_budget(engine):
    limits = Limits(max_body_bytes=200_000)
    large = ENDLESS | {"text": "a" * 190_000, "truncate_input_tokens": 4}

    async def test(channel):
        for call in (held := [rpc(channel, STREAM, NAME, **large) for _ in range(8)]):
            await call.read()
        assert await rpc(channel, STREAM, NAME, **large).code() == Code.RESOURCE_EXHAUSTED
        assert await rpc(channel, GENERATE, NAME, **SHORT).code() == Code.OK
        for call in held:
            call.cancel()

    with closing(LocalEngineClient(engine, max_queued_seqs=99)) as runner:
        config = ServiceConfig(served_model_names=(NAME,), limits=limits)
        with_channel(Service(engine.card, engine.tokenizer, runner, config), test)


def test_health_follows_the_engine(service, runner):
    async def test(channel):
        health, ours = HealthStub(channel), HealthCheckRequest(service=NLP_SERVICE)
        watch = health.Watch(HealthCheckRequest())
        assert (await watch.read()).status == HealthCheckResponse.SERVING
        assert (await health.Check(ours)).status == HealthCheckResponse.SERVING
        assert await health.Check(HealthCheckRequest(service="other")).code() == Code.NOT_FOUND
        runner.close()
        assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING
        assert (await health.Check(ours)).status == HealthCheckResponse.NOT_SERVING
        assert await rpc(channel, GENERATE, NAME, text=QUESTION).code() == Code.UNAVAILABLE

    with_channel(service, test)


def test_stopping_lets_a_call_finish_and_does_not_wait_for_watchers(service, runner):
    async def run():
        async with serving(service) as (server, channel):
            watch = HealthStub(channel).Watch(HealthCheckRequest())
            await watch.read()
            call = rpc(channel, GENERATE, NAME, text=QUESTION, min_new_tokens=20)
            await runner.admitted.wait()
            await server.stop(3600)
            assert (await call).generated_tokens == 20
            assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING

    asyncio.run(run())


def test_a_key_guards_everything_but_health(service):
    async def test(channel):
        for metadata in ([], [("authorization", "Bearer wrong")]):
            for method in ROUTES:
                call = rpc(channel, method, NAME, metadata=metadata, text=QUESTION)
                assert await call.code() == Code.UNAUTHENTICATED
        assert await reflect(channel, "v1", list_services="").code() == Code.UNAUTHENTICATED
        assert await HealthStub(channel).Check(HealthCheckRequest()).code() == Code.OK
        call = rpc(channel, GENERATE, NAME, metadata=[("authorization", "Bearer k")], **SHORT)
        assert (await call).generated_tokens == 2

    with_channel(service, test, api_keys=("k",))


def test_tls(service, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:"
    command = [*f"{make}{HOST}".split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    trust = grpc.ssl_channel_credentials(certificate.read_bytes())

    async def run():
        async with serving(service, ssl_keyfile=key, ssl_certfile=certificate) as (server, plain):
            assert await rpc(plain, GENERATE, NAME, text=QUESTION).code() == Code.UNAVAILABLE
            async with grpc.aio.secure_channel(f"{HOST}:{server.port}", trust, NO_PROXY) as secure:
                assert (await rpc(secure, GENERATE, NAME, **SHORT)).generated_tokens == 2
        with pytest.raises(LoadError, match=r"key\.pem"):
            await start(service, ssl_keyfile=certificate, ssl_certfile=key)

    asyncio.run(run())


def test_a_port_is_never_shared(service):
    async def run():
        async with serving(service) as (server, _):
            with pytest.raises(LoadError, match=f"{server.port}: Address already in use"):
                await start(service, server.port)
            with pytest.raises(RuntimeError):  # gRPC's own default is to share
                grpc.aio.server().add_insecure_port(f"{HOST}:{server.port}")

    asyncio.run(run())


def test_a_missing_extra_is_named(service, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(MissingExtraError, match=r"\[grpc\]"):
        asyncio.run(start(service))


@pytest.mark.slow
def test_the_http_routes_import_neither_grpc_nor_protobuf():
    code = "import sys, truetoken.server.app, truetoken.server.grpc.server; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "truetoken.api.caikit.http" in modules
    assert not {"grpc", "google.protobuf"} & set(modules)
