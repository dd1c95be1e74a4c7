"""Reads replies as servers really write them: in either shape of logprobs, whole or streamed."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from truetoken import sse

_Json = Mapping[str, Any]


class AuditRequest(NamedTuple):
    path: str  # under the server's /v1
    body: _Json

    def changed(self, **fields: object) -> "AuditRequest":
        """A copy with these fields in its body. None leaves a field out."""
        body = {name: value for name, value in {**self.body, **fields}.items() if value is not None}
        return AuditRequest(self.path, body)


class ReportedToken(NamedTuple):
    """What the server says of one token."""

    data: bytes
    logprob: float | None
    top: tuple[tuple[bytes, float], ...]
    offset: int | None = None


@dataclass(frozen=True, kw_only=True)
class AuditReply:
    request: AuditRequest
    text: str
    reasoning: str
    entries: tuple[ReportedToken, ...]
    finish_reason: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    is_closed: bool = True  # a stream ended with [DONE]


def read_whole(request: AuditRequest, content: bytes) -> AuditReply:
    """Parses an unstreamed reply.

    Raises ValueError, TypeError, LookupError or AttributeError if it is malformed.
    """
    reply = json.loads(content)
    if not reply["choices"]:
        raise ValueError("it has no choice")
    return _add_up(request, [reply], is_closed=True)


def read_stream(request: AuditRequest, content: bytes) -> AuditReply:
    lines = (line.decode(errors="replace") for line in content.splitlines())
    events = [data for line in lines if (data := sse.event_data(line)) is not None]
    chunks = [json.loads(event) for event in events if event != sse.DONE]
    if not chunks:
        raise ValueError("it has no event")
    return _add_up(request, chunks, is_closed=events[-1] == sse.DONE)


def _add_up(request: AuditRequest, chunks: list[_Json], *, is_closed: bool) -> AuditReply:
    if errors := [chunk["error"] for chunk in chunks if chunk.get("error")]:
        raise ValueError(f"it holds the error {errors[0]}")
    choices = [choice for chunk in chunks for choice in (chunk.get("choices") or ())[:1]]
    parts = [choice.get("message") or choice.get("delta") or choice for choice in choices]
    usage = _last(chunk.get("usage") for chunk in chunks) or {}
    counts = [usage.get(name) for name in ("prompt_tokens", "completion_tokens")]
    prompt_tokens, completion_tokens = (None if n is None else int(n) for n in counts)
    return AuditReply(
        request=request,
        text="".join(part.get("content") or part.get("text") or "" for part in parts),
        reasoning="".join(p.get("reasoning") or p.get("reasoning_content") or "" for p in parts),
        entries=tuple(entry for choice in choices for entry in _entries(choice.get("logprobs"))),
        finish_reason=_last(choice.get("finish_reason") for choice in choices),
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        is_closed=is_closed,
    )


def _last(values: Iterable[Any]) -> Any:
    return [None, *filter(None, values)][-1]


def _entries(logprobs: _Json | None) -> Iterator[ReportedToken]:
    if not logprobs:
        return
    for item in logprobs.get("content") or ():  # chat's shape, which llama.cpp uses everywhere
        top = tuple((_bytes(x), float(x["logprob"])) for x in item.get("top_logprobs") or ())
        yield ReportedToken(_bytes(item), _number(item["logprob"]), top)
    if not (tokens := logprobs.get("tokens")):
        return
    columns = [logprobs.get(name) for name in ("token_logprobs", "top_logprobs", "text_offset")]
    if any(column and len(column) != len(tokens) for column in columns):
        raise ValueError("the arrays of its logprobs differ in length")
    filled = (column or [None] * len(tokens) for column in columns)
    for token, logprob, row, offset in zip(tokens, *filled, strict=True):
        top = tuple((_unescaped(text), float(value)) for text, value in (row or {}).items())
        yield ReportedToken(
            _unescaped(token), _number(logprob), top, None if offset is None else int(offset)
        )


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _bytes(item: _Json) -> bytes:
    return bytes(list(item["bytes"])) if item.get("bytes") else _unescaped(item["token"])


def _unescaped(token: str) -> bytes:
    if token.startswith("bytes:\\x"):
        return token.removeprefix("bytes:").encode().decode("unicode_escape").encode("latin-1")
    return token.encode(errors="replace")
