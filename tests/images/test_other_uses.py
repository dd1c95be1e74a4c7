"""A model with a tower beside adapters, older jobs and checkpoints that lack a part."""

import shutil

import numpy as np
import peft
import pytest
from cli.test_stopped_jobs import as_version_1, stop_after
from support import random_models
from support.commands import run_here
from support.pictures import picture, user
from support.vision_models import FAMILIES, reference_inputs, reference_logprobs, vision_model

from truetoken import LLM, InvalidRequestError

pytestmark = pytest.mark.slow

CHAT = [user(picture(50, 40), "What is it?")]


def adapted(folder, targets):
    base = random_models.load_reference(vision_model("qwen3_vl"))
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    model.save_pretrained(folder)
    return model


def test_an_adapter_of_the_text_model_applies_to_an_images_rows(tmp_path):
    model = adapted(tmp_path, ["q_proj", "up_proj"])
    inputs = reference_inputs(vision_model("qwen3_vl"), FAMILIES["qwen3_vl"], CHAT)
    with LLM(vision_model("qwen3_vl"), threads=1) as llm:
        plain, found = llm.distributions(CHAT), llm.with_adapter(tmp_path).distributions(CHAT)
    assert np.abs(found - reference_logprobs(model, inputs)).max() < 1e-3
    assert np.abs(found - plain).max() > 0.1


def test_an_adapter_that_changes_the_tower_reads_only_text(tmp_path):
    adapted(tmp_path, ["q_proj", "qkv"])
    with LLM(vision_model("qwen3_vl"), threads=1) as base, LLM(tmp_path, threads=1) as whole:
        for llm in (base.with_adapter(tmp_path), whole):
            assert llm.chat("Hi", max_tokens=1).tokens
            with pytest.raises(InvalidRequestError, match="its adapter changes the vision tower"):
                llm.chat(CHAT)


def test_a_checkpoint_without_its_processor_still_reads_text(tmp_path):
    folder = shutil.copytree(vision_model("gemma3"), tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    with LLM(folder, threads=1) as llm, LLM(vision_model("gemma3"), threads=1) as whole:
        assert np.array_equal(llm.distributions("Hi"), whole.distributions("Hi"))
        with pytest.raises(InvalidRequestError, match=r"since it has no preprocessor_config\.json"):
            llm.chat(CHAT)


def test_a_job_of_0_2_0_is_resumed_though_its_model_now_reads_images(tmp_path):
    folder = shutil.copytree(vision_model("gemma3"), tmp_path / "model")
    (source := tmp_path / "in.txt").write_text("one\ntwo\nthree")
    command = ("score", source, "-o", output := tmp_path / "out.jsonl", "--model", folder)
    hidden = (folder / "preprocessor_config.json").rename(tmp_path / "hidden")
    run_here(*command)  # with the fingerprint of the text model alone
    as_version_1(output)
    stop_after(output, 1)
    hidden.rename(folder / "preprocessor_config.json")
    run_here(*command, "--resume")
    assert output.read_text().count("\n") == 3
