"""A checkpoint does the job that it was made for, or is refused with that job's name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.adapter_files import write_adapter
from support.gguf_files import write_llama
from support.tiny_encoders import tiny_encoder, write_modules
from support.tiny_model import tiny_model

from truetoken import LLM, LoadError
from truetoken.backends.forecast import forecast
from truetoken.checkpoints.catalog import look_up
from truetoken.config import EngineConfig


def changed(source, tmp_path, tensors=(), **config):
    """A copy with no modules.json, other settings and more tensors."""
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "modules.json").unlink(missing_ok=True)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))
    more = {name: np.ones((1, 32), np.float32) for name in tensors}
    save_file(load_file(folder / "model.safetensors") | more, folder / "model.safetensors")
    return folder


def assert_refused(folder, words):
    """By the loader, and by `truetoken models`, and never with the advice to install torch."""
    entry = look_up(str(folder), None, None)
    for attempt in (
        lambda: LLM(folder, threads=1),
        lambda: forecast(entry, EngineConfig(), asks_transformers=False),
    ):
        with pytest.raises(LoadError, match=words) as caught:
            attempt()
        assert "torch" not in str(caught.value).replace(str(folder), "")


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        (tiny_model, "Qwen2ForProcessRewardModel", "gives rewards"),
        (tiny_model, "LlamaForTokenClassification", "labels each token"),
        (tiny_encoder, "BertForTokenClassification", "labels each token"),
        (tiny_encoder, "BertForQuestionAnswering", "finds answers"),
        (tiny_encoder, "HF_ColBERT", "gives a vector for each token"),
    ],
)
def test_a_class_with_another_head(tmp_path, source, name, words):
    assert_refused(changed(source(), tmp_path, architectures=[name]), f"{name}, which {words}")


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "deberta-v2", "architectures": ["DebertaV2ForMaskedLM"]},
        {"model_type": "jina_bert", "architectures": ["JinaBertModel"]},
        {"model_type": "electra", "architectures": None},
    ],
)
def test_an_encoder_of_another_type(tmp_path, config):
    assert_refused(changed(tiny_encoder(), tmp_path, **config), f"type '{config['model_type']}'")


def test_an_embedder_never_falls_back_to_generating(tmp_path):
    folder = changed(tiny_model(), tmp_path, model_type="gemma2")
    write_modules(folder, ("Pooling", {}))
    assert_refused(folder, "model_type 'gemma2'")
    with pytest.raises(LoadError, match="is an embedding model and needs the native backend"):
        LLM(folder, backend="torch")


@pytest.mark.parametrize("model_type", ["gemma2", "t5"])
def test_a_score_head_on_another_family(tmp_path, model_type):
    names = ["OtherForSequenceClassification"]
    folder = changed(tiny_model(), tmp_path, model_type=model_type, architectures=names)
    assert_refused(folder, f"scores or classifies whole texts; .* model_type '{model_type}'")


def test_a_reranker_with_more_after_its_logits(tmp_path):
    folder = changed(tiny_model(), tmp_path)
    write_modules(folder, ("LogitScore", {}), ("Dense", {}))
    assert_refused(folder, "is a reranker .* Transformer, LogitScore, Dense")


def test_a_first_module_of_another_kind(tmp_path):
    folder = changed(tiny_encoder(), tmp_path)
    modules = [{"path": "", "type": "MLMTransformer"}, {"path": "1", "type": "SpladePooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    assert_refused(folder, "lists MLMTransformer, SpladePooling")


@pytest.mark.parametrize(
    ("source", "head"), [(tiny_model, "score.weight"), (tiny_encoder, "classifier.weight")]
)
def test_a_head_that_no_class_explains(tmp_path, source, head):
    with pytest.raises(LoadError, match=f"has a head, {head}"):
        LLM(changed(source(), tmp_path, [head], architectures=None), threads=1)


@pytest.mark.parametrize(
    ("source", "head"),
    [(tiny_model, "v_head.summary.weight"), (tiny_encoder, "cls.predictions.decoder.weight")],
)
def test_any_other_unused_weight_is_named(tmp_path, caplog, source, head):
    LLM(changed(source(), tmp_path, [head, "visual.proj.weight"]), threads=1).close()
    assert f"that the model does not use: {head}\n" in caplog.text


def test_an_adapter_brings_its_own_pooling(tmp_path):
    write_adapter(tmp_path)
    write_modules(tmp_path, ("Pooling", {"pooling_mode": "lasttoken"}), ("Normalize", None))
    with LLM(tmp_path, threads=1) as llm:
        assert np.linalg.norm(llm.embed("abc")) == pytest.approx(1)


def test_a_gguf_files_values_are_not_blamed_on_config_json(tmp_path):
    path = write_llama(tmp_path / "a.gguf", {"llama.rope.freq_base": -1.0})
    with pytest.raises(LoadError, match=r"a\.gguf, whose metadata .*rope_theta must be"):
        LLM(path, threads=1)
