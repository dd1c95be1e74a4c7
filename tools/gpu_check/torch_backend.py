"""Checks the torch backend on a device.

On checkpoints with random weights and real sizes, it compares the device's logprobs with the native
backend's on the CPU, runs out of memory, and prints tokens a second beside transformers'
`generate`. It exits with 1 if a check fails.
"""

import argparse
import contextlib
import gc
import logging
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from support.driving import open_engine, request, run
from support.random_models import EOS_ID, PAD_ID, save_tokenizer

from truetoken.backends.torch.devices import open_device
from truetoken.errors import LoadError
from truetoken.machine import usable_cores
from truetoken.types import Finish, Logprobs, Sampling, Stopping

_DECODER = {"num_key_value_heads": 8, "max_position_embeddings": 4096, "tie_word_embeddings": True}
# The sizes of Qwen3-0.6B, Llama 3.2 1B and T5 Base, which runs a pass for each sequence.
MODELS = {
    "qwen3": {
        **_DECODER,
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "head_dim": 128,
    },
    "llama": {
        **_DECODER,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
    },
    "t5": {
        "vocab_size": 32128,
        "d_model": 768,
        "d_kv": 64,
        "d_ff": 3072,
        "num_heads": 12,
        "num_layers": 12,
    },
}
_SMALL = {"vocab_size": 1200, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL = {
    "qwen3": _SMALL,
    "llama": {**_SMALL, "num_attention_heads": 8},
    "t5": {"vocab_size": 1200, "d_model": 64, "d_ff": 64, "num_heads": 2, "num_layers": 2},
}
MAX_ERROR = 1e-3  # in float32
MAX_MEAN_ERROR = 0.2  # in bfloat16
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0.8),
    Sampling(top_k=20),
    Sampling(temperature=0.3, top_p=0.8),
]


def build(folder, model_type, sizes):
    """With the weights that training starts from, which do not amplify rounding."""
    ids = {"eos_token_id": EOS_ID, "pad_token_id": PAD_ID, "decoder_start_token_id": PAD_ID}
    config = transformers.AutoConfig.for_model(model_type, **ids, **sizes)
    auto = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    auto.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    save_tokenizer(Path(folder))


def generating(length, num_tokens, seed=0, **fields):
    prompt = random.Random(seed).choices(range(3, 1000), k=length)
    stopping = Stopping(max_tokens=num_tokens, ignore_eos=True)
    return request(prompt, stopping=stopping, seed=seed, **fields)


def ids_of(reply):
    return tuple(token.id for token in reply.tokens)


