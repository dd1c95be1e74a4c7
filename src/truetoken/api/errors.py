"""The one table from our errors to HTTP statuses, and OpenAI's error body."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from truetoken.api.replies import json_response
from truetoken.errors import (
    EngineDeadError,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    TruetokenError,
)


class BodyTooLargeError(InvalidRequestError):
    def __init__(self, limit_bytes: int) -> None:
        super().__init__(f"the body is larger than {limit_bytes} bytes", code="request_too_large")


# `Exception` is answered too, and then logged with its traceback by the server.
HANDLED = (TruetokenError, HTTPException, ClientDisconnect, Exception)

_STATUSES: tuple[tuple[type[Exception], int], ...] = (  # the first that fits
    (ModelNotFoundError, 404),
    (BodyTooLargeError, 413),
    (InvalidRequestError, 400),
    (OverloadedError, 429),
    (ClientDisconnect, 499),
    (EngineDeadError, 503),
)


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)


def message_of(error: Exception) -> str:
    """Only our own errors' text is meant for clients."""
    if isinstance(error, HTTPException):
        return error.detail
    return str(error) if isinstance(error, TruetokenError) else "internal server error"


def headers_of(error: Exception) -> dict[str, str]:
    if isinstance(error, HTTPException):
        return dict(error.headers or {})
    return {"Retry-After": "1"} if isinstance(error, OverloadedError) else {}


def error_body(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": message_of(error),
            "type": "rate_limit_error" if status == 429 else kind,
            "param": error.param if isinstance(error, InvalidRequestError) else None,
            "code": error.code if isinstance(error, InvalidRequestError) else None,
        }
    }


async def handle(request: Request, error: Exception) -> Response:
    return json_response(error_body(error), status_of(error), headers_of(error))
