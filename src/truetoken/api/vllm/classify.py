"""POST /classify: the probabilities that a classifier gives its own labels."""

from fastapi import APIRouter, Request, Response
from pydantic import Field

from truetoken.api.common.body import BodyReader
from truetoken.api.common.openapi import takes
from truetoken.api.common.pooling import POOLING_TAG, InputBody, example_body, list_response
from truetoken.service import Listing, ServedModels
from truetoken.service.listing import can_classify, is_cross_encoder
from truetoken.service.pooling import PoolingCall


class ClassifyRequest(InputBody):
    model_config = example_body(input=["I loved it."])

    use_activation: bool | None = Field(None, description="False gives logits.")


def router(models: ServedModels, reader: BodyReader) -> APIRouter:
    routes = APIRouter(tags=[POOLING_TAG])

    @routes.post("/classify", openapi_extra=takes(ClassifyRequest))
    async def classify(request: Request) -> Response:
        """Each text's probabilities over a classifier's own labels."""
        body = await reader.read(request, ClassifyRequest)
        service = await models.resolve(body.model, _has_classes, can_classify)
        result = await PoolingCall(service, body.options()).classify(body.sources())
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


def _has_classes(model: Listing) -> bool:
    return can_classify(model) and not is_cross_encoder(model)
