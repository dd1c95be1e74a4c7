"""Answers while the models are still loading."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from truetoken.api.common.errors import error_body
from truetoken.api.common.replies import json_response
from truetoken.api.vllm.health import HEALTH_CHECKS
from truetoken.errors import EngineDeadError


class UntilLoaded:
    """Says 503 to a health check, and makes every other request wait for the application."""

    def __init__(self, root_path: str) -> None:
        self._health_checks = HEALTH_CHECKS | {root_path + path for path in HEALTH_CHECKS}
        self._app: ASGIApp | None = None
        self._is_decided = asyncio.Event()

    def open(self, app: ASGIApp) -> None:
        self._app = app
        self._is_decided.set()

    def give_up(self) -> bool:
        """Refuses the requests that wait. Returns False if there is an application after all."""
        self._is_decided.set()
        return self._app is None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in self._health_checks:
            await self._is_decided.wait()
        await (self._app or self._unavailable())(scope, receive, send)

    def _unavailable(self) -> ASGIApp:
        reason = "could not be loaded" if self._is_decided.is_set() else "is loading"
        body = error_body(EngineDeadError(f"the model {reason}"))
        return json_response(body, 503, {"Retry-After": "1"})
