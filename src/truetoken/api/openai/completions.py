"""A completion's request and reply."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, SkipValidation
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.fields import GenerationFields
from truetoken.api.common.logprobs import completion_logprobs, prompt_logprobs
from truetoken.api.common.waiting import Resolving, answer_once_loaded
from truetoken.api.openai.envelope import CHUNK_STREAM, finish_fields, respond_with_choices
from truetoken.errors import InvalidRequestError
from truetoken.service import Choice, Options, PromptInput, Service
from truetoken.text.token_texts import TokenTexts, spell_id

_DEFAULTS = Options(max_tokens=16)


class CompletionRequest(GenerationFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "logprobs": 3}]}
    )
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationFields.not_offered,
        "top_logprobs": (0,),
    }

    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    suffix: str | None = Field(None, description="The text after the gap that is to be filled.")

    def inputs(self) -> Sequence[PromptInput]:
        prompt: Any = self.prompt
        if isinstance(prompt, str):
            return [prompt]
        kinds = set(map(type, prompt)) if isinstance(prompt, list) else None
        if kinds in ({str}, {list}):
            return list(prompt)
        if kinds is not None and kinds <= {int, float}:
            return [prompt]
        raise InvalidRequestError(
            "prompt must be a string, a list of token ids, or a list of either kind", "prompt"
        )


class CompletionWriter:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    has_empty_chunks = False

    def __init__(self, body: GenerationFields, options: Options, token_texts: TokenTexts) -> None:
        self._options, self._sends_ids = options, body.return_token_ids
        self._token_texts = TokenTexts(spell_id) if body.return_tokens_as_token_ids else token_texts

    def whole(self, choice: Choice) -> dict[str, Any]:
        options = self._options
        item: dict[str, Any] = {"index": choice.number, "text": choice.text, "logprobs": None}
        item |= finish_fields(choice)
        if options.logprobs is not None:
            tokens = [*choice.prompt_tokens(), *choice.tokens] if options.echo else choice.tokens
            item["logprobs"] = completion_logprobs(tokens, options.logprobs, self._token_texts)
        if choice.is_first and (k := options.prompt_logprobs) is not None:
            item["prompt_logprobs"] = prompt_logprobs(choice, k, self._token_texts)
        if self._sends_ids:
            item["token_ids"] = [token.id for token in choice.tokens]
            item["prompt_token_ids"] = choice.prompt.ids if choice.is_first else None
        return item

    def chunk(self, part: Choice) -> dict[str, Any]:
        return self.whole(part)

    def top_level(self, choice: Choice) -> dict[str, Any]:
        return {}

    def more_usage(self) -> dict[str, Any]:
        return {}


async def answer_completion(
    request: Request,
    model: Resolving,
    body: CompletionRequest,
    writer_type: type[CompletionWriter] = CompletionWriter,
) -> Response:
    async def answer(service: Service) -> Response:
        def make_writer(options: Options) -> CompletionWriter:
            return writer_type(body, options, service.completion_token_texts)

        starting = service.start(body.inputs(), body.options(), _DEFAULTS)
        return await respond_with_choices(request, service, body, starting, make_writer)

    return await answer_once_loaded(model, answer, CHUNK_STREAM if body.stream else None)
