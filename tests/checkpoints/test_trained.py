"""Checkpoints as training leaves them, loaded whole."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from truetoken import LLM, LoadError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    from support import random_models

    return random_models.build(tmp_path_factory.mktemp("original"))


def reply(folder, **settings):
    with LLM(folder, threads=1, **settings) as llm:
        return llm.score("The", [" cat sat"])[0].logprob, llm.fingerprint


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_compiled_models_names(original, tmp_path, backend):
    path = shutil.copytree(original, tmp_path / "model") / "model.safetensors"
    renamed = {f"_orig_mod.{name}": tensor for name, tensor in load_file(path).items()}
    save_file(renamed, path, {"format": "pt"})
    assert reply(path.parent, backend=backend)[0] == pytest.approx(reply(original)[0], abs=1e-3)


def test_a_tokenizer_from_elsewhere(original, tmp_path):
    bare = shutil.copytree(original, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(LoadError, match=r"no other tokenizer files.* with tokenizer$"):
        reply(bare)
    alone = shutil.copytree(original, tmp_path / "alone", ignore=shutil.ignore_patterns("[cgm]*"))
    for source in (original, alone, alone / "tokenizer.json"):
        assert reply(bare, tokenizer=source) == reply(original)
    (alone / "chat_template.jinja").write_text("{{ messages }}")
    assert reply(bare, tokenizer=alone)[1] != reply(original)[1]
