"""Talks to the one server that the user named, at a bounded rate."""

import json
import shlex
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from truetoken.audit.replies import AuditReply, AuditRequest, read_stream, read_whole
from truetoken.errors import TruetokenError

_TIMEOUT_S = 300  # for a whole reply
_MAX_REPLY_BYTES = 8 * 2**20
_ATTEMPTS = 3  # while the server is busy
_MAX_PAUSE_S = 20
_BUSY = (429, 503, 529)


class AuditError(TruetokenError):
    """The audit cannot go on."""


class UntestedError(Exception):
    """The server does not offer what a check needs."""


class FaultError(Exception):
    """A check failed. The requests show it: in order, or all at once if `are_together`."""

    def __init__(self, summary: str, *requests: AuditRequest, are_together: bool = False) -> None:
        super().__init__(summary)
        self.requests, self.are_together = requests, are_together


class AuditClient:
    """An HTTP client with no redirects and no proxy, so that the key goes to one server alone."""

    def __init__(self, url: str, *, api_key: str | None, requests_per_s: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise AuditError(f"URL must start with http:// or https://, and is {url!r:.80}")
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.num_requests = 0
        self._has_key = api_key is not None
        self._interval_s, self._next_at = 1 / requests_per_s, 0.0
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            self._http = httpx.Client(
                base_url=self.url, headers=headers, timeout=_TIMEOUT_S, trust_env=False
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise AuditError(f"the URL or the key is not valid: {error}") from None

    def close(self) -> None:
        self._http.close()

    def model_names(self) -> list[str]:
        """The models that the server lists, which may be none."""
        self._wait_for_turn(1)
        try:
            _, content = self._exchange("GET", AuditRequest("/models", {}))
            return [str(model["id"]) for model in json.loads(content)["data"]]
        except httpx.HTTPError as error:
            raise AuditError(f"cannot reach {self.url}: {error}") from None
        except (ValueError, TypeError, LookupError, RecursionError):
            return []

    def send(self, request: AuditRequest) -> AuditReply:
        self._wait_for_turn(1)
        return self._reply(request)

    def send_together(self, requests: Sequence[AuditRequest]) -> list[AuditReply]:
        self._wait_for_turn(len(requests))
        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(self._reply, requests))

    def curl(self, request: AuditRequest) -> str:
        """A shell command that sends the request again."""
        words = ["curl", "-s", self.url + request.path, "-H", "Content-Type: application/json"]
        key = ' -H "Authorization: Bearer $API_KEY"' if self._has_key else ""
        return f"{shlex.join(words)}{key} -d {shlex.quote(json.dumps(request.body))}"

    def _wait_for_turn(self, num_requests: int) -> None:
        time.sleep(max(self._next_at - time.monotonic(), 0))
        self._next_at = time.monotonic() + num_requests * self._interval_s
        self.num_requests += num_requests

    def _reply(self, request: AuditRequest) -> AuditReply:
        try:
            for attempts_left in reversed(range(_ATTEMPTS)):
                response, content = self._exchange("POST", request)
                if response.status_code not in _BUSY or not attempts_left:
                    break
                asked = response.headers.get("retry-after", "")
                pause_s = min(float(asked) if asked.isdecimal() else 2, _MAX_PAUSE_S)
                time.sleep(max(pause_s, self._interval_s))
            _check_status(request, response.status_code, content)
            return (read_stream if request.body.get("stream") else read_whole)(request, content)
        except (httpx.TimeoutException, httpx.ConnectError) as error:
            raise AuditError(f"{self.url} does not answer: {error}") from None
        except httpx.HTTPError as error:
            raise FaultError(f"the reply broke off: {error}", request) from None
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise FaultError(f"the reply cannot be read: {error!r:.200}", request) from None

    def _exchange(self, method: str, request: AuditRequest) -> tuple[httpx.Response, bytes]:
        deadline, content = time.monotonic() + _TIMEOUT_S, bytearray()
        with self._http.stream(method, request.path, json=request.body or None) as response:
            for piece in response.iter_bytes():
                content += piece
                if len(content) > _MAX_REPLY_BYTES or time.monotonic() > deadline:
                    raise ValueError("it does not end")
        return response, bytes(content)


def _check_status(request: AuditRequest, status: int, content: bytes) -> None:
    said = f"HTTP {status}: {content.decode(errors='replace')!r:.200}"
    if status in (401, 403):
        raise AuditError(f"the server refuses us ({said}); see --api-key")
    if status in _BUSY:
        raise AuditError(f"the server stays busy ({said}); try later, or lower --rate")
    if status >= 500 and status != 501:
        raise FaultError(f"a valid request got {said}", request)
    if status != 200:
        raise UntestedError(f"the server answers {said}")
