"""A backend that computes nothing, and checks that the engine keeps the cache right."""

import functools

from truetoken.batch import BLOCK_SIZE, LogitsResult, ModelShape, StepCost
from truetoken.checkpoints.checkpoint import open_checkpoint
from truetoken.engine.engine import Engine
from truetoken.engine.speculation.speculator import Speculator
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Alternative, ModelCard, TokenScore

START = 7
STEP_COST = StepCost(weight_bytes=100, num_cheap_rows=4, cheap_row=0.06, row=0.19)


def sampled(source, prefix, choice):
    """Few distinct tokens and a short memory, so that output repeats itself and is drafted."""
    return 100 + hash((source, prefix[-2:], len(prefix) // 23, choice)) % 3


def scored(source, prefix, token, num_top):
    logprob = -(hash((source, prefix, token)) % 1000) / 100
    return TokenScore(logprob, 1, tuple(Alternative(i, logprob - i, i + 1) for i in range(num_top)))


class ScriptedBackend:
    """Each slot holds the source and the tokens that led to it."""

    fingerprint = "scripted"

    def __init__(self, num_blocks, context_len, *, encoder=False, paged=True):
        self.shape = ModelShape(
            vocab_size=1000,
            max_context=context_len,
            default_context=context_len,
            block_bytes=1,
            decoder_start_id=START if encoder else None,
            paged=paged,
        )
        self.slots = [None] * (num_blocks * BLOCK_SIZE)
        self.batches = []
        self.lengths = {}

    def run(self, batch):
        self.batches.append(batch)
        for source, target, rows in batch.copies:
            kept = self.slots[source * BLOCK_SIZE :][:rows]
            self.slots[target * BLOCK_SIZE : (target + 1) * BLOCK_SIZE] = kept + [None] * (
                BLOCK_SIZE - rows
            )
        written = []
        for span in batch.sources:
            for position, slot in enumerate(slots_of(span.blocks, len(span.token_ids))):
                self.slots[slot] = (tuple(span.token_ids), position)
                written.append(slot)
        for span in batch.spans:
            written += self._write(span)
        assert len(set(written)) == len(written), "two rows share a slot"
        assert self.shape.paged or {query.slot for query in batch.queries} <= set(written)
        return [self._read(query) for query in batch.queries]

    def forget(self, sequence):
        self.lengths.pop(sequence, None)

    def _write(self, span):
        if not self.shape.paged:
            assert span.start == self.lengths.get(span.sequence, 0)
            self.lengths[span.sequence] = span.start + len(span.token_ids)
        encoded = [self.slots[slot] for slot in slots_of(span.source_blocks, span.source_len)]
        source = encoded[0][0] if encoded else ()
        assert encoded == [(source, position) for position in range(len(source))]
        slots = slots_of(span.blocks, span.start + len(span.token_ids))
        prefix = self.slots[slots[span.start - 1]][1] if span.start else ()
        assert [self.slots[slot] for slot in slots[: span.start]] == [
            (source, prefix[: end + 1]) for end in range(span.start)
        ]
        for slot, token in zip(slots[span.start :], span.token_ids, strict=True):
            prefix += (token,)
            self.slots[slot] = (source, prefix)
        return slots[span.start :]

    def _read(self, query):
        source, prefix = self.slots[query.slot]
        token = query.token
        if not isinstance(token, int):
            token = sampled(source, prefix, token.choice)
        top = query.num_top
        return LogitsResult(token, None if top is None else scored(source, prefix, token, top))


def slots_of(blocks, length):
    return [blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in range(length)]


@functools.cache
def shared_tokenizer():
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    return Tokenizer.from_folder(checkpoint.folder, checkpoint.config)


def scripted_engine(
    *, num_blocks=256, context_len=512, max_num_seqs=16, budget=64, speculation=False, **shape
):
    backend = ScriptedBackend(num_blocks, context_len, **shape)
    card = ModelCard(
        name="scripted",
        vocab_size=1000,
        context_len=context_len,
        eos_ids=frozenset(),
        is_encoder_decoder=backend.shape.decoder_start_id is not None,
        fingerprint="scripted",
    )
    return Engine(
        backend,
        shared_tokenizer(),
        card,
        num_blocks=num_blocks,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=budget,
        speculator=Speculator(STEP_COST) if speculation else None,
    )
