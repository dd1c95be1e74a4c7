"""One sequence's state in the recurrent layers, and the snapshots that it leaves in the cache."""

from collections import deque
from collections.abc import Callable, Collection, Hashable

from truetoken.batch import BLOCK_SIZE, CacheStore
from truetoken.engine.cache.pages import Page, PagePool

# A state is as large as the keys and values of hundreds of tokens, so most positions keep none.
# Snapshots at the short stride are the first pages to be evicted.
_SHORT_STRIDE, _LONG_STRIDE = 256, 1024
# The next turn of a chat may repeat a reply without its last few tokens. So while a reply grows,
# the ends of its latest blocks keep a snapshot.
_NUM_RECENT = 2

# Where the snapshot for a position is attached, and under which key.
Home = tuple[dict[Hashable, Page], Hashable]


def snapshot_positions(start: int, end: int, resume_points: Collection[int]) -> list[int]:
    """The positions above `start`, up to `end`, that keep a snapshot if there is room."""
    strides = range(start - start % _SHORT_STRIDE, end + 1, _SHORT_STRIDE)
    return sorted(position for position in {*resume_points, *strides} if start < position <= end)


class RecurrentState:
    """One sequence's recurrent state.

    Cached snapshots are read-only: a span saves to a new page.
    """

    def __init__(
        self, pool: PagePool, home_of: Callable[[int], Home], position: int, reply_start: int | None
    ) -> None:
        self._pool = pool
        self._size = pool.page_bytes[CacheStore.STATES]
        self._home_of = home_of
        self._position = position
        self._reply_start = reply_start
        self._current: Page | None = None  # None at position 0, and while a span overwrites it
        if position:
            home, key = home_of(position)
            self._current = home[key]
            self._current.hold()
            self._current.high_priority = True
        self._reserved: list[Page] = []
        self._saved: dict[int, Page] = {}  # by position; written by spans, and not yet committed
        self._snapshots: list[Page] = []
        self._recent: deque[Page] = deque()

    def bytes_missing(self, num_drafts: int) -> int:
        is_own = self._current is not None and not self._current.is_cached
        return max(0, num_drafts + (not is_own) - len(self._reserved)) * self._size

    def take_over(self) -> None:
        """Uncaches the current snapshot if nobody else holds it, so that its page can be reused."""
        if self._current is not None and self._current.holders == 1:
            self._current.detach()

    def reserve(self, num_drafts: int) -> None:
        while self.bytes_missing(num_drafts):
            self._reserved.append(Page(self._pool, CacheStore.STATES))

    def plan(
        self, start: int, end: int, num_drafts: int, resume_points: Collection[int]
    ) -> tuple[int | None, list[tuple[int, int]]]:
        """A span's `state` and `saves`. Any of its last tokens, the drafts, may be rejected."""
        if start == self._position:
            self._release_saved()
        source, certain = self._saved.get(start, self._current), end - num_drafts
        saves = {}
        for position in snapshot_positions(start, certain - 1, resume_points):
            if self._pool.room >= self._size:
                saves[position] = Page(self._pool, CacheStore.STATES)
        for position in range(max(certain, start + 1), end + 1):
            if position == end and certain > start and source and not source.is_cached:
                saves[position], self._current = source, None
            else:
                saves[position] = self._reserved.pop()
        self._saved |= saves
        return source.id if source else None, [(p - start, page.id) for p, page in saves.items()]

    def drop_reserved(self) -> None:
        while self._reserved:
            self._reserved.pop().release()

    def skip(self, position: int, page: Page) -> None:
        """Takes `page` as the state at `position`, as if a span had saved it there."""
        page.hold()
        self._saved = {position: page}

    def commit(self, position: int, resume_points: Collection[int]) -> None:
        """Goes on from the state at `position`, and publishes the snapshots up to there."""
        for at, page in self._saved.items():
            if at > position:
                break
            in_reply = self._reply_start is not None and at > self._reply_start
            if at in resume_points or at % _SHORT_STRIDE == 0:
                page.high_priority = at in resume_points or at % _LONG_STRIDE == 0 or in_reply
                self._snapshots.append(self._publish(at, page))
            elif at % BLOCK_SIZE == 0 and in_reply:
                self._publish_recent(at, page)
        if position != self._position:
            if self._current is not None:
                self._current.release()
            self._position, self._current = position, self._saved.pop(position)
        self._release_saved()
        self.drop_reserved()

    def publish_current(self) -> None:
        """Caches the latest state, which no span may overwrite from now on."""
        if self._current is not None:
            # A text that was only scored is seldom continued, and thousands may come at once.
            self._current.high_priority = self._reply_start is not None or self._current.is_cached
            self._publish(self._position, self._current).refresh()

    def release(self) -> None:
        """Frees the pages. The latest state stays cached, for a next turn or after a preemption."""
        self._release_saved()
        self.drop_reserved()
        for page in (*self._snapshots, *self._recent):
            page.refresh()
        self.publish_current()
        if self._current is not None:
            self._current.release()

    def _publish(self, position: int, page: Page) -> Page:
        """Returns the position's snapshot, which another sequence may have made first."""
        home, key = self._home_of(position)
        if key not in home:
            page.attach(home, key)
        return home[key]

    def _publish_recent(self, position: int, page: Page) -> None:
        if self._publish(position, page) is page:
            self._recent.append(page)
        if len(self._recent) > _NUM_RECENT and not (oldest := self._recent.popleft()).holders:
            oldest.evict()

    def _release_saved(self) -> None:
        for page in self._saved.values():
            page.release()
        self._saved = {}
