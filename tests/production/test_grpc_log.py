"""gRPC calls are logged and counted as HTTP requests are."""

import pytest
from serving import MODEL, start_server

grpc = pytest.importorskip("grpc")


def test_each_call_has_one_line_with_its_id_and_status():
    from google.protobuf.message_factory import GetMessageClass

    from truetoken.api.caikit.descriptors import NLP_SERVICE, load_pool

    whole, streamed = "TextGenerationTaskPredict", "ServerStreamingTextGenerationTaskPredict"
    methods = load_pool().FindServiceByName(NLP_SERVICE).methods_by_name

    def message(name, length):
        kind = GetMessageClass(methods[name].input_type)
        return kind(
            text="private", min_new_tokens=length, max_new_tokens=length
        ).SerializeToString()

    with (
        start_server(MODEL, "--grpc-port", "0", "--api-key", "k") as server,
        grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        sound = [("mm-model-id", server.model), ("authorization", "Bearer k")]
        generate = channel.unary_unary(f"/{NLP_SERVICE}/{whole}")
        _, call = generate.with_call(message(whole, 2), metadata=[*sound, ("x-request-id", "t-7")])
        assert dict(call.trailing_metadata())["x-request-id"] == "t-7"
        server.wait_for_log(f"{whole} OK id=t-7 client=127.0.0.1 .* generated_tokens=2 ")
        assert server.metrics()["vllm:generation_tokens_total"] == 2

        for metadata, status in (([], "UNAUTHENTICATED"), (sound, "INVALID_ARGUMENT")):
            with pytest.raises(grpc.RpcError) as caught:
                generate(b"\xff", metadata=metadata)
            request_id = dict(caught.value.trailing_metadata())["x-request-id"]
            server.wait_for_log(f"{whole} {status} id={request_id}")

        stream = channel.unary_stream(f"/{NLP_SERVICE}/{streamed}")
        replies = stream(message(streamed, 8000), metadata=sound)
        next(replies)
        replies.cancel()
        server.wait_for_log(f"{streamed} CANCELLED .* finish=abort")

        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        next(watch)
        watch.cancel()
        server.wait_for_log("Watch CANCELLED")
        assert server.log().count(" gRPC /") == 5
        assert "private" not in server.log()
        assert "Traceback" not in server.log(), server.log()
