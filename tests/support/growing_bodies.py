"""Grows each pair of lists, objects or texts in each route's body, and prints what that costs.

The engine refuses every call, so a body is refused at its admission or sooner. Costs are the peak
of resident memory and the processor time between two turns of the event loop.
Every part is grown alone, and SHARE says how many of the pairs are, from 0 to 1.
Usage: growing_bodies.py SEED SHARE [ROUTE ...]
"""

import asyncio
import base64
import ctypes
import gc
import json
import random
import re
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement
from pathlib import Path

import httpx

from truetoken.backends.selection import open_tokenizer
from truetoken.cards import ModelCard, PoolingCard
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.config import EngineConfig
from truetoken.errors import OverloadedError
from truetoken.images.processors import Gemma4Processor
from truetoken.server.app import build_app
from truetoken.service import ServedModels, Service

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HALF_BODY_BYTES = 950_000
# Just inside the limits, where the most work is accepted, and as much as fits.
COUNTS = (250, 390, 500, 2000, 8000, HALF_BODY_BYTES, HALF_BODY_BYTES)
LENGTHS = (1000, 7000, 90_000, 600_000, HALF_BODY_BYTES, HALF_BODY_BYTES)
FIXED = {"type", "role", "model", "model_id", "$ref", "mode"}

