"""Images in the templates that are published with each family."""

import re

import pytest
from chat.test_published_templates import call, calling, said, sources
from support.pictures import picture, user
from support.vision_models import FAMILIES, reference_inputs, vision_model

from truetoken import LLM

pytestmark = pytest.mark.slow

# By family, the names of its files in llama.cpp and in trl.
TEMPLATES = {
    "smolvlm": r"idefics3|smolvlm.*",
    "gemma3": r"gemma3",
    "gemma4": r"gemma4.*|google-gemma-4.*",
    "lfm2_vl": r"LFM2\.5-VL|lfm2_2_5_vl.*",
    "qwen3_vl": r"qwen3_vl|[Qq]wen3.[56].*",
}
IMAGES = [picture(20 + 30 * number, 40, number) for number in range(4)]
ANSWER = said("assistant", [{"type": "text", "text": "Yes."}])
CHATS = [
    [user(IMAGES[0])],
    [user("Compare", IMAGES[0], IMAGES[1], "with"), ANSWER, user(IMAGES[2], "And this?")],
]
AGENT = [
    said("system", ["TEXT_0", IMAGES[0]]),
    said("user", ["TEXT_1", IMAGES[1]]),
    calling(call(1)),
    said("tool", ["TEXT_2", IMAGES[2], "TEXT_3"], tool_call_id="call_1"),
    said("assistant", ["TEXT_4", IMAGES[3]]),
    said("user", "TEXT_5"),
]


def each_llm(family):
    found = {
        text: name for name, text in sources().items() if re.fullmatch(TEMPLATES[family], name)
    }
    assert found
    for source, name in found.items():
        with LLM(vision_model(family), threads=1, chat_template=source) as llm:
            yield name, llm


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_chat_has_the_tokens_of_transformers(family):
    for name, llm in each_llm(family):
        for chat in CHATS:
            inputs = reference_inputs(vision_model(family), FAMILIES[family], chat, sources()[name])
            assert llm.tokenize(chat) == inputs["input_ids"][0].tolist(), name


@pytest.mark.parametrize("family", TEMPLATES)
def test_an_image_in_any_role_reaches_the_model_once(family):
    token = FAMILIES[family].tokens["image_token"]
    for name, llm in each_llm(family):
        rows = [llm.render_chat([user(image)]).count(token) for image in IMAGES]
        text = llm.render_chat(AGENT)
        assert re.findall(r"TEXT_(\d)", text) == list("012345"), name
        assert text.count(token) == sum(rows), name
        spans = re.split(r"TEXT_[1245]", text)
        assert [span.count(token) for span in spans] == [*rows, 0], name
