"""The numbers behind /metrics. One event loop writes them, so they need no locks."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

_TOKEN_BOUNDS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_FIRST_TOKEN_BOUNDS_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80, 160, 640, 2560),
)
_TOKEN_GAP_BOUNDS_S = (
    *(0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5),
    *(7.5, 10, 20, 40, 80),
)
_REQUEST_BOUNDS_S = (
    *(0.05, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480),
    *(960, 1920, 7680),
)


class Histogram:
    """Cheaper for each token than prometheus_client's, whose import start-up is thus spared."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # the last is of values above every bound
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


class Metrics:
    """As in vLLM, each sequence counts as a request."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0
        self.finished = Counter({"stop": 0, "length": 0, "abort": 0, "error": 0})
        self.http_requests: Counter[tuple[str, str, str]] = Counter()  # route, method, status class
        self.first_token_s = Histogram(_FIRST_TOKEN_BOUNDS_S)
        self.token_gap_s = Histogram(_TOKEN_GAP_BOUNDS_S)
        self.mean_token_gap_s = Histogram(_TOKEN_GAP_BOUNDS_S)
        self.decode_s = Histogram(_REQUEST_BOUNDS_S)
        self.total_s = Histogram(_REQUEST_BOUNDS_S)
        self.prompt_len = Histogram(_TOKEN_BOUNDS)
        self.output_len = Histogram(_TOKEN_BOUNDS)
        self.max_tokens = Histogram(_TOKEN_BOUNDS)
        self.num_choices = Histogram((1, 2, 5, 10, 20))
