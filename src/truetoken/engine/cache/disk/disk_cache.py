"""One model's cache on disk, as the cache in memory sees it."""

from collections.abc import Callable, Generator

from truetoken.batch import BLOCK_SIZE, CacheStore, ModelShape, PageAccess, blocks_for
from truetoken.engine.cache.block_table import BlockTable
from truetoken.engine.cache.disk.folder import PageFolder
from truetoken.engine.cache.disk.lookup import Wanted
from truetoken.engine.cache.disk.names import PageNames
from truetoken.engine.cache.disk.restoring import PageReader
from truetoken.engine.cache.disk.saving import TableSaver
from truetoken.engine.cache.disk.workers import DiskWorkers
from truetoken.engine.cache.disk.writer import PageWriter
from truetoken.engine.sequence import SequenceState

_NUM_READERS = 4  # a disk gives its full speed only to several reads at once


class DiskCache:
    def __init__(
        self,
        folder: PageFolder,
        model: str,
        access: PageAccess,
        shape: ModelShape,
        workers: Callable[[str, int], DiskWorkers] = DiskWorkers,
    ) -> None:
        """`model` names all that decides a page's bits, apart from a sequence's key and tokens."""
        self._model, self._shape = model, shape
        self.writer = PageWriter(folder, access, workers("disk-writer", 1))
        finders, readers = workers("disk-finder", 1), workers("disk-reader", _NUM_READERS)
        self.reader = PageReader(folder, access, shape, finders, readers)

    def restore(self, sequence: SequenceState, row_s: float) -> Generator[bool, None, None]:
        """Moves an admitted sequence's tables on, as PageReader.restore does for one table."""
        table, source = sequence.table, sequence.source_table
        counted = source or table  # an encoder-decoder's prompt is its source
        start, end = counted.num_computed, sequence.num_reusable
        if source:
            yield from self._restore(source, sequence.source, len(sequence.source), True, row_s)
        is_final = not sequence.transcript.limit and end == sequence.num_needed
        yield from self._restore(table, sequence.cache_tokens, end, is_final, row_s)
        if sequence.cached_tokens is None:
            sequence.disk_tokens += counted.num_computed - start

    def savers(self, sequence: SequenceState) -> list[TableSaver]:
        """One for each of the sequence's tables. Call it before the first commit after a step."""

        image_ends = sequence.images.ends if sequence.images else []

        def saver(table: BlockTable, tokens: list[int], start: int, end: int) -> TableSaver:
            names = self._names(table, tokens)
            return TableSaver(self.writer, table, names, self._shape, range(start, end), image_ends)

        table, source = sequence.table, sequence.source
        found = [saver(table, sequence.cache_tokens, table.num_computed, sequence.prompt_len)]
        if encoded := sequence.source_table:
            found.append(saver(encoded, source, sequence.cached_tokens or 0, len(source)))
        return found

    def _restore(
        self, table: BlockTable, tokens: list[int], end: int, is_final: bool, row_s: float
    ) -> Generator[bool, None, None]:
        wanted = Wanted(table.num_computed, end, is_final, blocks_for(end))
        # A lookup holds the sequence up for a step, in which it could as well compute one row.
        if end - wanted.start > 1 and not self.reader.is_slow:
            files = yield from self.reader.restore(table, self._names(table, tokens), wanted, row_s)
            whole = range(table.num_computed // BLOCK_SIZE if files else 0)
            final = {page for index in whole for page in table.pages_of_block(index)}
            for page, name in files.items():
                if page in final or (page.store == CacheStore.STATES and page.is_cached):
                    self.writer.note_saved(page, name)

    def _names(self, table: BlockTable, tokens: list[int]) -> PageNames:
        return PageNames(self._model, table.key, tokens)
