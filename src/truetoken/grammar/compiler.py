"""Compiles grammars for one model's vocabulary, with llguidance."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetoken.errors import InvalidRequestError
from truetoken.grammar.sandbox import SandboxError, open_matcher, tried_source
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Grammar, ModelCard, Request

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_CACHED = 64
_NUM_THREADS = 2  # their own, so that costly grammars never hold up tokenising


@dataclass(frozen=True)
class CompiledGrammar:
    matcher: "LLMatcher"  # at the start of the text; only its copies advance


CompiledGrammars = dict[Grammar | None, CompiledGrammar]


class GrammarCompiler:
    """Any thread may use it. It costs nothing until the first grammar comes."""

    def __init__(self, tokenizer: Tokenizer, card: ModelCard) -> None:
        self._tokenizer, self._card = tokenizer, card
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "truetoken-grammar")
        self._vocabularies: dict[frozenset[int], _Vocabulary] = {}  # by Grammar.marker_ids
        self._vocabulary_lock = threading.Lock()
        self._cache: dict[Grammar, CompiledGrammar] = {}  # least recently used first
        self._cache_lock = threading.Lock()

    async def compile_all(self, requests: Sequence[Request]) -> CompiledGrammars:
        """`compile` for each request's grammar, off the event loop."""
        loop, compiled = asyncio.get_running_loop(), CompiledGrammars()
        for grammar in {request.grammar for request in requests if request.grammar}:
            compiled[grammar] = self._recall(grammar) or await loop.run_in_executor(
                self._threads, self.compile, grammar
            )
        return compiled

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        """Raises InvalidRequestError if the grammar cannot be enforced."""
        if compiled := self._recall(grammar):
            return compiled
        try:
            source = tried_source(grammar.lark, [(part.kind, part.text) for part in grammar.parts])
            vocabulary = self._load_vocabulary(grammar.marker_ids)
            vocabulary.require(grammar.characters)
            matcher = open_matcher(vocabulary.for_llguidance, source)
        except SandboxError as error:
            name = param = grammar.param
            if error.part is not None:
                name, param = grammar.parts[error.part][2:4]
            raise InvalidRequestError(f"{name} cannot be enforced: {error}", param) from None
        compiled = CompiledGrammar(matcher)
        with self._cache_lock:
            self._cache[grammar] = compiled
            if len(self._cache) > _MAX_CACHED:
                del self._cache[next(iter(self._cache))]
        return compiled

    def _recall(self, grammar: Grammar) -> CompiledGrammar | None:
        with self._cache_lock:
            if compiled := self._cache.pop(grammar, None):
                self._cache[grammar] = compiled
            return compiled

    def _load_vocabulary(self, marker_ids: frozenset[int]) -> "_Vocabulary":
        with self._vocabulary_lock:
            if marker_ids not in self._vocabularies:
                vocabulary = _Vocabulary(self._tokenizer, self._card, marker_ids)
                self._vocabularies[marker_ids] = vocabulary
            return self._vocabularies[marker_ids]


class _Vocabulary:
    """The bytes that a transcript gives each token, as llguidance's TokenizerWrapper reads them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, card: ModelCard, marker_ids: frozenset[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        if not card.eos_ids:
            raise SandboxError("this model has no EOS token with which to end the text")
        self._tokenizer = tokenizer
        self.eos_token_id = min(card.eos_ids)
        special = (tokenizer.special_ids - marker_ids) | card.eos_ids
        self.special_token_ids = sorted(i for i in special if i < card.vocab_size)
        self.tokens = list(map(tokenizer.token_bytes, range(card.vocab_size)))
        self._plain = {data for i, data in enumerate(self.tokens) if i not in special}
        self.for_llguidance = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(card.eos_ids))

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode(data.decode(), add_special_tokens=False)

    def require(self, characters: str) -> None:
        """Refuses early what would otherwise be a dead end in the middle of a reply."""
        for char in characters:
            data = char.encode()
            if data not in self._plain and not all(bytes([byte]) in self._plain for byte in data):
                raise SandboxError(f"this model's vocabulary has no {char!r}")
