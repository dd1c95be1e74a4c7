"""Finds the fastest way to run a model that gives the logits of its own forward pass.

Each way is tried on two short sequences that share steps and arrive in uneven chunks.
"""

import logging
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from truetoken.backends.torch.executor import Executor, positions_of, slots_of
from truetoken.backends.torch.failures import describe_error
from truetoken.backends.torch.network import Network, find_backbone
from truetoken.backends.torch.paged import PagedExecutor, UnpageableError, obstacle_to_paging
from truetoken.backends.torch.per_sequence import Feeding, PerSequenceExecutor
from truetoken.batch import Batch, LogitsQuery, Span
from truetoken.errors import LoadError

logger = logging.getLogger(__name__)

# Where each step's span starts and ends, for each sequence. The first crosses into a second block.
_CUTS = ((0, 11, 17, 18), (0, 4, 5, 8))
_BLOCKS = ((2, 0), (1,))


class _Bounds(NamedTuple):
    """The errors that a trial allows, as a share of the logits' spread."""

    surely_rounding: float
    surely_wrong: float


_BOUNDS = {torch.float32: _Bounds(2e-5, 5e-3), torch.bfloat16: _Bounds(0.02, 0.5)}


class _Way(NamedTuple):
    feeding: Feeding | None = None  # None: packed batches
    prepared: bool = False


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    network: Network
    executor: Executor
    vocab_size: int
    num_layers: int
    hidden_size: int
    why_not_paged: str | None


def choose_executor(model: PreTrainedModel, dtype: torch.dtype, max_context: int) -> ProbeResult:
    """Finds the fastest sound executor, in inference mode. Raises LoadError if there is none."""
    bounds = _BOUNDS[dtype]
    try:
        trial = _Trial(model, bounds, max_context)
    except RuntimeError:
        # The grouped matmul that runs a mixture of experts takes only some widths and devices.
        model.set_experts_implementation("eager")
        trial = _Trial(model, bounds, max_context)
    if not trial.is_causal():
        raise LoadError("this model does not generate text: its tokens see those that follow them")
    network = trial.split()

    obstacle = obstacle_to_paging(network)
    ways = [] if obstacle else [_Way()]
    ways += [
        _Way(f, prepared) for f in (Feeding.CHUNKS, Feeding.SINGLY) for prepared in (False, True)
    ]
    way = trial.first_sound(network, ways) or trial.first_sound(network, [_Way(Feeding.AFRESH)])
    if way is None:
        raise LoadError("this model's logits for a token depend on how many tokens follow it")

    num_layers, hidden_size = trial.measure_layers(network)
    executor: Executor
    if way.feeding is None:
        executor = PagedExecutor(network)
    else:
        executor = PerSequenceExecutor(network, way.feeding, prepared=way.prepared)
        obstacle = obstacle or trial.failures.get(_Way(), "packed batches gave other logits")
    vocab_size = trial.expected[0].shape[-1]
    return ProbeResult(
        network=network,
        executor=executor,
        vocab_size=vocab_size,
        num_layers=num_layers,
        hidden_size=hidden_size,
        why_not_paged=obstacle,
    )


