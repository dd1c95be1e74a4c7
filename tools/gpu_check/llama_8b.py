"""Random weights of Llama 3.1 8B's sizes, and a timer for work on a GPU."""

import functools
import time
from typing import NamedTuple

import numpy as np
from support.gguf_files import Type, byte_vocabulary, random_blocks, write


class Sizes(NamedTuple):
    layers: int = 32
    width: int = 4096
    mlp: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocab: int = 128256

    @property
    def kv_width(self):
        return self.width // self.heads * self.kv_heads

    @property
    def matmuls(self):
        """The outputs and inputs of each matmul of a layer."""
        return {
            "qkv": (self.width + 2 * self.kv_width, self.width),
            "attention out": (self.width, self.width),
            "gate and up": (2 * self.mlp, self.width),
            "down": (self.width, self.mlp),
        }


SMALL = Sizes(layers=2, width=256, mlp=256, heads=4, kv_heads=2, vocab=300)


@functools.cache
def random_rows(encoding, rows, columns, seed=0):
    """A matrix's stored data. Its rows repeat, which saves time and which no kernel can tell."""
    rng, shape = np.random.default_rng(seed), (min(rows, 509), columns)
    if encoding == "BF16":
        values = rng.standard_normal(shape, np.float32) / np.float32(columns**0.5)
        some = (values.view(np.uint32) >> 16).astype(np.uint16)
    else:
        some = random_blocks(Type[encoding], shape, rng)
    return np.resize(some, (rows, some.shape[1]))


def write_model(path, sizes, mix):
    """`mix` is BF16, or Q4_K_M: Q4_K, with Q6_K for the output and half of the v and down."""

    def matrix(rows, columns, more_bits=False, seed=0):
        encoding = mix if mix == "BF16" else "Q6_K" if more_bits else "Q4_K"
        return random_rows(encoding, rows, columns, seed).view(np.uint8), Type[encoding]

    width, ones = sizes.width, np.ones(sizes.width, np.float32)
    tensors = {
        "token_embd": matrix(sizes.vocab, width),
        "output": matrix(sizes.vocab, width, more_bits=True, seed=1),
        "output_norm": ones,
    }
    for layer in range(sizes.layers):
        own = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), ones),
            **dict.fromkeys(("attn_q", "attn_output"), matrix(width, width)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), matrix(sizes.mlp, width)),
            "attn_k": matrix(sizes.kv_width, width),
            "attn_v": matrix(sizes.kv_width, width, more_bits=layer % 2),
            "ffn_down": matrix(width, sizes.mlp, more_bits=layer % 2),
        }
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    keys = {
        "block_count": sizes.layers,
        "context_length": 4096,
        "embedding_length": width,
        "feed_forward_length": sizes.mlp,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    metadata = {f"llama.{key}": value for key, value in keys.items()} | byte_vocabulary(sizes.vocab)
    return write(path, "llama", metadata, {f"{name}.weight": t for name, t in tensors.items()})


def best_seconds(work, runs=3):
    """The fastest of some runs, after one that warms up. `work` must wait for the GPU."""
    times = []
    for _ in range(1 + runs):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times[1:])
