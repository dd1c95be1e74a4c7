"""One sequence's pages, in every store that its model uses."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from truetoken.batch import BLOCK_SIZE, Batch, CacheStore, Copy, Span, blocks_for
from truetoken.engine.cache.blocks import Block, PrefixNode, PrefixTree
from truetoken.engine.cache.pages import Page
from truetoken.engine.cache.recurrent import Home, RecurrentState, snapshot_positions
from truetoken.engine.cache.window import WINDOW, WindowTable, first_seen
from truetoken.types import TokenScore


class Skip(NamedTuple):
    """The pages to fill so that a table may go on from `position` without computing up to it."""

    position: int
    goes_on: bool  # otherwise only the final hidden states will be used
    blocks: dict[int, Block]  # by index; the table's own
    window_blocks: dict[int, Page]
    state: Page | None

    def release(self) -> None:
        """Call it once, whether or not the skip was committed."""
        for page in filter(None, (*self.window_blocks.values(), self.state)):
            page.release()


class BlockTable:
    """One sequence's cache pages, starting from the longest cached prefix of `tokens`.

    The prefix is looked up under `key`. The table must be released.

    With no key, it shares nothing. `reply_start` is the prompt's length if a reply will follow it.
    `num_needed` counts the positions to compute, where that is more than may be reused.
    """

    def __init__(
        self,
        tree: PrefixTree,
        key: Hashable,
        tokens: list[int],
        reply_start: int | None = None,
        num_needed: int = 0,
    ) -> None:
        self._tree, self._pool, self._shape = tree, tree.pool, tree.pool.backend.shape
        self._root = tree.hold_root(key)
        self._tokens = tokens
        self._blocks, matched = self._root.match(tokens)
        # Scoring a cached prefix needs only its hidden states. Going on from it needs the rest.
        goes_on = reply_start is not None or matched < max(len(tokens), num_needed)
        self.num_computed = self._resume_point(matched) if goes_on else matched
        del self._blocks[blocks_for(self.num_computed) :]
        for block in self._blocks:
            block.hold()
        self.ids = [block.id for block in self._blocks]

        # The positions from which later sequences are likely to go on. A chat's next turn repeats
        # this prompt, though perhaps not the few tokens that opened the reply, such as `<think>`.
        self.resume_points = {self.num_computed, matched}
        if reply_start is not None:
            self.resume_points |= {reply_start - (BLOCK_SIZE - 1), reply_start}
        self._window = self._state = None
        if goes_on and self._shape.window:
            self._window = WindowTable(self._pool, self._blocks, self.num_computed)
        if goes_on and self._shape.state_bytes:
            self._state = RecurrentState(self._pool, self._home_of, self.num_computed, reply_start)

    @property
    def key(self) -> Hashable:
        return self._root.key

    @property
    def blocks(self) -> Sequence[Block]:
        return self._blocks

    def make_writable(self) -> Batch | None:
        """Swaps a borrowed, partly matching last block for a copy. None if there is no room.

        Call it once, before reserving. The copies must run before any other page is written.
        """
        batch, num_rows = Batch(), self.num_computed % BLOCK_SIZE
        if not num_rows:
            return batch
        borrowed, scores = self._blocks[-1], self._tree.scores
        pages = [borrowed, self._window.last] if self._window else [borrowed]
        if sum(self._pool.page_bytes[p.store] for p in pages if p.holders > 1) > self._pool.room:
            return None
        if self._window:
            batch.window_copies.append(self._window.copy_last(num_rows))
        known = scores.first_rows(borrowed, num_rows)
        # Released first, so that the last free block will do: it is then its own copy.
        self._pool.keep_readable(borrowed)
        borrowed.release()
        own = self._blocks[-1] = Block(self._tree)
        self.ids[-1] = own.id
        for row, token, score in known:
            scores.put(own, row, token, score)
        batch.copies.append(Copy(borrowed.id, own.id, num_rows))
        return batch

    def reserve(self, num_tokens: int, max_rows: int, num_drafts: int = 0) -> bool:
        """Makes room for `num_tokens` positions in all, and a next span of up to `max_rows`."""
        if num_tokens <= self.num_computed:
            return True
        end = min(num_tokens, self.num_computed + max_rows)
        num_blocks = max(0, blocks_for(num_tokens) - len(self._blocks))
        missing = num_blocks * self._pool.page_bytes[CacheStore.BLOCKS]
        if self._window:
            missing += self._window.bytes_missing(end)
        if self._state:
            if not num_drafts and missing + self._state.bytes_missing(0) > self._pool.room:
                self._state.take_over()
            missing += self._state.bytes_missing(num_drafts)
        if not missing or missing > self._pool.room:
            return not missing
        for _ in range(num_blocks):
            self._blocks.append(Block(self._tree))
            self.ids.append(self._blocks[-1].id)
        if self._window:
            self._window.reserve(end)
        if self._state:
            self._state.reserve(num_drafts)
        return True

    def span(self, number: int, token_ids: Sequence[int], start: int, num_drafts: int = 0) -> Span:
        """Builds the span for reserved positions. Its last `num_drafts` may go uncommitted."""
        span = Span(number, token_ids, start, self.ids)
        if self._window:
            span = span._replace(window_blocks=self._window.ids)
        if self._state:
            end = start + len(token_ids)
            state, saves = self._state.plan(start, end, num_drafts, self.resume_points)
            span = span._replace(state=state, saves=saves)
        return span

    def commit(self, tokens: list[int], num_computed: int) -> None:
        """Records that the positions below `num_computed` now hold those of `tokens`."""
        first, self.num_computed, self._tokens = self.num_computed, num_computed, tokens
        if self._root.key is None or first == num_computed:
            return
        for index in range(first // BLOCK_SIZE, blocks_for(num_computed)):
            rows = tuple(tokens[index * BLOCK_SIZE : min(num_computed, (index + 1) * BLOCK_SIZE)])
            own, parent = self._blocks[index], self._node_before(index)
            twin, length = parent.closest_child(rows) if len(rows) == BLOCK_SIZE else (None, 0)
            if twin is not None and length == BLOCK_SIZE:
                # One path for each prefix, so that a lookup finds all that follows it.
                twin.hold()
                own.release()
                self._blocks[index], self.ids[index] = twin, twin.id
            else:
                own.publish(parent, rows)
            if self._window:
                self._window.publish(index, self._blocks[index])
        if self._window:
            self._window.advance(num_computed, self.resume_points)
        if self._state:
            self._state.commit(num_computed, self.resume_points)

    def reserve_skip(self, position: int, *, goes_on: bool) -> Skip | None:
        """Takes the pages for skipping to a reserved position. None if there is no room.

        The table keeps all that it has computed, but must reserve again before its next span.
        """
        indices = range(self.num_computed // BLOCK_SIZE, blocks_for(position))
        seen, page_bytes = range(0), self._pool.page_bytes
        if self._window:
            self._window.drop_reserved(self.num_computed)
            if goes_on:
                seen = range(
                    max(indices.start, first_seen(position, self._shape.window)), indices.stop
                )
        if self._state:
            self._state.drop_reserved()
        state_bytes = page_bytes[CacheStore.STATES] if goes_on else 0
        if len(seen) * page_bytes[CacheStore.WINDOW_BLOCKS] + state_bytes > self._pool.room:
            return None
        return Skip(
            position,
            goes_on,
            {index: self._blocks[index] for index in indices},
            {index: Page(self._pool, CacheStore.WINDOW_BLOCKS) for index in seen},
            Page(self._pool, CacheStore.STATES) if state_bytes else None,
        )

    def commit_skip(self, tokens: list[int], skip: Skip) -> None:
        """As `commit`, once the skip's pages have been filled."""
        if not skip.goes_on:
            self._release_window_and_state()
        if self._window:
            self._window.skip(skip.position, skip.window_blocks)
        if self._state and skip.state:
            self._state.skip(skip.position, skip.state)
        self.resume_points.add(skip.position)
        self.commit(tokens, skip.position)

    def pages_of_block(self, index: int) -> list[Page]:
        """A committed block, and its window block if that is still cached."""
        block = self._blocks[index]
        return [block, block.attached[WINDOW]] if WINDOW in block.attached else [block]

    def snapshot(self, position: int) -> Page | None:
        """The cached recurrent state after a committed position, if there is one."""
        home, key = self._home_of(position)
        return home.get(key)

    def snapshot_positions(self, start: int, end: int) -> list[int]:
        return snapshot_positions(start, end, self.resume_points) if self._state else []

    def publish_state(self) -> None:
        """Caches the latest recurrent state now. Only `release` may follow."""
        if self._state:
            self._state.publish_current()

    def slot(self, position: int) -> int:
        return self.ids[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE

    def recall(self, position: int, next_token: int) -> TokenScore | None:
        """The cached score of `next_token` after `position`, if there is one."""
        index, row = divmod(position, BLOCK_SIZE)
        return self._tree.scores.get(self._blocks[index], row, next_token)

    def remember(self, position: int, next_token: int, score: TokenScore) -> None:
        index, row = divmod(position, BLOCK_SIZE)
        self._tree.scores.put(self._blocks[index], row, next_token, score)

    def release(self) -> None:
        self._release_window_and_state()
        while self._blocks:
            self._blocks.pop().release()
        self._root.release()

    def _release_window_and_state(self) -> None:
        if self._window:
            self._window.release()
        if self._state:
            self._state.release()
        self._window = self._state = None

    def _node_before(self, index: int) -> PrefixNode:
        return self._blocks[index - 1] if index else self._root

    def _home_of(self, position: int) -> Home:
        """Where the recurrent snapshot for `position` is kept in the prefix tree.

        That is on the last whole block before the position, keyed by the tokens after that block.
        """
        index = position // BLOCK_SIZE
        return self._node_before(index).attached, tuple(self._tokens[index * BLOCK_SIZE : position])

    def _resume_point(self, matched: int) -> int:
        """The last position, up to `matched`, for which every store has what the next one needs."""
        window, is_recurrent = self._shape.window, self._shape.state_bytes > 0
        # For each block, the latest one up to it that has lost its window block.
        lost = (-1 if WINDOW in block.attached else i for i, block in enumerate(self._blocks))
        last_lost = list(accumulate(lost, max)) if window else []
        position = matched
        while position > 0:
            if is_recurrent and not self._node_before(position // BLOCK_SIZE).attached:
                position -= position % BLOCK_SIZE
            elif not window or last_lost[blocks_for(position) - 1] < first_seen(position, window):
                home, key = self._home_of(position)
                if not is_recurrent or key in home:
                    return position
            position -= 1
        return 0
