"""Mixed traffic with disconnects, against a server with a small cache that this script starts.

    python tools/soak.py [--seconds 600] [--model MODEL] [-- more flags for the server]

Fails on a 5xx, a changed answer, memory that keeps growing, or a block that is held at the end.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.serving import CHAT, COMPLETIONS, MODEL, start_server

WORDS = ["the", "keeper", "opened", "door", "and", "light", "fell", "on", "café", "海", "42", "\n"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
BROKEN = (b"", b"{", b"[]", b'{"prompt": 5}', b'{"prompt": [-1]}', b"[" * 5000, b"\xff" * 200_000)
MAX_GROWTH_MIB = 16


class SoakError(Exception):
    pass


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def repeatable_requests(rng):
    """Requests whose answers may never change. Some share a prefix."""
    prefix = words(rng, 40)
    for seed in range(2):
        prompt = f"{prefix} {words(rng, 8)}"
        sampled = {"seed": seed, "max_tokens": 10, "logprobs": 2}
        yield COMPLETIONS, {**sampled, "prompt": prompt, "temperature": 0}
        yield COMPLETIONS, {**sampled, "prompt": words(rng, 5), "n": 3, "stop": ["."], "top_p": 0.9}
        yield COMPLETIONS, {**sampled, "prompt": [prompt, prefix], "echo": True, "max_tokens": 0}
        yield CHAT, {**sampled, "messages": [{"role": "user", "content": words(rng, 6)}]}
        yield COMPLETIONS, {**sampled, "prompt": "JSON:", "structured_outputs": {"json": SCHEMA}}


def fold(replies):
    """Each choice's text, logprobs and finish, from a whole reply or from a stream's chunks."""
    answer = {}
    for reply in replies:
        if "error" in reply:
            raise SoakError(f"a stream ended with {reply}")
        for choice in reply["choices"]:
            text, logprobs, _ = answer.get(choice["index"], ("", [], None))
            piece = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            scores = choice.get("logprobs") or {}
            new = scores.get("token_logprobs") or [t["logprob"] for t in scores.get("content", ())]
            text += piece.get("content") or ""
            answer[choice["index"]] = (text, logprobs + new, choice["finish_reason"])
    return answer


def expect(response, *statuses):
    if response.status_code not in statuses:
        raise SoakError(f"{response.url.path} gave {response.status_code}")


class Traffic:
    """Each kind of client is a method."""

    def __init__(self, http, rng):
        self.http, self.rng, self.counts, self.known = http, rng, Counter(), []

    async def learn_answers(self):
        for route, body in repeatable_requests(self.rng):
            self.known.append((route, body, await self.answer(route, body)))

    async def run_until(self, deadline):
        kinds = [self.repeat] * 4 + [self.churn, self.leave_a_stream, self.leave_at_any_time]
        kinds += [self.leave_an_upload, self.send_nonsense, self.send_much]
        while time.monotonic() < deadline:
            kind = self.rng.choice(kinds)
            await kind()
            self.counts[kind.__name__] += 1

    async def answer(self, route, body):
        response = await self.http.post(route, json=body)
        expect(response, 200)
        if not body.get("stream"):
            return fold([response.json()])
        *events, done, _ = response.text.split("\n\n")
        if done != "data: [DONE]":
            raise SoakError("a stream was cut short")
        chunks = (event for event in events if not event.startswith(":"))
        return fold(json.loads(chunk.removeprefix("data: ")) for chunk in chunks)

    async def repeat(self):
        route, body, first = self.rng.choice(self.known)
        again = await self.answer(route, body | {"stream": self.rng.random() < 0.5})
        if again != first:
            raise SoakError(f"the answer to {body} changed from {first} to {again}")

    def fresh_body(self, **fields):
        prompt = words(self.rng, self.rng.randrange(1, 70))
        return {"prompt": prompt, "n": self.rng.randint(1, 4), "ignore_eos": True, **fields}

    async def churn(self):
        await self.answer(COMPLETIONS, self.fresh_body(max_tokens=20, echo=True, logprobs=5))

    async def leave_a_stream(self):
        body, num_lines = self.fresh_body(max_tokens=200, stream=True), self.rng.randrange(1, 30)
        async with self.http.stream("POST", COMPLETIONS, json=body) as response:
            expect(response, 200)
            async for _ in response.aiter_lines():
                if (num_lines := num_lines - 1) == 0:
                    break

    async def leave_at_any_time(self):
        body = self.fresh_body(max_tokens=200, stream=self.rng.random() < 0.5)
        with suppress(TimeoutError):
            async with asyncio.timeout(self.rng.random() ** 2 * 2):
                expect(await self.http.post(COMPLETIONS, json=body), 200)

    async def leave_an_upload(self):
        _, writer = await asyncio.open_connection(self.http.base_url.host, self.http.base_url.port)
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: 900000\r\n\r\n"
        writer.write(head.encode() + b" " * self.rng.randrange(800_000))
        writer.close()
        await writer.wait_closed()

    async def send_nonsense(self):
        expect(await self.http.post(COMPLETIONS, content=self.rng.choice(BROKEN)), 400)

    async def send_much(self):
        content = json.dumps({"prompt": words(self.rng, 2000)}).encode().ljust(500_000)
        expect(await self.http.post("/tokenize", content=content), 200)
        expect(await self.http.get("/metrics"), 200)


async def sample_memory(process, deadline):
    samples = []
    while time.monotonic() < deadline:
        family = (process, *process.children(recursive=True))
        samples.append(sum(member.memory_info().rss for member in family) / 2**20)
        await asyncio.sleep(0.25)
    return samples


async def drive(server, seconds, num_clients):
    async with httpx.AsyncClient(base_url=server.url, timeout=120, trust_env=False) as http:
        traffic = Traffic(http, random.Random(0))
        await traffic.learn_answers()
        deadline = time.monotonic() + seconds
        async with asyncio.timeout(seconds + 180), asyncio.TaskGroup() as tasks:
            memory = tasks.create_task(sample_memory(psutil.Process(server.process.pid), deadline))
            for _ in range(num_clients):
                tasks.create_task(traffic.run_until(deadline))
    print(", ".join(f"{count} {kind}" for kind, count in traffic.counts.most_common()))
    return memory.result()


def memory_faults(samples):
    """The first quarter is left out: the cache and the allocator's pools fill during it."""
    size = len(samples) // 4
    quarters = [statistics.median(samples[i * size : (i + 1) * size]) for i in range(4)]
    print("Resident MiB by quarter:", ", ".join(f"{mib:.1f}" for mib in quarters))
    if (growth := quarters[3] - quarters[1]) > MAX_GROWTH_MIB:
        yield f"memory grew by {growth:.0f} MiB"


