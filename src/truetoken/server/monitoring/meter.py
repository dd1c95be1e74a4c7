"""Counts what passes through an EngineClient, and so every front end and every replica."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from time import monotonic

from truetoken.errors import GenerationError
from truetoken.server.monitoring.metrics import Metrics, ModelMetrics
from truetoken.server.monitoring.request_log import LogEntry, current_entry
from truetoken.types import Delta, EngineClient, EngineStats, Finish, Generation, Request, Times


class MeteredClient:
    def __init__(self, client: EngineClient, metrics: Metrics, model_name: str) -> None:
        self._client, self._model_name = client, model_name
        self._metrics = ModelMetrics(metrics, model_name)
        metrics.engines[model_name] = client

    @property
    def healthy(self) -> bool:
        return self._client.healthy

    async def stats(self) -> EngineStats:
        return await self._client.stats()

    async def submit(self, requests: Sequence[Request]) -> Generation:
        submitted_at = monotonic()
        generation = await self._client.submit(requests)
        entry = current_entry()
        if requests:
            entry.call_id, entry.model = requests[0].call_id, self._model_name
            entry.prompt_tokens += sum(len(r.prompt_ids) for r in requests if r.choice == 0)
            self._metrics.num_choices.observe(requests[-1].choice + 1)
        return _MeteredGeneration(generation, requests, submitted_at, self._metrics, entry)


@dataclass(slots=True)
class _Progress:
    request: Request
    is_opened: bool = False
    num_tokens: int = 0
    first_token_at: float = 0.0
    last_token_at: float = 0.0


class _MeteredGeneration:
    """Counts a call's deltas as the front end reads them. Each sequence finishes exactly once."""

    def __init__(
        self,
        generation: Generation,
        requests: Sequence[Request],
        submitted_at: float,
        metrics: ModelMetrics,
        entry: LogEntry,
    ) -> None:
        self._generation, self._submitted_at = generation, submitted_at
        self._metrics, self._entry = metrics, entry
        self._of_key = metrics.of_key(entry.key_name) if entry.key_name else None
        self._longest = 0  # of the outputs that have ended
        self._unfinished = {index: _Progress(request) for index, request in enumerate(requests)}

    async def __aiter__(self) -> AsyncIterator[dict[int, Delta]]:
        try:
            async for deltas in self._generation:
                now = monotonic()
                for index, delta in deltas.items():
                    if index in self._unfinished:
                        self._count(index, delta, now)
                yield deltas
        except GenerationError:
            self._finish_all(Finish.ERROR)
            raise

    def cancel(self) -> None:
        self._generation.cancel()
        self._finish_all(Finish.CANCELLED)  # a caller that cancels may never read again

    def _count(self, index: int, delta: Delta, now: float) -> None:
        metrics, progress = self._metrics, self._unfinished[index]
        if not progress.is_opened:
            progress.is_opened = True
            metrics.prompt_tokens.inc(len(progress.request.prompt_ids))
            metrics.cache_queries.inc(len(progress.request.prompt_ids))
            metrics.cache_hits.inc(delta.cached_tokens)
            metrics.disk_hits.inc(delta.disk_tokens)
            if progress.request.choice == 0:
                self._entry.cached_tokens += delta.cached_tokens
                self._entry.disk_tokens += delta.disk_tokens
            if self._of_key:
                self._of_key.sequences.inc()
                self._of_key.prompt_tokens.inc(len(progress.request.prompt_ids))
        if num_new := len(delta.tokens):
            if progress.num_tokens:
                for _ in range(num_new):
                    metrics.token_gap_s.observe((now - progress.last_token_at) / num_new)
            else:
                progress.first_token_at = now
                metrics.first_token_s.observe(now - self._submitted_at)
                self._entry.first_token_s = self._entry.first_token_s or now - self._submitted_at
            progress.last_token_at = now
            progress.num_tokens += num_new
            metrics.generated_tokens.inc(num_new)
            self._entry.generated_tokens += num_new
            if self._of_key:
                self._of_key.generated_tokens.inc(num_new)
        if delta.finish is not None:
            self._finish(index, delta.finish, now, delta.times)

    def _finish_all(self, finish: Finish) -> None:
        for index in list(self._unfinished):
            self._finish(index, finish, monotonic())

    def _finish(self, index: int, finish: Finish, now: float, times: Times | None = None) -> None:
        metrics, progress = self._metrics, self._unfinished.pop(index)
        metrics.finished[finish.reason].inc()
        self._entry.finishes.add(finish.reason)
        if finish in (Finish.CANCELLED, Finish.ERROR):
            return
        metrics.total_s.observe(now - self._submitted_at)
        metrics.prompt_len.observe(len(progress.request.prompt_ids))
        metrics.output_len.observe(progress.num_tokens)
        self._longest = max(self._longest, progress.num_tokens)
        if not self._unfinished:
            metrics.longest_output.observe(self._longest)
        if (max_tokens := progress.request.stopping.max_tokens) is not None:
            metrics.max_tokens.observe(max_tokens)
        if times is not None:
            metrics.queued_s.observe(times.queued_s)
            metrics.prefill_s.observe(times.prefill_s)
            metrics.inference_s.observe(times.inference_s)
        decode_s = progress.last_token_at - progress.first_token_at
        metrics.decode_s.observe(decode_s)
        if progress.num_tokens > 1:
            metrics.mean_token_gap_s.observe(decode_s / (progress.num_tokens - 1))
            if decode_s:
                self._entry.tokens_per_s = (progress.num_tokens - 1) / decode_s
