"""The torch backend gives transformers' logprobs, whichever way it runs a model."""

import json
import logging

import numpy as np
import pytest
import torch
import transformers
from support.driving import open_engine, request, run
from support.random_models import EOS_ID, build, load_reference, reference_logprobs

from truetoken.backends.torch import attention, probe
from truetoken.backends.torch.network import Network, find_backbone
from truetoken.backends.torch.paged import PagedExecutor
from truetoken.backends.torch.per_sequence import Feeding, PerSequenceExecutor
from truetoken.batch import Batch, Copy, LogitsQuery, Span
from truetoken.types import Finish, Logprobs, Sampling, Stopping

pytestmark = pytest.mark.slow

PAGED, CHUNKS, SINGLY, AFRESH = PagedExecutor.description, *(way.value for way in Feeding)
WINDOW = {"sliding_window": 24}  # longer than the trial at load, and shorter than the prompts
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48}
BART = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 51,
    "decoder_ffn_dim": 51,
    "decoder_start_token_id": EOS_ID,
}
LATENT = {
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
}
CASES = {
    "llama": (PAGED, {}),
    "gpt2": (PAGED, {"scale_attn_by_inverse_layer_idx": True}),
    "opt": (PAGED, {"ffn_dim": 51, "word_embed_proj_dim": 24}),
    "gemma2": (
        PAGED,
        {**WINDOW, "head_dim": 12, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    ),
    "gpt_oss": (PAGED, {**WINDOW, **EXPERTS, "head_dim": 12}),  # sinks
    "phimoe": (PAGED, {**WINDOW, **EXPERTS}),
    "cohere": (PAGED, {"logit_scale": 0.5}),
    "granite": (PAGED, {"logits_scaling": 3.0}),
    "deepseek_v3": (PAGED, LATENT),  # values narrower than keys
    "falcon": (PAGED, {}),
    "bloom": (CHUNKS, {}),
    "mpt": (CHUNKS, {}),
    "roberta": (CHUNKS, {"is_decoder": True}),  # only the trial shows that it cannot be packed
    "llama4_text": (  # and here a trial would be too short
        CHUNKS,
        {
            **EXPERTS,
            "head_dim": 12,
            "intermediate_size_mlp": 51,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 24,
            "floor_scale": 30,
        },
    ),
    "lfm2": (CHUNKS, {"layer_types": ["conv", "full_attention"]}),
    "bamba": (
        CHUNKS,
        {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8},
    ),
    "rwkv": (CHUNKS, {}),
    "mamba": (SINGLY, {}),
    "openai-gpt": (AFRESH, {}),
    "bart": (CHUNKS, BART),
    "t5": (CHUNKS, {}),
}
SMALL_STEPS = {"backend": "torch", "threads": 1, "max_num_batched_tokens": 23, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folders = {}

    def built(model_type):
        if model_type not in folders:
            folder = tmp_path_factory.mktemp(model_type)
            folders[model_type] = build(folder, model_type, **CASES[model_type][1])
        return folders[model_type]

    return built


def tokens(length, seed=0):
    return np.random.default_rng([seed, length]).integers(3, 250, length).tolist()


def generation(engine, prompt, num_tokens=5):
    scored = None if engine.card.is_encoder_decoder else 0
    return request(
        prompt,
        stopping=Stopping(max_tokens=num_tokens, ignore_eos=True),
        logprobs=Logprobs(output=0, prompt=scored),
    )


def worst_error(reference, asked, reply):
    assert reply.finish is Finish.MAX_TOKENS, reply.error
    prompt, output = list(asked.prompt_ids), [token.id for token in reply.tokens]
    if reference.config.is_encoder_decoder:
        ids, scores = [*asked.target_ids, *output], reply.prompt_scores
        table = reference_logprobs(reference, prompt, ids)
    else:
        ids, scores = [*prompt[1:], *output], reply.prompt_scores[1:]
        table = reference_logprobs(reference, prompt + output)
    ours = [score.logprob for score in (*scores, *(token.score for token in reply.tokens))]
    assert len(ours) == len(ids)
    return np.abs(table[np.arange(len(ids)), ids] - ours).max()


def assert_true_numbers(folder, engine, requests):
    reference, replies = load_reference(folder), run(engine, requests)
    for asked, reply in zip(requests, replies, strict=True):
        assert worst_error(reference, asked, reply) < 1e-3
    return replies


@pytest.mark.parametrize("model_type", CASES)
def test_chunked_batches_match_transformers(checkpoint, model_type):
    folder = checkpoint(model_type)
    with open_engine(folder, **SMALL_STEPS) as engine:
        assert engine.backend.method.partition(", and no shared")[0] == CASES[model_type][0]
        assert engine.backend.shape.paged == (CASES[model_type][0] == PAGED)
        assert engine.backend.network.backbone is not None
        prompts = [tokens(70), tokens(1), tokens(40), tokens(70)[:37] + tokens(6)]
        assert_true_numbers(folder, engine, [generation(engine, prompt) for prompt in prompts])


@pytest.mark.parametrize("model_type", ["gemma2", "granite"])
def test_a_cached_prefix_is_scored_without_being_computed_again(checkpoint, model_type):
    folder = checkpoint(model_type)
    with open_engine(folder, **SMALL_STEPS) as engine:
        run(engine, [request(tokens(60), stopping=Stopping(max_tokens=1))])
        before = engine.stats().prefill_tokens
        prompts = [[*tokens(60)[:41], 260, 261], [*tokens(60)[:19], 262]]
        replies = assert_true_numbers(folder, engine, [generation(engine, p) for p in prompts])
        assert [reply.cached_tokens for reply in replies] == [41, 19]
        assert engine.stats().prefill_tokens - before == 3


@pytest.mark.parametrize("model_type", ["gpt_oss", "bloom", "mamba", "bart"])
def test_preempted_sequences_resume(checkpoint, model_type):
    folder = checkpoint(model_type)
    with open_engine(folder, **SMALL_STEPS) as engine:
        memory = 6 * engine.backend.shape.block_bytes
    with open_engine(folder, **SMALL_STEPS, kv_cache_memory=memory, max_model_len=64) as engine:
        requests = [generation(engine, tokens(14, seed), num_tokens=24) for seed in range(3)]
        assert_true_numbers(folder, engine, requests)
        assert engine.stats().preemptions > 0


def test_long_spans_are_attended_in_tiles(checkpoint, monkeypatch):
    monkeypatch.setattr(attention, "_CPU_LIMITS", attention._CPU_LIMITS._replace(scores=2000))
    folder = checkpoint("gemma2")
    with open_engine(folder, backend="torch", threads=1) as engine:
        requests = [generation(engine, tokens(length)) for length in (150, 35, 33)]
        assert_true_numbers(folder, engine, requests)


def test_unwritten_slots_are_never_read(checkpoint):
    folder = checkpoint("llama")
    with open_engine(folder, **SMALL_STEPS, kv_cache_memory=1 << 20) as engine:
        with torch.inference_mode():
            for table in engine.backend._executor._tables._tables.values():
                table.fill_(torch.nan)
        assert_true_numbers(folder, engine, [generation(engine, tokens(n)) for n in (2, 5, 19)])


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_long_prompts_logits_are_never_held_whole(checkpoint, model_type):
    with open_engine(checkpoint(model_type), backend="torch", threads=1) as engine:
        heights = []
        head = engine.backend.network.model.get_output_embeddings()
        head.register_forward_hook(lambda module, args, logits: heights.append(logits.shape[1]))
        run(engine, [request(tokens(200, seed=1), stopping=Stopping(max_tokens=1))])
        assert heights == [1]
        run(engine, [generation(engine, tokens(200), num_tokens=1)])
        assert sum(heights) == 201
        assert max(heights) <= 64


def test_a_model_that_cannot_be_cut_in_two_runs_whole(checkpoint, monkeypatch):
    monkeypatch.setattr(probe, "find_backbone", lambda model, inputs: None)
    folder = checkpoint("granite")
    with open_engine(folder, **SMALL_STEPS) as engine:
        assert not engine.backend.shape.paged
        assert_true_numbers(folder, engine, [generation(engine, tokens(n)) for n in (40, 3)])


def test_packed_attention_that_is_wrong_is_not_used(checkpoint, monkeypatch):
    def without_sinks(q, k, v, mask, scale, softcap, sinks):
        return attention._fused(q, k, v, mask, scale)

    monkeypatch.setattr(attention, "_stepwise", without_sinks)
    folder = checkpoint("gpt_oss")
    with open_engine(folder, **SMALL_STEPS) as engine:
        assert not engine.backend.shape.paged
        assert_true_numbers(folder, engine, [generation(engine, tokens(50))])


def test_experts_of_any_width_run(tmp_path):
    folder = build(tmp_path, "mixtral", **{**EXPERTS, "intermediate_size": 51})
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager"
    )
    with open_engine(folder, **SMALL_STEPS) as engine:
        asked = generation(engine, tokens(30))
        assert worst_error(reference, asked, *run(engine, [asked])) < 1e-3


def test_an_encoder_decoder_scores_targets(checkpoint):
    folder = checkpoint("bart")
    asked = request(
        tokens(30),
        target_ids=tuple(tokens(40)),
        stopping=Stopping(max_tokens=0),
        logprobs=Logprobs(prompt=0),
    )
    with open_engine(folder, **SMALL_STEPS) as engine:
        assert_true_numbers(folder, engine, [asked])


def test_a_short_input_does_not_change_how_bigbird_reads_a_long_one(tmp_path):
    folder = build(tmp_path, "bigbird_pegasus", **BART, block_size=4, num_random_blocks=1)
    with open_engine(folder, **SMALL_STEPS) as engine:
        for length in (5, 120):
            assert_true_numbers(folder, engine, [generation(engine, tokens(length))])


def test_barts_greedy_text_starts_with_its_forced_token(tmp_path):
    folder = build(tmp_path, "bart", **BART)
    settings = {"decoder_start_token_id": EOS_ID, "eos_token_id": EOS_ID, "forced_bos_token_id": 77}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    expected = load_reference(folder).generate(torch.tensor([tokens(20)]), max_new_tokens=12)
    asked = request(tokens(20), sampling=Sampling(temperature=0), stopping=Stopping(max_tokens=12))
    with open_engine(folder, threads=1) as engine:
        (reply,) = run(engine, [asked])
    assert [token.id for token in reply.tokens] == expected[0, 1:].tolist()
    assert reply.tokens[0].id == 77


@pytest.mark.parametrize("position", [3, 49], ids=["in an early chunk", "in the last chunk"])
@pytest.mark.parametrize("model_type", ["bloom", "llama"])
def test_one_sequences_fault_spares_the_others(checkpoint, caplog, model_type, position):
    def fail_on_marked_token(module, args):
        if 270 in args[0]:
            raise IndexError("out of range")

    folder, marked = checkpoint(model_type), tokens(50)
    marked[position] = 270
    with open_engine(folder, **SMALL_STEPS) as engine, caplog.at_level(logging.ERROR):
        model = engine.backend.network.model
        model.get_input_embeddings().register_forward_pre_hook(fail_on_marked_token)
        sound = [generation(engine, tokens(n)) for n in (9, 30)]
        first, failed, last = run(engine, [sound[0], request(marked), sound[1]])
        assert engine.backend.shape.paged or not engine.backend._executor._states
        # Nothing of the failed pass was cached.
        (again,) = run(engine, [request(marked)])
        assert again.finish is Finish.ERROR
    assert (failed.finish, failed.error) == (Finish.ERROR, "the model failed: IndexError")
    assert caplog.text.count("IndexError: out of range") == 2
    reference = load_reference(folder)
    assert worst_error(reference, sound[0], first) < 1e-3
    assert worst_error(reference, sound[1], last) < 1e-3


def test_a_step_that_runs_out_of_memory_is_done_in_parts(checkpoint):
    def overreach(module, args):
        if args[0].shape[1] > 3:
            torch.empty(1 << 50)

    folder = checkpoint("llama")
    with open_engine(folder, **SMALL_STEPS) as engine:
        model = engine.backend.network.model
        model.get_input_embeddings().register_forward_pre_hook(overreach)
        model.get_output_embeddings().register_forward_pre_hook(overreach)
        assert_true_numbers(folder, engine, [generation(engine, tokens(n)) for n in (9, 30)])


@pytest.mark.parametrize("model_type", ["gemma2", "bloom", "mamba", "openai-gpt", "bart", "t5"])
def test_hidden_states_and_distributions_match_transformers(checkpoint, model_type):
    folder, prompt = checkpoint(model_type), tokens(40)
    reference = load_reference(folder)
    inputs, targets = {"input_ids": torch.tensor([prompt])}, ()
    if reference.config.is_encoder_decoder:
        targets = tuple(tokens(30))
        start = reference.config.decoder_start_token_id
        inputs["decoder_input_ids"] = torch.tensor([[start, *targets]])
    with torch.no_grad():
        output = reference(**inputs, output_hidden_states=True)
    states = torch.cat(output.get("decoder_hidden_states") or output.hidden_states).numpy()
    asked = request(
        prompt,
        target_ids=targets,
        stopping=Stopping(max_tokens=0),
        hidden_layers=(0, len(states) - 1),
        logprobs=Logprobs(distributions_from=26),
    )
    with open_engine(folder, **SMALL_STEPS) as engine:
        assert engine.card.num_layers == len(states) - 1
        _, reply, again = run(engine, [generation(engine, tokens(7)), asked, asked])
    expected = output.logits[0, 26:].log_softmax(-1).numpy()
    for one in (reply, again):
        assert one.hidden_states == pytest.approx(states[[0, -1]], abs=1e-3)
        assert one.distributions == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "bamba", "mamba"])
