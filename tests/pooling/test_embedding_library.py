"""A sentence-transformers folder's modules, the same bits, and `LLM.embed` and `LLM.rerank`."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.serving import COMMAND
from support.tiny_encoders import CONTEXT, PROMPTS, WIDTH, tiny_encoder, write_modules
from support.tiny_model import tiny_model

from truetoken import LLM, InvalidRequestError, LoadError
from truetoken.config import EngineConfig
from truetoken.loading import load_engine
from truetoken.types import Pooled, Request, Stopping

TEXT = "the sky is blue."
TEXTS = [" ".join("abcdefg"[: 1 + i % 7] for _ in range(1 + i % 6)) for i in range(42)]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_encoder(), threads=1) as model:
        yield model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_encoder(), tmp_path / "model")


def pooled(folder, prompts, **settings):
    """Each prompt's last delta, straight from an engine."""
    engine, deltas = load_engine(EngineConfig(model=str(folder), **settings)), {}
    stopping = Stopping(max_tokens=0)
    numbers = [
        engine.add(Request(call_id="", prompt_ids=ids, seed=0, stopping=stopping, pooled=Pooled()))
        for ids in prompts
    ]
    while engine.busy:
        deltas |= engine.step()
    assert engine.pool.held == 0
    return [deltas[number] for number in numbers]


@pytest.mark.parametrize("decoder_mode", [None, "lasttoken", "mean"])
def test_the_bits_are_the_same_in_any_batch(tmp_path, decoder_mode):
    folder = tiny_encoder()
    if decoder_mode:
        folder = shutil.copytree(tiny_model(), tmp_path / "decoder")
        write_modules(folder, ("Pooling", {"pooling_mode": decoder_mode}))
    prompts = [tuple(range(4, 4 + length)) for length in (40, 1, 33, 17, 40, 16, 48)]
    alone = [pooled(folder, [ids], threads=1)[0].pooled.tobytes() for ids in prompts]
    for settings in ({}, {"max_num_batched_tokens": 7}, {"max_num_seqs": 2, "threads": 2}):
        deltas = pooled(folder, prompts, **{"threads": 1} | settings)
        assert [delta.pooled.tobytes() for delta in deltas] == alone
        # Only a causal model's last state can be had from a cached prefix.
        assert deltas[4].cached_tokens == (39 if decoder_mode == "lasttoken" else 0)


def test_a_long_list_keeps_its_order_and_its_bits(llm):
    alone = np.array([llm.embed(text) for text in TEXTS])
    assert (alone.shape, alone.dtype) == ((len(TEXTS), WIDTH), np.float32)
    assert np.array_equal(llm.embed(iter(TEXTS * 5)), np.tile(alone, (5, 1)))
    assert llm.embed([]).shape == (0, WIDTH)


