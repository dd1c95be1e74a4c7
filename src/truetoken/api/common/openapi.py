"""Describes request bodies in /openapi.json, although routes read them without FastAPI's help."""

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, FastAPI
from pydantic.json_schema import models_json_schema

from truetoken.api.common.body import Body

_REF = "#/components/schemas/{model}"

IsOpen = Callable[[str, str], bool]
"""Says of a method and a path whether they need no key."""


class takes(dict[str, Any]):
    """The `openapi_extra` of a route that reads this body. It also registers the body's schema."""

    def __init__(self, model: type[Body]) -> None:
        schema = {"$ref": _REF.format(model=model.__name__)}
        super().__init__(
            requestBody={"required": True, "content": {"application/json": {"schema": schema}}},
            responses={"400": {"description": "Bad input. The error names the field."}},
        )
        self.model = model


def describe_bodies(app: FastAPI, routers: Sequence[APIRouter], is_open: IsOpen | None) -> None:
    """Adds the schemas when the description is first asked for, to keep start-up short."""
    describe_routes = app.openapi

    def describe() -> dict[str, Any]:
        description = describe_routes()
        extras = (getattr(route, "openapi_extra", None) for r in routers for route in r.routes)
        models = dict.fromkeys(extra.model for extra in extras if isinstance(extra, takes))
        _, schemas = models_json_schema([(m, "validation") for m in models], ref_template=_REF)
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        if is_open:
            _describe_key(description, is_open)
        app.openapi = lambda: description  # type: ignore[method-assign]
        return description

    app.openapi = describe  # type: ignore[method-assign]


def _describe_key(description: dict[str, Any], is_open: IsOpen) -> None:
    """Marks the routes that need a key."""
    description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            if not is_open(method.upper(), path):
                operation["security"] = [{"key": []}]
