"""A sequence's images: how the cache knows their rows, and the work that gives their vectors."""

import hashlib
import logging
import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Generator, Iterator
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from truetoken.batch import GivenRows, ModelShape, Span, Vision
from truetoken.errors import TruetokenError
from truetoken.types import PlacedView, Request

logger = logging.getLogger(__name__)

KEPT_VECTOR_BYTES = 128 << 20
_Vectors = NDArray[np.float32]
ViewKey = tuple[str | None, int]  # the cache's salt, and the view's cache token


class SequenceImages:
    """The views in one sequence's prompt."""

    def __init__(self, request: Request, shape: ModelShape) -> None:
        assert shape.vision
        self.views, self._request = request.views, request
        self._vision, self.are_joined = shape.vision, bool(shape.joined_rows)
        self.current: _Vectors | None = None  # keeps the view that is being read in memory
        self._view_ends = [view.end for view in self.views]
        # Another question about an image goes on from its end.
        last_views = zip(self.views, [*(view.number for view in self.views[1:]), 0], strict=True)
        self.ends = [view.end for view, next_number in last_views if next_number == 0]

    def cache_token(self, view: PlacedView) -> int:
        """What each of the view's rows is to the cache: a whole SHA-256, below every token id."""
        name = f"{self._vision.identity} {view.number} ".encode() + view.image.digest
        return -1 - int.from_bytes(hashlib.sha256(name).digest())

    def key(self, view: PlacedView) -> ViewKey:
        return self._request.cache_salt, self.cache_token(view)

    def cache_tokens(self) -> list[int]:
        tokens = list(self._request.prompt_ids)
        for view in self.views:
            tokens[view.start : view.end] = [self.cache_token(view)] * view.num_rows
        return tokens

    def between(self, start: int, end: int) -> Iterator[PlacedView]:
        """The views that have a row among these positions."""
        for view in self.views[bisect_right(self._view_ends, start) :]:
            if view.start >= end:
                return
            yield view

    def rotary_positions(self, start: int, end: int) -> NDArray[np.int32] | None:
        if not self._vision.has_grid_positions:
            return None
        of_prompt, shift = self._grid_positions
        later = np.arange(max(start, len(of_prompt)), end, dtype=np.int32) + shift
        return np.vstack([of_prompt[start:end], later[:, None].repeat(3, axis=1)])

    @cached_property
    def _grid_positions(self) -> tuple[NDArray[np.int32], int]:
        """Those up to the last view's end, and what later positions gain.

        A view that begins at p gives its rows (p, p + row, p + column), and takes as many
        positions as its longer side has rows.
        """
        positions, shift, done = np.empty((self.views[-1].end, 3), np.int32), 0, 0
        for view in self.views:
            positions[done : view.start] = np.arange(done, view.start)[:, None] + shift
            places = np.indices((1, *view.grid[::-1])).reshape(3, -1).T
            positions[view.start : view.end] = places + view.start + shift
            shift, done = shift + max(view.grid) - view.num_rows, view.end
        return positions, shift


class ImageEncoder:
    """Encodes the views that sequences wait for, one at a time, and keeps the latest results."""

    def __init__(self, vision: Vision) -> None:
        self._vision = vision
        self._kept: OrderedDict[ViewKey, _Vectors] = OrderedDict()  # least recently used first
        self._kept_bytes = 0
        self._known = WeakValueDictionary[ViewKey, _Vectors]()  # with those that sequences hold
        self._wanted: dict[ViewKey, tuple[PlacedView, SequenceImages]] = {}  # by this step's plan
        self._faults: dict[ViewKey, str] = {}  # for the next plan
        self._work: tuple[ViewKey, Generator[bool, None, _Vectors]] | None = None
        self._owner: SequenceImages | None = None  # while it runs, the work is not abandoned
        self._overrun = 0.0  # seconds that the tower has had beyond its share

    def span_end(self, images: SequenceImages, start: int, end: int, may_exceed: bool) -> int:
        """Where a span that is meant to end at `end` can end, which may be at its start.

        It stops at a view that is not encoded yet, and asks for that. Rows that see each other are
        never divided: only with `may_exceed` does a span that begins among them go past `end`.
        """
        for view in images.between(start, end):
            if (key := images.key(view)) not in self._known:
                self._wanted.setdefault(key, (view, images))
                return max(start, view.start)
            if images.are_joined and view.end > end:
                return view.end if view.start <= start and may_exceed else max(start, view.start)
        return end

    def fault(self, images: SequenceImages, position: int) -> str | None:
        """Why the view at this position could not be encoded, if it has just failed."""
        views = images.between(position, position + 1)
        return next((self._faults.get(images.key(view)) for view in views), None)

    def with_images(self, span: Span, images: SequenceImages) -> Span:
        end, given = span.start + len(span.token_ids), []
        for view in images.between(span.start, end):
            if (key := images.key(view)) in self._kept:
                self._kept.move_to_end(key)
            given.append(GivenRows(view.start, self._known[key]))
        images.current = given[-1].vectors if given else None
        return span._replace(given=given, rotary_positions=images.rotary_positions(span.start, end))

    def advance(self, step_seconds: float | None) -> bool:
        """Works for about as long as the step before took, or with no step for one part.

        A part may take as long as several steps, which then pass without work. Returns whether it
        has done any.
        """
        wanted, self._wanted = self._wanted, {}
        for key in self._faults:
            wanted.pop(key, None)
        self._faults = {}
        if self._work is None or not (self._owner or self._work[0] in wanted):
            if not wanted:
                return False
            key, (view, self._owner) = next(iter(wanted.items()))
            self._work = key, self._vision.encode(view)
        if step_seconds is not None and self._overrun > step_seconds:
            self._overrun -= step_seconds
            return False
        seconds = 0 if step_seconds is None else step_seconds - self._overrun
        (key, work), deadline, has_worked = self._work, time.perf_counter() + seconds, False
        try:
            while next(work):
                has_worked = True
                if time.perf_counter() >= deadline:
                    break
            return has_worked
        except StopIteration as done:
            self._keep(key, done.value)
        except (TruetokenError, MemoryError) as error:
            logger.error("An image could not be read: %s", str(error) or "too little memory")
            self._faults[key] = "the model could not read an image; the server's log says why"
        finally:
            self._overrun = max(0, time.perf_counter() - deadline)
        self._work = None
        return True

    def forget(self, images: SequenceImages, *, is_last: bool) -> None:
        """Notes that a sequence has ended. After the last one, the working memory is freed."""
        if images is self._owner:
            self._owner = None
        if is_last:
            self._work = None
            self._vision.rest()

    def _keep(self, key: ViewKey, vectors: _Vectors) -> None:
        """The newest stays, however large, so that the sequence which waits for it can go on."""
        self._kept_bytes += vectors.nbytes
        while self._kept and self._kept_bytes > KEPT_VECTOR_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
        self._kept[key] = self._known[key] = vectors