class _Trial:
    def __init__(self, model: PreTrainedModel, bounds: _Bounds, max_context: int) -> None:
        self._whole = Network(model)
        self._bounds = bounds
        self.failures: dict[_Way, str] = {}
        self._cuts = [sorted({min(cut, max_context) for cut in cuts}) for cuts in _CUTS]
        # Special tokens lie at the ends of a vocabulary.
        size = model.config.get_text_config(decoder=True).vocab_size
        ordinary, choose_ids = range(size // 8, size // 2 + 1), random.Random(0).choices
        self._tokens = [choose_ids(ordinary, k=cuts[-1]) for cuts in self._cuts]
        self._sources = [choose_ids(ordinary, k=len(tokens)) for tokens in reversed(self._tokens)]
        self.expected = [self._own_logits(n, tokens) for n, tokens in enumerate(self._tokens)]
        if not all(logits.amax(-1).isfinite().all() for logits in self.expected):
            raise LoadError("this model's logits are not finite: its weights may be damaged")
        self._steps = [self._step(step) for step in range(max(map(len, self._cuts)) - 1)]

    def is_causal(self) -> bool:
        tokens = self._tokens[0]
        kept = len(tokens) // 2
        logits = self._own_logits(0, tokens[:kept] + [token + 1 for token in tokens[kept:]])
        return _error(logits[:kept], self.expected[0][:kept]) <= self._bounds.surely_wrong

    def split(self) -> Network:
        """The model in two halves, if its head treats each row alone; otherwise whole."""
        model, tokens = self._whole.model, self._tokens[1]
        network = Network(model, find_backbone(model, self._inputs(1, tokens)))
        try:
            encoded = network.encode(self._sources[1]) if network.is_encoder_decoder else {}
            hidden, _ = network.hidden_states(tokens, use_cache=False, **encoded)
            error = _error(network.logits(hidden.flip(0)), self.expected[1].flip(0))
        except Exception:
            logger.debug("The head cannot run alone", exc_info=True)
            return self._whole
        return network if error <= self._bounds.surely_rounding else self._whole

    def measure_layers(self, network: Network) -> tuple[int, int]:
        """The layers' number and hidden size, or zeros unless each has one vector per token."""
        tokens = self._tokens[1]
        encoded = network.encode(self._sources[1]) if network.is_encoder_decoder else {}
        try:
            with network.recording() as passes:
                network.hidden_states(tokens, use_cache=False, **encoded)
            num_states, num_tokens, size = passes[0].shape
        except Exception:
            logger.debug("The model gives no hidden states", exc_info=True)
            return 0, 0
        return (num_states - 1, size) if num_tokens == len(tokens) else (0, 0)

    def first_sound(self, network: Network, ways: list[_Way]) -> _Way | None:
        """The first way whose error is near the best one's. Models amplify rounding differently."""
        errors: dict[_Way, float] = {}
        for way in ways:
            try:
                error = self._error_of(network, way)
            except Exception as reason:
                is_known = isinstance(reason, UnpageableError)
                self.failures[way] = str(reason) if is_known else "packed batches failed a trial"
                logger.debug("%s fails with %s", way, describe_error(reason))
                continue
            logger.debug("%s has an error of %.1e", way, error)
            if error <= self._bounds.surely_rounding:
                return way
            if error <= self._bounds.surely_wrong:
                errors[way] = error
        return next((way for way in errors if errors[way] <= 2 * min(errors.values())), None)

    def _error_of(self, network: Network, way: _Way) -> float:
        if way.feeding is not None:
            hidden = self._run(
                PerSequenceExecutor(network, way.feeding, prepared=way.prepared, recovers=False)
            )
        else:
            paged = PagedExecutor(network, recovers=False)
            try:
                hidden = self._run(paged)
            finally:
                paged.give_back()
        return _error(network.logits(hidden), torch.cat([logits for _, logits in self._steps]))

    def _run(self, executor: Executor) -> Tensor:
        executor.allocate(sum(map(len, _BLOCKS)))
        return torch.cat([executor.run(batch).hidden for batch, _ in self._steps])

    def _step(self, step: int) -> tuple[Batch, Tensor]:
        """A batch that queries every row, and the logits that it should give."""
        batch, expected = Batch(), []
        for number, cuts in enumerate(self._cuts):
            if step == 0 and self._whole.is_encoder_decoder:
                batch.sources.append(Span(number, self._sources[number], 0, ()))
            if step + 1 < len(cuts):
                start, end = cuts[step : step + 2]
                span = Span(number, self._tokens[number][start:end], start, _BLOCKS[number])
                slots = slots_of(span.blocks, positions_of(span)).tolist()
                batch.spans.append(span)
                batch.queries += [LogitsQuery(slot, 0) for slot in slots]
                expected.append(self.expected[number][start:end])
        return batch, torch.cat(expected)

    def _inputs(self, number: int, tokens: list[int]) -> dict[str, Any]:
        whole = self._whole
        inputs = {whole.decoder_input("input_ids"): whole.row(tokens), "use_cache": False}
        if whole.is_encoder_decoder:
            source = whole.row(self._sources[number])
            inputs |= {"input_ids": source, "attention_mask": torch.ones_like(source)}
        return inputs

    def _own_logits(self, number: int, tokens: list[int]) -> Tensor:
        logits: Tensor = self._whole.model(**self._inputs(number, tokens)).logits
        return logits[0].float()


def _error(logits: Tensor, expected: Tensor) -> float:
    """The root mean square difference, as a share of the spread. A row's shift does not count."""
    # A model may rule tokens out with a huge negative logit.
    possible = (expected > expected.amax(-1, keepdim=True) - 1e4).all(0)
    logits, expected = logits[:, possible], expected[:, possible]
    spread = expected.var(-1).mean().clamp(min=1e-12)
    return float(((logits - expected).var(-1).mean() / spread).sqrt())
