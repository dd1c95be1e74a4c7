"""caikit's JSON bodies: reading a request, describing it, and writing an error."""

import secrets
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from truetoken.api.caikit.parameters import MAX_FAULTS, ClosedBody, Parameters
from truetoken.api.common.body import B, BodyReader
from truetoken.api.common.errors import message_of, status_of
from truetoken.api.common.json_text import parse_json_body
from truetoken.errors import InvalidRequestError

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


class TaskBody(ClosedBody):
    model_id: str | None = None
    inputs: str | None = None

    def text(self) -> str:
        if self.inputs is None:
            raise InvalidRequestError("inputs is required", "inputs")
        return self.inputs


class GenerationBody(TaskBody):
    parameters: Parameters | None = None
    cache_salt: str | None = None


class TokenizationBody(TaskBody):
    parameters: ClosedBody | None = None  # there are none, but callers may send {}


class MisshapenBodyError(HTTPException):
    """A field is unknown or has the wrong JSON type."""

    def __init__(self, error: ValidationError) -> None:
        self.faults = [
            {"type": f["type"], "loc": [_shorten(step) for step in f["loc"]], "msg": f["msg"]}
            for f in error.errors(include_url=False, include_input=False)[:MAX_FAULTS]
        ]
        places = (f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in self.faults)
        super().__init__(422, "; ".join(places))


def _shorten(step: int | str) -> int | str:
    return step[:64] if isinstance(step, str) else step


class TaskReader(BodyReader):
    """Reads caikit's bodies, in which an unknown field is a 422 and not a warning."""

    def parse(self, content: bytes, model: type[B]) -> B:
        fields = {k: v for k, v in parse_json_body(content, self._limits).items() if v is not None}
        try:
            return model.model_validate(fields)
        except ValidationError as error:
            raise MisshapenBodyError(error) from None


def error_body(error: Exception) -> dict[str, Any]:
    body = {"details": message_of(error), "code": status_of(error), "id": secrets.token_hex(16)}
    if isinstance(error, MisshapenBodyError):
        body["additional_info"] = error.faults
    return body


def task_schema(model: type[TaskBody]) -> dict[str, Any]:
    """A body's JSON schema, inline and in the only form that caikit-nlp-client can read."""
    return _object_schema(model) | {"required": ["model_id", "inputs"]}


def _object_schema(model: type[ClosedBody]) -> dict[str, Any]:
    properties = {name: _schema(field.annotation) for name, field in model.model_fields.items()}
    return {"type": "object", "properties": properties}


def _schema(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is list:
        return {"type": "array", "items": _schema(get_args(kind)[0])}
    if get_args(kind):  # `X | None` or `Annotated[X, ...]`
        return _schema(get_args(kind)[0])
    if issubclass(kind, ClosedBody):
        return {"allOf": [_object_schema(kind)]}
    return {"type": _JSON_TYPES[kind]}
