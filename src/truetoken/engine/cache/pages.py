"""The cache's memory: who holds each page, and which to evict next.

A page is held by sequences, or idle (cached for later ones), or empty. All three take memory, and
count against the budget until the backend has discarded the page.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable

from truetoken.batch import Backend, CacheStore

MAX_PAGES = 1 << 24  # of one store


class MemoryBudget:
    """Bytes that the pools of several models may share. They must all run on one thread."""

    def __init__(
        self, capacity: int, idle_limit: int | None = None, *, is_soft: bool = False
    ) -> None:
        """An idle limit that `is_soft` rises until the longest sequence so far fits it."""
        self.size = self.capacity = capacity  # the capacity is the size less what is set aside
        self.idle_limit = capacity if idle_limit is None else idle_limit
        self._is_soft = is_soft
        self.pools: list[PagePool] = []
        self.in_use = 0
        # Least recently held first. Pages that are unlikely to be reused are evicted before others.
        self.low_priority: OrderedDict[Page, None] = OrderedDict()
        self.high_priority: OrderedDict[Page, None] = OrderedDict()

    def note_sequence(self, num_bytes: int) -> None:
        """Lets a sequence of this size stay cached whole, with short requests after it."""
        if self._is_soft:
            self.idle_limit = min(self.capacity, max(self.idle_limit, num_bytes * 5 // 4))

    def set_aside(self, num_bytes: int) -> None:
        """Takes bytes from the cache for another use or, if negative, gives them back.

        Sequences may hold them for a few more steps, until `make_way` says that they are free.
        """
        self.capacity -= num_bytes

    def make_way(self) -> bool:
        """Frees pages that nobody holds until the rest fit. Returns whether they do."""
        while self.in_use > self.capacity and self.has_unheld:
            self.free_a_page()
        return self.in_use <= self.capacity

    @property
    def has_unheld(self) -> bool:
        return self.in_use > sum(pool.held for pool in self.pools)

    def remove(self, pool: "PagePool") -> None:
        """Forgets a pool whose engine has stopped."""
        for page in [p for p in (*self.low_priority, *self.high_priority) if p.pool is pool]:
            page.evict()
        while pool.discard_a_page():
            pass
        self.in_use -= pool.held
        self.pools.remove(pool)

    def trim(self) -> None:
        """Discards pages until those that no sequence holds fit the idle limit."""
        held = sum(pool.held for pool in self.pools)
        while self.in_use - held > self.idle_limit:
            self.free_a_page()

    def free_a_page(self) -> None:
        """Discards an empty page or, if there is none, evicts an idle one."""
        if not any(pool.discard_a_page() for pool in self.pools):
            next(iter(self.low_priority or self.high_priority)).evict()


class PagePool:
    """One backend's pages. No other pool of the budget may take its `reserved` bytes."""

    def __init__(self, backend: Backend, budget: MemoryBudget, reserved: int = 0) -> None:
        # Pages and budgets refer to each other, and must not keep a closed model's weights alive.
        self._backend = weakref.ref(backend)
        self.budget, self.reserved = budget, reserved
        self.page_bytes = backend.shape.page_bytes
        self.held = 0  # bytes
        self.empty: list[list[int]] = [[] for _ in CacheStore]
        self._discarded: list[list[int]] = [[] for _ in CacheStore]
        self._num_touched = [0 for _ in CacheStore]  # later ids have never been used
        # Pages that the next batch copies from, and whether each is to be discarded after it.
        self._copied: dict[tuple[CacheStore, int], bool] = {}
        # Told of each page that leaves the prefix tree, before anything can overwrite it.
        self.on_uncache: weakref.WeakMethod[Callable[[Page], None]] | None = None
        budget.pools.append(self)

    @property
    def backend(self) -> Backend:
        backend = self._backend()
        assert backend is not None
        return backend

    @property
    def num_pages(self) -> list[int]:
        """The most that each store may come to use."""
        return [min(self.budget.size // size, MAX_PAGES) if size else 0 for size in self.page_bytes]

    @property
    def room(self) -> int:
        """The bytes of pages that this pool may still hold."""
        taken = sum(max(p.held, p.reserved) for p in self.budget.pools if p is not self)
        return max(self.budget.capacity - taken, self.reserved) - self.held

    def take(self, store: CacheStore) -> int:
        """Returns a free page's number, evicting idle pages as needed. Check `room` first."""
        size, empty, budget = self.page_bytes[store], self.empty[store], self.budget
        while not empty and not self._may_grow(store) and budget.has_unheld:
            budget.free_a_page()
        self.held += size
        if empty:
            return empty.pop()
        budget.in_use += size
        if not self._discarded[store]:
            self._discarded[store].append(self._num_touched[store])
            self._num_touched[store] += 1
        page = self._discarded[store].pop()
        if (store, page) in self._copied:
            self._copied[store, page] = False
        return page

    def _may_grow(self, store: CacheStore) -> bool:
        has_number = self._discarded[store] or self._num_touched[store] < MAX_PAGES
        fits = self.budget.in_use + self.page_bytes[store] <= self.budget.capacity
        return bool(has_number and fits)

    def discard_a_page(self) -> bool:
        """Gives one empty page's memory back. Returns False if no page is empty."""
        store = next((store for store in CacheStore if self.empty[store]), None)
        if store is None:
            return False
        page = self.empty[store].pop()
        self._discarded[store].append(page)
        self.budget.in_use -= self.page_bytes[store]
        if (store, page) in self._copied:
            self._copied[store, page] = True
        elif backend := self._backend():
            backend.discard(store, [page])
        return True

    def keep_readable(self, page: "Page") -> None:
        """Keeps a page's memory until the next batch, which copies from it before any write."""
        self._copied.setdefault((page.store, page.id), False)

    def note_uncached(self, page: "Page") -> None:
        if self.on_uncache and (listener := self.on_uncache()):
            listener(page)

    def end_step(self) -> None:
        while self._copied:
            (store, page), is_due = self._copied.popitem()
            if is_due:
                self.backend.discard(store, [page])
        self.budget.trim()


class Page:
    """One page of a store. Making it takes the page from the pool and holds it."""

    def __init__(self, pool: PagePool, store: CacheStore, *, high_priority: bool = True) -> None:
        self.pool, self.store, self.id = pool, store, pool.take(store)
        self.high_priority = high_priority  # likely to be reused; may change only while held
        self.holders = 1
        self._home: tuple[dict[Hashable, Page], Hashable] | None = None

    @property
    def is_cached(self) -> bool:
        """Whether a lookup in the prefix tree can find this page."""
        return self._home is not None

    def attach(self, home: "dict[Hashable, Page]", key: Hashable) -> None:
        self.detach()
        home[key], self._home = self, (home, key)

    def detach(self) -> None:
        if self._home is not None:
            self.pool.note_uncached(self)
            home, key = self._home
            del home[key]
            self._home = None

    def hold(self) -> None:
        if not self.holders:
            del self._queue[self]
            self.pool.held += self.pool.page_bytes[self.store]
        self.holders += 1

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.pool.held -= self.pool.page_bytes[self.store]
            self._queue[self] = None
            if not self.is_cached:
                self.evict()

    def refresh(self) -> None:
        """Moves an idle page to the back of the eviction queue."""
        if self in self._queue:
            self._queue.move_to_end(self)

    def evict(self) -> None:
        """Removes the page from the cache. It becomes empty once nobody holds it."""
        self.detach()
        if self in self._queue:
            del self._queue[self]
            self.pool.empty[self.store].append(self.id)

    @property
    def _queue(self) -> "OrderedDict[Page, None]":
        return (
            self.pool.budget.high_priority if self.high_priority else self.pool.budget.low_priority
        )
