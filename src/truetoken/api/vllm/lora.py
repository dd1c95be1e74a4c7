"""vLLM's routes that load and unload adapters. They exist only if the operator turns them on."""

import asyncio

from pydantic import Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from truetoken.api.common.body import Body, BodyReader
from truetoken.api.common.router import Router
from truetoken.errors import InvalidRequestError, LoadError, ModelNotFoundError
from truetoken.service import ServedModels, Service, can_tokenize

_MAX_CHARS = 1024  # of a name or a path


class LoadBody(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool = Field(
        False,
        description="Replaces the adapter of that name, which stays if the new one fails to load.",
    )
    base_model_name: str | None = Field(
        None, description="One of several served models; by default the first."
    )


class UnloadBody(Body):
    lora_name: str


def router(models: ServedModels, reader: BodyReader) -> Router:
    routes = Router("Adapters")
    if not models.adapter_loaders:
        return routes
    one_at_a_time = asyncio.Lock()

    def served_adapter(name: str) -> Service | None:
        service = next((one for one in models if name in one.model_names), None)
        if service and service.parent is None:
            raise InvalidRequestError(f"lora_name {name!r} is a base model", "lora_name")
        return service

    @routes.post("/v1/load_lora_adapter", LoadBody)
    async def load_adapter(request: Request) -> Response:
        """Serves an adapter's folder or Hub name under `lora_name`."""
        body = await reader.read(request, LoadBody)
        name, path = _text("lora_name", body.lora_name), _text("lora_path", body.lora_path)
        base = await models.resolve(body.base_model_name, can_tokenize)
        if base not in models.adapter_loaders:
            raise InvalidRequestError("base_model_name is an adapter", "base_model_name")
        async with one_at_a_time:
            replaced = served_adapter(name)
            if replaced and not body.load_inplace:
                message = f"lora_name {name!r} is loaded already; set load_inplace to replace it"
                raise InvalidRequestError(message, "lora_name")
            try:
                adapter = await asyncio.to_thread(models.adapter_loaders[base], name, path)
            except LoadError as error:
                raise InvalidRequestError(error.marked, "lora_path") from None
            if replaced:
                models.remove(replaced)
            models.add(base.with_adapter(adapter))
        return _success(name, "added", body)

    @routes.post("/v1/unload_lora_adapter", UnloadBody)
    async def unload_adapter(request: Request) -> Response:
        """Running requests finish with the adapter. One from --lora-modules stays in memory."""
        body = await reader.read(request, UnloadBody)
        name = _text("lora_name", body.lora_name)
        async with one_at_a_time:
            if (service := served_adapter(name)) is None:
                message = f"No adapter is loaded under the name {name!r}."
                raise ModelNotFoundError(message, "lora_name", "model_not_found")
            models.remove(service)
        return _success(name, "removed", body)

    return routes


def _text(field: str, value: str) -> str:
    if not (0 < len(value) <= _MAX_CHARS and value.isprintable()):
        raise InvalidRequestError(f"{field} must be 1 to {_MAX_CHARS} printable characters", field)
    return value


def _success(name: str, verb: str, body: Body) -> Response:
    lines = [f"Success: LoRA adapter '{name}' {verb} successfully.", *body.warnings]
    return PlainTextResponse("\n".join(lines), headers={"X-Content-Type-Options": "nosniff"})
