"""The work of `LLM.generate`, `chat` and `stream`."""

from collections.abc import AsyncIterator, Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

from truetoken.errors import InvalidRequestError, TruetokenWarning
from truetoken.library.calls import Inputs, LibraryCall, warn
from truetoken.library.inputs import as_prompt, read_sources, with_own
from truetoken.library.options import generation_options
from truetoken.library.results import Completion, completion_of
from truetoken.measure.ordered import Job, weight_of
from truetoken.service import Call, Chat, Choice, Options, PreparedCall, PromptInput, Service
from truetoken.service.service import new_call_id

_COMPLETION_TOKENS = 256  # a base model may never end its text


def complete(
    call: LibraryCall,
    service: Service,
    inputs: Inputs,
    read: Callable[[Any], PromptInput],
    n: int | None,
    given: Mapping[str, Any],
) -> Any:
    """A completion for each prompt, or with `n` a flat list that has n for each."""
    options, call_id, first = generation_options(given, n), new_call_id(), list[PreparedCall]()
    for name in ("seed", "max_tokens"):
        value = given.get(name)
        inputs = with_own(inputs, name, value, is_shared=not isinstance(value, Iterable))

    async def prepare(item: Any) -> Job[Completion | list[Completion]]:
        (prompt, seed), max_tokens = item
        source, own = read(prompt), replace(options, seed=seed, max_tokens=max_tokens)
        prepared = await service.prepare([source], own, _fallback(source, own), call_id=call_id)
        first[:] = first or [prepared]
        prepared = _sharing_tables(prepared, first[0])

        async def run() -> Completion | list[Completion]:
            choices = await (await service.submit(prepared)).whole()
            results = [completion_of(choice, service.tokenizer) for choice in choices]
            return results[0] if n is None else results

        weight = weight_of(prepared.best_of, len(prepared.prompts[0].ids) // 16)
        return Job(run, weight, tuple(map(TruetokenWarning, prepared.warnings)))

    results = call.results(inputs, prepare, "prompt")
    is_nested = n is not None and not (inputs.is_single or inputs.lazy)
    return list(chain.from_iterable(results)) if is_nested else results


def stream_parts(
    call: LibraryCall, service: Service, prompt: object, given: Mapping[str, Any], owner: object
) -> Generator[Completion, None, None]:
    """Starts at once. The generator refers to `owner`, so the model lives as long as it does."""
    inputs = read_sources("prompt", prompt)
    if not inputs.is_single:
        raise InvalidRequestError("stream takes one prompt, not a list of them", "prompt")
    source = as_prompt("prompt", next(iter(inputs.items)), given)
    options, started = generation_options(given, None), list[Call]()

    async def start() -> AsyncIterator[list[Choice]]:
        started.append(await service.start([source], options, _fallback(source, options)))
        return aiter(started[0])

    async def read(reader: AsyncIterator[list[Choice]]) -> list[Choice] | None:
        return await anext(reader, None)

    def cancel() -> None:
        for running in started:
            running.cancel()

    def parts(_: object) -> Generator[Completion, None, None]:
        try:
            with call.terms():
                reader = call.session.run(start())
            warn(map(TruetokenWarning, started[0].prepared.warnings))
            yield None  # type: ignore[misc]  # only a started generator runs its `finally`
            with closing(call.progress(0, "")):  # it can count only the prompt's tokens
                choices = call.session.run(read(reader))
            while choices is not None:
                for part in choices:
                    if part.tokens or part.parts or part.finish:
                        yield completion_of(part, service.tokenizer)
                choices = call.session.run(read(reader))
        finally:
            call.session.call_soon(cancel)

    generator = parts(owner)
    next(generator)
    return generator


def _fallback(source: PromptInput, options: Options) -> Options:
    ends_by_itself = options.structured or isinstance(source, Chat)
    return Options() if ends_by_itself else Options(max_tokens=_COMPLETION_TOKENS)


def _sharing_tables(prepared: PreparedCall, first: PreparedCall) -> PreparedCall:
    """The same call, with the first prompt's lists of tokens in place of equal ones of its own.

    They may be as long as the vocabulary, and every prompt of a list is prepared before any runs.
    """
    sampling = first.requests[0].sampling
    if prepared.requests[0].sampling != sampling:
        return prepared
    requests = tuple(replace(request, sampling=sampling) for request in prepared.requests)
    tables = {name: vars(first.options)[name] for name in ("logit_bias", "allowed_token_ids")}
    return replace(prepared, requests=requests, options=replace(prepared.options, **tables))
