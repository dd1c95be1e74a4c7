"""Describes request bodies in /openapi.json, although routes read them without FastAPI's help."""

from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from truetoken.api.body import Body
from truetoken.server.access import is_open

_REF = "#/components/schemas/{model}"


def takes(model: type[Body]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads this body."""
    schema = {"$ref": _REF.format(model=model.__name__)}
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "responses": {"400": {"description": "Bad input. The error names the field."}},
    }


def describe_bodies(app: FastAPI, *, needs_key: bool) -> None:
    """Adds the schemas when the description is first asked for, to keep start-up short."""
    describe_routes = app.openapi

    def describe() -> dict[str, Any]:
        description = describe_routes()
        models = dict.fromkeys(_subclasses(Body))
        _, schemas = models_json_schema([(m, "validation") for m in models], ref_template=_REF)
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        if needs_key:
            _describe_key(description)
        app.openapi = lambda: description  # type: ignore[method-assign]
        return description

    app.openapi = describe  # type: ignore[method-assign]


def _describe_key(description: dict[str, Any]) -> None:
    """Gives /docs its Authorize button."""
    description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            if not is_open(method.upper(), path):
                operation["security"] = [{"key": []}]


def _subclasses(model: type[Body]) -> Iterator[type[Body]]:
    for child in model.__subclasses__():
        yield child
        yield from _subclasses(child)
