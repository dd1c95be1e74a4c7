"""A backend that computes nothing, and checks that the engine keeps the cache right."""

import functools
import pickle
import zlib

import numpy as np

from truetoken.batch import BLOCK_SIZE, NO_BLOCK, CacheStore, LogitsResult, ModelShape, StepCost
from truetoken.cards import ModelCard
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.engine.cache.pages import MemoryBudget, PagePool
from truetoken.engine.cache.sizing import sequence_bytes
from truetoken.engine.engine import Engine
from truetoken.engine.speculation.draft_model import DraftModel
from truetoken.engine.speculation.speculator import Speculator
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Alternative, TokenScore

START = 7
STEP_COST = StepCost(weight_bytes=100, num_cheap_rows=4, cheap_row=0.06, row=0.19)
STATE_BYTES = 3  # a block of either kind is 1
ADAPTERS = {"first": -1, "second": -2}  # their weights


def text(length, name=0):
    return [200 + (7 * position + name) % 701 for position in range(length)]


def with_adapter(source, weights):
    """Everything computed depends on the adapter, as it does on an encoder's input."""
    return tuple(source) if weights is None else (weights, *source)


def sampled(source, prefix, choice):
    """Few distinct tokens and a short memory, so that output repeats itself and is drafted."""
    return 100 + hash((source, prefix[-2:], len(prefix) // 23, choice)) % 3


def digest(source, prefix):
    """Stands for a position's hidden states, and for its distribution."""
    return hash((source, prefix)) % 10_000


def scored(source, prefix, token, num_top, entropy=False, temperature=1.0):
    logprob = -(hash((source, prefix, token)) % 1000) / 100 / temperature
    top = tuple(Alternative(i, logprob - i, i + 1) for i in range(num_top))
    return TokenScore(logprob, 1, top, (), digest(source, prefix) if entropy else None)


class ScriptedBackend:
    """Each slot, and each recurrent state, holds the source and the tokens that led to it."""

    fingerprint = "scripted"

    def __init__(self, context_len, *, encoder=False, paged=True, window=0, recurrent=False):
        self.shape = ModelShape(
            vocab_size=1000,
            max_context=context_len,
            default_context=context_len,
            hidden_size=1,
            num_layers=2,
            block_bytes=1,
            window_block_bytes=int(window > 0),
            state_bytes=STATE_BYTES * recurrent,
            window=window,
            decoder_start_id=START if encoder else None,
            paged=paged,
        )
        self.stores = [{} for _ in CacheStore]  # the pages that take memory
        self.batches = []
        self.lengths = {}

    @property
    def memory(self):
        return sum(
            len(s) * size for s, size in zip(self.stores, self.shape.page_bytes, strict=True)
        )

    def allocate(self, num_pages, *, max_rows):
        self._num_pages, self._max_rows = num_pages, max_rows

    def run(self, batch):
        self.batches.append(batch)
        assert sum(len(span.token_ids) for span in batch.spans) <= self._max_rows
        for store, copies in enumerate([batch.copies, batch.window_copies]):
            for source, target, rows in copies:
                kept = self.stores[store][source][:rows]
                self.stores[store][target] = kept + [None] * (BLOCK_SIZE - rows)
        self._written = set()
        for span in batch.sources:
            source = with_adapter(span.token_ids, span.adapter)
            for position in range(len(span.token_ids)):
                self._put(CacheStore.BLOCKS, span.blocks, position, (source, position))
        for span in batch.spans:
            self._compute(span)
            others = {other.state for other in batch.spans if other is not span}
            assert others.isdisjoint(page for _, page in span.saves), "a state in use is written"
        assert all(0 <= page < self._num_pages[store] for store, page, _ in self._written)
        return [self._read(query) for query in batch.queries]

    def discard(self, store, pages):
        for page in pages:
            self.stores[store].pop(page, None)

    saved_page_bytes = (3000, 3000, 1500)

    def read_page(self, store, page, out):
        packed = zlib.compress(pickle.dumps(self.stores[store][page]), 1)
        out[:] = np.frombuffer(packed.ljust(out.size, b"\0"), np.uint8)

    def write_page(self, store, page, data):
        self.stores[store][page] = pickle.loads(zlib.decompress(data))

    def forget(self, sequence):
        self.lengths.pop(sequence, None)

    def _rows(self, store, blocks, start, end):
        pages = self.stores[store]
        return [pages[blocks[p // BLOCK_SIZE]][p % BLOCK_SIZE] for p in range(start, end)]

    def _put(self, store, blocks, position, value):
        page, row = blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
        self._note_write(store, page, row)
        self.stores[store].setdefault(page, [None] * BLOCK_SIZE)[row] = value

    def _note_write(self, *place):
        assert place[1] != NO_BLOCK
        assert place not in self._written, "two rows share a slot"
        self._written.add(place)

    def _compute(self, span):
        shape, start = self.shape, span.start
        if not shape.paged:
            assert start == self.lengths.get(span.sequence, 0)
            self.lengths[span.sequence] = start + len(span.token_ids)
        encoded = self._rows(CacheStore.BLOCKS, span.source_blocks, 0, span.source_len)
        source = with_adapter(encoded[0][0][-span.source_len :] if encoded else (), span.adapter)
        assert encoded == [(source, position) for position in range(span.source_len)]
        before = self._rows(CacheStore.BLOCKS, span.blocks, 0, start)
        prefix = before[-1][1] if start else ()
        assert before == [(source, prefix[: end + 1]) for end in range(start)]
        if shape.window:
            first = max(0, start - shape.window + 1)
            seen = self._rows(CacheStore.WINDOW_BLOCKS, span.window_blocks, first, start)
            assert seen == before[first:]
        if shape.state_bytes and start:
            assert self.stores[CacheStore.STATES][span.state] == (source, prefix)
        assert (span.state is not None) == bool(shape.state_bytes and start)
        assert span.state not in [page for _, page in span.saves[:-1]]

        saves = list(span.saves)
        for row, token in enumerate(span.token_ids):
            prefix += (token,)
            self._put(CacheStore.BLOCKS, span.blocks, start + row, (source, prefix))
            if shape.window:
                self._put(
                    CacheStore.WINDOW_BLOCKS, span.window_blocks, start + row, (source, prefix)
                )
            if saves and saves[0][0] == row + 1:
                self._note_write(CacheStore.STATES, page := saves.pop(0)[1], 0)
                self.stores[CacheStore.STATES][page] = (source, prefix)
            for index, layer in enumerate(span.hidden_layers):
                span.hidden_out[index, row] = digest(source, prefix) + layer
        assert not saves

    def _read(self, query):
        page, row = divmod(query.slot, BLOCK_SIZE)
        assert self.shape.paged or (CacheStore.BLOCKS, page, row) in self._written
        source, prefix = self.stores[CacheStore.BLOCKS][page][row]
        token = query.token
        if not isinstance(token, int):
            token = sampled(source, prefix, token.choice)
        if query.distribution_out is not None:
            query.distribution_out[:] = digest(source, prefix)
        if query.num_top is None:
            return LogitsResult(token, None)
        options = (query.num_top, query.entropy, query.temperature)
        return LogitsResult(token, scored(source, prefix, token, *options))


class ScriptedDraft(ScriptedBackend):
    """Agrees with the served model, except at every fifth position."""

    def _read(self, query):
        page, row = divmod(query.slot, BLOCK_SIZE)
        source, prefix = self.stores[CacheStore.BLOCKS][page][row]
        token = sampled(source, prefix, query.token.choice) if len(prefix) % 5 else 99
        return LogitsResult(token, TokenScore(-0.1, 1))


@functools.cache
def shared_tokenizer():
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    return Tokenizer.from_folder(checkpoint.folder, checkpoint.config)


def rows_computed(engine):
    return sum(len(s.token_ids) for b in engine.backend.batches for s in (*b.spans, *b.sources))


def scripted_pool(backend, memory, budget=64):
    context_len = backend.shape.max_context
    pool = PagePool(backend, memory, sequence_bytes(backend.shape, context_len, budget))
    backend.allocate(pool.num_pages, max_rows=budget)
    return pool


def scripted_engine(
    *,
    num_blocks=256,
    memory=None,
    context_len=512,
    max_num_seqs=16,
    budget=64,
    speculation=False,
    draft_cost=None,
    disk=lambda backend: None,
    **shape,
):
    """`memory` is a MemoryBudget to share, in place of one with room for `num_blocks`."""
    memory = memory or MemoryBudget(num_blocks)
    backend, draft_model = ScriptedBackend(context_len, **shape), None
    if draft_cost:
        draft = ScriptedDraft(context_len, **shape)
        pool = scripted_pool(draft, memory, budget)
        draft_model = DraftModel(pool, max_rows=budget, cost=draft_cost, vocab_size=1000)
    card = ModelCard(
        name="scripted",
        vocab_size=1000,
        context_len=context_len,
        eos_ids=frozenset(),
        is_encoder_decoder=backend.shape.decoder_start_id is not None,
        num_layers=2,
        fingerprint="scripted",
    )
    return Engine(
        scripted_pool(backend, memory, budget),
        shared_tokenizer(),
        card,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=budget,
        adapters=ADAPTERS,
        disk=disk(backend),
        speculator=Speculator(STEP_COST, draft_model) if speculation or draft_model else None,
    )
