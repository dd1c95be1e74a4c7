"""Every native family gives transformers' logprobs, and the same bits however it is run."""

import random

import numpy as np
import pytest
import random_models
import torch
from driving import INSTRUCTION_SETS, open_engine, request, run

from truetoken.types import Logprobs, Sampling, Stopping

TOLERANCE = 1e-3
LENGTHS = (75, 2, 33, 18)  # past every window, and on both sides of a block's edge
BF16, F16 = torch.bfloat16, torch.float16
SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL = "original_max_position_embeddings"


def case(model_type, **config):
    return {"model_type": model_type, **config}


def longrope(kind, num_pairs):
    short = [1 + pair / 4 for pair in range(num_pairs)]
    return {"type": kind, "short_factor": short, "long_factor": [9.0] * num_pairs}


GEMMA = {"num_hidden_layers": 3, "sliding_window": 21, "sliding_window_pattern": 3}

# In the older spellings. Each is also checked as transformers rewrites it.
CASES = {
    "llama": case("llama", head_dim=64, rope_theta=500.0, rms_norm_eps=0.02, dtype=BF16),
    "llama-tied-biased-odd": case(
        "llama",
        hidden_size=39,
        num_attention_heads=3,
        num_key_value_heads=1,
        head_dim=14,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        hidden_act="gelu",
        sharded=True,
    ),
    "llama3": case(
        "llama",
        head_dim=128,
        rope_theta=500000.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            ORIGINAL: 64,
        },
    ),
    "llama-linear": case("llama", rope_scaling={"type": "linear", "factor": 2.5}, dtype=F16),
    "llama-dynamic": case("llama", rope_scaling={"type": "dynamic", "factor": 2.0}),
    "llama-yarn": case(
        "llama",
        head_dim=32,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 4.0,
            "beta_fast": 4.0,
            "beta_slow": 0.5,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
            ORIGINAL: 64,
        },
    ),
    "mistral": case("mistral", head_dim=128, sliding_window=19, dtype=BF16, sharded=True),
    "mistral-no-window": case("mistral", sliding_window=None),
    "mistral-mixed": case("mistral", head_dim=10, sliding_window=5, layer_types=[SLIDING, FULL]),
    "qwen2-window-off": case(
        "qwen2", sliding_window=4, max_window_layers=0, tie_word_embeddings=True, dtype=BF16
    ),
    "qwen2-window-yarn": case(
        "qwen2",
        hidden_size=128,
        num_attention_heads=2,
        num_key_value_heads=1,
        use_sliding_window=True,
        sliding_window=16,
        max_window_layers=1,
        rope_scaling={"type": "yarn", "factor": 4.0, ORIGINAL: 64},
    ),
    "qwen3": case("qwen3", head_dim=128, rms_norm_eps=0.02, tie_word_embeddings=True, dtype=BF16),
    "qwen3-window-biased": case(
        "qwen3", attention_bias=True, use_sliding_window=True, sliding_window=7, max_window_layers=0
    ),
    "gemma3": case(
        "gemma3_text",
        **GEMMA,
        head_dim=256,
        query_pre_attn_scalar=150,
        rope_theta=3000.0,
        rope_local_base_freq=200.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        dtype=BF16,
    ),
    "gemma3-untied-capped": case(
        "gemma3_text",
        sliding_window=33,
        layer_types=[FULL, SLIDING],
        final_logit_softcapping=5.0,
        attention_bias=True,
        tie_word_embeddings=False,
    ),
    "gemma3-with-vision": case(
        "gemma3",
        text_config={
            **random_models.SMALL["gemma3_text"],
            **GEMMA,
            "vocab_size": random_models.VOCAB_SIZE,
        },
        vision_config={
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 8,
            "patch_size": 4,
        },
        mm_tokens_per_image=4,
    ),
    "phi3": case(
        "phi3",
        hidden_size=192,
        num_attention_heads=2,
        num_key_value_heads=2,
        sliding_window=31,
        dtype=BF16,
    ),
    "phi3-longrope-partial": case(
        "phi3",
        hidden_size=64,
        partial_rotary_factor=0.75,
        rope_scaling=longrope("longrope", 6),
        original_max_position_embeddings=96,
        tie_word_embeddings=True,
    ),
    "phi3-yarn-means-longrope": case(
        "phi3", rope_scaling=longrope("yarn", 5), original_max_position_embeddings=96
    ),
    "gpt2": case("gpt2", n_embd=128, n_head=2, layer_norm_epsilon=0.02),
    "gpt2-odd-untied-scaled-by-depth": case(
        "gpt2",
        n_embd=39,
        n_head=3,
        n_inner=51,
        activation_function="relu",
        scale_attn_by_inverse_layer_idx=True,
        tie_word_embeddings=False,
        dtype=F16,
    ),
    "gpt2-unscaled": case("gpt2", scale_attn_weights=False, dtype=BF16),
    "gpt-neox": case(
        "gpt_neox", hidden_size=160, num_attention_heads=2, layer_norm_eps=0.02, dtype=F16
    ),
    "gpt-neox-sequential-tied": case(
        "gpt_neox",
        rotary_pct=0.5,  # five dimensions, which transformers rounds up to three pairs
        rotary_emb_base=300,
        use_parallel_residual=False,
        attention_bias=False,
        hidden_act="gelu_fast",
        tie_word_embeddings=True,
    ),
    "t5": case("t5", d_kv=64, relative_attention_max_distance=40, layer_norm_epsilon=0.02),
    "t5-1.1": case(
        "t5",
        d_model=39,
        d_kv=13,
        num_decoder_layers=3,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        dtype=BF16,
        sharded=True,
    ),
    "t5-gated-silu-shallow-decoder": case(
        "t5",
        num_layers=3,
        num_decoder_layers=1,
        feed_forward_proj="gated-silu",
        relative_attention_num_buckets=10,
        relative_attention_max_distance=20,
        dtype=F16,
    ),
}


