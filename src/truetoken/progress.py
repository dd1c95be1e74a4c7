"""A progress bar on stderr, which appears only once the work turns out to be long."""

import shutil
import sys
import threading
from collections.abc import Callable

_DELAY_S = 1.0
_REDRAW_S = 0.2
_LONG_PROMPT = 1024  # tokens

Count = Callable[[], tuple[int, int]]
"""Gives how much is done, and of how much. The second is 0 if there is no such work now."""


class Progress:
    """Counts finished work, and draws the count until it is closed.

    With `shown=None`, the bar is drawn only in a terminal or a notebook. A thread redraws it by
    the clock, since a single item may take minutes. For the same reason, it also shows how far the
    `prompt` that is being read has come.
    """

    def __init__(
        self, total: int, unit: str, shown: bool | None = None, prompt: Count = lambda: (0, 0)
    ) -> None:
        self.done = 0
        self._total, self._unit, self._prompt = total, unit, prompt
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw, name="truetoken-progress", daemon=True)
        if _is_watched() if shown is None else shown:
            self._thread.start()

    def advance(self, count: int) -> None:
        self.done = min(self.done + count, self._total)

    def close(self) -> None:
        """Returns once the bar has been erased."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _draw(self) -> None:
        self._closed.wait(_DELAY_S)
        while self._total <= 1:  # one item has no other progress to show
            self._draw_bar(self._prompt, "token", "Reading the prompt", lambda: "")
            if self._total or self._closed.wait(_REDRAW_S):
                break
        self._draw_bar(lambda: (self.done, self._total), self._unit, None, self._long_prompt)

    def _long_prompt(self) -> str:
        done, total = self._prompt()
        return f"reading {done}/{total} tokens" if total >= _LONG_PROMPT else ""

    def _draw_bar(
        self, count: Count, unit: str, title: str | None, note: Callable[[], str]
    ) -> None:
        """Returns once the progress is closed, or there is nothing left to count."""
        if self._closed.is_set() or not (first := count())[1]:
            return
        from tqdm import tqdm

        # Left to itself, tqdm draws nothing on a terminal that reports no size.
        columns, lines = shutil.get_terminal_size()
        with tqdm(
            desc=title,
            initial=first[0],
            total=first[1],
            unit=unit,
            unit_scale=unit == "B",
            leave=False,
            miniters=0,  # the clock runs on while nothing finishes
            smoothing=0,  # results come in bursts, so only the mean rate is steady
            ncols=columns - 1,
            nrows=lines,
        ) as bar:
            while not self._closed.wait(_REDRAW_S) and (now := count())[1]:
                bar.total = now[1]
                bar.set_postfix_str(note(), refresh=False)
                bar.update(now[0] - bar.n)


class ByteProgress(Progress):
    """Draws the bytes that `count` reports."""

    def __init__(self, title: str, count: Count) -> None:
        self._title, self._count = title, count
        super().__init__(0, "B")

    def _draw(self) -> None:
        while not self._closed.wait(_DELAY_S):
            self._draw_bar(self._count, self._unit, self._title, lambda: "")


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
