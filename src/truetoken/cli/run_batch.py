"""`truetoken run-batch`: OpenAI's batch files, answered by the server's own routes."""

import asyncio
import hashlib
import json
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from truetoken.cli.flags import Only, settings_in
from truetoken.cli.local import loading
from truetoken.cli.model_flags import ModelFlags, SharedEngineConfig
from truetoken.config import Limits, ServiceConfig
from truetoken.errors import EngineDeadError
from truetoken.files.formats import Format, Records
from truetoken.files.jobs.columns import EncodingFlag
from truetoken.files.jobs.destination import OUTPUT_FLAGS, Destination, RestartFlags
from truetoken.files.jobs.run import CACHE_TOKENS, Job, run_job
from truetoken.files.opening import open_input
from truetoken.files.reader import Notes, Row, survey
from truetoken.service import ServedModels
from truetoken.service.preparation import SEEDS_OF_TASK
from truetoken.settings import REQUIRED, Topic, flag

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_PATH = re.compile(r"(?:/[\w.:-]+)+", re.ASCII)
_ROWS_IN_FLIGHT = 256
_RETRY_S = 0.1


@dataclass(frozen=True, kw_only=True)
class BatchFlags(RestartFlags, EncodingFlag):
    input_file: str = flag(
        REQUIRED, Topic.FILES, "JSONL or Parquet; - is standard input.", "--input-file", "-i"
    )
    output_file: str = flag(
        REQUIRED, Topic.FILES, "A JSONL file to write; - is standard output.", *OUTPUT_FLAGS
    )


def run_batch(
    flags: BatchFlags, chosen: ModelFlags, engine: SharedEngineConfig, config: ServiceConfig
) -> None:
    """Answer a file of requests in OpenAI's batch format, with no server."""
    destination = Destination(flags.output_file, flags)
    engine = replace(engine, max_cache_tokens=CACHE_TOKENS)
    engines, configs = chosen.configs(engine, destination.dated(config))
    with ExitStack() as stack:
        source = stack.enter_context(
            open_input(flags.input_file, destination.name, encoding=flags.encoding)
        )
        records = Records(source, Format.parquet if source.is_parquet else Format.jsonl, "body")
        rows = _Requests(records)
        num_rows = survey(rows, records).num_rows
        destination.refuse_to_erase(source.digest, num_rows)
        with loading():
            from truetoken.cli.services import served_models
            from truetoken.loading import load_all
            from truetoken.server.app import build_app
            from truetoken.server.monitoring.metrics import Metrics

            loaded = [stack.enter_context(closing(model)) for model in load_all(engines)]
        models, seed = served_models(loaded, configs, Metrics()), configs[0].seed or 0
        notes = stack.enter_context(closing(Notes(source)))
        batch = _Batch(build_app(models, on_loopback=False), models, seed, notes)
        job = Job(
            source=source,
            rows=rows,
            num_rows=num_rows,
            cards=[service.card for service in models],
            settings={
                "the command": "run-batch",
                "--seed": seed,
                "--encoding": source.encoding,
                "--served-model-name": [service.model_names for service in models],
                **{s.name: vars(config.limits)[s.field.name] for s in settings_in(Limits, Only())},
                **destination.date_setting,
            },
            process=batch.answer,
            opening=lambda row: _line(batch.names(row)).removesuffix(b"}\n"),
            rows_in_flight=_ROWS_IN_FLIGHT,
        )
        run_job(job, destination)


@dataclass(frozen=True)
class _Requests:
    """Rows whose text is the request's body."""

    records: Records

    def __iter__(self) -> Iterator[Row]:
        for line, cells, error in self.records:
            body = cells.get("body")
            if self.records.source.is_parquet and isinstance(body, str):
                try:
                    body = json.loads(body)
                except (ValueError, RecursionError):
                    body = None
            error = error or _fault_of(cells, body)
            kept = {name: cells.get(name) for name in ("custom_id", "url")}
            yield Row(line, kept, text="" if error else json.dumps(body), error=error)


def _fault_of(cells: dict[str, Any], body: object) -> str | None:
    if not isinstance(cells.get("custom_id"), str | int):
        return "custom_id must be a text"
    if str(cells.get("method") or "POST").upper() != "POST":
        return "method must be POST"
    if not (isinstance(url := cells.get("url"), str) and _PATH.fullmatch(url)):
        return "url must be a route's path, such as /v1/chat/completions"
    if not isinstance(body, dict):
        return "body must be an object"
    return "a batch cannot stream; leave out stream" if body.get("stream") else None


class _Batch:
    def __init__(self, app: "ASGIApp", models: ServedModels, seed: int, notes: Notes) -> None:
        import httpx

        self._models, self._seed, self._notes = models, seed, notes
        self._client = httpx.AsyncClient(
            transport=httpx.ASGITransport(app),  # a function call, with no socket
            base_url="http://localhost",
            headers={"content-type": "application/json"},
            trust_env=False,
        )

    def names(self, row: Row) -> dict[str, Any]:
        return {"id": f"batch_req_{self._digest(row)[:24]}", "custom_id": row.cells["custom_id"]}

    async def answer(self, row: Row) -> bytes:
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
            return _line({**self.names(row), "response": response, "error": None})
        return _line({**self.names(row), "response": response | {"body": None}, "error": body})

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