def test_bfloat16_takes_effect_and_stays_close(checkpoint, model_type):
    folder = checkpoint(model_type)
    with open_engine(folder, **SMALL_STEPS, dtype="bfloat16") as engine:
        assert engine.backend.network.model.dtype == torch.bfloat16
        assert "bfloat16" in engine.card.fingerprint
        assert engine.backend.method.partition(", and no shared")[0] == CASES[model_type][0]
        asked = generation(engine, tokens(40))
        assert 1e-3 < worst_error(load_reference(folder), asked, *run(engine, [asked])) < 0.5


class OneDevice(torch.overrides.TorchFunctionMode):
    """Stricter than the meta device itself, which takes indices from the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__bool__:  # transformers asks if it may skip a mask
            return False
        operands = [*args, *(kwargs or {}).values()]
        devices = {x.device for x in operands if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) <= 1, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bloom", "t5"])
@torch.inference_mode()
def test_every_tensor_is_on_the_models_device(checkpoint, model_type):
    model, ids = load_reference(checkpoint(model_type)), torch.tensor([[5, 6]])
    sources = [Span(0, [5, 6, 7], 0, ()), Span(1, [8], 0, ())] if model_type == "t5" else []
    body = find_backbone(
        model, {"input_ids": ids, **({"decoder_input_ids": ids} if sources else {})}
    )
    network = Network(model.to("meta"), body)
    if CASES[model_type][0] == PAGED:
        executor = PagedExecutor(network)
    else:
        executor = PerSequenceExecutor(network, Feeding.CHUNKS, prepared=True)
    first = Batch(sources=sources, spans=[Span(0, tokens(9), 0, [0]), Span(1, tokens(4), 0, [1])])
    spans = [Span(0, [7], 9, [0]), Span(1, [7], 4, [1])]
    second = Batch([Copy(0, 2, 5)], spans=spans, queries=[LogitsQuery(9, 0), LogitsQuery(20, 0)])
    with OneDevice():
        executor.allocate(3)
        executor.run(first)
        hidden, lost = executor.run(second)
        assert not lost and not first.failed and not second.failed
        logits = network.logits(hidden)
    assert (logits.device.type, len(logits)) == ("meta", 2)
