"""POST /classify: the probabilities that a classifier gives its own labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from pydantic import Field, SkipValidation
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import BodyReader, Objects
from truetoken.api.common.pooling import (
    POOLING_TAG,
    InputBody,
    InputSource,
    example_body,
    list_response,
)
from truetoken.api.common.router import Router
from truetoken.errors import InvalidRequestError, field_names
from truetoken.service import Chat, Listing, ServedModels, Service
from truetoken.service.listing import can_classify, is_cross_encoder
from truetoken.service.pooling import PoolingCall, PoolingResult


class ClassifyRequest(InputBody):
    model_config = example_body(input=["I loved it."])

    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        name: values for name, values in InputBody.not_offered.items() if name != "messages"
    }

    input: SkipValidation[InputSource | None] = None  # type: ignore[assignment]
    messages: Objects | None = Field(None, description="One chat, in place of input.")
    use_activation: bool | None = Field(None, description="False gives logits.")


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router(POOLING_TAG)

    @routes.post("/classify", ClassifyRequest)
    async def classify(request: Request) -> Response:
        """Each text's probabilities over a classifier's own labels."""
        body = await reader.read(request, ClassifyRequest)
        service = await models.resolve(body.model, _has_classes, can_classify)
        result = await _classified(service, body)
        labels = service.card.pooling.labels if service.card.pooling else ()
        items = (
            {
                "index": index,
                "label": labels[int(row.argmax())],
                "probs": row.tolist(),
                "num_classes": len(labels),
            }
            for index, row in enumerate(result.rows)
        )
        return await list_response("classify", service, body, result, items)

    return routes


async def _classified(service: Service, body: ClassifyRequest) -> PoolingResult:
    if (body.input is None) == (body.messages is None):
        raise InvalidRequestError("give either input or messages", "input")
    if body.messages is None or not can_classify(service.listing):
        return await PoolingCall(service, body.options()).classify(body.sources())
    chat = Chat(messages=body.messages, add_generation_prompt=False)
    prompt = await service.tokenize(chat, add_special_tokens=body.add_special_tokens)
    body.warnings.extend(prompt.warnings)
    options = replace(body.options(), add_special_tokens=False)
    with field_names({"input": "messages"}):
        return await PoolingCall(service, options).classify([prompt.text_ids("classifying")])


def _has_classes(model: Listing) -> bool:
    return can_classify(model) and not is_cross_encoder(model)
