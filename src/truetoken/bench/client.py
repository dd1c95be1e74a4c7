"""The two requests that the workloads are made of."""

import json
import time
from typing import Any

import httpx


class WorkloadError(Exception):
    """The server cannot do this workload."""


class Client:
    def __init__(self, http: httpx.AsyncClient, model: str) -> None:
        self._http = http
        self.model = model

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
                if line.startswith("data: {"):
                    events.append((time.perf_counter(), line))
        usages = (json.loads(line.removeprefix("data: ")).get("usage") for _, line in events[::-1])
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


async def _check_status(response: httpx.Response) -> None:
    if response.is_error:
        await response.aread()
        raise WorkloadError(f"HTTP {response.status_code}: {' '.join(response.text.split())[:200]}")
