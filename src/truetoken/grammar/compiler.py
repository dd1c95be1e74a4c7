"""Compiles grammars for one model's vocabulary, with llguidance."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from truetoken.cards import ModelCard
from truetoken.errors import InvalidRequestError
from truetoken.grammar.sandbox import SandboxError, open_matcher, validate_in_subprocess
from truetoken.grammar.workers import GrammarWorkers
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Grammar, ReasoningBudget, Request

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class CompiledGrammar:
    matcher: "LLMatcher"  # at the start of the output; only its copies advance
    closing: "Closing | None" = None
    # Copies share one lexer, which stays broken once it has passed its limits in any of them.
    has_failed: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Closing:
    """A reasoning budget, in one vocabulary's tokens."""

    budget: ReasoningBudget
    ids: list[int]  # of its closer
    token_bytes: Callable[[int], bytes]


CompiledGrammars = dict[Grammar | None, CompiledGrammar]


def try_grammar(grammar: Grammar) -> Grammar:
    """The grammar as the sandbox passes it. It needs no vocabulary. Raises InvalidRequestError."""
    try:
        return grammar if grammar.source else validate_in_subprocess(grammar)
    except SandboxError as error:
        name = param = grammar.param
        if error.part is not None:
            name, param = grammar.parts[error.part][2:4]
        raise InvalidRequestError(f"{name} cannot be enforced: {error}", param) from None


class GrammarCompiler:
    """Compiles grammars, on any thread. Nothing is set up until the first grammar comes."""

    def __init__(self, tokenizer: Tokenizer, card: ModelCard) -> None:
        self._tokenizer, self._card = tokenizer, card
        self._workers = GrammarWorkers(self._compile, lambda done: done.has_failed.is_set())
        self._vocabularies: dict[frozenset[int], _Vocabulary] = {}  # by Grammar.marker_ids
        self._vocabulary_lock = threading.Lock()

    async def compile_all(self, requests: Sequence[Request]) -> CompiledGrammars:
        """`compile` for each request's grammar, off the event loop."""
        grammars = {request.grammar for request in requests if request.grammar}
        return {grammar: await self._workers.run(grammar) for grammar in grammars}

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        """Compiles a grammar on this thread.

        Raises InvalidRequestError if it cannot be enforced.
        """
        return self._workers.run_here(grammar)

    def _compile(self, grammar: Grammar) -> CompiledGrammar:
        if budget := grammar.budget:
            ids = self._tokenizer.encode(budget.closer, add_special_tokens=False)
            closing = Closing(budget, ids, self._tokenizer.token_bytes)
            return replace(self.compile(replace(grammar, budget=None)), closing=closing)
        if grammar.prefill:
            return self._after_prefill(grammar)
        try:
            source = try_grammar(grammar).source
            vocabulary = self._load_vocabulary(grammar.marker_ids)
            vocabulary.require(grammar.characters)
            return CompiledGrammar(open_matcher(vocabulary.for_llguidance, source))
        except SandboxError as error:
            message = f"{grammar.param} cannot be enforced: {error}"
            raise InvalidRequestError(message, grammar.param) from None

    def _after_prefill(self, grammar: Grammar) -> CompiledGrammar:
        compiled = self.compile(replace(grammar, prefill=""))
        vocabulary = self._load_vocabulary(grammar.marker_ids).for_llguidance
        matcher, ids = compiled.matcher.deep_copy(), vocabulary.greedy_tokenize(grammar.prefill)
        if (num_fitting := matcher.try_consume_tokens(ids)) < len(ids):
            at = len(vocabulary.decode_str(ids[:num_fitting]))
            raise InvalidRequestError(
                f"{grammar.param} cannot continue the last message, which leaves that form near "
                f"character {at}: {grammar.prefill[at : at + 20]!r}",
                grammar.param,
            )
        return replace(compiled, matcher=matcher)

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