def random_inputs(model_type):
    """Pairs of a prompt and targets. Only an encoder-decoder has targets."""
    rng = random.Random(0)

    def tokens(length):
        return tuple(rng.randrange(random_models.VOCAB_SIZE) for _ in range(length))

    target_lengths = (50, 35, 1, 17) if model_type == "t5" else (0,) * len(LENGTHS)
    return [(tokens(a), tokens(b)) for a, b in zip(LENGTHS, target_lengths, strict=True)]


def score(engine, inputs):
    """For each input, the scores of its targets, or else of its prompt after the first token."""
    fields = {"logprobs": Logprobs(prompt=5), "stopping": Stopping(max_tokens=0)}
    replies = run(engine, [request(ids, target_ids=targets, **fields) for ids, targets in inputs])
    return [[s for s in reply.prompt_scores if s is not None] for reply in replies]


def assert_true(model, inputs):
    reference = random_models.load_reference(model)
    with open_engine(str(model), threads=1) as engine:
        scored = score(engine, inputs)
    for (prompt, targets), scores in zip(inputs, scored, strict=True):
        tokens = targets or prompt[1:]
        rows = random_models.reference_logprobs(reference, prompt, targets)[: len(tokens)]
        ids = [[token, *(a.id for a in s.top)] for token, s in zip(tokens, scores, strict=True)]
        ours = np.array([[s.logprob, *(a.logprob for a in s.top)] for s in scores])
        theirs = np.take_along_axis(rows, np.array(ids), axis=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE)
        np.testing.assert_allclose(ours[:, 1], rows.max(axis=1), rtol=0, atol=TOLERANCE)
    return scored


@pytest.mark.parametrize("name", CASES)
def test_true_numbers_and_same_bits(name, tmp_path):
    inputs = random_inputs(CASES[name]["model_type"])
    older = random_models.build(tmp_path / "older", verbatim=True, **CASES[name])
    newer = str(random_models.build(tmp_path / "newer", **CASES[name]))
    expected = assert_true(older, inputs)
    assert assert_true(newer, inputs) == expected

    with open_engine(newer, threads=3) as engine:
        assert [score(engine, [one])[0] for one in inputs] == expected
        assert score(engine, inputs) == expected  # now from the cache
    for chunk in (1, 7):
        with open_engine(newer, threads=1, max_num_seqs=chunk, max_num_batched_tokens=chunk) as e:
            assert score(e, inputs) == expected
    for isa in INSTRUCTION_SETS:
        with open_engine(newer, isa=isa, threads=1) as engine:
            assert score(engine, inputs) == expected
    assert_generated_equals_scored(newer, *inputs[-1])


@pytest.mark.parametrize("choice", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize("name", ["mistral", "gpt2-unscaled", "t5"])
def test_faster_arithmetic_is_close_and_keeps_its_bits(name, choice, tmp_path):
    model = str(random_models.build(tmp_path / "model", **CASES[name]))
    inputs = random_inputs(CASES[name]["model_type"])

    def scores(**options):
        with open_engine(model, **options) as engine:
            return [item for scored in score(engine, inputs) for item in scored]

    fast = scores(threads=3, **choice)
    assert scores(threads=1, max_num_seqs=7, max_num_batched_tokens=7, **choice) == fast
    ours, exact = (np.array([item.logprob for item in items]) for items in (fast, scores()))
    # With these large weights, a wrong detail moves a logprob about as far as another token would.
    assert 0 < np.abs(ours - exact).mean() <= exact.std() / 10


def assert_generated_equals_scored(model, prompt, is_encoder_decoder):
    generate = request(
        prompt,
        sampling=Sampling(temperature=2.0),
        stopping=Stopping(max_tokens=24, ignore_eos=True),
        logprobs=Logprobs(output=5),
    )
    with open_engine(model, threads=1) as engine:
        tokens = run(engine, [generate])[0].tokens
    output = tuple(token.id for token in tokens)
    with open_engine(model, threads=1) as engine:
        [scores] = score(
            engine, [(prompt, output) if is_encoder_decoder else (prompt + output, ())]
        )
    assert scores[-24:] == [token.score for token in tokens]


@pytest.mark.parametrize("model", ["openai-community/gpt2", "google/flan-t5-small"])
def test_real_checkpoints(model):
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(model).encode
    # Long enough to pass the distance at which T5's position buckets end.
    story = " ".join(f"On day {n}, the ferry carried {n * n} crates upriver." for n in range(13))
    prompt = tuple(encode(f"Summarize: {story}"))
    targets = tuple(encode("The ferry carried more crates each day.")) if "t5" in model else ()
    assert len(prompt) > 128
    assert_true(model, [(prompt, targets)])
