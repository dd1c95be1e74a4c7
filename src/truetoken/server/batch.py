"""Answers the rows of a batch file through the server's own routes, with no socket."""

import asyncio
import hashlib
import json
import random
from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial
from typing import Any, TypeVar

import httpx

from truetoken.errors import EngineDeadError
from truetoken.files.reader import Notes, Row
from truetoken.measure.ordered import CAPACITY, Job, iterate_in_order, weight_of
from truetoken.server.app import build_app
from truetoken.service import ServedModels
from truetoken.service.preparation import SEEDS_OF_TASK

T = TypeVar("T")

_RETRY_S = 0.1
_CHARS_PER_TOKEN = 4


class _Loop:
    """An event loop in this thread, which runs while the thread waits for it."""

    def __init__(self, runner: asyncio.Runner) -> None:
        self._runner = runner

    def run(self, work: Coroutine[Any, Any, T], /) -> T:
        return self._runner.run(work)

    def call_soon(self, callback: Callable[[], None]) -> None:
        callback()


class BatchAnswerer:
    """Gives each row's line of the output."""

    def __init__(self, models: ServedModels, seed: int, notes: Notes, num_engines: int) -> None:
        self._models, self._seed, self._notes = models, seed, notes
        self._capacity = CAPACITY * num_engines
        self._client = httpx.AsyncClient(
            transport=httpx.ASGITransport(build_app(models, on_loopback=False)),
            base_url="http://localhost",
            headers={"content-type": "application/json"},
            trust_env=False,
        )

    def answers(self, rows: Iterable[tuple[int, Row]]) -> Generator[bytes, None, None]:
        jobs = (
            Job(partial(self._answer, row), weight_of(2, len(row.text) // _CHARS_PER_TOKEN))
            for _, row in rows
        )
        with asyncio.Runner() as runner:
            yield from iterate_in_order(jobs, _Loop(runner), self._capacity)

    def opening(self, _: int, row: Row) -> bytes:
        """What the row's line starts with, whatever its reply."""
        return _line(self._names(row)).removesuffix(b"}\n")

    def _names(self, row: Row) -> dict[str, Any]:
        return {"id": f"batch_req_{self._digest(row)[:24]}", "custom_id": row.cells["custom_id"]}

    async def _answer(self, row: Row) -> bytes:
        digest = self._digest(row)
        if row.error:
            status, body = 400, {"message": row.error, "type": "invalid_request_error"}
        else:
            SEEDS_OF_TASK.set(random.Random(digest))  # a resumed run samples the same
            status, body = await self._post(row)
            if status != 200:
                reason = ": its model or its URL is not served here" * (status == 404)
                self._notes.add(row.line, f"the request failed with status {status}{reason}")
        response = {"status_code": status, "request_id": f"req_{digest[24:48]}", "body": body}
        if status == 200:
            return _line({**self._names(row), "response": response, "error": None})
        return _line({**self._names(row), "response": response | {"body": None}, "error": body})

    async def _post(self, row: Row) -> tuple[int, Any]:
        """The status, and the reply or its error."""
        url = row.cells["url"]
        while (reply := await self._client.post(url, content=row.text)).status_code == 429:
            await asyncio.sleep(_RETRY_S)  # other rows of this run fill a queue
        if not self._models.healthy:
            raise EngineDeadError("the engine has failed; --resume goes on from the finished rows")
        is_json = reply.headers.get("content-type", "").startswith("application/json")
        body = reply.json() if is_json else None
        if reply.is_success:
            return (200, body) if is_json else (400, {"message": f"{url} streams; a batch cannot"})
        error = body.get("error") if isinstance(body, dict) else None
        return reply.status_code, error if isinstance(error, dict) else {"message": reply.text}

    def _digest(self, row: Row) -> str:
        origin = json.dumps([self._seed, row.line, row.cells["custom_id"]])
        return hashlib.sha256(origin.encode()).hexdigest()


def _line(value: dict[str, Any]) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
