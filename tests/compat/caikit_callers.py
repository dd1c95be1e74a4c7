"""Calls caikit's tasks over gRPC or HTTP, so that one test covers both."""

import json
from dataclasses import dataclass

import grpc
from google.protobuf.message_factory import GetMessageClass

from truetoken.api.caikit.descriptors import NLP_SERVICE, load_pool

QUESTION, ANSWER = "At what temperature does liquid Nitrogen boil?", "74 degrees F"
COUNTING = "one, two, three, four,"
T5, CAIKIT_NAME = "google/flan-t5-small", "flan-t5-small-caikit"
SHORT_CONTEXT = 128

GENERATE = "TextGenerationTaskPredict"
STREAM = "ServerStreamingTextGenerationTaskPredict"
TOKENIZE = "TokenizationTaskPredict"
ROUTES = {
    GENERATE: "/api/v1/task/text-generation",
    STREAM: "/api/v1/task/server-streaming-text-generation",
    TOKENIZE: "/api/v1/task/tokenization",
}
NO_PROXY = [("grpc.enable_http_proxy", 0)]

_METHODS = load_pool().FindServiceByName(NLP_SERVICE).methods_by_name
_STATUSES = {"INVALID_ARGUMENT": 400, "NOT_FOUND": 404}


class Refused(Exception):
    def __init__(self, status, details):
        super().__init__(details)
        self.status = status


def rpc(channel, method, model, *, timeout=120, metadata=(), **fields):
    """Starts a call on a blocking or an asyncio channel."""
    described = _METHODS[method]
    request, reply = map(GetMessageClass, (described.input_type, described.output_type))
    kind = channel.unary_stream if described.server_streaming else channel.unary_unary
    call = kind(f"/{NLP_SERVICE}/{method}", request.SerializeToString, reply.FromString)
    metadata = [*metadata, ("mm-model-id", model)] if model else metadata
    return call(request(**fields), metadata=metadata, timeout=timeout)


def as_dict(message):
    """Every field, as the HTTP route writes it but with 0 for null."""
    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.enum_type:
            value = field.enum_type.values_by_number[value].name
        elif field.message_type:
            value = as_dict(value) if hasattr(value, "DESCRIPTOR") else list(map(as_dict, value))
        fields[field.name] = value
    return fields


def whole_of(stream):
    """What a stream's messages add up to."""
    return {
        "generated_text": "".join(message["generated_text"] for message in stream),
        "tokens": [token for message in stream for token in message["tokens"]],
        "input_tokens": [token for message in stream for token in message["input_tokens"]],
        **stream[-1]["details"],
    }


@dataclass(frozen=True)
class Caller:
    server: object
    protocol: str

    def generate(self, text, **parameters):
        return self.call(GENERATE, self.server.model, text, parameters)

    def stream(self, text, **parameters):
        return self.call(STREAM, self.server.model, text, parameters)

    def call(self, method, model, text, parameters):
        send = self._grpc if self.protocol == "grpc" else self._http
        return send(method, model, text, parameters)

    def _grpc(self, method, model, text, parameters):
        with grpc.insecure_channel(self.server.grpc_address, NO_PROXY) as channel:
            try:
                reply = rpc(channel, method, model, text=text, **parameters)
                return list(map(as_dict, reply)) if method == STREAM else as_dict(reply)
            except grpc.RpcError as error:
                raise Refused(_STATUSES[error.code().name], error.details()) from None

    def _http(self, method, model, text, parameters):
        body = {"model_id": model, "inputs": text, "parameters": parameters}
        response = self.server.post(ROUTES[method], **body)
        if response.status_code != 200:
            raise Refused(response.status_code, response.json()["details"])
        if method != STREAM:
            return response.json()
        *events, rest = response.text.split("\n\n")
        assert not rest
        assert all(event.startswith("data: {") and "\n" not in event for event in events)
        messages = [json.loads(event.removeprefix("data: ")) for event in events]
        if "code" in messages[-1]:
            raise Refused(messages[-1]["code"], messages[-1]["details"])
        return messages
