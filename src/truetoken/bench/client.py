"""The requests that the workloads are made of."""

import json
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx

from truetoken import sse


class WorkloadError(Exception):
    """The server cannot do this workload."""


# A model that does not generate answers on one of these routes. Each has its body, and the field
# of its reply that holds a result for each passage.
_POOLING_ROUTES: dict[str, tuple[Callable[[list[str]], dict[str, Any]], str]] = {
    "/v1/embeddings": (lambda texts: {"input": texts, "encoding_format": "base64"}, "data"),
    "/v1/rerank": (lambda texts: {"query": "water", "documents": texts}, "results"),
    "/classify": (lambda texts: {"input": texts}, "data"),
}
_USUAL_VOCAB_SIZE = 30000


class BenchClient:
    def __init__(self, http: httpx.AsyncClient, model: str, vocab_size: int | None) -> None:
        self._http = http
        self.model = model
        end = min(vocab_size or _USUAL_VOCAB_SIZE, _USUAL_VOCAB_SIZE)
        self._ids = range(end // 30, end)  # the first ids are often control tokens
        self._pooling_route: str | None = None

    @property
    def generates(self) -> bool:
        return self._pooling_route is None

    async def warm_up(self) -> None:
        """Sends a first request, and finds out which route the model answers on."""
        try:
            await self.generate(self.random_ids(64), 8)
        except WorkloadError:
            for self._pooling_route in _POOLING_ROUTES:
                with suppress(WorkloadError):
                    return await self.embed(["water"] * 64)
            raise

    def random_ids(self, count: int) -> list[int]:
        return random.choices(self._ids, k=count)

    def repeated_ids(self, count: int) -> list[int]:
        return random.Random(count).choices(self._ids, k=count)

    async def generate(self, prompt: list[int], num_tokens: int) -> tuple[float, float]:
        """Streams exactly that many tokens. Returns when the first and the last event came."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": num_tokens,
            "ignore_eos": True,
            "temperature": 1.0,
            "top_k": 40,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        events: list[tuple[float, str]] = []
        async with self._http.stream("POST", "/v1/completions", json=body) as response:
            await _check_status(response)
            async for line in response.aiter_lines():
                if (data := sse.event_data(line)) and data != sse.DONE:
                    events.append((time.perf_counter(), data))
        usages = (json.loads(data).get("usage") for _, data in events[::-1])
        usage: dict[str, Any] = next(filter(None, usages), {})
        if usage.get("completion_tokens") != num_tokens:
            raise WorkloadError(f"{num_tokens} tokens were asked for, and usage is {usage}")
        return events[0][0], events[-1][0]

    async def score(self, prompts: list[list[int]]) -> None:
        """Asks for log-likelihoods the way that lm-evaluation-harness does."""
        options = {"max_tokens": 1, "temperature": 0, "logprobs": 1, "echo": True, "seed": 1234}
        body = {"model": self.model, "prompt": prompts, **options}
        response = await self._http.post("/v1/completions", json=body)
        await _check_status(response)
        counts = [
            len((choice.get("logprobs") or {}).get("token_logprobs") or ())
            for choice in response.json()["choices"]
        ]
        if len(counts) != len(prompts) or min(counts) < min(map(len, prompts)):
            raise WorkloadError("the server gives no prompt logprobs")

    async def embed(self, passages: list[str]) -> None:
        """Embeds the passages, or sends them to a reranker's or a classifier's own route."""
        route = self._pooling_route or "/v1/embeddings"
        body, results = _POOLING_ROUTES[route]
        response = await self._http.post(route, json={"model": self.model, **body(passages)})
        await _check_status(response)
        if len(response.json()[results]) != len(passages):
            raise WorkloadError("the server left passages out")


async def _check_status(response: httpx.Response) -> None:
    if response.is_error:
        await response.aread()
        raise WorkloadError(f"HTTP {response.status_code}: {' '.join(response.text.split())[:200]}")
