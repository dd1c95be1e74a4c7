"""The tables that we compute ourselves follow transformers' float32 steps."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.t5.modeling_t5 import T5Attention

from truetoken.models.families.llama import llama
from truetoken.models.families.t5 import relative_buckets
from truetoken.models.settings import Settings

pytestmark = pytest.mark.slow

ORIGINAL = {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize("head_size", [64, 80, 96, 128, 256])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 16.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 16.0, "attention_factor": 1.5, **ORIGINAL},
        {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **ORIGINAL,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rotary_frequencies(head_size, scaling):
    config = {
        "head_dim": head_size,
        "max_position_embeddings": 131072,
        "rope_parameters": {"rope_theta": 500000.0, **scaling},
    }
    ours = llama(Settings(config)).layers[0].mixer.rotary
    theirs = LlamaRotaryEmbedding(LlamaConfig(**config))
    assert ours.scale == theirs.attention_scaling
    # torch's own pow may be off by one unit in the last place, depending on the CPU.
    inv_freq = np.array(ours.inv_freq, np.float32)
    np.testing.assert_allclose(inv_freq, theirs.inv_freq.numpy(), rtol=1e-6)
    assert np.mean(inv_freq == theirs.inv_freq.numpy()) > 0.9


def test_frequency_divisors():
    def frequencies(**rope):
        config = Settings({"head_dim": 6, "rope_parameters": rope})
        return llama(config).layers[0].mixer.rotary.inv_freq

    first, second, third = frequencies()
    assert frequencies(frequency_divisors=[1, 2, 8.0]) == (first, second / 2, third / 8)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(
    ("num_buckets", "max_distance"),
    [(32, 128), (32, 256), (64, 512), (128, 2048), (10, 20), (7, 9)],
)
def test_relative_buckets(num_buckets, max_distance, bidirectional):
    table = np.array(relative_buckets(num_buckets, max_distance, bidirectional=bidirectional))
    reach = len(table) // 2
    offsets = torch.arange(-3 * reach, 3 * reach)
    theirs = T5Attention._relative_position_bucket(
        offsets, bidirectional, num_buckets, max_distance
    )
    np.testing.assert_array_equal(
        table[reach + offsets.clip(-reach, reach).numpy()], theirs.numpy()
    )
