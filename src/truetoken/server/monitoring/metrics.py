"""Every metric, under vLLM's name where it has one.

As in vLLM, each sequence counts as a request.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from truetoken.batch import BLOCK_SIZE
from truetoken.types import EngineClient, EngineStats

M = TypeVar("M", Counter, Histogram)

_LABELS = ("model_name", "engine")
_ENGINE = "0"  # replicas are summed

_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80, 160, 640, 2560),
)
_TOKEN_GAP_S = (
    *(0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5),
    *(7.5, 10, 20, 40, 80),
)
_REQUEST_S = (
    *(0.05, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480),
    *(960, 1920, 7680),
)


class Metrics:
    """One server's registry. It is also the collector of the numbers that engines keep."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.engines: dict[str, EngineClient] = {}  # by model
        self.engine_stats: dict[str, EngineStats] = {}  # set before each scrape
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.http_requests = Counter(
            "http_requests",
            "HTTP requests answered.",
            ("handler", "method", "status"),
            registry=self.registry,
        )
        self._declared: dict[str, Any] = {}

    def series(
        self, kind: type[M], name: str, about: str, labels: dict[str, str], **more: Any
    ) -> M:
        """The series with these labels, of a metric that is registered on first use."""
        if name not in self._declared:
            self._declared[name] = kind(name, about, labels, registry=self.registry, **more)
        series: M = self._declared[name].labels(**labels)
        return series

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for model_name, stats in self.engine_stats.items():
            for metric in _engine_metrics(model_name, stats):
                if (first := merged.setdefault(metric.name, metric)) is not metric:
                    first.samples += metric.samples
        return iter(merged.values())


class KeyMetrics(NamedTuple):
    """What one key has asked of one model. Cache hits are left out: they tell of its prompts."""

    sequences: Counter
    prompt_tokens: Counter
    generated_tokens: Counter


class ModelMetrics:
    """One model's series, which are counted as its replies pass."""

    def __init__(self, metrics: Metrics, model_name: str) -> None:
        self._metrics, self._model_name = metrics, model_name
        labels = dict(zip(_LABELS, (model_name, _ENGINE), strict=True))

        def counter(name: str, about: str, **more_labels: str) -> Counter:
            return metrics.series(Counter, f"vllm:{name}", about, labels | more_labels)

        def histogram(name: str, about: str, buckets: Sequence[float] = _REQUEST_S) -> Histogram:
            return metrics.series(Histogram, f"vllm:{name}", about, labels, buckets=buckets)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.generated_tokens = counter("generation_tokens", "Tokens generated.")
        self.cache_queries = counter("prefix_cache_queries", "Prompt tokens sought in the cache.")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self.disk_hits = metrics.series(
            Counter, "truetoken:disk_cache_hits", "Cached tokens that came from the disk.", labels
        )
        self.finished = {
            reason: counter("request_success", "Sequences ended.", finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self.first_token_s = histogram(
            "time_to_first_token_seconds", "Admission to first token.", _FIRST_TOKEN_S
        )
        self.token_gap_s = histogram(
            "inter_token_latency_seconds", "One token to the next.", _TOKEN_GAP_S
        )
        self.mean_token_gap_s = histogram(
            "request_time_per_output_token_seconds", "Mean token gap.", _TOKEN_GAP_S
        )
        self.queued_s = histogram("request_queue_time_seconds", "Admission to first step.")
        self.prefill_s = histogram("request_prefill_time_seconds", "First step to prefill's end.")
        self.inference_s = histogram("request_inference_time_seconds", "First step to last.")
        self.decode_s = histogram("request_decode_time_seconds", "First token to last.")
        self.total_s = histogram("e2e_request_latency_seconds", "Admission to finish.")
        self.prompt_len = histogram("request_prompt_tokens", "Tokens of a prompt.", _TOKENS)
        self.output_len = histogram("request_generation_tokens", "Tokens of an output.", _TOKENS)
        self.longest_output = histogram(
            "request_max_num_generation_tokens", "Tokens of a call's longest output.", _TOKENS
        )
        self.max_tokens = histogram("request_params_max_tokens", "The token limit.", _TOKENS)
        self.num_choices = histogram("request_params_n", "Choices of a prompt.", (1, 2, 5, 10, 20))

    def of_key(self, key_name: str) -> KeyMetrics:
        def counter(name: str, about: str) -> Counter:
            labels = {"model_name": self._model_name, "key": key_name}
            return self._metrics.series(Counter, f"truetoken:key_{name}", about, labels)

        return KeyMetrics(
            counter("requests", "Sequences of one API key."),
            counter("prompt_tokens", "Prompt tokens of one API key, cached or not."),
            counter("generation_tokens", "Tokens generated for one API key."),
        )


def _engine_metrics(model_name: str, stats: EngineStats) -> Iterator[Metric]:
    def one(kind: Any, name: str, about: str, *values: object, **more_labels: str) -> Any:
        metric = kind(
            name if ":" in name else f"vllm:{name}", about, labels=[*_LABELS, *more_labels]
        )
        metric.add_metric([model_name, _ENGINE, *more_labels.values()], *values)
        return metric

    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    usage = 1 - stats.num_free_blocks / stats.num_blocks if stats.num_blocks else 0.0
    cache = {"block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(stats.num_blocks)}
    yield one(gauge, "num_requests_running", "Sequences in the batch.", stats.num_running)
    yield one(gauge, "num_requests_waiting", "Sequences in the queue.", stats.num_waiting)
    yield one(gauge, "kv_cache_usage_perc", "Share of blocks that sequences hold.", usage)
    yield one(gauge, "cache_config_info", "The cache's shape, on any device.", 1, **cache)
    yield one(counter, "num_preemptions", "Sequences preempted.", stats.preemptions)
    yield one(counter, "spec_decode_num_draft_tokens", "Draft tokens.", stats.drafted_tokens)
    yield one(counter, "spec_decode_num_accepted_tokens", "Those kept.", stats.accepted_tokens)
    for name, about, num_bytes in (
        ("read", "Bytes of cache read from the disk.", stats.disk_read_bytes),
        ("written", "Bytes of cache written to the disk.", stats.disk_written_bytes),
    ):
        yield one(counter, f"truetoken:disk_cache_{name}_bytes", about, num_bytes)
    rows, steps = stats.prefill_tokens + stats.generated_tokens, [("+Inf", stats.steps)]
    yield one(HistogramMetricFamily, "iteration_tokens_total", "Tokens in a step.", steps, rows)
