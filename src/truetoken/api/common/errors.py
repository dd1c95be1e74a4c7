"""The one table from our errors to HTTP statuses, and the body that each route gives an error."""

import logging
import re
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from truetoken.api.common.body import FIELD_NAME
from truetoken.api.common.paths import route_path
from truetoken.api.common.replies import json_response
from truetoken.api.common.router import ErrorBody, Router
from truetoken.errors import (
    EngineDeadError,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    TruetokenError,
)

logger = logging.getLogger(__name__)

REFUSAL = "truetoken.refusal"  # the entry of the ASGI scope in which an error leaves its reason


class BodyTooLargeError(InvalidRequestError):
    def __init__(self, limit_bytes: int) -> None:
        message = f"the body is larger than {limit_bytes} bytes (the server's --max-body-size)"
        super().__init__(message, code="request_too_large")


class UploadTimeoutError(InvalidRequestError):
    def __init__(self) -> None:
        super().__init__("the body came too slowly", code="request_timeout")


class UnauthorizedError(InvalidRequestError):
    def __init__(self) -> None:
        message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
        super().__init__(message, code="invalid_api_key")


class NotStoredError(InvalidRequestError):
    """The request names a response that is gone, or that another key made."""


class ForbiddenError(InvalidRequestError):
    """The request comes from a site that the operator has not allowed."""


# `Exception` is answered too, and then logged with its traceback by the server.
HANDLED = (TruetokenError, HTTPException, ClientDisconnect, Exception)

_STATUSES: tuple[tuple[type[Exception], int], ...] = (  # the first that fits
    (UnauthorizedError, 401),
    (ForbiddenError, 403),
    (ModelNotFoundError, 404),
    (NotStoredError, 404),
    (UploadTimeoutError, 408),
    (BodyTooLargeError, 413),
    (InvalidRequestError, 400),
    (OverloadedError, 429),
    (ClientDisconnect, 499),
    (EngineDeadError, 503),
)
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)


def message_of(error: Exception) -> str:
    """The error's message for a client. An error that is not ours gets a generic one."""
    if isinstance(error, HTTPException):
        return error.detail
    return str(error) if isinstance(error, TruetokenError) else "internal server error"


def reason_for_log(error: Exception) -> str:
    """Says for the log why a request failed. The message might quote a prompt, so it is unused."""
    if isinstance(error, HTTPException):
        return HTTPStatus(error.status_code).name.lower()
    kind = re.sub(r"(?<!^)(?=[A-Z])", "_", type(error).__name__.removesuffix("Error")).lower()
    if not isinstance(error, InvalidRequestError):
        return kind
    is_plain = error.param and FIELD_NAME.fullmatch(error.param)
    return (error.code or kind) + (f":{error.param}" if is_plain else "")


def log_unexpected(error: Exception) -> Exception:
    """Logs a stream's error unless it is one of ours, and returns it to be sent as an event."""
    if not isinstance(error, TruetokenError):
        logger.error("A stream failed", exc_info=error)
    return error


def headers_of(error: Exception) -> dict[str, str]:
    if isinstance(error, HTTPException):
        return dict(error.headers or {})
    return dict(_HEADERS.get(status_of(error), {}))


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


class ErrorReplies:
    """Answers an error in the protocol of the path that was asked for."""

    def __init__(self, routers: Iterable[Router]) -> None:
        self._routers = list(routers)

    def to(self, scope: Scope, error: Exception) -> Response:
        scope[REFUSAL] = reason_for_log(error)
        body = self._body_at(route_path(scope))(error)
        return json_response(body, status_of(error), headers_of(error))

    async def handle(self, request: Request, error: Exception) -> Response:
        return self.to(request.scope, error)

    def _body_at(self, path: str) -> ErrorBody:
        for router in self._routers:
            if router.error_body and router.has(path):
                return router.error_body
        for router in self._routers:
            if router.error_body and router.prefix and path.startswith(router.prefix + "/"):
                return router.error_body
        return error_body
