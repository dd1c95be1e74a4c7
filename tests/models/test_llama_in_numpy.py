"""The Llama family from its files to `LLM`, against its definition. It needs no torch."""

import numpy as np
from safetensors.numpy import load_file
from support.tiny_model import tiny_model

from truetoken import LLM


def log_softmax(rows):
    return rows - np.logaddexp.reduce(rows, axis=-1, keepdims=True)


def llama(weights, ids):
    """[tokens, vocabulary] logprobs of one layer with one head, in float64."""

    def weight(name):
        [found] = (value for key, value in weights.items() if key.endswith(f"{name}.weight"))
        return found.astype(float)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight(name)

    def rotated(x):
        first, second = np.split(x, 2, -1)
        angles = np.outer(range(len(x)), 10_000 ** -np.linspace(0, 1, first.shape[1], False))
        cos, sin = np.cos(angles), np.sin(angles)
        return np.hstack([first * cos - second * sin, second * cos + first * sin])

    x = weight("embed_tokens")[ids]
    q, k, v = (norm(x, "input_layernorm") @ weight(f"{part}_proj").T for part in "qkv")
    scores = np.where(np.tri(len(x)), rotated(q) @ rotated(k).T / np.sqrt(q.shape[1]), -np.inf)
    x = x + np.exp(log_softmax(scores)) @ v @ weight("o_proj").T
    hidden = norm(x, "post_attention_layernorm")
    gate, up = (hidden @ weight(f"{part}_proj").T for part in ("gate", "up"))
    x = x + (gate / (1 + np.exp(-gate)) * up) @ weight("down_proj").T
    return log_softmax(norm(x, "model.norm") @ weight("lm_head").T)


def test_generated_tokens_and_distributions_are_llama_s():
    weights = load_file(tiny_model() / "model.safetensors")
    with LLM(tiny_model(), threads=1) as llm:
        prompt = llm.tokenize("To be, or not to be. " * 13)  # past one segment of attention
        tokens = llm.generate(prompt, max_tokens=20, seed=0, ignore_eos=True).tokens
        ids = prompt + [token.id for token in tokens]
        expected = llama(weights, ids)
        np.testing.assert_allclose(llm.distributions(ids), expected, atol=1e-3, rtol=0)
    own = expected[range(len(prompt) - 1, len(ids) - 1), ids[len(prompt) :]]
    np.testing.assert_allclose([token.logprob for token in tokens], own, atol=1e-3, rtol=0)
