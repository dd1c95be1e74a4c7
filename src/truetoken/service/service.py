"""The one way to generation, which every front end uses."""

import copy
import hashlib
import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

from truetoken.cards import TOWER_NOT_ADAPTED, LoadedAdapter, ModelCard
from truetoken.chat.messages import Chat
from truetoken.config import ServiceConfig
from truetoken.errors import InvalidRequestError
from truetoken.grammar.compiler import try_grammar
from truetoken.grammar.workers import GrammarWorkers
from truetoken.service import checks
from truetoken.service.adapters import AdapterClient
from truetoken.service.call import Call
from truetoken.service.callers import CALLER, Caller
from truetoken.service.images import refuse_bare_rows
from truetoken.service.input_size import input_size
from truetoken.service.listing import Listing
from truetoken.service.options import Options
from truetoken.service.preparation import CallPreparer, PreparedCall
from truetoken.service.prompts import Overflow, Prompt, PromptInput
from truetoken.service.reply_size import BoundedGeneration
from truetoken.service.workers import INLINE_SIZE, LARGE_SIZE, Workers
from truetoken.text.token_texts import TokenTexts
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import EngineClient, EngineStats, Grammar, Request

_SIZE_OF_A_SEQUENCE = 16
_NO_OPTIONS = Options()


class Service:
    """One model as the front ends use it, from any event loop.

    A caller's mistake raises InvalidRequestError.
    """

    def __init__(
        self,
        card: ModelCard,
        tokenizer: Tokenizer,
        engine: EngineClient,
        config: ServiceConfig | None = None,
    ) -> None:
        config = config or ServiceConfig()
        card = replace(card, fingerprint=card.fingerprint + _fingerprint_of(config))
        self.card, self.tokenizer, self.limits = card, tokenizer, config.limits
        self.model_names = config.served_model_names or (card.name,)  # replies carry the first
        self.parent: str | None = None  # of an adapter: its base's name
        self.chat_token_texts = TokenTexts.as_text(tokenizer.token_bytes)
        self.completion_token_texts = TokenTexts.as_text(tokenizer.token_bytes, "bytes:")
        self.workers = Workers()
        self._engine = engine
        self._sandbox = GrammarWorkers(try_grammar)
        self._config = config
        self._build_readers()

    def _build_readers(self) -> None:
        """Builds the parts that depend on the chat template and the generation settings."""
        self._preparer = CallPreparer(self.card, self.tokenizer, self._config)
        self.prompt_reader = self._preparer.reader

    @property
    def auto_truncate(self) -> bool:
        return self._config.auto_truncate

    @property
    def healthy(self) -> bool:
        return self._engine.healthy

    @property
    def chat_template(self) -> str | None:
        return self.prompt_reader.template_source

    @property
    def listing(self) -> Listing:
        card = self.card
        return Listing(
            names=self.model_names,
            root=card.name,
            parent=self.parent,
            context_len=card.context_len,
            is_encoder_decoder=card.is_encoder_decoder,
            pooling=card.pooling,
            fills_masks=card.mask_id is not None,
            fills_middles=self._preparer.infill is not None,
            takes_images=card.image_processor is not None,
            chat_template=self.chat_template,
            generation_config=self._config.settings_over(card.generation_config),
            files=card.files,
        )

    def with_adapter(self, adapter: LoadedAdapter) -> "Service":
        """A service for the adapter, which shares this one's engine, vocabulary and settings."""
        name, path, id_, templates, generation_config, changes_tower = adapter.card
        adapted, fingerprint = copy.copy(self), f"{self.card.fingerprint}-lora-{id_}"
        adapted.card = replace(self.card, name=path, fingerprint=fingerprint, adapters=())
        adapted.model_names, adapted.parent = (name,), self.model_names[0]
        adapted._engine = AdapterClient(self._engine, adapter)
        if templates is not None:
            adapted.tokenizer = self.tokenizer.with_chat_templates(templates)
        if generation_config is not None:
            adapted.card = replace(adapted.card, generation_config=generation_config)
        if changes_tower := changes_tower and self.card.image_processor is not None:
            adapted.card = replace(
                adapted.card, image_processor=None, why_no_images=TOWER_NOT_ADAPTED
            )
        if templates is not None or generation_config is not None or changes_tower:
            adapted._build_readers()
        return adapted

    def unable_to(self, job: str) -> InvalidRequestError:
        """The refusal of a job that the model was not made for."""
        does = self.card.pooling.job if self.card.pooling else "generates text"
        does = does if self.card.mask_id is None else "is a masked language model"
        message = f"The model {self.model_names[0]!r} cannot {job}: it {does}."
        return InvalidRequestError(message, "model")

    def check_generates(self) -> None:
        if not self.card.generates:
            raise self.unable_to("generate text or give logprobs")

    async def stats(self) -> EngineStats:
        return await self._engine.stats()

    async def start(
        self, inputs: Sequence[PromptInput], options: Options, fallback: Options = _NO_OPTIONS
    ) -> Call:
        """Prepares and submits. Once this returns, the call is valid and admitted."""
        return await self.submit(await self.prepare(inputs, options, fallback))

    async def prepare(
        self,
        inputs: Sequence[PromptInput],
        options: Options,
        fallback: Options = _NO_OPTIONS,
        *,
        call_id: str | None = None,
    ) -> PreparedCall:
        """Checks and tokenises. `fallback` holds a front end's defaults, below the server's."""
        self.check_generates()
        name = call_id or new_call_id()
        size = _size_of_call(inputs, options)
        prepared = await self.workers.run(
            size, lambda: self._preparer.prepare(inputs, options, fallback, name)
        )
        tried = {}
        for grammar in dict.fromkeys(
            filter(None, (request.grammar for request in prepared.requests))
        ):
            passed = await self._sandbox.run(replace(grammar, prefill="", budget=None))
            tried[grammar] = replace(passed, prefill=grammar.prefill, budget=grammar.budget)
        return (
            await self.workers.run(size, lambda: _with_grammars(prepared, tried))
            if tried
            else prepared
        )

    async def submit(self, prepared: PreparedCall) -> Call:
        """Raises OverloadedError if the queue has no room for the whole call."""
        requests = prepared.requests
        if self.card.image_processor:
            refuse_bare_rows(requests, self.card, self.tokenizer)
        caller = CALLER.get()
        if caller.cache_owner or any(request.cache_salt is not None for request in requests):
            size = _SIZE_OF_A_SEQUENCE * len(requests)
            requests = await self.workers.run(size, lambda: _salted(prepared.requests, caller))
        generation = await self._engine.submit(requests)
        limit = self.limits.max_reply_entries
        return Call(prepared, BoundedGeneration(generation, prepared.output_room, limit))

    async def tokenize(
        self,
        source: str | Chat,
        *,
        add_special_tokens: bool | None = None,
        overflow: Overflow = "keep",
    ) -> Prompt:
        """The ids and the warnings that `source` would have as a prompt."""
        return await self.workers.run(
            size_of_inputs([source]),
            lambda: self.prompt_reader.tokenize(source, add_special_tokens, overflow),
        )

    async def detokenize(self, ids: Sequence[int]) -> str:
        def decode() -> str:
            most = self.limits.max_prompt_chars
            vocab_size = max(self.card.vocab_size, self.tokenizer.vocab_size)
            return self.tokenizer.decode(checks.token_ids("tokens", ids, vocab_size, most))

        return await self.workers.run(input_size(ids), decode)


