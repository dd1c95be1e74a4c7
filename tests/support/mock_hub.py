"""A small local stand-in for the Hugging Face Hub, with the one repository org/model."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
HEADER = json.dumps({"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER + bytes(4)
SMALL = {
    "config.json": b'{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}',
    "generation_config.json": b'{"top_k": 3}',
    "tokenizer.json": b'{"a": 1}',
    "tokenizer_config.json": b'{"b": 2}',
}
OTHER = {
    "vocab.json": b"{}",
    "modeling.py": b"pass",
    "pytorch_model.bin": b"pickle",
    "a.onnx": b"x",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.num_requests += 1
        match unquote(urlsplit(self.path).path).strip("/").split("/"):
            case ["api", "models", "org", "model", _, "absent"]:
                self.reply(404, error="RevisionNotFound")
            case [*_, "tree" | "revision", commit] if commit in hub.squashed:
                self.reply(404, error="RevisionNotFound")
            case ["org", "model", "resolve", commit, *_] if commit in hub.squashed:
                self.reply(404, error="RevisionNotFound")
            case ["api", "models", "org", "model", "tree", commit]:
                listing = [
                    {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                    for name, data in hub.earlier.get(commit, hub.files).items()
                ]
                self.reply(200, json.dumps(listing).encode())
            case ["api", "models", "org", "model", *_]:
                self.reply(200, json.dumps({"id": "org/model", "sha": hub.commit}).encode())
            case ["org", "model", "resolve", _, *name]:
                self.send_file("/".join(name))
            case _:
                self.reply(404, error="RepoNotFound")

    do_HEAD = do_GET

    def send_file(self, name):
        hub = self.server
        if hub.gated:
            self.reply(403, error="GatedRepo")
        elif self.command == "GET" and name in hub.broken:
            self.reply(400)
        else:
            if self.command == "GET":
                hub.downloads.append(name)
            self.reply(200, hub.files[name])

    def reply(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{digest(body)}"')
        self.send_header("X-Repo-Commit", self.server.commit)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home = home
        self.files = SMALL | OTHER | {"model.safetensors": WEIGHTS}
        self.gated, self.broken = False, set()
        self.downloads, self.num_requests = [], 0
        self.commit, self.earlier, self.squashed = COMMIT, {}, set()

    def push(self, files, *, squash=False):
        """Adds files in a new commit."""
        self.earlier[self.commit] = self.files
        self.squashed |= {self.commit} if squash else set()
        self.files, self.commit = self.files | files, digest(self.commit.encode())

    def fill_as_another_tool(self, *names):
        """Puts files in the cache, with no list of what else the commit has."""
        repository = self.home / "hub/models--org--model"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(self.commit)
        (snapshot := repository / "snapshots" / self.commit).mkdir(parents=True)
        for name in names:
            (snapshot / name).write_bytes(self.files[name])

    def environment(self):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        return env | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    def open(self, then="", model="org/model", revision=None, download_dir=None, **variables):
        """Opens a checkpoint in a fresh process, runs `then`, and returns what that printed."""
        self.downloads, self.num_requests = [], 0
        script = f"""if True:
            import sys
            from truetoken.errors import LoadError
            from truetoken.checkpoints.opening import open_checkpoint
            try:
                checkpoint = open_checkpoint({model!r}, {revision!r}, {download_dir!r})
                {then}
            except LoadError as error:
                print(type(error).__name__, error)
        """
        env = self.environment() | variables
        done = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("\n") <= 1
        self.stderr = done.stderr
        return done.stdout.strip()


@contextmanager
def running_hub(home):
    with Hub(home) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
