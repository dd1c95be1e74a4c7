"""Downloads that clients ask for. One runs at a time, and goes on if its clients leave."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from pathlib import Path

from truetoken.cards import PullProgress
from truetoken.config import EngineConfig
from truetoken.errors import LoadError, OverloadedError, UnsupportedModelError
from truetoken.pulling import Pull

_HUB_NAME = re.compile(
    r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::latest|(:\w[\w.-]{0,127}))?",
    re.ASCII,
)
_MOST_WAITING = 8
_REPORT_S = 0.5


def hub_name(name: str) -> str | None:
    """The name as OWNER/REPO[:TAG], if it is such a name."""
    found = _HUB_NAME.fullmatch(name)
    return found and found[1] + (found[2] or "")


class Download:
    def __init__(self, config: EngineConfig, turn: asyncio.Lock) -> None:
        self._pull = Pull(config)
        self.task = asyncio.create_task(self._run(turn), context=Context())
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def source(self) -> Path:
        """Waits for the model, and returns its checkpoint's source. Raises LoadError."""
        return await asyncio.shield(self.task)

    async def progress(self) -> AsyncIterator[PullProgress]:
        while not (await asyncio.wait([self.task], timeout=_REPORT_S))[0]:
            yield self._pull.progress()
        await self.source()

    async def _run(self, turn: asyncio.Lock) -> Path:
        async with turn:
            checkpoint = await asyncio.to_thread(self._pull.download)
            if self._pull.config.device == "cpu":
                with suppress(UnsupportedModelError):
                    await asyncio.to_thread(self._pull.prepare, checkpoint)
        return checkpoint.source


class Downloads:
    def __init__(self, config: EngineConfig) -> None:
        if config.trust_remote_code:
            raise LoadError(
                "with --trust-remote-code, --allow-downloads would let clients run code"
            )
        self._config, self._turn = config, asyncio.Lock()
        self._running: dict[str, Download] = {}

    def start(self, name: str) -> Download:
        """Joins the download of a `hub_name`, or starts it."""
        if name not in self._running:
            if len(self._running) >= _MOST_WAITING:
                raise OverloadedError(f"{_MOST_WAITING} downloads are waiting")
            # As an address, the name cannot be taken for a path.
            config = replace(self._config, model=f"https://huggingface.co/{name}")
            download = self._running[name] = Download(config, self._turn)
            download.task.add_done_callback(lambda _: self._running.pop(name))
        return self._running[name]
