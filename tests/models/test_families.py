"""Every native family gives transformers' logprobs, and the same bits however it is run."""

import random

import numpy as np
import pytest
import torch
from support import random_models
from support.driving import INSTRUCTION_SETS, open_engine, request, run
from support.family_cases import CASES
from support.vision_models import FAMILIES as WITH_TOWERS

from truetoken.batch import Batch, Span
from truetoken.models.families import FAMILIES
from truetoken.types import Logprobs, Sampling, Stopping

pytestmark = pytest.mark.slow

TOLERANCE = 1e-3
LENGTHS = (75, 2, 33, 18)  # past every window, and on both sides of a block's edge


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
    newer = str(random_models.build(tmp_path / "newer", published=False, **CASES[name]))
    expected = assert_true(older, inputs)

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
@pytest.mark.parametrize("name", ["mistral", "gpt2-unscaled", "t5", "qwen3.5-moe", "lfm3"])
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


@pytest.mark.parametrize("name", ["gpt2", "gemma4-shared-kv", "granite-moe", "lfm3"])
def test_hidden_states(name, tmp_path):
    model, ids = random_models.build(tmp_path, **CASES[name]), list(range(5, 14))
    with torch.no_grad():
        reference = random_models.load_reference(model)
        theirs = reference(torch.tensor([ids]), output_hidden_states=True).hidden_states
    with open_engine(model, threads=1) as engine:
        shape = engine.backend.shape
        ours = np.empty((shape.num_layers + 1, len(ids), shape.hidden_size), np.float32)
        wanted = {"hidden_layers": range(len(ours)), "hidden_out": ours}
        engine.backend.run(Batch(spans=[Span(0, ids, 0, [0], window_blocks=[0], **wanted)]))
    np.testing.assert_allclose(ours, torch.cat(theirs).numpy(), rtol=0, atol=TOLERANCE)


def test_every_family_has_a_case():
    with_towers = [family.config | {"model_type": name} for name, family in WITH_TOWERS.items()]
    cases = [*CASES.values(), *with_towers]
    parts = [part for case in cases for part in (case, case.get("text_config", {}))]
    assert {part.get("model_type") for part in parts} >= set(FAMILIES)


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
