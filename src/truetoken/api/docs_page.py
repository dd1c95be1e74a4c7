"""GET /openapi.json, and /docs: the same as a page that holds no script and loads nothing."""

import base64
import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cache
from html import escape

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from truetoken.api.common.replies import json_response
from truetoken.api.common.router import Router
from truetoken.api.common.tool_set import Json

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
details { border-top: 1px solid #8884; padding: 0.4rem 0; }
summary { cursor: pointer; }
summary code { font-weight: bold; margin-right: 0.6rem; }
table { border-collapse: collapse; margin: 0.5rem 0; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: 0.15rem 0.8rem 0.15rem 0; }
pre { overflow-x: auto; padding: 0.5rem; background: #8882; }
"""
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; frame-ancestors 'none'"
_HEAD = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>truetoken's routes</title><style>{_STYLE}</style>
"""


def router(describe: Callable[[], Json]) -> Router:
    routes = Router()
    described = cache(describe)  # when it is first asked for, to keep start-up short
    page = cache(lambda: "".join(_page(described())))

    @routes.get("/openapi.json")
    def openapi(_: Request) -> Response:
        return json_response(described())

    @routes.get("/docs")
    def docs(_: Request) -> Response:
        return HTMLResponse(page(), headers={"Content-Security-Policy": _POLICY})

    return routes


def _page(description: Json) -> Iterator[str]:
    yield f"{_HEAD}<h1>truetoken {escape(description['info']['version'])}</h1>"
    yield '<p>Try a model in <a href="./">the playground</a>, or read this page as '
    yield '<a href="openapi.json">openapi.json</a>.</p>'
    by_tag: dict[str, list[str]] = {}
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            parts = by_tag.setdefault(operation.get("tags", ["Other"])[0], [])
            parts += _route(f"{method.upper()} {path}", operation, description)
    for tag, parts in by_tag.items():
        yield f"<h2>{escape(tag)}</h2>"
        yield from parts


def _route(name: str, operation: Json, description: Json) -> Iterator[str]:
    about = escape(operation.get("description") or operation["summary"])
    yield f"<details><summary><code>{escape(name)}</code> {about}</summary>"
    if "security" in operation:
        yield "<p>Needs the header <code>Authorization: Bearer KEY</code>.</p>"
    for body in operation.get("requestBody", {}).get("content", {}).values():
        schema = _resolved(body["schema"], description)
        for example in schema.get("examples", ()):
            yield f"<pre>{escape(json.dumps(example))}</pre>"
        yield "<table><tr><th>Field<th>Type<th>Meaning"
        yield from _rows(schema, description)
        yield "</table>"
    yield "</details>"


def _rows(schema: Json, description: Json, prefix: str = "") -> Iterator[str]:
    """A row for each field of an object, and for those of the objects in it."""
    for choice in _choices(schema, description):
        if isinstance(choice.get("items"), dict):
            yield from _rows(choice["items"], description, f"{prefix.removesuffix('.')}[].")
        for name, field in choice.get("properties", {}).items():
            kinds = dict.fromkeys(_type_name(each) for each in _choices(field, description))
            note = "Required. " * (name in choice.get("required", ())) + field.get(
                "description", ""
            )
            yield f"<tr><td><code>{escape(prefix + name)}</code>"
            yield f"<td>{escape(' or '.join(kinds))}<td>{escape(note)}"
            yield from _rows(field, description, f"{prefix}{name}.")


def _choices(schema: Json, description: Json) -> Iterator[Json]:
    """The schemas that a value may fit, apart from null."""
    schema = _resolved(schema, description)
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    for each in inner:
        yield from _choices(each, description)
    if not inner and schema.get("type") != "null":
        yield schema


def _type_name(schema: Json) -> str:
    words = [schema["const"]] if "const" in schema else schema.get("enum")
    return ", ".join(map(json.dumps, words)) if words else str(schema.get("type", "any"))


def _resolved(schema: Json, description: Json) -> Json:
    name = schema.get("$ref", "").rpartition("/")[2]
    found: Json = description["components"]["schemas"][name] if name else schema
    return found
