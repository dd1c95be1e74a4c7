"""Runs in caikit-nlp-client's own environment, and prints what that client saw as JSON."""

import json
import sys

from caikit_nlp_client import GrpcClient, HttpClient


def failure(call):
    try:
        return list(call())
    except RuntimeError as error:
        return f"RuntimeError: {error}"


def observe(client, model, question):
    whole, stream = client.generate_text, client.generate_text_stream
    return {
        "whole": whole(model, question),
        "chunks": list(stream(model, question)),
        "limited": whole(model, question, max_new_tokens=2),
        "preserved": "".join(stream(model, question, preserve_input_text=True)),
        "parameters": client.get_text_generation_parameters(),
        "wrong_model": [failure(lambda f=f: f("other", question)) for f in (whole, stream)],
        "wrong_value": [failure(lambda f=f: f(model, question, top_p=2)) for f in (whole, stream)],
    }


def main(url, grpc_address, model, question):
    host, port = grpc_address.rsplit(":", 1)
    http = HttpClient(url)
    with GrpcClient(host, int(port), insecure=True) as grpc:
        seen = {"grpc": observe(grpc, model, question), "http": observe(http, model, question)}
    # Over gRPC this client cannot set a list, and refuses an unknown option itself.
    seen["stopped"] = http.generate_text(model, question, stop_sequences=["deg"])
    seen["misspelt"] = failure(lambda: http.generate_text_stream(model, question, max_tokens=2))
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
