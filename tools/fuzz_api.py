"""Runs schemathesis against a server on tiny models that this script starts. Fails on any 5xx.

It sends to every route in /openapi.json.

python tools/fuzz_api.py [--max-examples 200] [-- more options for `schemathesis run`]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.serving import start_server
from support.tiny_encoders import tiny_encoder
from support.tiny_model import tiny_model
from support.vision_models import vision_model

# A made-up model's name or an empty prompt ends a request early, so most cases get sound ones.
HOOKS = """
import schemathesis

SOUND = {
    **dict.fromkeys(("prompt", "inputs", "input", "context", "state", "query"), "Hello"),
    **dict.fromkeys(("prompts", "continuations"), [" a", " b"]),
    "messages": [{"role": "user", "content": "Hi"}],
}
PIXEL = "UDYgMSAxIDI1NSByZ2I="
SHOWN = [{"role": "user", "content": [{"type": "image", "source": {"data": PIXEL}}]}]
WITH_IMAGE = {
    **dict.fromkeys(("/v1/responses", "/v1/decisions"), {"input": SHOWN}),
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/tokenize"), {"messages": SHOWN}),
    "/v1/loglikelihood": {"messages": SHOWN, "context": None},
    "/api/chat": {"messages": [{"role": "user", "images": [PIXEL]}]},
    "/api/generate": {"images": [PIXEL]},
}
BY_ROUTE = {
    "/v1/messages": {"max_tokens": 4},
    "/v1/decisions": {"questions": [{"type": "predicate", "instructions": "Is it?"}]},
    "/v1/systemone": {"questions": {"q": {"type": "noul", "instructions": "Is it?"}}},
}

@schemathesis.hook
def map_body(context, body):
    if not isinstance(body, dict) or len(repr(body)) % 5 == 0:
        return body
    names = {key: "tiny" for key in ("model", "model_id") if key in body}
    keeps_input, path = len(repr(body)) % 5 == 1, context.operation.path
    if path.endswith(("/embeddings", "/classify", "/rerank", "/score")):
        names = {"model": None}  # the first that can do the job
    if path.endswith(("/rerank", "/score")) and not keeps_input:
        others = ("texts", "items", "data_1", "data_2", "text_1", "text_2")
        body = {key: body[key] for key in body if key not in others}
        body |= {"query" if "rerank" in path else "queries": "a", "documents": ["a b", "c"]}
    sound = SOUND | BY_ROUTE.get(path, {})
    body = body | names | {key: sound[key] for key in sound if key in body and not keeps_input}
    if path in WITH_IMAGE and len(repr(body)) % 2:
        body |= {"model": "sees"} | ({} if keeps_input else WITH_IMAGE[path])
    return body
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--max-examples", default="200", help="for each route")
    parser.add_argument("options", nargs="*", help="more options for schemathesis, after --")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hooks.py").write_text(HOOKS)
        others = [*(tiny_encoder(num_labels) for num_labels in (0, 1, 3)), vision_model("gemma3")]
        names = ("--served-model-name", "tiny", "embedder", "reranker", "classifier", "sees")
        flags = ("--kv-cache-memory", "64MiB", "--max-model-len", "512")
        with start_server(tiny_model(), *map(str, others), *names, *flags) as server:
            command = [
                *(Path(sys.executable).with_name("schemathesis"), "run"),
                *(f"{server.url}/openapi.json", "--checks", "not_a_server_error"),
                *("--max-examples", args.max_examples, "--phases", "coverage,fuzzing"),
                *("--suppress-health-check", "all", "--request-timeout", "120", *args.options),
            ]
            env = os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "NO_PROXY": "127.0.0.1"}
            status = subprocess.run(command, cwd=folder, env=env).returncode
            metrics, log = server.http.get("/metrics").text, server.log()
    print("Cases that got past the checks of their input:")
    for route, count in re.findall(r'handler="(.+)",method="P\w+",status="2xx"} (\d+)', metrics):
        print(f"{count:>7} {route}")
    if "Traceback" in log:  # a stream's fault comes after its 200
        sys.exit(f"The server logged a fault:\n{log[log.index('Traceback') :][:6000]}")
    sys.exit(status)


if __name__ == "__main__":
    main()
