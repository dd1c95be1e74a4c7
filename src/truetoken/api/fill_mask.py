"""POST /v1/fill-mask: a masked model's likeliest tokens for each mask in a text."""

from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from truetoken.api.common.body import Body, BodyReader, Integer, Strings
from truetoken.api.common.logprobs import FLOOR
from truetoken.api.common.replies import json_response, render_reply, warnings_of
from truetoken.api.common.router import Router
from truetoken.measure.masked import fill_mask_job
from truetoken.service import ServedModels, can_fill_masks
from truetoken.service.service import new_call_id


class FillMaskRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"text": "The sky is [MASK]."}]})

    model: str | None = None
    text: str = Field(description="With the model's mask token, once or more.")
    top_k: Integer | None = Field(None, description="Tokens for each mask; by default 5.")
    candidates: Strings | None = Field(None, description="Words of one token, in place of top_k.")


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Scoring")

    @routes.post("/v1/fill-mask", FillMaskRequest)
    async def fill_mask(request: Request) -> Response:
        """For each mask, the likeliest tokens, or the candidates in their order."""
        body = await reader.read(request, FillMaskRequest)
        service = await models.resolve(body.model, can_fill_masks)
        job = await fill_mask_job(service, body.text, body.top_k, body.candidates, new_call_id())
        masks, texts = await job.run(), service.chat_token_texts

        def render() -> Response:
            data = [
                [
                    {"token": texts[i], "id": i, "logprob": max(logprob, FLOOR), "rank": rank}
                    for i, logprob, rank in tokens
                ]
                for tokens in masks
            ]
            names = {
                "model": service.model_names[0],
                "system_fingerprint": service.card.fingerprint,
            }
            return json_response({"object": "list", **names, "data": data, **warnings_of(body)})

        return await render_reply(sum(map(len, masks)), render)

    return routes
