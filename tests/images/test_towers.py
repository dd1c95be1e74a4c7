"""Every tower and processor beside transformers."""

import random

import numpy as np
import pytest
import transformers
from support import random_models, vision_models
from support.pictures import picture, user
from support.vision_models import FAMILIES, reference_inputs, reference_logprobs, vision_model

from truetoken import LLM

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHATS = [
    [user(picture(90, 61), "What is it?")],
    [user("Compare ", picture(17, 130, 1), picture(33, 33, 2), " and\n", picture(9, 5, 3))],
    [user(picture(300, 200, 4)), {"role": "assistant", "content": "A"}, user("B", picture(24, 24))],
]


def check(llm, reference, inputs, chat, tolerance):
    assert llm.tokenize(chat) == inputs["input_ids"][0].tolist()
    error = np.abs(llm.distributions(chat) - reference_logprobs(reference, inputs)).max()
    assert error < tolerance


@pytest.mark.parametrize("name", FAMILIES)
def test_the_tokens_and_logprobs_are_those_of_transformers(name):
    folder = vision_model(name)
    reference = random_models.load_reference(folder)
    with LLM(folder, threads=1, backend="native") as llm:
        for chat in CHATS:
            check(llm, reference, reference_inputs(folder, FAMILIES[name], chat), chat, 1e-3)


@pytest.mark.parametrize("name", ["gemma3", "gemma4_unified", "lfm2_vl", "qwen3_vl_moe"])
def test_tensors_may_have_the_names_of_transformers_own_modules(name, tmp_path):
    folder = vision_models.build(tmp_path, name, FAMILIES[name], published=False)
    with LLM(folder, threads=1) as own, LLM(vision_model(name), threads=1) as published:
        assert np.array_equal(own.distributions(CHATS[0]), published.distributions(CHATS[0]))


def test_a_scans_plain_paper_in_patches_of_the_published_size(tmp_path):
    family = FAMILIES["gemma4_unified"]
    tower = family.config["vision_config"] | {"patch_size": 16}
    family = family._replace(
        config=family.config | {"vision_config": tower}, settings={"max_soft_tokens": 70}
    )
    folder = vision_models.build(tmp_path, "gemma4_unified", family)
    paper = picture(480, 336).convert("L").point(lambda x: 230 + x // 40).convert("RGB")
    for left in range(0, 480, 96):
        paper.putpixel((left, 48), (0, 0, 0))  # a speck, in a patch's first pixel
    chat = [user(paper)]
    with LLM(folder, threads=1) as llm:
        inputs = reference_inputs(folder, family, chat)
        inputs["pixel_values"] = inputs["pixel_values"].double()  # transformers rounds here too
        check(llm, random_models.load_reference(folder).double(), inputs, chat, 2e-4)


@pytest.mark.parametrize("name", ["idefics3", "lfm2_vl", "qwen3_5", "gemma4"])
def test_pictures_of_any_shape_get_the_processors_tokens(name):
    rng, folder = random.Random(0), vision_model(name)
    with LLM(folder, threads=1) as llm:
        for _ in range(25):
            size = [rng.choice([rng.randint(2, 40), rng.randint(2, 400)]) for _ in "wh"]
            chat = [user(picture(*size))]
            expected = reference_inputs(folder, FAMILIES[name], chat)["input_ids"][0].tolist()
            assert llm.tokenize(chat) == expected, size


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 24}}),
        ("lfm2_vl", {"use_thumbnail": False, "max_tiles": 3}),
        ("lfm2_vl", {"do_image_splitting": False}),
        ("qwen3_vl", {"max_pixels": 1000}),
        ("gemma4 joined", {"max_soft_tokens": 140}),
    ],
    ids=str,
)
def test_the_operator_can_adjust_the_processor(name, settings, tmp_path):
    family = FAMILIES[name]
    tower = family.config["vision_config"] | {"position_embedding_size": 420}
    folder = vision_models.build(
        tmp_path, name, family._replace(config=family.config | {"vision_config": tower})
    )
    inputs = reference_inputs(folder, family, CHATS[0], **settings)
    with (
        LLM(folder, threads=1, mm_processor_kwargs=settings) as llm,
        LLM(folder, threads=1) as plain,
    ):
        check(llm, random_models.load_reference(folder), inputs, CHATS[0], 1e-3)
        assert llm.fingerprint != plain.fingerprint


@pytest.mark.slow
def test_smolvlm():
    """With two tiles each way in place of four, which takes a third of the time."""
    settings = {"size": {"longest_edge": 1024}}
    chat = [user(picture(640, 300), "and", picture(200, 700, 1), "Describe both.")]
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, **settings)
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chat, tokenize=True, **options)
    with LLM(SMOLVLM, mm_processor_kwargs=settings) as llm:
        check(llm, random_models.load_reference(SMOLVLM), inputs, chat, 1e-3)
