"""The request fields and the reply envelope of the routes that embed, rerank and classify."""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any, ClassVar, Literal, TypeVar

import orjson
from pydantic import ConfigDict, Field, SkipValidation
from starlette.responses import Response

from truetoken.api.common.body import Body, Integer
from truetoken.api.common.replies import json_response, render_reply, warnings_of
from truetoken.service import Service
from truetoken.service.pooling import PoolingResult
from truetoken.service.pooling_inputs import PoolingOptions

T = TypeVar("T")

POOLING_TAG = "Embeddings, reranking and classification"
InputSource = str | list[str] | list[int] | list[list[int]]
_NUMBERS_PER_ENTRY = 16  # take as long to write as one token with its logprob


def example_body(**body: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


class PoolingBody(Body):
    not_offered: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "messages": (),
        "priority": (0,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "max_chunks_per_doc": (1,),
    }

    model: str | None = None
    user: str | None = Field(None, description="Has no effect.")
    truncate_prompt_tokens: Integer | None = Field(
        None, description="Cuts each input to so many tokens; -1 keeps as many as fit."
    )
    truncate: bool | None = Field(
        None, description="True is truncate_prompt_tokens: -1. False refuses a long input."
    )
    truncation_side: Literal["left", "right"] | None = Field(None, description="By default, right.")
    cache_salt: str | None = Field(None, description="Only equal salts share cached prefixes.")

    def options(self) -> PoolingOptions:
        values = {field.name: getattr(self, field.name, None) for field in fields(PoolingOptions)}
        if self.truncate and self.truncate_prompt_tokens is None:
            values["truncate_prompt_tokens"] = -1
        values["auto_truncate"] = self.truncate
        return PoolingOptions(**values)


class InputBody(PoolingBody):
    input: SkipValidation[InputSource]
    add_special_tokens: bool | None = Field(None, description="By default, to texts alone.")

    def sources(self) -> list[Any]:
        is_list = isinstance(self.input, list)
        if is_list and (not self.input or isinstance(self.input[0], str | list)):
            return list(self.input)
        return [self.input]


async def list_response(
    kind: str,
    service: Service,
    body: Body,
    result: PoolingResult,
    items: Iterable[dict[str, Any]],
    names: Mapping[str, str] | None = None,
) -> Response:
    warn_of_cuts(service, body, result, names or {})

    def render() -> Response:
        data = [orjson.Fragment(orjson.dumps(item)) for item in items]
        listing = {"object": "list", "created": int(time.time()), "data": data}
        return json_response(listing | pooling_envelope(kind, service, body, result))

    return await render_vectors(result, render)


async def render_vectors(result: PoolingResult, render: Callable[[], T]) -> T:
    return await render_reply(result.rows.size // _NUMBERS_PER_ENTRY, render)


def warn_of_cuts(
    service: Service, body: Body, result: PoolingResult, names: Mapping[str, str]
) -> None:
    """Warns of inputs that were cut unasked. `names` maps the service's fields to the route's."""
    if places := [names.get(param, param) + index for param, index in result.cut_unasked]:
        body.warnings.append(
            f"Cut to fit the model's context of {service.card.context_len} tokens: "
            f"{', '.join(places)}."
        )


def pooling_envelope(
    kind: str, service: Service, body: Body, result: PoolingResult
) -> dict[str, Any]:
    return {
        "id": f"{kind}-{secrets.token_hex(16)}",
        "model": service.model_names[0],
        "system_fingerprint": service.card.fingerprint,
        "usage": {"prompt_tokens": result.num_tokens, "total_tokens": result.num_tokens},
        **warnings_of(body),
    }
