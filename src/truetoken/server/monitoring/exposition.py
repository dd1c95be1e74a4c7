"""Writes the metrics in Prometheus's format, under vLLM's names."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from truetoken.batch import BLOCK_SIZE
from truetoken.server.monitoring.metrics import Histogram, Metrics
from truetoken.types import EngineStats


def exposition(model_name: str, metrics: Metrics, stats: EngineStats | None) -> bytes:
    """Without `stats`, the engine's own series are left out."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Snapshot(model_name, metrics, stats))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, model_name: str, metrics: Metrics, stats: EngineStats | None) -> None:
        self._labels = {"model_name": model_name, "engine": "0"}
        self._metrics, self._stats = metrics, stats

    def collect(self) -> Iterable[Metric]:
        yield from self._of_tokens(self._metrics)
        yield from self._of_requests(self._metrics)
        if self._stats is not None:
            yield from self._of_engine(self._stats)

    def _of_tokens(self, metrics: Metrics) -> Iterator[Metric]:
        for name, about, count in (
            ("prompt_tokens", "Prompt tokens read, cached or not.", metrics.prompt_tokens),
            ("generation_tokens", "Tokens generated.", metrics.generated_tokens),
            ("prefix_cache_queries", "Prompt tokens sought in the cache.", metrics.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", metrics.cached_tokens),
        ):
            yield self._counter(name, about, count)

    def _of_requests(self, metrics: Metrics) -> Iterator[Metric]:
        labels = [*self._labels, "finished_reason"]
        finished = CounterMetricFamily("vllm:request_success", "Sequences ended.", labels=labels)
        for reason, count in metrics.finished.items():
            finished.add_metric([*self._labels.values(), reason], count)
        yield finished

        labels = ["handler", "method", "status"]
        answered = CounterMetricFamily("http_requests", "HTTP requests answered.", labels=labels)
        for values, count in metrics.http_requests.items():
            answered.add_metric(values, count)
        yield answered

        for name, about, histogram in (
            ("time_to_first_token_seconds", "Admission to first token.", metrics.first_token_s),
            ("inter_token_latency_seconds", "One token to the next.", metrics.token_gap_s),
            ("request_time_per_output_token_seconds", "Mean token gap.", metrics.mean_token_gap_s),
            ("request_decode_time_seconds", "First token to last.", metrics.decode_s),
            ("e2e_request_latency_seconds", "Admission to finish.", metrics.total_s),
            ("request_prompt_tokens", "A sequence's prompt tokens.", metrics.prompt_len),
            ("request_generation_tokens", "A sequence's generated tokens.", metrics.output_len),
            ("request_params_max_tokens", "A sequence's token limit.", metrics.max_tokens),
            ("request_params_n", "A call's sequences for each prompt.", metrics.num_choices),
        ):
            yield self._histogram(name, about, histogram)

    def _of_engine(self, stats: EngineStats) -> Iterator[Metric]:
        usage = 1 - stats.num_free_blocks / stats.num_blocks if stats.num_blocks else 0.0
        yield self._gauge("num_requests_running", "Sequences in the batch.", stats.num_running)
        yield self._gauge("num_requests_waiting", "Sequences in the queue.", stats.num_waiting)
        yield self._gauge("kv_cache_usage_perc", "Share of blocks that sequences hold.", usage)
        cache = {"block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(stats.num_blocks)}
        yield self._gauge("cache_config_info", "The cache's shape, on any device.", 1, **cache)
        for name, about, count in (
            ("num_preemptions", "Sequences set back for lack of blocks.", stats.preemptions),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", stats.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Drafted tokens kept.", stats.accepted_tokens),
        ):
            yield self._counter(name, about, count)
        rows, timed = stats.prefill_tokens + stats.generated_tokens, stats.num_timed
        for name, about, count, total in (
            ("iteration_tokens_total", "Tokens read or made in a step.", stats.steps, rows),
            ("request_queue_time_seconds", "Before the first step.", timed, stats.queued_seconds),
            ("request_prefill_time_seconds", "Reading the prompt.", timed, stats.reading_seconds),
            ("request_inference_time_seconds", "First step to last.", timed, stats.running_seconds),
        ):
            histogram = Histogram(())  # the engine keeps only totals
            histogram.counts, histogram.sum = [count], total
            yield self._histogram(name, about, histogram)

    def _counter(self, name: str, about: str, count: int) -> Metric:
        family = CounterMetricFamily(f"vllm:{name}", about, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), count)
        return family

    def _gauge(self, name: str, about: str, value: float, **more_labels: str) -> Metric:
        labels = self._labels | more_labels
        family = GaugeMetricFamily(f"vllm:{name}", about, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def _histogram(self, name: str, about: str, histogram: Histogram) -> Metric:
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family = HistogramMetricFamily(f"vllm:{name}", about, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), buckets, histogram.sum)
        return family
