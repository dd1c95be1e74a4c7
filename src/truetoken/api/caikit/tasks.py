"""caikit's three tasks. A result is a dict that serves as JSON and as a message's fields."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from truetoken.api.caikit.parameters import DEFAULTS, FIELD_NAMES, Parameters
from truetoken.api.common.logprobs import FLOOR
from truetoken.errors import InvalidRequestError
from truetoken.service import Call, Choice, ServedModels, Service, field_names
from truetoken.text.token_texts import TokenTexts
from truetoken.types import Finish, TokenScore

TaskResult = dict[str, Any]

NO_RESULT: TaskResult = {
    "generated_text": "",
    "tokens": [],
    "details": None,
    "producer_id": None,
    "input_tokens": [],
}
_PRODUCER = {"name": "Text Generation", "version": "0.1.0"}  # the module that we stand in for


@dataclass(frozen=True)
class TextGeneration:
    """An accepted call, and how to write its results."""

    call: Call
    text: str
    parameters: Parameters
    token_texts: TokenTexts

    def result(self, choice: Choice) -> TaskResult:
        """A GeneratedTextResult."""
        return {
            "generated_text": self._preserved_text() + choice.text,
            **self._details(choice.finish, self.parameters.seed),
            "producer_id": _PRODUCER,
            **self._token_lists(choice),
        }

    async def stream(self) -> AsyncGenerator[TaskResult, None]:
        """GeneratedTextStreamResults. The first does not wait for the model."""
        opening = self.empty_result()
        yield opening | {"generated_text": self._preserved_text()}
        async for (part,) in self.call:
            tokens = self._token_lists(part)
            if part.text or part.finish or any(tokens.values()):
                details = self._details(part.finish, self._streamed_seed())
                yield {**opening, "generated_text": part.text, "details": details, **tokens}

    def empty_result(self) -> TaskResult:
        """A GeneratedTextStreamResult that adds nothing."""
        return NO_RESULT | {"details": self._details(None, self._streamed_seed())}

    def _streamed_seed(self) -> int | None:
        """The seed that a stream reports: when sampling, the one used, even if we chose it."""
        used = self.call.prepared.requests[0].seed
        return used if self.parameters.samples else self.parameters.seed

    def _preserved_text(self) -> str:
        return self.text if self.parameters.preserve_input_text else ""

    def _details(self, finish: Finish | None, seed: int | None) -> TaskResult:
        usage = self.call.usage
        return {
            "generated_tokens": usage.completion_tokens,
            "finish_reason": finish.name if finish else "NOT_FINISHED",
            "input_token_count": usage.prompt_tokens,
            "seed": seed,
        }

    def _token_lists(self, choice: Choice) -> dict[str, list[TaskResult]]:
        lists: dict[str, list[TaskResult]] = {"tokens": [], "input_tokens": []}
        if self.parameters.generated_tokens:
            lists["tokens"] = self._tokens((token.id, token.score) for token in choice.tokens)
        if self.parameters.input_tokens and choice.is_first:
            scored: Iterable[Any] = zip_longest(choice.prompt.ids, choice.prompt_scores)
            lists["input_tokens"] = self._tokens(scored)
        return lists

    def _tokens(self, scored: Iterable[tuple[int, TokenScore | None]]) -> list[TaskResult]:
        has_logprob, has_rank = self.parameters.token_logprobs, self.parameters.token_ranks
        return [
            {
                "text": self.token_texts[token_id],
                "logprob": max(score.logprob, FLOOR) if score and has_logprob else None,
                "rank": score.rank if score and has_rank else None,
            }
            for token_id, score in scored
        ]


class Tasks:
    """The tasks behind HTTP or gRPC, which has its own names for the model's id and the text."""

    def __init__(self, models: ServedModels, *, model_field: str, text_field: str) -> None:
        self._models, self._model_field = models, model_field
        self._names = FIELD_NAMES | {"prompt": text_field}

    async def generate(
        self, model_id: str | None, text: str, parameters: Parameters, cache_salt: str | None
    ) -> TextGeneration:
        service = await self._resolve(model_id)
        options = parameters.options(predicts_input=not service.card.is_encoder_decoder)
        with field_names(self._names):
            call = await service.start([text], replace(options, cache_salt=cache_salt), DEFAULTS)
        return TextGeneration(call, text, parameters, service.completion_token_texts)

    async def tokenize(self, model_id: str | None, text: str) -> TaskResult:
        """A TokenizationResults."""
        service = await self._resolve(model_id)
        with field_names(self._names):
            return {"results": None, "token_count": len((await service.tokenize(text)).ids)}

    async def _resolve(self, model_id: str | None) -> Service:
        if not model_id:
            served = (await self._models.listing(None)).names[0]
            message = f"{self._model_field} is required; the model here is {served!r}"
            raise InvalidRequestError(message, self._model_field)
        return await self._models.resolve(model_id)
