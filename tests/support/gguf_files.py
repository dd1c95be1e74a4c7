"""Small GGUF files, written with the `gguf` package."""

import gguf
import numpy as np
import tokenizers
from support.driving import open_engine, request, run

from truetoken.types import Logprobs, Stopping

Type = gguf.GGMLQuantizationType
CHAT_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
PIECES = ["<pad>", "</s>", "<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "he"]
TOKEN_IDS = (2, *range(40, 200, 7))


def byte_vocabulary(vocab_size=277):
    """The ids of random_models' tokenizer, then one merge and two added tokens."""
    tokens = [*PIECES, "<|im_end|>", "<think>"]
    num_unused = vocab_size - len(tokens)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{i}]" for i in range(num_unused)],
        "tokenizer.ggml.token_type": [3] * 3 + [1] * 257 + [3, 4] + [5] * num_unused,
        "tokenizer.ggml.merges": ["h e"],
        "tokenizer.ggml.bos_token_id": 2,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def write(path, architecture, metadata, tensors, **options):
    """A tensor is a float array, or its blocks and their type. A key that is None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, bytes):
            writer.add_array(key, value)
        elif value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
            )
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewrite(source, path, architecture, keys, renamed, add=()):
    """A copy of a float32 file under another architecture's name, with tensors renamed or added.

    Each of `keys` gives the key's new name, its new value, or None to remove it.
    """
    reader = gguf.GGUFReader(source)
    stored = {k: field.contents() for k, field in reader.fields.items() if "GGUF." not in k}
    prefix = stored.pop("general.architecture") + "."
    own = {k.removeprefix(prefix): stored.pop(k) for k in list(stored) if k.startswith(prefix)}
    for key, change in keys.items():
        own |= {change: own.pop(key)} if isinstance(change, str) else {key: change}
    tensors = {name: np.ones(32, np.float32) for name in add}
    for tensor in reader.tensors:
        name = tensor.name
        for old, new in renamed.items():
            name = name.replace(old, new)
        tensors[name] = tensor.data
    metadata = stored | {f"{architecture}.{key}": value for key, value in own.items()}
    return write(path, architecture, metadata, tensors)


def llama_parts(width=32, num_layers=1, seed=0):
    """The metadata and the float32 tensors of a Llama with random weights."""
    rng = np.random.default_rng(seed)
    sizes = {
        "block_count": num_layers,
        "context_length": 64,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    rows = dict.fromkeys(("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), width)
    rows |= {"attn_k": width // 2, "attn_v": width // 2, "attn_norm": None, "ffn_norm": None}
    rows = {f"blk.{i}.{name}": count for i in range(num_layers) for name, count in rows.items()}
    tensors = {
        f"{name}.weight": rng.standard_normal((count, width), np.float32) * 1.3 / width**0.5
        if count
        else rng.uniform(0.5, 1.5, width).astype(np.float32)
        for name, count in {"token_embd": 277, "output": 277, "output_norm": None, **rows}.items()
    }
    return {f"llama.{key}": value for key, value in sizes.items()} | byte_vocabulary(), tensors


def write_llama(path, metadata=None, tensors=None, *, width=32, **options):
    """`metadata` and `tensors` add to those of `llama_parts`; None removes one."""
    keys, weights = llama_parts(width)
    weights = {name: t for name, t in (weights | (tensors or {})).items() if t is not None}
    return write(path, "llama", keys | (metadata or {}), weights, **options)


def random_blocks(kind, shape, rng):
    """Any bytes at all, among the blocks whose values are finite and of a weight's size."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    pool = rng.integers(0, 256, (1000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.quants.dequantize(pool, kind)).max(axis=1)
    usable = np.flatnonzero(np.isfinite(largest) & (largest > 0))
    best = usable[np.argsort(np.abs(np.log(largest[usable].astype(float) / 0.2)))[:30]]
    return pool[rng.choice(best, (*shape[:-1], shape[-1] // block_size))].reshape(*shape[:-1], -1)


def logprobs(model, **config):
    """Of TOKEN_IDS, as a prompt or else as an encoder's input and the decoder's target."""
    config = {"threads": 1, "kv_cache_memory": 1 << 25, "max_model_len": 64, **config}
    with open_engine(model, **config) as engine:
        asked = request(
            TOKEN_IDS,
            target_ids=TOKEN_IDS if engine.card.is_encoder_decoder else (),
            stopping=Stopping(max_tokens=0),
            logprobs=Logprobs(prompt=0),
        )
        return [score.logprob for score in run(engine, [asked])[0].prompt_scores[1:]]
