"""POST /v1/embeddings."""

import base64
from typing import Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import BodyReader, Integer
from truetoken.api.common.pooling import (
    POOLING_TAG,
    InputBody,
    example_body,
    list_response,
)
from truetoken.api.common.router import Router
from truetoken.service import ServedModels
from truetoken.service.listing import can_embed
from truetoken.service.pooling import PoolingCall


class EmbeddingRequest(InputBody):
    model_config = example_body(input=["The sky is blue."])

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, description="Keeps the first ones.")
    normalize: bool | None = Field(None, description="By default, as the model's files say.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query.")


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router(POOLING_TAG)

    @routes.post("/v1/embeddings", EmbeddingRequest)
    async def embeddings(request: Request) -> Response:
        """A vector for each text."""
        body = await reader.read(request, EmbeddingRequest)
        service = await models.resolve(body.model, can_embed)
        result = await PoolingCall(service, body.options()).embed(body.sources())
        items = (
            {
                "object": "embedding",
                "index": index,
                "embedding": row.tolist()
                if body.encoding_format == "float"
                else base64.b64encode(row.astype("<f4").tobytes()).decode(),
            }
            for index, row in enumerate(result.rows)
        )
        return await list_response("embd", service, body, result, items)

    return routes