class Check:
    def __init__(self, folder, device, length):
        self.folder, self.length, self.failures = folder, length, 0
        self.settings = {"backend": "torch", "device": device, "max_model_len": 2 * length}
        # The last two share a prefix with the first.
        lengths = [(length, 0), (7, 1), (length // 2, 0), (length // 3, 0)]
        self.requests = [
            generating(n, 12, seed, sampling=sampling, logprobs=Logprobs(output=0))
            for (n, seed), sampling in zip(lengths, SAMPLINGS, strict=True)
        ]

    def report(self, passed, text):
        print(f"  {'ok    ' if passed else 'FAILED'} {text}", flush=True)
        self.failures += not passed

    def errors(self, cpu, replies):
        """How far each generated token's logprob is from its score on the CPU."""
        errors = []
        for asked, reply in zip(self.requests, replies, strict=True):
            if reply.finish is not Finish.MAX_TOKENS:
                return [float("inf")]
            text = {"prompt_ids": asked.prompt_ids + ids_of(reply)}
            if cpu.card.is_encoder_decoder:
                text = {"target_ids": ids_of(reply)}
            scoring = {"stopping": Stopping(max_tokens=0), "logprobs": Logprobs(prompt=0)}
            scores = run(cpu, [replace(asked, **text, **scoring)])[0].prompt_scores
            pairs = zip(reply.tokens, scores[-len(reply.tokens) :], strict=True)
            errors += [abs(token.score.logprob - score.logprob) for token, score in pairs]
        return errors

    def float32(self, cpu):
        with open_engine(self.folder, **self.settings) as engine:
            replies = run(engine, self.requests)
            worst = max(self.errors(cpu, replies))
            self.report(worst < MAX_ERROR, f"float32, {engine.backend.method}: error {worst:.1e}")
            # Rounding may move a rare sample, and the tokens after it.
            unscored = run(engine, [replace(one, logprobs=Logprobs()) for one in self.requests])
            same = sum(ids_of(a) == ids_of(b) for a, b in zip(replies, unscored, strict=True))
            self.report(same >= 3, f"{same} of 4 replies are the same without logprobs")

            fresh = [replace(one, cache_salt="fresh") for one in self.requests]
            with little_memory(engine.backend):
                replies = run(engine, fresh)
            ended = [reply.error or "served" for reply in replies]
            self.report(
                all(reply.finish for reply in replies), f"out of memory: {', '.join(ended)}"
            )
            worst = max(self.errors(cpu, run(engine, fresh)))
            self.report(worst < MAX_ERROR, f"afterwards: error {worst:.1e}")

    def bfloat16(self, cpu, num_tokens):
        with open_engine(self.folder, **self.settings, dtype="bfloat16") as engine:
            errors = self.errors(cpu, run(engine, self.requests))
            mean = sum(errors) / len(errors)
            self.report(mean < MAX_MEAN_ERROR, f"bfloat16: mean error {mean:.3f}")
            loads = [[generating(32, num_tokens, 100 * n + i) for i in range(n)] for n in (1, 16)]
            ours = [timed(run, engine, requests) for requests in loads]
            model = engine.backend.network.model
            if engine.backend.shape.paged:
                engine.backend._executor.give_back()
            generate(model, loads[0], 2)  # the first call sets kernels up
            for requests, seconds in zip(loads, ours, strict=True):
                count = len(requests) * num_tokens
                theirs = count / timed(generate, model, requests, num_tokens)
                print(
                    f"         {len(requests)} at once: {count / seconds:,.0f} tokens a second, "
                    f"and transformers' generate {theirs:,.0f}"
                )


@contextlib.contextmanager
def little_memory(backend):
    """On CUDA, all but 16 MiB are taken. Anywhere, a pass of over 20 rows asks for too much."""
    device, ballast = backend.device, []

    def overreach(module, args):
        if args[0].numel() > 20:
            torch.empty(1 << 50, device=device)

    if device.type == "cuda":
        spare = torch.empty(16 << 20, dtype=torch.uint8, device=device)
        for size in (1 << 30, 1 << 26, 1 << 21):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device=device))
        del spare
    with backend.network.model.get_input_embeddings().register_forward_pre_hook(overreach):
        yield


def generate(model, requests, num_tokens):
    ids = torch.tensor([one.prompt_ids for one in requests], device=model.device)
    lengths = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
    options = {"attention_mask": torch.ones_like(ids), "do_sample": True, "top_k": 0}
    return model.generate(ids, **options, **lengths).cpu()


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the check itself")
    args = parser.parse_args(arguments)
    try:
        open_device(args.device)
    except LoadError as error:
        parser.error(str(error))
    transformers.logging.disable_progress_bar()
    failures, threads = 0, 1 if args.small else usable_cores()
    for model_type, sizes in MODELS.items():
        print(f"{model_type} on {args.device}", flush=True)
        torch.set_num_threads(threads)
        with tempfile.TemporaryDirectory() as folder:
            build(folder, model_type, sizes | (SMALL[model_type] if args.small else {}))
            check = Check(folder, args.device, length=60 if args.small else 600)
            check.settings["threads"] = threads
            native = {"backend": "native", "threads": threads, "max_model_len": 2 * check.length}
            with open_engine(folder, **native) as cpu:
                check.float32(cpu)
                gc.collect()
                check.bfloat16(cpu, num_tokens=4 if args.small else 64)
        failures += check.failures
        gc.collect()
    print(f"{failures} checks failed" if failures else "Every check passed")
    return int(failures > 0)


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # running out of memory is expected
    sys.exit(main())
