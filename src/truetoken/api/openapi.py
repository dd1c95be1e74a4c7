"""Describes request bodies in /openapi.json, although routes read them without FastAPI's help."""

from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from truetoken.api.body import Body

_REF = "#/components/schemas/{model}"


def takes(model: type[Body]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads this body."""
    schema = {"$ref": _REF.format(model=model.__name__)}
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "responses": {"400": {"description": "Bad input. The error names the field."}},
    }


def describe_bodies(app: FastAPI) -> None:
    """Adds the schemas when the description is first asked for, to keep start-up short."""
    describe_routes = app.openapi

    def describe() -> dict[str, Any]:
        description = describe_routes()
        models = dict.fromkeys(_subclasses(Body))
        _, schemas = models_json_schema([(m, "validation") for m in models], ref_template=_REF)
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        app.openapi = lambda: description  # type: ignore[method-assign]
        return description

    app.openapi = describe  # type: ignore[method-assign]


def _subclasses(model: type[Body]) -> Iterator[type[Body]]:
    for child in model.__subclasses__():
        yield child
        yield from _subclasses(child)