def test_every_mode_of_pooling_may_leave_the_prompt_out(llm, folder):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    settings = {"prompts": PROMPTS, "default_prompt_name": "query"}
    config = {"pooling_mode": modes, "include_prompt": False}
    write_modules(
        folder, ("Pooling", config), settings=settings, transformer={"do_lower_case": True}
    )
    x = llm.hidden_states("q: " + TEXT, -1)[3:]
    weighted = np.average(x, 0, np.arange(4, 4 + len(x)))
    expected = [x[0], x.max(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weighted, x[-1]]
    with LLM(folder, threads=1) as other:
        np.testing.assert_allclose(other.embed(TEXT.upper()), np.concatenate(expected), atol=1e-5)
        assert other.fingerprint != llm.fingerprint


def test_dense_modules_come_before_normalising(llm, folder):
    dense = {"out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    modules = ("Pooling", {"pooling_mode_cls_token": True}), ("Dense", dense), ("Normalize", None)
    write_modules(folder, *modules, transformer={"max_seq_length": 20})
    weight = np.random.default_rng(0).normal(0, 0.2, (5, WIDTH)).astype(np.float32)
    bias = np.arange(5, dtype=np.float32) / 9
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    expected = np.tanh(weight @ llm.hidden_states(TEXT, -1)[0] + bias)
    with LLM(folder, threads=1) as other:
        assert other.max_model_len == 20
        np.testing.assert_allclose(other.embed(TEXT, normalize=False), expected, atol=1e-5)
        unit = expected[:3] / np.linalg.norm(expected[:3])
        np.testing.assert_allclose(other.embed(TEXT, dimensions=3), unit, atol=1e-5)


def test_tensorflows_names_for_norms_are_read(llm, folder):
    tensors = load_file(folder / "model.safetensors")
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in tensors.items()
    }
    save_file(renamed, folder / "model.safetensors")
    with LLM(folder, threads=1) as other:
        assert np.array_equal(other.embed(TEXT), llm.embed(TEXT))


@pytest.mark.parametrize(
    ("modules", "settings", "message"),
    [
        ([("Pooling", {}), ("LayerNorm", {})], {}, "lists Pooling, LayerNorm"),
        ([("Normalize", None)], {}, "lists Transformer, Normalize"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "pooling_mode = 'median'"),
        ([("Pooling", {}), ("Dense", {"out_features": 2})], {}, "model.safetensors is missing"),
        ([("Pooling", {})], {"backend": "torch"}, "needs the native backend"),
    ],
)
def test_what_cannot_run_is_refused_by_name(folder, modules, settings, message):
    write_modules(folder, *modules)
    with pytest.raises(LoadError, match=message):
        LLM(folder, threads=1, **settings)


def test_a_long_text_is_refused_or_cut_on_request(llm):
    text = "ab cd " * 20
    with pytest.raises(InvalidRequestError, match=r"is 48 tokens, but texts\[1\] makes 82"):
        llm.embed([TEXT, text])
    assert np.array_equal(llm.embed(text, truncate_prompt_tokens=4), llm.embed("ab"))
    left = llm.embed(text, truncate_prompt_tokens=4, truncation_side="left")
    assert np.array_equal(left, llm.embed("cd"))
    fitted = llm.embed(text, truncate_prompt_tokens=-1)
    assert np.array_equal(fitted, llm.embed(text[: (CONTEXT - 2) // 2 * 3]))


def test_an_embedding_model_reranks_by_cosine_with_its_prompts(llm):
    cosines = llm.embed(TEXTS[:5], prompt_name="document") @ llm.embed("q: " + TEXT)
    ranked = llm.rerank(TEXT, TEXTS[:5], top_n=3)
    assert [r.index for r in ranked] == np.argsort(-cosines)[:3].tolist()
    assert [r.score for r in ranked] == pytest.approx(sorted(cosines)[:1:-1], abs=1e-6)
    assert [r.document for r in ranked] == [TEXTS[r.index] for r in ranked]


def test_a_model_refuses_another_kinds_job(llm):
    for job in (
        lambda: llm.chat("a"),
        lambda: llm.score("a", ["b"]),
        lambda: llm.distributions("a"),
    ):
        with pytest.raises(InvalidRequestError, match=r"cannot generate .*: it makes embeddings"):
            job()
    refusal = pytest.raises(InvalidRequestError, match="cannot make embeddings: it generates text")
    with LLM(tiny_model(), threads=1) as other, refusal:
        other.embed("a")


def test_without_special_tokens_foreign_ids_are_told_by_their_text(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "decoder")
    write_modules(folder, ("Pooling", {"pooling_mode_lasttoken": True}))
    with LLM(folder, threads=1) as other:
        ids = other.tokenize("aé b")
        assert np.array_equal(other.embed([ids])[0], other.embed("aé b"))
        with pytest.raises(InvalidRequestError, match="check_embedding_ctx_length"):
            other.embed([ids[:2] + ids[3:]])
        assert other.generate("a", max_tokens=1).tokens  # it has an output layer


@pytest.mark.slow
def test_the_models_command_names_the_job():
    command = [*COMMAND, "models", str(tiny_encoder(1))]
    report = subprocess.check_output(command, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert "Backend:  native\nJob:      it reranks\n" in report