SCHEMA = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": ["a"]}}}
USER = {"role": "user", "content": "a"}
CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
CALLED = [USER, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "a"}]
FUNCTION = {"type": "function", "name": "f"}
NAMESPACE = {"type": "namespace", "name": "n", "description": "a", "tools": [FUNCTION]}
UPDATE = {
    "type": "configuration_update",
    "tools": {"replace": [{"reference": {"type": "namespace", "name": "n"}}]},
}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
RESULT = {
    "type": "tool_result",
    "tool_use_id": "c",
    "content": [{"type": "tool_reference", "tool_name": "f"}],
}
ONE = {"max_tokens": 1}
PIXEL = base64.b64encode(b"P6 1 1 255 rgb").decode()
SHOWN = [{"role": "user", "content": [{"type": "image", "source": {"data": PIXEL}}]}]
BODIES = {
    "POST /v1/completions": [
        {"prompt": ["a"], "stop": ["a"], "bad_words": ["a"]},
        {"prompt": [[1]], "logit_bias": {"1": 1}, "allowed_token_ids": [1], "guided_choice": ["a"]},
    ],
    "POST /completions": [
        {"prompt": ["a"], "stop_token_ids": [1], "echo": True},
        {"prompt": "a", "echo": True, "truncate_prompt_tokens": -1},
    ],
    "POST /v1/chat/completions": [
        {"messages": CALLED},
        {"model": "sees", "messages": SHOWN, "mean_gen_len": 1},
        {"messages": [USER], "tools": [{"function": {"name": "f", "parameters": SCHEMA}}]},
    ],
    "POST /chat/completions": [
        {"messages": [USER], "chat_template_kwargs": {"a": "a"}, "mean_gen_len": 1}
    ],
    "PUT /api": [
        {"prompts": ["a"], "add_BOS": True},
        {"prompts": ["a"], "add_BOS": True, "truncate_prompt_tokens": 9},
    ],
    "POST /v1/responses": [
        {"input": [{"role": "assistant", "content": "a"}, UPDATE], "tools": [NAMESPACE]},
        {
            "input": [{"type": "function_call", "name": "f", "arguments": "a"}],
            "metadata": {"a": "a"},
            "include": ["a"],
        },
    ],
    "POST /v1/messages": [
        {
            "messages": [
                {"role": "assistant", "content": [USE]},
                {"role": "user", "content": [RESULT]},
            ],
            "tools": [{"name": "f", "description": "a"}],
            **ONE,
        }
    ],
    "POST /v1/messages/count_tokens": [
        {"messages": [USER], "system": [{"type": "text", "text": "a"}]}
    ],
    "POST /v1/loglikelihood": [
        {"context": "a", "continuations": ["a"], "logprob_token_ids": [1]},
        {"context": [1], "continuations": [[1]]},
        {"context": "a", "continuations": ["a"], "truncate_prompt_tokens": -1},
        {"context": "a", "continuations": ["a"], "by": "word", "spans": [["a"]]},
        {"context": "a", "continuations": ["a"], "model": "masked"},
    ],
    "POST /v1/fill-mask": [{"text": "<filename>", "candidates": ["a"]}],
    "POST /v1/decisions": [
        {
            "input": "a",
            "questions": [
                {"type": "choice", "instructions": "a", "choices": [{"value": "a"}, {"value": "b"}]}
            ],
        },
        {"input": "a", "questions": [{"type": "score", "instructions": "a", "levels": [1]}]},
        {"model": "sees", "input": SHOWN, "questions": [{"type": "predicate", "instructions": ""}]},
    ],
    "POST /v1/systemone": [
        {"state": ["a"], "questions": {"q": {"type": "choice", "criteria": {"a": None, "b": "a"}}}},
        {"state": "a", "questions": {"q": {"type": "choice", "criteria": {"a": 1}}}},
    ],
    "POST /api/v1/task/text-generation": [
        {"model_id": "chat", "inputs": "a", "parameters": {"stop_sequences": ["a"]}}
    ],
    "POST /api/v1/task/server-streaming-text-generation": [{"inputs": "a", "parameters": {"a": 1}}],
    "POST /api/v1/task/tokenization": [{"inputs": "a", "parameters": {"a": 1}}],
    "POST /api/chat": [
        {"model": "chat", "messages": [USER], "options": {"stop": ["a"], "a": 1}},
        {"model": "sees", "messages": [USER | {"images": [PIXEL]}], "format": SCHEMA},
    ],
    "POST /api/generate": [{"model": "chat", "prompt": "a", "system": "a", "context": [1]}],
    "POST /api/embed": [{"model": "embedder", "input": ["a"], "options": {"a": 1}}],
    "POST /api/embeddings": [{"model": "embedder", "prompt": "a"}],
    "POST /api/show": [{"model": "none", "options": {"a": 1}}],
    "POST /api/pull": [{"name": "none", "a": ["a"]}],
    "POST /tokenize": [{"messages": [{"role": "none", "content": "a"}]}],
    "POST /detokenize": [{"tokens": [-1]}],
    "POST /v1/embeddings": [
        {"input": ["a"], "prompt_name": "a"},
        {"input": ["a"], "truncate": True},
    ],
    "POST /classify": [{"input": [[1]]}],
    **{
        f"POST {path}": [{"queries": ["a"], "documents": ["a"]}] for path in ("/score", "/v1/score")
    },
    "POST /rerank": [{"query": "a", "texts": ["a"], "truncate": True}],
    "POST /v1/rerank": [{"query": "a", "documents": [{"a": "a"}], "rank_fields": ["a"]}],
    "POST /v2/rerank": [{"query": "a", "documents": ["a"]}],
}


def places(value, path=()):
    """The path of every list, object and text that may grow."""
    if isinstance(value, dict | list):
        yield path
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))
    elif isinstance(value, str) and path[-1] not in FIXED:
        yield path


def renamed(item, number):
    """A copy that a check for duplicates lets pass."""
    if isinstance(item, dict):
        inner = {k: renamed(item[k], number) for k in ("name", "value", "function") if k in item}
        return item | inner
    return f"{item}{number}" if isinstance(item, str) else item


def at(value, path):
    for key in path:
        value = value[key]
    return value


