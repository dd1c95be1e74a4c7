"""A proxy in front of our own server that injects one fault, and remembers its replies."""

import json
import random
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`fault(proxy, body, send)` returns the reply's chunks; a whole reply is one chunk."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream, self.remembered = upstream, {}
        self.inject(None)

    def inject(self, fault):
        self.fault = fault or (lambda proxy, body, send: send(body))
        self.seen, self.together, self.keys = Counter(), threading.Barrier(4), set()
        self.closes_streams = True

    def times_seen(self, body):
        return self.seen[json.dumps(body)]

    def forward(self, path, body):
        if (key := json.dumps(body)) not in self.remembered:
            self.remembered[key] = self.upstream.http.post(path, json=body).text
        text = self.remembered[key]
        events = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        return list(map(json.loads, events or [text]))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200, self.server.upstream.http.get(self.path).text)

    def do_POST(self):
        proxy, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        proxy.seen[json.dumps(body)] += 1
        proxy.keys.add(self.headers["authorization"])
        chunks = proxy.fault(proxy, body, lambda body: proxy.forward(self.path, body))
        if isinstance(chunks, int):
            self._answer(chunks, "\x1b[2J no")
        elif body.get("stream"):
            events = [*map(json.dumps, chunks), *["[DONE]"] * proxy.closes_streams]
            self._answer(200, "".join(f"data: {event}\n\n" for event in events))
        else:
            self._answer(200, json.dumps(chunks[0]))

    def _answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def choices(change, when=lambda proxy, body: True):
    """A fault that calls `change(choice, body)` on each choice."""

    def fault(proxy, body, send):
        chunks = send(body)
        for chunk in chunks if when(proxy, body) else ():
            change(chunk["choices"][0], body)
        return chunks

    return fault


def requests(change):
    return lambda proxy, body, send: send(change(body))


def values(change, when=lambda proxy, body: True):
    """A fault that replaces every logprob x by `change(x)`."""

    def in_choice(choice, body):
        logprobs = choice["logprobs"] or {}
        for entry in logprobs.get("content", ()):
            for item in (entry, *entry["top_logprobs"]):
                item["logprob"] = change(item["logprob"])
        if "tokens" in logprobs:
            logprobs["token_logprobs"] = [x and change(x) for x in logprobs["token_logprobs"]]
            rows = logprobs["top_logprobs"]
            rows[:] = [row and {text: change(x) for text, x in row.items()} for row in rows]

    return choices(in_choice, when)


def noise(size):
    """Repeatable, and smaller for the likeliest tokens, as real errors are."""
    return lambda x: min(x + random.Random(x).gauss(0, size) * min(-x / 3, 1), 0.0)


def edit_text(choice, change):
    holder = choice.get("message") or choice.get("delta") or choice
    key = "text" if holder is choice else "content"
    holder[key] = change(holder[key] or "")


def without(body, *names):
    return {name: value for name, value in body.items() if name not in names}
