"""The CUDA backend's speed on random weights of Llama 3.1 8B's sizes, beside the card's limits.

Requests go straight to the engine, with no server. Each figure is the best of a few runs.
"""

import gc
import itertools
import random
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import torch
import transformers
from llama_8b import SMALL, Sizes, best_seconds, write_model
from support.driving import open_engine, request, run

from truetoken.kernels.analysis import row_work
from truetoken.kernels.cuda.device import open_gpu
from truetoken.types import Sampling, Stopping

IS_SMALL = "--small" in sys.argv
SIZES, TORCH_DEVICE = (SMALL, "cpu") if IS_SMALL else (Sizes(), "cuda")
PROMPT, OUTPUT, CLIENTS = (20, 3, 2) if IS_SMALL else (2048, 128, 64)
SHORT_PROMPT = 2 if IS_SMALL else 32
seeds = itertools.count()


def bandwidth():
    """Bytes a second, read and written, in copies within the GPU."""
    gpu, size, count = open_gpu(0), 1 << (16 if IS_SMALL else 30), 10
    source, target = gpu.allocate(size, zeroed=True), gpu.allocate(size)

    def copy():
        for _ in range(count):
            gpu.copy(target.address, source.address, size)
        gpu.download(np.empty(1), target.address)

    return 2 * size * count / best_seconds(copy)


def cublas_prefill():
    """Tokens a second if a prompt cost nothing but its layers' matmuls, in true float32."""
    torch.set_float32_matmul_precision("highest")
    pairs = [
        (
            torch.randn(PROMPT, inputs, device=TORCH_DEVICE),
            torch.randn(outputs, inputs, device=TORCH_DEVICE),
        )
        for outputs, inputs in SIZES.matmuls.values()
    ]
    seconds = best_seconds(lambda: [x @ w.T for x, w in pairs * 4][-1][0, 0].item()) / 4
    return PROMPT / (SIZES.layers * seconds)


def generate_decode():
    config = transformers.LlamaConfig(
        vocab_size=SIZES.vocab,
        hidden_size=SIZES.width,
        intermediate_size=SIZES.mlp,
        num_hidden_layers=SIZES.layers,
        num_attention_heads=SIZES.heads,
        num_key_value_heads=SIZES.kv_heads,
    )
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which is slower
    with torch.device(TORCH_DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(3, 250, (1, SHORT_PROMPT))
    options = {"min_new_tokens": OUTPUT, "max_new_tokens": OUTPUT, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False}
    return OUTPUT / best_seconds(lambda: model.generate(ids, **options).cpu(), runs=2)


def seconds_for(engine, clients, prompt_length, num_tokens):
    def serve():  # with new prompts each time, so that nothing is cached
        stopping = Stopping(max_tokens=num_tokens, ignore_eos=True)
        prompts = [
            random.Random(next(seeds)).choices(range(3, 250), k=prompt_length)
            for _ in range(clients)
        ]
        sampling = Sampling(temperature=0)
        replies = run(engine, [request(p, stopping=stopping, sampling=sampling) for p in prompts])
        assert all(len(reply.tokens) == num_tokens for reply in replies), replies[0].error

    return best_seconds(serve, runs=1 if IS_SMALL else 2)


def measure(path, dtype):
    config = {"backend": "native", "device": "cuda", "dtype": dtype, "speculation": False}
    small = {"max_num_batched_tokens": 32, "max_num_seqs": 2, "kv_cache_memory": 1 << 24}
    with open_engine(path, **config, **(small if IS_SMALL else {})) as engine:
        return {
            "bytes": row_work(engine.backend.program).weight_bytes,
            "decode": OUTPUT / seconds_for(engine, 1, SHORT_PROMPT, OUTPUT),
            "prefill": PROMPT / seconds_for(engine, 1, PROMPT, 1),
            "clients": CLIENTS * OUTPUT / seconds_for(engine, CLIENTS, SHORT_PROMPT, OUTPUT),
        }


def main():
    failures = []

    def attempt(name, work, *arguments):
        """NaN stands for a figure that could not be measured."""
        try:
            found = work(*arguments)
            figures = found if isinstance(found, dict) else {"": found}
            print(f"{name}:", *(f"{key} {value:,.0f}" for key, value in figures.items()), sep="  ")
        except Exception:
            print(f"{name}: FAILED\n{traceback.format_exc()}")
            failures.append(name)
            found = dict.fromkeys(("bytes", "decode", "prefill", "clients"), np.nan)
            found = found if work is measure else np.nan
        gc.collect()
        torch.cuda.empty_cache()
        return found

    print("Tokens a second, except for bytes.")
    limit = attempt("Bandwidth", bandwidth)
    ours = {}
    for mix, dtypes in (("Q4_K_M", ("float32", "int8")), ("BF16", ("float32",))):
        with tempfile.TemporaryDirectory() as folder:
            path = write_model(Path(folder, "model.gguf"), SIZES, mix)
            ours |= {(mix, d): attempt(f"{mix} in {d}", measure, path, d) for d in dtypes}
    cublas = attempt("Prefill by cuBLAS in float32", cublas_prefill)
    generate = attempt("Decode by transformers' generate in bfloat16", generate_decode)

    whole, exact, rounded = (
        ours["BF16", "float32"],
        ours["Q4_K_M", "float32"],
        ours["Q4_K_M", "int8"],
    )
    goals = [
        (
            "bfloat16 weights, exact decode, % of bandwidth",
            100 * whole["decode"] * whole["bytes"] / limit,
            60,
        ),
        ("bfloat16 weights, exact decode, times generate", whole["decode"] / generate, 2),
        ("Q4_K_M, exact decode", exact["decode"], 180),
        ("bfloat16 weights, exact prefill, % of cuBLAS", 100 * whole["prefill"] / cublas, 70),
        ("Q4_K_M, int8, prefill", rounded["prefill"], 6000),
        (f"Q4_K_M, int8, {CLIENTS} clients", rounded["clients"], 3000),
    ]
    print("\nGoals for an H100 or H200:")
    for name, found, goal in goals:
        print(f"  {'met  ' if found >= goal else 'short'} {name}: {found:,.1f} of {goal:,}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
