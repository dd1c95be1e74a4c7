"""What is measured: a server at a URL, or a model that we serve for the time being."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from truetoken.bench.limits import MachineLimits, measure_limits
from truetoken.config import EngineConfig
from truetoken.errors import LoadError


@dataclass(frozen=True)
class Target:
    name: str
    url: str
    limits: MachineLimits | None = None


def remote(name: str, url: str) -> Target:
    """The SDKs' base URL ends in /v1, and people paste it."""
    return Target(name, url.rstrip("/").removesuffix("/v1"))


@contextmanager
def local(name: str, config: EngineConfig) -> Iterator[Target]:
    """Serves the model in a process of its own, as a user would run it."""
    limits = measure_limits(config)
    flags = {
        "--dtype": config.dtype,
        "--quantization": config.quantization,
        "--threads": config.threads,
        "--draft-model": config.draft_model,
    }
    command = [sys.executable, "-m", "truetoken", "serve", config.model, "--port", "0"]
    command += [f"{flag}={value}" for flag, value in flags.items() if value is not None]
    command += [] if config.speculation else ["--no-speculation"]
    command += [] if config.weight_packing else ["--no-weight-packing"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            yield Target(name, _wait_for_url(server, Path(log.name)), limits)
        finally:
            server.terminate()


def _wait_for_url(server: "subprocess.Popen[bytes]", log: Path) -> str:
    while not (serving := re.search(r"Serving .+ at (http\S+)\n", log.read_text())):
        if server.poll() is not None:
            *_, reason = "the server stopped", *log.read_text().splitlines()
            raise LoadError(reason.removeprefix("error: "))
        time.sleep(0.05)
    return serving[1]
