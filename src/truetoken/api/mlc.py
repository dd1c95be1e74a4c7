"""MLC-LLM's statistics and reset. Its generation routes are OpenAI's."""

from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import BodyReader
from truetoken.api.common.replies import json_response
from truetoken.api.common.router import Router
from truetoken.service import ServedModels
from truetoken.types import EngineStats


class _PhaseTotals(NamedTuple):
    """The tokens and the time of the prefill, or of the decoding."""

    tokens: int
    seconds: float

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


def _work_between(old: EngineStats, new: EngineStats) -> dict[str, _PhaseTotals]:
    def growth(tokens: int, seconds: float) -> _PhaseTotals:
        # The totals of several replicas fall when one of them is replaced.
        return _PhaseTotals(max(tokens, 0), max(seconds, 0.0))

    return {
        "prefill": growth(
            new.prefill_tokens - old.prefill_tokens, new.prefill_seconds - old.prefill_seconds
        ),
        "decode": growth(
            new.generated_tokens - old.generated_tokens, new.decode_seconds - old.decode_seconds
        ),
    }


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("MLC-LLM")
    baseline = EngineStats()

    async def work() -> dict[str, _PhaseTotals]:
        return _work_between(baseline, await (await models.resolve(None)).stats())

    @routes.get("/stats")
    async def stats(_: Request) -> Response:
        """Prefill and decode speeds over all requests since the last reset, as one string."""
        speeds = (
            f"{phase}: {done.tokens_per_s:.1f} tok/s" for phase, done in (await work()).items()
        )
        return json_response(", ".join(speeds))

    @routes.get("/verbose_stats")
    async def verbose_stats(_: Request) -> Response:
        """The same, with the tokens and the time behind each speed."""
        sections = (
            f"{f' {phase} ':-^31}\n"
            f"throughput: {done.tokens_per_s:.3f} tok/s\n"
            f"total tokens: {done.tokens} tok\n"
            f"total time: {done.seconds:.3f} s\n"
            for phase, done in (await work()).items()
        )
        return json_response("".join(sections))

    @routes.post("/chat/reset")
    async def reset(_: Request) -> Response:
        """Starts the statistics afresh. No conversation is kept, so no request is touched."""
        nonlocal baseline
        baseline = await (await models.resolve(None)).stats()
        return json_response(None)

    return routes
