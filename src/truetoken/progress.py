"""A progress bar on stderr, which appears only once the work turns out to be long."""

import shutil
import sys
import threading

_DELAY_S = 1.0
_REDRAW_S = 0.2


class Progress:
    """Counts finished work, and draws the count until it is closed.

    With `shown=None`, the bar is drawn only in a terminal or a notebook. A thread redraws it by
    the clock, since a single item may take minutes.
    """

    def __init__(self, total: int, unit: str, shown: bool | None = None) -> None:
        self.done = 0
        self._total, self._unit = total, unit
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
        if self._closed.wait(_DELAY_S):
            return
        from tqdm import tqdm

        # Left to itself, tqdm draws nothing on a terminal that reports no size.
        columns, lines = shutil.get_terminal_size()
        with tqdm(
            total=self._total,
            initial=self.done,
            unit=self._unit,
            leave=False,
            miniters=0,  # the clock runs on while nothing finishes
            smoothing=0,  # results come in bursts, so only the mean rate is steady
            ncols=columns - 1,
            nrows=lines,
        ) as bar:
            while not self._closed.wait(_REDRAW_S):
                bar.update(self.done - bar.n)


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