def new_call_id() -> str:
    return secrets.token_hex(16)


def _fingerprint_of(config: ServiceConfig) -> str:
    """Names the settings that can change a reply. Empty if all have their defaults."""
    usual = ServiceConfig(
        served_model_names=config.served_model_names,
        chat_template_date=config.chat_template_date,  # like the clock, it is part of the prompt
        limits=config.limits,
    )
    changed = {name: v for name, v in vars(config).items() if v != getattr(usual, name)}
    text = json.dumps(changed, sort_keys=True, default=repr)
    return f"-{hashlib.sha256(text.encode()).hexdigest()[:8]}" if changed else ""


def _salted(requests: Sequence[Request], caller: Caller) -> tuple[Request, ...]:
    """The salt keys the prefix cache, the sharing within a batch, and the choice of a replica."""
    own_salt = cache(caller.own_salt)
    return tuple(replace(request, cache_salt=own_salt(request.cache_salt)) for request in requests)


def _with_grammars(prepared: PreparedCall, tried: dict[Grammar, Grammar]) -> PreparedCall:
    """With each grammar as the sandbox passed it, and warnings of what it leaves out."""
    requests = (replace(r, grammar=tried[r.grammar]) if r.grammar else r for r in prepared.requests)
    warnings = dict.fromkeys(text for grammar in tried.values() for text in grammar.warnings)
    return replace(prepared, requests=tuple(requests), warnings=(*prepared.warnings, *warnings))


def _size_of_call(inputs: Sequence[PromptInput], options: Options) -> int:
    """Estimates the tokenising work. Stops at LARGE_SIZE, since this runs on the event loop."""
    copies = max((k for k in (options.n, options.best_of) if isinstance(k, int)), default=1)
    size = _SIZE_OF_A_SEQUENCE * len(inputs) * max(copies, 1)
    size += input_size(options.suffix) * len(inputs)
    size += INLINE_SIZE if options.bad_words or options.structured else 0
    return size_of_inputs(chain(inputs, (options.logit_bias, options.allowed_token_ids)), size)


def size_of_inputs(parts: Iterable[object], size: int = 0) -> int:
    """Adds the work of tokenising these inputs to `size`, as far as LARGE_SIZE."""
    for part in parts:
        if size > LARGE_SIZE:
            break
        size += input_size(part, LARGE_SIZE - size, of_image=LARGE_SIZE)
        if isinstance(part, Chat):  # a first use compiles the template, and each tool probes it
            size += INLINE_SIZE
    return size
