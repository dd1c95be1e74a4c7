"""A progress bar on stderr, which appears only once the work turns out to be long."""

import asyncio
import shutil
import sys
import time
from collections.abc import Awaitable
from typing import Any

_DELAY_S = 1.0
_REDRAW_S = 0.2


class Progress:
    """One thread advances it, and one shows it. `shown=None` asks whether anybody is watching."""

    def __init__(self, total: int, unit: str, shown: bool | None = None) -> None:
        self.done = 0
        self._total, self._unit = total, unit
        self._shown = _is_watched() if shown is None else shown
        self._started = time.monotonic()
        self._bar: Any = None

    def advance(self, count: int) -> None:
        self.done = min(self.done + count, self._total)

    def show(self) -> None:
        if self._bar is None and self._shown and time.monotonic() - self._started >= _DELAY_S:
            from tqdm import tqdm

            # Left to itself, tqdm draws nothing on a terminal that reports no size.
            columns, lines = shutil.get_terminal_size()
            self._bar = tqdm(
                total=self._total,
                initial=self.done,
                unit=self._unit,
                leave=False,
                miniters=0,  # the clock runs on while nothing finishes
                smoothing=0,  # results come in bursts, so only the mean rate is steady
                ncols=columns - 1,
                nrows=lines,
            )
        if self._bar is not None:
            self._bar.update(self.done - self._bar.n)

    async def during(self, work: Awaitable[None]) -> None:
        """Redraws by the clock, since a single item may take minutes."""

        async def redraw() -> None:
            while True:
                self.show()
                await asyncio.sleep(_REDRAW_S)

        redrawing = asyncio.create_task(redraw())
        try:
            await work
        finally:
            redrawing.cancel()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
