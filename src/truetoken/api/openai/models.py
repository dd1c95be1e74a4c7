"""GET /v1/models."""

import time
from typing import Any

from fastapi import APIRouter, Response

from truetoken.api.common.body import BodyReader
from truetoken.api.common.replies import json_response
from truetoken.service import Listing, ServedModels


def router(models: ServedModels, reader: BodyReader) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])
    created = int(time.time())

    def describe(name: str, model: Listing) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "truetoken",
            "root": model.root,
            "parent": model.parent,
            "max_model_len": model.context_len,
        }

    @routes.get("/v1/models")
    async def list_models() -> Response:
        """Each served model, once under each of its names."""
        data = [describe(name, model) for model in await models.listings() for name in model.names]
        day = time.strftime("%Y-%m-%d", time.gmtime(created))
        # The same list, where and as the clients of /v1/systemone read it.
        named = [{"name": m["id"], "description": m["root"], "release_date": day} for m in data]
        return json_response({"object": "list", "data": data, "models": named})

    @routes.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Response:
        found = await models.listing(model)
        return json_response(describe(model or found.names[0], found))

    return routes
