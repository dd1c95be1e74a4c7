"""What is measured: a server at a URL, or a model that we serve for the time being."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path

from truetoken.bench.limits import Probe, open_probe
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.config import EngineConfig
from truetoken.errors import LoadError, plain, setting


@dataclass(frozen=True)
class Target:
    name: str
    url: str
    probe: Probe | None = None
    vocab_size: int | None = None
    api_key: str | None = field(default=None, repr=False)
    device: str | None = None  # known for a model that we serve


def remote(name: str, url: str, api_key: str | None) -> Target:
    """A target at a URL. A final /v1, as in the SDKs' base URLs, is dropped."""
    return Target(name, url.rstrip("/").removesuffix("/v1"), api_key=api_key)


@contextmanager
def local(name: str, config: EngineConfig) -> Iterator[Target]:
    """Serves the model in a process of its own, as a user would run it."""
    checkpoint = open_checkpoint(config.model, config.revision, config.download_dir)
    probe = open_probe(checkpoint, config)
    vocab_size = (checkpoint.config.get("text_config") or checkpoint.config).get("vocab_size")
    command = [sys.executable, "-m", "truetoken", "serve", "--port", "0", *_arguments(config)]
    key = secrets.token_hex(24)  # in place of the user's own, which no target is ever sent
    environment = os.environ | {"TRUETOKEN_API_KEY": key}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, env=environment) as server,
    ):
        try:
            url = _wait_for_url(server, Path(log.name))
            yield Target(name, url, probe, vocab_size, key, config.device)
        finally:
            server.terminate()


def _arguments(config: EngineConfig) -> Iterator[str]:
    yield f"--model={config.model}"
    for declared in fields(config):
        value = getattr(config, declared.name)
        if declared.name != "model" and value != declared.default:
            yield plain(setting(declared.name, value)).replace(" ", "=", 1)


def _wait_for_url(server: "subprocess.Popen[bytes]", log: Path) -> str:
    while not (
        serving := re.search(r"Serving .+ at (http\S+)\n", log.read_text("utf-8", "replace"))
    ):
        if server.poll() is not None:
            *_, reason = "the server stopped", *log.read_text("utf-8", "replace").splitlines()
            raise LoadError(reason.removeprefix("error: "))
        time.sleep(0.05)
    return serving[1]
