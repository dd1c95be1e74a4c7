"""Starts real server processes for tests, and talks to them."""

import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = (sys.executable, "-m", "truetoken")
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_START_TIMEOUT_S = 600  # the first run downloads the model


@dataclass(frozen=True)
class Server:
    url: str
    model: str  # the name that the first model's replies carry
    process: subprocess.Popen
    log_path: Path
    client: object  # the openai SDK's
    http: httpx.Client

    def log(self):
        return self.log_path.read_text()

    @property
    def grpc_address(self):
        """HOST:PORT, for a server started with --grpc-port."""
        return re.search(r"gRPC at (\S+)\n", self.log())[1]

    def wait_for_log(self, pattern):
        """A request's line is written after its reply has left."""
        return wait_until(lambda: re.search(pattern, self.log()))

    def metrics(self, headers=None):
        """Each series of /metrics by name, summed over its labels."""
        totals = Counter()
        for family in text_string_to_metric_families(
            self.http.get("/metrics", headers=headers).text
        ):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return dict(totals)

    def post(self, route, **body):
        """Unlike httpx's own encoder, this one lets NaN and lone surrogates through."""
        return self.http.post(route, content=json.dumps(body))

    def reply(self, route, **body):
        response = self.post(route, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, route, **body):
        """The events of a stream that ended properly."""
        response = self.post(route, **body, stream=True)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(each.removeprefix("data: ")) for each in events if each[0] != ":"]


@contextmanager
def start_server(model=MODEL, *flags, env=None, command=COMMAND):
    """Runs `truetoken serve MODEL FLAGS` on a free port, and stops it with Ctrl-C."""
    command = [*command, "serve", str(model), "--port", "0", "--threads", "1", *flags]
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder, "server.log")
        with log_path.open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            name, url = _wait_until_serving(process, log_path)
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                import openai  # here, so that a machine with a GPU need not have it

                transport = openai.DefaultHttpxClient(trust_env=False)
                with openai.OpenAI(
                    base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=transport
                ) as client:
                    yield Server(url, name, process, log_path, client, http)
        finally:
            _stop(process)


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def _wait_until_serving(process, log_path):
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not (match := re.search(r"Serving (.+?)(?:, .+)? at (http\S+)\n", log_path.read_text())):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the server did not start:\n{log_path.read_text()}")
        time.sleep(0.02)
    return match.groups()


def _stop(process):
    process.send_signal(signal.SIGINT)
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        raise
