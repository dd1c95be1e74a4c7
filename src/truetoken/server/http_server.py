"""uvicorn, with the limits that it lacks. Only this file relies on its internals."""

import asyncio
import math
import socket
from functools import partial
from itertools import count
from typing import Any, cast

import httptools
import orjson
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from truetoken.api.common.errors import error_body
from truetoken.errors import OverloadedError
from truetoken.server.config import ServerConfig

_MAX_HEAD_BYTES = 64 * 1024
_MAX_PIPELINED_REQUESTS = 32
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep theirs, so that they close first
_TICKS_PER_S = 10


class HttpServer:
    """Runs uvicorn's phases one by one, so that signals and deadlines are left to the caller."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        protocol = partial(
            Connection, timeout_s=config.client_timeout_s, max_connections=config.max_connections
        )
        settings = uvicorn.Config(
            app,
            http=cast(type[asyncio.Protocol], protocol),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            ssl_keyfile=config.tls.keyfile if config.tls else None,
            ssl_certfile=config.tls.certfile if config.tls else None,
        )
        settings.load()
        self.loop_factory = settings.get_loop_factory()
        self._server = uvicorn.Server(settings)
        self._server.lifespan = settings.lifespan_class(settings)
        self._connections = cast(set[Connection], self._server.server_state.connections)
        self._ticks = count()

    async def start(self, listener: socket.socket) -> None:
        await self._server.startup([listener])

    async def tick(self) -> None:
        """Keeps the Date header current and drops stalled connections.

        Call it ten times a second.
        """
        await self._server.on_tick(number := next(self._ticks))
        if number % _TICKS_PER_S == 0:
            for connection in list(self._connections):
                connection.drop_if_stalled()

    async def stop(self) -> None:
        """Closes the port, and returns once every running request has ended."""
        await self._server.shutdown()

    def abort_connections(self) -> None:
        for connection in list(self._connections):
            connection.transport.abort()


class Connection(HttpToolsProtocol):
    """Limits idle time, the size of headers and the number of connections."""

    def __init__(self, *args: Any, timeout_s: float, max_connections: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout_s, self._max_connections = timeout_s, max_connections
        self._unanswered: list[RequestResponseCycle] = []
        self._idle_until = self.loop.time() + timeout_s  # infinite while a request is open
        self._head_bytes = 0  # received since the last whole head or piece of a body
        self._unsent_bytes, self._unsent_since = 0, 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= self._max_connections and not self._drop_an_idle_one():
            transport.write(_too_many_connections())
            transport.close()
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")

    def _parse(self, data: bytes) -> bytes:
        """Feeds the HTTP parser, and returns the bytes that must be parsed again.

        At an offer to upgrade, the parser skips the body and stops. We ignore the offer, so a new
        parser reads the same request without it.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
            return b"\r\n".join([*lines, b"", data[offer.args[0] :]])
        return b""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._idle_for(self._timeout_s)

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size > _MAX_HEAD_BYTES or len(self._unanswered) >= _MAX_PIPELINED_REQUESTS:
            raise ValueError("too much at once")  # the parser's caller answers 400 and closes
        if self.parser.get_method() == b"CONNECT":
            raise ValueError("this is no proxy")
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._idle_until, self._head_bytes = math.inf, 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
        self._idle_for(self.timeout_keep_alive)
        super().on_response_complete()

    def drop_if_stalled(self) -> None:
        """Ends a connection on which no request comes, or whose reply is not being read.

        Calling this once a second is cheaper than a timer for each request.
        """
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        if unsent != self._unsent_bytes:
            self._unsent_bytes, self._unsent_since = unsent, now
        if now > (self._unsent_since + self._timeout_s if unsent else self._idle_until):
            self.transport.abort()

    def _idle_for(self, seconds: float) -> None:
        if not self._unanswered:
            self._idle_until = self.loop.time() + seconds

    def _drop_an_idle_one(self) -> bool:
        idle = [
            other
            for other in self.connections
            if isinstance(other, Connection)
            and not (other._unanswered or other.transport.get_write_buffer_size())
        ]
        if not idle:
            return False
        victim = min(idle, key=lambda other: other._idle_until)
        self.connections.discard(victim)
        victim.transport.abort()
        return True


def _too_many_connections() -> bytes:
    body = orjson.dumps(error_body(OverloadedError("the server has too many connections")))
    return (
        b"HTTP/1.1 429 Too Many Requests\r\nretry-after: 1\r\nconnection: close\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
    )
