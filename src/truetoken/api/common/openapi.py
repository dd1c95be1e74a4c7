"""The routes' description in OpenAPI's format."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from pydantic.json_schema import models_json_schema

from truetoken import __version__
from truetoken.api.common.router import Router, RouteSpec

_REF = "#/components/schemas/{model}"
_TEXT = {"type": "string"}

IsOpen = Callable[[str, str], bool]
"""Says of a method and a path whether they need no key."""


def describe_routes(
    routers: Sequence[Router], is_open: IsOpen | None, root_path: str
) -> dict[str, Any]:
    """`is_open` is None on a server without keys."""
    paths: dict[str, dict[str, Any]] = {}
    for router in routers:
        for operation in router.operations:
            method, path = operation.method, operation.route.path_format
            described = _describe(operation, router)
            if is_open and not is_open(method, path):
                described["security"] = [{"key": []}]
            paths.setdefault(path, {})[method.lower()] = described
    given = (operation.body for router in routers for operation in router.operations)
    bodies = dict.fromkeys(body for body in given if isinstance(body, type))
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_REF)
    components = {"schemas": schemas["$defs"]}
    if is_open:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    info = {"title": "truetoken", "version": __version__}
    servers = {"servers": [{"url": root_path}]} if root_path else {}
    return {"openapi": "3.1.0", "info": info, **servers, "paths": paths, "components": components}


def _describe(operation: RouteSpec, router: Router) -> dict[str, Any]:
    route = operation.route
    places = dict.fromkeys(route.param_convertors, "path") | dict.fromkeys(operation.query, "query")
    described: dict[str, Any] = {
        "tags": [router.tag],
        "summary": route.name.replace("_", " ").capitalize(),
        "description": inspect.getdoc(route.endpoint) or "",
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": _TEXT}
            for name, place in places.items()
        ],
        "responses": {"200": {"description": "Success"}},
    }
    if schema := operation.body:
        if isinstance(schema, type):
            schema = {"$ref": _REF.format(model=schema.__name__)}
            bad_input = {"description": "Bad input. The error names the field."}
            described["responses"][str(router.bad_input_status)] = bad_input
        content = {"application/json": {"schema": schema}}
        described["requestBody"] = {"required": True, "content": content}
    return described
