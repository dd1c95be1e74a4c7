"""The one door to generation that every front end uses."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from truetoken.chat.messages import Chat
from truetoken.config import ServiceConfig
from truetoken.service import checks
from truetoken.service.call import Call
from truetoken.service.continuations import Continuation, Split, Splitter
from truetoken.service.options import Options
from truetoken.service.preparation import CallPreparer, PreparedCall
from truetoken.service.prompts import PromptInput, input_size
from truetoken.service.scoring import Scoring, ScoringPreparer
from truetoken.text.token_texts import TokenTexts
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import EngineClient, EngineStats, ModelCard

T = TypeVar("T")

# Up to this many characters or ids, the work costs less than a hop to a thread and back.
_INLINE_SIZE = 4096
# Tokenising takes hundreds of bytes for each character, so inputs above this size take turns.
_LARGE_SIZE = 128 * 1024
_LARGE_INPUTS = ThreadPoolExecutor(1, "truetoken-large-input")  # its thread starts on first use
_SIZE_OF_A_SEQUENCE = 16
_SIZE_OF_A_CONTINUATION = 256  # it is tokenised behind the context's end
_NO_OPTIONS = Options()


class Service:
    """Usable from any event loop. A caller's mistake raises InvalidRequestError."""

    def __init__(
        self,
        card: ModelCard,
        tokenizer: Tokenizer,
        generator: EngineClient,
        config: ServiceConfig | None = None,
    ) -> None:
        config = config or ServiceConfig()
        self.card, self.tokenizer, self.limits = card, tokenizer, config.limits
        self.model_names = config.served_model_names or (card.name,)  # replies carry the first
        self.chat_token_texts = TokenTexts.as_text(tokenizer.token_bytes)
        self.completion_token_texts = TokenTexts.as_text(tokenizer.token_bytes, "bytes:")
        self._generator = generator
        self._planner = CallPreparer(card, tokenizer, config)
        self._splitter = Splitter(card, tokenizer, self._planner.reader, config.limits)
        self._scoring = ScoringPreparer(card, config.limits)

    @property
    def healthy(self) -> bool:
        return self._generator.healthy

    @property
    def chat_template(self) -> str | None:
        return self._planner.reader.template_source

    async def stats(self) -> EngineStats:
        return await self._generator.stats()

    async def start(
        self, inputs: Sequence[PromptInput], options: Options, fallback: Options = _NO_OPTIONS
    ) -> Call:
        """Plans and submits. Once this returns, the call is valid and admitted."""
        return await self.submit(await self.plan(inputs, options, fallback))

    async def plan(
        self, inputs: Sequence[PromptInput], options: Options, fallback: Options = _NO_OPTIONS
    ) -> PreparedCall:
        """Checks and tokenises. `fallback` holds a front end's defaults, below the server's."""
        call_id = secrets.token_hex(16)
        size = _size_of_call(inputs, options)
        return await _run(size, lambda: self._planner.plan(inputs, options, fallback, call_id))

    async def submit(self, plan: PreparedCall) -> Call:
        """Raises OverloadedError if the queue has no room for the whole call."""
        return Call(plan, await self._generator.submit(plan.requests))

    async def split(
        self,
        context: PromptInput,
        continuations: Sequence[Continuation],
        *,
        add_special_tokens: bool | None = None,
    ) -> Split:
        """Tokenises for `score`."""
        size = _SIZE_OF_A_CONTINUATION * input_size(continuations)
        if 0 < size <= _INLINE_SIZE:
            size += sum(map(input_size, (context, *continuations)))
        return await _run(
            size, lambda: self._splitter.split(context, continuations, add_special_tokens)
        )

    def check_scoring(self, split: Split, options: Options) -> None:
        """Raises what `score` would, apart from the size of one call."""
        self._scoring.check(split, options)

    async def score(
        self, split: Split, options: Options = _NO_OPTIONS, *, call_id: str | None = None
    ) -> Scoring:
        """Plans and submits. Calls that share an id run in order, and do not take turns."""
        name = call_id or secrets.token_hex(16)
        size = len(split.continuations) * (_SIZE_OF_A_SEQUENCE + len(split.context) // 64)
        plan = await _run(size, lambda: self._scoring.plan(split, options, name))
        return Scoring(await self.submit(plan), split.continuations)

    async def tokenize(
        self, source: str | Chat, *, add_special_tokens: bool | None = None
    ) -> Sequence[int]:
        """The ids that `source` would have as a prompt, even if they pass the context."""
        reader = self._planner.reader
        return await _run(input_size(source), lambda: reader.tokenize(source, add_special_tokens))

    async def detokenize(self, ids: Sequence[int]) -> str:
        def decode() -> str:
            most = self.limits.max_prompt_chars
            return self.tokenizer.decode(
                checks.token_ids("tokens", ids, self.card.vocab_size, most)
            )

        return await _run(input_size(ids), decode)


def _size_of_call(inputs: Sequence[PromptInput], options: Options) -> int:
    size = _SIZE_OF_A_SEQUENCE * len(inputs)
    if size > _LARGE_SIZE:
        return size
    size += _INLINE_SIZE if options.bad_words or options.structured else 0
    return size + sum(map(input_size, (*inputs, options.logit_bias, options.allowed_token_ids)))


async def _run(size: int, work: Callable[[], T]) -> T:
    if size <= _INLINE_SIZE:
        return work()
    threads = _LARGE_INPUTS if size > _LARGE_SIZE else None
    return await asyncio.get_running_loop().run_in_executor(threads, work)
