"""A random Llama that is made without torch, for tests that need a model but not its numbers."""

import atexit
import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file
from support.serving import start_server

PACED = (sys.executable, str(Path(__file__).parents[1] / "server" / "faulty_server.py"))
_WIDTH, _VOCAB = 32, 272
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"


@functools.cache
def tiny_model(name="tiny", *, chats=True):
    """Its folder. Each byte is a token, the context is 8,192, and the name seeds the weights."""
    folder = Path(tempfile.mkdtemp(), name)
    folder.mkdir()
    atexit.register(shutil.rmtree, folder.parent)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        **dict.fromkeys(("hidden_size", "intermediate_size"), _WIDTH),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
        "vocab_size": _VOCAB,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))

    layer, random = "model.layers.0.", np.random.default_rng(list(name.encode()))
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (_VOCAB, _WIDTH))
    shapes |= {f"{layer}self_attn.{part}_proj": (_WIDTH, _WIDTH) for part in "qkvo"}
    shapes |= {f"{layer}mlp.{part}_proj": (_WIDTH, _WIDTH) for part in ("gate", "up", "down")}
    norms = ("model.norm", f"{layer}input_layernorm", f"{layer}post_attention_layernorm")
    weights = {key: random.normal(0, 0.3, shape) for key, shape in shapes.items()}
    weights |= {key: np.ones(_WIDTH) for key in norms}
    tensors = {f"{key}.weight": value.astype(np.float32) for key, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")

    pieces = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>"} | ({"chat_template": _TEMPLATE} if chats else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def start_tiny_server(*flags, env=None):
    """Each step takes 10 ms, so a long reply lasts a minute and costs almost no CPU."""
    return start_server(tiny_model(), "--no-speculation", *flags, env=env, command=PACED)