def faults_at_rest(server):
    deadline = time.monotonic() + 20
    while held := [name for name in GAUGES if server.metrics()[name]]:
        if time.monotonic() > deadline:
            yield f"not zero at the end: {held}"
            break
        time.sleep(0.2)
    metrics = server.metrics()
    for name in ("request_success", "generation_tokens", "prefix_cache_hits", "num_preemptions"):
        print(f"{name}: {metrics[f'vllm:{name}_total']:.0f}")
    if 'status="5xx"' in server.http.get("/metrics").text:
        yield "the server counted a 5xx"
    if errors := [line for line in server.log().splitlines() if " ERROR " in line]:
        yield f"the server logged {len(errors)} errors, first: {errors[0]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("flags", nargs="*", help="more flags for the server, after --")
    args = parser.parse_args()
    small_cache = ("--kv-cache-memory", "24MiB", "--max-model-len", "384")
    with start_server(args.model, *small_cache, *args.flags) as server:
        samples = asyncio.run(drive(server, args.seconds, args.clients))
        faults = [*memory_faults(samples), *faults_at_rest(server)]
    if faults:
        sys.exit("\n".join(f"FAIL {fault}" for fault in faults))
    print("ok: no 5xx, no changed answer, flat memory, every block free")


if __name__ == "__main__":
    main()