def grown(seed, paths, rng):
    """Copies are made from the seed, so a grown part inside a grown list stands there once."""
    body = json.loads(json.dumps(seed))
    for path in paths:
        small, value = at(seed, path), at(body, path)
        if isinstance(small, str):
            unit = rng.choice(["word ", "7", "\n"]) if path[-1] != "name" else "n"
            at(body, path[:-1])[path[-1]] = small + unit * (
                rng.choice(LENGTHS) // len(json.dumps(unit)[1:-1])
            )
            continue
        last = (
            (list(small.values()) if isinstance(small, dict) and path else small)[-1]
            if path and small
            else 0
        )
        size = len(json.dumps(renamed(last, 10**5), separators=",:")) + 1
        size += len('"100000":') if isinstance(small, dict) else 0
        numbers = range(2, min(rng.choice(COUNTS), HALF_BODY_BYTES // size))
        if isinstance(small, dict):
            value |= dict.fromkeys(map(str, numbers), last)
        else:
            value += (renamed(last, number) for number in numbers)
    return json.dumps(body, separators=",:").encode()


class FullEngine:
    healthy = True

    async def submit(self, requests):
        raise OverloadedError("the queue is full")


def application():
    config = EngineConfig(model=MODEL)
    tokenizer = open_tokenizer(open_checkpoint(MODEL, None, None), config)
    chat = ModelCard(
        name="chat",
        vocab_size=tokenizer.vocab_size,
        context_len=8192,
        eos_ids=frozenset({tokenizer.eos_id}),
        is_encoder_decoder=False,
        fingerprint="",
    )
    jobs = {"embedder": (), "reranker": ("a",), "classifier": ("a", "b")}
    pooling = [
        replace(
            chat,
            name=name,
            context_len=512,
            generates=False,
            pooling=PoolingCard(size=len(labels) or 8, labels=labels),
        )
        for name, labels in jobs.items()
    ]
    masked = replace(pooling[0], name="masked", mask_id=tokenizer.encode("<filename>")[0])
    colours = {"resample": 3, "rescale_factor": 1, "mean": (0,) * 3, "std": (1,) * 3}
    processor = Gemma4Processor(row_side=48, max_rows=70, **colours)
    cards = (chat, *pooling, masked, replace(chat, name="sees", image_processor=processor))
    return build_app(ServedModels(Service(card, tokenizer, FullEngine()) for card in cards))


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


async def cost_of(request):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or this request would use what an earlier one left
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, task, longest_s = memory("VmRSS"), asyncio.ensure_future(request), 0
    while not task.done():
        start = time.process_time()
        await asyncio.wait([task], timeout=0.005)
        longest_s = max(longest_s, time.process_time() - start)
    return {
        "status": task.result().status_code,
        "bytes": memory("VmHWM") - before,
        "held_s": longest_s,
    }


async def least_cost(send):
    """A busy neighbour on the same core only adds time, so a long hold is measured again."""
    costs = [await cost_of(send())]
    while len(costs) < 4 and costs[-1]["held_s"] > 0.15:
        costs.append(await cost_of(send()))
    return costs[0] | {"held_s": min(cost["held_s"] for cost in costs)}


async def main(rng, share, routes):
    transport = httpx.ASGITransport(application())
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        for route in routes:
            for seed in BODIES[route]:
                await http.request(*route.split(), json=seed)  # whatever is built on first use
                gc.freeze()
                for paths in combinations_with_replacement(places(seed), 2):
                    if paths[0] != paths[1] and rng.random() >= share:
                        continue
                    content = grown(seed, dict.fromkeys(paths), rng)
                    started = time.monotonic()
                    cost = await least_cost(partial(http.request, *route.split(), content=content))
                    cost |= {"size": len(content), "seconds": time.monotonic() - started}
                    # Windows serve a text of any length, so only the full queue turns it away.
                    cost["is_servable"] = "by" in seed and cost["status"] == 429
                    print(json.dumps({"route": route, "grown": paths, **cost}), flush=True)


if __name__ == "__main__":
    sys.setswitchinterval(0.0005)  # as the server has it
    asyncio.run(main(random.Random(int(sys.argv[1])), float(sys.argv[2]), sys.argv[3:] or BODIES))
