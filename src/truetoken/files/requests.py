"""Reads a file of requests in OpenAI's batch format."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from truetoken.files.formats import Records
from truetoken.files.reader import Row

_PATH = re.compile(r"(?:/[\w.:-]+)+", re.ASCII)


@dataclass(frozen=True)
class RequestRows:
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
