"""GET /v1/models."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import BodyReader
from truetoken.api.common.replies import json_response
from truetoken.api.common.router import Router
from truetoken.service import Listing, ServedModels


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("OpenAI")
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
    async def list_models(_: Request) -> Response:
        """Each served model, once under each of its names."""
        data = [describe(name, model) for model in await models.listings() for name in model.names]
        day = time.strftime("%Y-%m-%d", time.gmtime(created))
        # The same list, where and as the clients of /v1/systemone read it.
        named = [{"name": m["id"], "description": m["root"], "release_date": day} for m in data]
        return json_response({"object": "list", "data": data, "models": named})

    @routes.get("/v1/models/{model:path}")
    async def retrieve_model(request: Request) -> Response:
        found = await models.listing(model := request.path_params["model"])
        return json_response(describe(model or found.names[0], found))

    return routes
