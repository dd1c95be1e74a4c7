"""The real service and routes, in this process, on a model that says what it is told to.

Where a grammar forbids the script's next byte, the model goes on at random within the grammar.
"""

import json
import random
from contextlib import closing, contextmanager
from functools import cache

import numpy as np
import tokenizers
from starlette.testclient import TestClient

from truetoken.cards import ModelCard
from truetoken.config import ServiceConfig
from truetoken.grammar.compiler import GrammarCompiler
from truetoken.grammar.matcher import GrammarMatcher
from truetoken.server.app import build_app
from truetoken.server.config import ServerConfig
from truetoken.service import ServedModels, Service
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.transcript import Transcript
from truetoken.types import Finish, TokenScore

_CLOSERS = [*'")]},', '<|"|>', "\n</parameter>\n", "</think>", "<channel|>", "[/THINK]", "<|end|>"]
SPECIAL = [
    *("</s>", "<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"),
]
# In the manner of Qwen3's.
TEMPLATE = """\
{% if tools %}tools: {{ tools | tojson }}</s>{% endif %}
{% for m in messages %}{{ m.role }}: {% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}
{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>
{%- endfor %}</s>{% endfor %}
{% if add_generation_prompt %}assistant: {% if opens %}<think>
{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


@cache
def byte_tokenizer():
    """A token for each byte, and a special one for each format's tags."""
    pieces = [SPECIAL[0], *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return Tokenizer(backend, {}, {"eos_token": SPECIAL[0]}, {})


class Parrot:
    """An EngineClient. It says `script`, or fails after it if `fails` is set."""

    healthy = True

    def __init__(self, tokenizer=None):
        self.tokenizer = tokenizer or byte_tokenizer()
        self.card = ModelCard(
            name="parrot",
            vocab_size=self.tokenizer.vocab_size,
            context_len=16384,
            eos_ids=frozenset({self.tokenizer.eos_id}),
            is_encoder_decoder=False,
            fingerprint="parrot",
        )
        self._grammars = GrammarCompiler(self.tokenizer, self.card)
        self.script, self.fails = "", False
        self.requests = []

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt_ids)

    async def submit(self, requests):
        self.requests += requests
        compiled = await self._grammars.compile_all(requests)
        return _Generation([self._deltas(r, compiled.get(r.grammar)) for r in requests])

    def _deltas(self, request, grammar):
        card, rng, output = self.card, random.Random(request.seed + request.choice), []
        script = [*self.tokenizer.encode(self.script), *card.eos_ids]
        matcher = grammar and GrammarMatcher(grammar, card.eos_ids, num_forced=0)
        transcript = Transcript(
            request, self.tokenizer, eos_ids=card.eos_ids, context_len=card.context_len
        )
        yield (delta := transcript.open((), 0))
        while not delta.finish:
            token = script.pop(0) if script else None
            if matcher:
                bits = np.unpackbits(matcher.mask_after(output).view(np.uint8), bitorder="little")
                if token is None or not bits[token]:
                    token, *script = self._improvise(matcher, output, bits, rng)
            if self.fails and token in card.eos_ids:
                yield transcript.end(Finish.ERROR, "the parrot fell")
                return
            output.append(token)
            yield (delta := transcript.push(token, TokenScore(-len(output) / 8, 1)))

    def _improvise(self, matcher, output, bits, rng):
        """It favours what closes things, so that a reply ends."""
        if bits[self.tokenizer.eos_id]:
            return [self.tokenizer.eos_id]
        for text in rng.sample(_CLOSERS, 5):
            ids = self.tokenizer.encode(text)
            if bits[ids[0]] and matcher.num_allowed(output, ids) == len(ids):
                return ids
        return [rng.choice(np.flatnonzero(bits).tolist())]


class _Generation:
    def __init__(self, sequences):
        self._sequences = sequences

    async def __aiter__(self):
        for index, deltas in enumerate(self._sequences):
            for delta in deltas:
                yield {index: delta}

    def cancel(self):
        pass


class ParrotServer:
    """With the methods of `serving.Server` that talk to it."""

    def __init__(self, http, parrot):
        self.http, self.parrot = http, parrot

    def post(self, route, script="", **body):
        self.parrot.script = script
        return self.http.post(route, content=json.dumps(body))

    def reply(self, route, script="", **body):
        response = self.post(route, script, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, route, script="", **body):
        response = self.post(route, script, **body, stream=True)
        assert response.status_code == 200, response.text
        found = []
        for event in response.text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
            name, _, data = event.partition("data: ")
            found.append(json.loads(data))
            assert name == (f"event: {found[-1]['type']}\n" if "type" in found[-1] else "")
        return found


@contextmanager
def parrot_server(template=TEMPLATE, *, api_keys=(), **settings):
    parrot, config = Parrot(), ServiceConfig(chat_template=template, **settings)
    models = ServedModels([Service(parrot.card, parrot.tokenizer, parrot, config)])
    app = build_app(models, ServerConfig(api_keys=api_keys))
    with closing(TestClient(app, "http://127.0.0.1")) as http:
        yield ParrotServer(http, parrot)
