"""Finding the models on a machine: in a folder, in the Hub's cache and in Ollama's store."""

import json
import shutil

import pytest
from support.gguf_files import llama_parts, logprobs, write, write_llama
from support.ollama_store import add_to_store
from support.tiny_model import tiny_model

from truetoken import LLM
from truetoken.checkpoints.local_models import local_models
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.errors import LoadError, did_you_mean

TEMPLATE = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }};{% endfor %}"}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


@pytest.fixture
def gguf(tmp_path):
    return write_llama(tmp_path / "source.gguf", TEMPLATE)


def test_the_names_in_each_place(tmp_path, store, gguf):
    folder, data = tmp_path / "models", gguf.read_bytes()
    files = (
        *("a.Q4_K_M.gguf", "B.GGUF", "big-00001-of-00002.gguf", "big-00002-of-00002.gguf"),
        *("mmproj-a.gguf", "notes.txt", ".hidden.gguf", "owner/repo/deep.gguf", "x/y/z/lost.gguf"),
    )
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(data)
    shutil.copytree(tiny_model(), folder / "tuned")
    shutil.copytree(tiny_model(), folder / "owner" / "saved")
    shutil.copytree(tiny_model(), tmp_path / "hub" / "models--org--m" / "snapshots" / ("c" * 40))
    add_to_store(store, "llama3.2", model=data)
    add_to_store(store, "mine:v2", "registry.ollama.ai/me", model=data)
    add_to_store(store, "repo-GGUF:Q8_0", "hf.co/org", model=data)
    assert {model.name for model in local_models(str(tmp_path / "hub"), folder)} == {
        *("a.Q4_K_M", "B", "big", "deep", "tuned", "owner/saved", "org/m"),
        *("llama3.2:latest", "me/mine:v2", "hf.co/org/repo-GGUF:Q8_0"),
    }
    with pytest.raises(LoadError, match=r"cannot read .*absent"):
        local_models(None, tmp_path / "absent")


def test_one_of_ollamas_runs_by_its_name_with_its_modelfile_and_is_never_written(store, gguf):
    params = {"temperature": 0, "num_predict": 3, "num_ctx": 4096, "repeat_penalty": 1.1}
    layers = {"params": params, "system": "Be brief", "template": "{{ .Prompt }}", "license": "MIT"}
    add_to_store(store, "brief", model=gguf.read_bytes(), **layers)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    assert logprobs("Brief") == logprobs("brief:latest") == logprobs(gguf)
    assert open_checkpoint("brief").generation_config["repeat_last_n"] == 64
    hello, own = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Own"}
    with LLM("brief", threads=1) as llm, LLM(gguf, threads=1) as plain:
        assert llm.tokenize([hello]) == plain.tokenize([own | {"content": "Be brief"}, hello])
        assert llm.tokenize([own, hello]) == plain.tokenize([own, hello])
        assert len(llm.chat([hello], ignore_eos=True).tokens) == 3
        assert llm.fingerprint != plain.fingerprint
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before


def test_what_cannot_run_is_refused_by_its_name_with_where_to_get_it(tmp_path, store, gguf):
    data = gguf.read_bytes()
    add_to_store(
        store, "dialect", model=write(tmp_path / "d", "mllama", *llama_parts()).read_bytes()
    )
    add_to_store(store, "tuned", model=data, adapter=b"lora")
    add_to_store(store, "tensors", tensor=b"x")
    add_to_store(store, "big:cloud")
    reasons = {
        "dialect": "mllama",
        "tuned": "'adapter'",
        "tensors": "tensors",
        "big:cloud": "cloud",
    }
    for name, reason in reasons.items():
        with pytest.raises(LoadError, match=f"Ollama's {name}.*{reason}.*huggingface.co") as caught:
            open_checkpoint(name)
        assert "sha256" not in str(caught.value)


@pytest.mark.parametrize("digest", ["sha256:../../../source.gguf", "sha256:abc", 5, None])
def test_a_digest_never_becomes_another_path(store, gguf, digest):
    manifest = add_to_store(store, "odd", model=gguf.read_bytes())
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": digest}
    manifest.write_text(json.dumps({"layers": [layer]}))
    with pytest.raises(LoadError, match=r"manifest of odd:latest .* damaged"):
        open_checkpoint("odd")


def test_a_near_miss_suggests_the_local_model(store, gguf, tmp_path):
    add_to_store(store, "llama3.2:3b", model=gguf.read_bytes())
    with pytest.raises(LoadError, match=r"did you mean llama3\.2:3b\?"):
        open_checkpoint("llama 3.2", download_dir=str(tmp_path))
    names = ["org/SmolLM2-135M-Instruct", "org/SmolLM2-360M-Instruct", "qwen3:8b"]
    assert did_you_mean("smollm2:360m", names) == f"; did you mean {names[1]}?"
    assert did_you_mean("smollm2", names) == f"; did you mean {names[0]} or {names[1]}?"
    assert did_you_mean("mistral", names) == ""
