"""A chat's model on a running server, reached by OpenAI's protocol."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx

from truetoken import sse
from truetoken.cli.chat.conversation import LEFT_OUT, History, Piece, cut_short, room_for_reply
from truetoken.errors import InvalidRequestError, TruetokenError

_TIMEOUT = httpx.Timeout(600, connect=10)


class ServerPartner:
    """Follows no redirect and uses no proxy, so that the key goes to one server alone."""

    def __init__(
        self, url: str, key: str | None, model: str | None, options: dict[str, Any]
    ) -> None:
        url = url if "://" in url else f"http://{url}"
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.name = model or f"the model at {url}"
        given = options | {"model": model}
        self._body: dict[str, Any] = {k: v for k, v in given.items() if v is not None}
        self._context_len: int | None = None
        self._num_dropped = 0
        with self._explaining():
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            self._http = httpx.Client(
                base_url=self._url, headers=headers, timeout=_TIMEOUT, trust_env=False
            )

    def check(self, messages: History) -> None:
        with self._explaining():
            self._describe(self._body.get("model"))

    def reply(self, messages: History) -> Generator[Piece, None, None]:
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body = self._body | {"messages": messages, "stream": True, "stream_options": usage}
        # A first turn has no older one to give way, and must not lose its own start.
        if self._context_len and any(message["role"] == "assistant" for message in messages):
            body["mean_gen_len"] = room_for_reply(self._body.get("max_tokens"), self._context_len)
        num_tokens, model = 0, None
        with self._explaining():
            with self._http.stream("POST", "/chat/completions", json=body) as response:
                _raise_if_refused(response)
                for data in map(sse.event_data, response.iter_lines()):
                    if data not in (None, sse.DONE):
                        piece = self._piece(chunk := json.loads(data or ""), num_tokens)
                        num_tokens, model = num_tokens + piece.num_tokens, chunk.get("model")
                        yield piece
            if self._context_len is None:
                with suppress(InvalidRequestError):
                    self._describe(model)

    def close(self) -> None:
        self._http.close()

    def _describe(self, model: str | None) -> None:
        """Learns the model's context. Only truetoken can be asked to drop old turns."""
        _raise_if_refused(
            response := self._http.get(f"/models/{quote(model)}" if model else "/models")
        )
        if (listed := response.json()).get("owned_by") == "truetoken":
            self._context_len = listed["max_model_len"]

    def _piece(self, chunk: dict[str, Any], num_before: int) -> Piece:
        if "error" in chunk:
            raise InvalidRequestError(_message_of(chunk))
        (choice,) = chunk["choices"] or [{"delta": {}}]
        delta, notes = choice["delta"], [f"warning: {text}" for text in chunk.get("warnings", ())]
        if "model" not in self._body and (model := chunk.get("model")):
            self._body["model"] = model  # so that later turns go to the same one
            notes.append(f"The server chose {model}.")
        text = delta.get("content") or ""
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        if (dropped := chunk.get("dropped_messages")) is not None:
            notes += [LEFT_OUT] * (dropped > self._num_dropped)
            self._num_dropped = dropped
        if choice.get("finish_reason") == "length":
            notes.append(cut_short(is_context_full=choice.get("finish_cause") == "TOKEN_LIMIT"))
        usage = chunk.get("usage")
        count = usage["completion_tokens"] - num_before if usage else int(bool(text or reasoning))
        return Piece(text, reasoning, count, tuple(notes))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except TruetokenError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise TruetokenError(f"cannot talk to {self._url}: {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError):
            raise TruetokenError(f"{self._url} does not answer in OpenAI's protocol") from None


def _raise_if_refused(response: httpx.Response) -> None:
    if response.status_code == 401:
        raise TruetokenError("the server wants a valid key; give it with --api-key")
    if response.status_code != 200:
        raise InvalidRequestError(_message_of(json.loads(response.read())))


def _message_of(reply: dict[str, Any]) -> str:
    error = reply["error"]
    return "".join(filter(str.isprintable, error if isinstance(error, str) else error["message"]))
