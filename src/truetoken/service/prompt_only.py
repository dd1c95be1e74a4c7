"""Sequences that only read their prompts and sample nothing: scores, arrays and embeddings."""

from collections.abc import Sequence

from truetoken.errors import GenerationError
from truetoken.service.options import Options
from truetoken.service.preparation import PreparedCall
from truetoken.service.prompts import Prompt
from truetoken.service.service import Service
from truetoken.types import Delta, Finish, Logprobs, Request, Stopping

_SAMPLE_NOTHING = Stopping(max_tokens=0)


def request_for(
    ids: tuple[int, ...], call_id: str, logprobs: Logprobs, cache_salt: str | None = None
) -> Request:
    """Requests that share a `call_id` run in order, and do not take turns with each other."""
    return Request(
        call_id=call_id,
        prompt_ids=ids,
        seed=0,
        stopping=_SAMPLE_NOTHING,
        logprobs=logprobs,
        cache_salt=cache_salt,
    )


async def read_prompts(service: Service, requests: Sequence[Request]) -> list[Delta]:
    """What each request asked to know of its prompt. They are admitted all together, or none."""
    prompts = tuple(Prompt(ids=request.prompt_ids) for request in requests)
    prepared = PreparedCall(
        options=Options(), prompts=prompts, requests=tuple(requests), n=1, best_of=1
    )
    results = await (await service.submit(prepared)).summed_deltas()
    if any(result.finish is Finish.CANCELLED for result in results):
        raise GenerationError("the request was cancelled")
    return results
