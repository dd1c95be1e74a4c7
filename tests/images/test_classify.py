"""`LLM.classify` on images."""

import io
import math
from unittest import mock

import pytest
from PIL import Image, ImageSequence
from support import random_models
from support.pictures import data_url, file_of, picture, user
from support.vision_models import vision_model

from truetoken import LLM, InvalidRequestError, TruetokenWarning
from truetoken.backends.vision import NativeVision

LABELS = ["cat", "dog", "fire engine"]
QUESTION = "What is in this image? Answer in a word or two."
IMAGE, OTHER = picture(40, 30), picture(25, 50, 1)


@pytest.fixture(scope="module")
def llm():
    with LLM(vision_model("idefics3"), threads=1) as loaded:
        yield loaded


@pytest.fixture
def path(tmp_path):
    IMAGE.save(saved := tmp_path / "a.PNG")
    return saved


def logprobs(llm, chat, labels):
    return [score.logprob for score in llm.score(chat, labels)]


def test_every_form_of_an_image_has_the_same_bits(llm, path):
    with Image.open(path) as opened:
        forms = [path, str(path), opened, path.read_bytes(), IMAGE, data_url(IMAGE)]
        results = llm.classify(forms, LABELS)
        assert [llm.classify(form, LABELS) for form in forms] == results
    assert [result.text for result in results] == [str(path)] * 3 + [""] * 3
    assert all(result.probabilities == results[0].probabilities for result in results)
    assert llm.classify(OTHER, LABELS).probabilities != results[0].probabilities
    assert llm.classify(IMAGE, LABELS[::-1]).probabilities == results[0].probabilities


@pytest.mark.parametrize(("calibrate", "share"), [(None, 0.5), (False, 0), (True, 1), (0.2, 0.2)])
def test_the_labels_open_a_reply_and_a_blank_image_calibrates_them(llm, calibrate, share):
    own, blank = (
        logprobs(llm, [user(image, QUESTION)], [" Cat", " Dog"])
        for image in (IMAGE, Image.new("RGB", (64, 64), "grey"))
    )
    result = llm.classify(IMAGE, ["cat", "dog"], calibrate=calibrate)
    assert list(result.logprobs.values()) == own
    odds = math.log(result.probabilities["cat"] / result.probabilities["dog"])
    assert odds == pytest.approx(own[0] - own[1] - share * (blank[0] - blank[1]))


def test_a_label_gets_the_space_that_the_template_puts_before_a_reply(llm):
    assert llm.render_chat([user("a")]).endswith("assistant:")
    closed = llm.chat_template.replace("assistant:{%", "assistant: {%")
    with LLM(vision_model("idefics3"), threads=1, chat_template=closed) as other:
        found = other.classify(IMAGE, ["x", "y"]).logprobs
        assert list(found.values()) == logprobs(other, [user(IMAGE, QUESTION)], ["X", "Y"])


@pytest.mark.parametrize(
    "prompt",
    [
        "See\n{image}\nOne of {labels}?",
        [{"role": "user", "content": "See{image}One of {labels}?"}],
        [{"role": "user", "content": ["See", "{image}", "One of {labels}?"]}],
        [
            {
                "role": "user",
                "content": ["See", {"type": "image", "url": "{image}"}, "One of {labels}?"],
            }
        ],
    ],
)
def test_a_prompt_says_where_the_image_goes(llm, path, prompt):
    expected = logprobs(llm, [user("See", IMAGE, "One of cat, dog?")], [" dog", " cat"])
    for result in llm.classify([IMAGE, str(path), data_url(IMAGE)], ["dog", "cat"], prompt=prompt):
        assert list(result.logprobs.values()) == expected


def test_all_labels_share_one_run_of_the_tower(llm):
    counts = []
    for seed, num_labels in ((20, 2), (21, 150)):
        with mock.patch.object(
            NativeVision, "encode", autospec=True, side_effect=NativeVision.encode
        ) as encode:
            llm.classify(picture(40, 30, seed), list(map(str, range(num_labels))), calibrate=False)
        counts.append(encode.call_count)
    assert counts[0] == counts[1] > 0


def test_texts_and_images_mix_and_a_bad_one_harms_no_other(llm, path, tmp_path):
    (damaged := tmp_path / "cut.png").write_bytes(file_of(IMAGE)[:200])
    items = ["A text", path, damaged, tmp_path / "none.png", OTHER]
    text, first, cut, missing, last = llm.iterate(
        llm.classify, iter(items), LABELS, return_errors=True
    )
    assert [text, first, last] == [llm.classify(x, LABELS) for x in ("A text", path, OTHER)]
    assert f"({damaged}) is damaged" in str(cut)
    assert "none.png) cannot be read" in str(missing)
    with pytest.raises(InvalidRequestError, match=r"item 2: .*cut\.png\) is damaged"):
        llm.classify(items, LABELS)


@pytest.mark.parametrize("wrong", ["none.png", "my holiday.JPG", "https://example.com/a.png?w=9"])
def test_a_mistyped_path_gets_no_label(llm, path, wrong):
    with pytest.raises(InvalidRequestError, match=r"item 0: .*(names no file|is a URL)"):
        llm.classify([wrong, str(path)], LABELS)
    _, second = llm.iterate(llm.classify, iter([path, wrong]), LABELS, return_errors=True)
    assert wrong in str(second)
    assert isinstance(second, InvalidRequestError)
    with pytest.raises(InvalidRequestError, match="If it is a text"):
        llm.chat([{"role": "user", "content": [wrong, "What is it?"]}])


def test_what_only_looks_like_a_path_is_refused_among_images(llm, path):
    IMAGE.save(scan := path.with_suffix(".pdf"))
    reasons = {"a.jgp": "names no file in", "": "names no file", float("nan"): "holds float"}
    others = {str(scan): "convert it", f"{path.parent}/": "is a folder"}
    for wrong, reason in (reasons | others).items():
        with pytest.raises(InvalidRequestError, match=f"item 2: .*{reason}"):
            llm.classify([path, path, wrong], LABELS)
    for wrong, reason in others.items():
        with pytest.raises(InvalidRequestError, match=reason):
            llm.classify(wrong, LABELS)
        with pytest.raises(InvalidRequestError, match=reason):
            llm.chat([{"role": "user", "content": [wrong, "What is it?"]}])


def test_a_line_of_a_list_and_an_open_file_are_images(llm, path):
    expected = llm.classify(path, LABELS).probabilities
    with path.open("rb") as file:
        found = [
            *llm.classify([f"{path}\n", file], LABELS),
            llm.classify(io.BytesIO(file_of(IMAGE)), LABELS),
        ]
    assert [result.probabilities for result in found] == [expected] * 3
    opened = {"role": "user", "content": [io.BytesIO(file_of(IMAGE)), "Hi"]}
    for _ in range(2):
        assert logprobs(llm, [opened], ["a"]) == logprobs(llm, [user(IMAGE, "Hi")], ["a"])


def test_each_page_of_a_scan_gets_its_own_label(llm):
    pages = [IMAGE, OTHER, picture(30, 30, 2)]
    scan = Image.open(io.BytesIO(file_of(IMAGE, "TIFF", save_all=True, append_images=pages[1:])))
    assert llm.classify(ImageSequence.Iterator(scan), LABELS) == llm.classify(pages, LABELS)
    with pytest.warns(TruetokenWarning, match="Only the present frame or page"):
        llm.classify(scan, LABELS)


def test_a_path_in_the_place_of_a_text_is_named(llm, path):
    for prompt in (str(path), [str(path), "What is it?"], [{"role": "user", "content": str(path)}]):
        with pytest.warns(TruetokenWarning, match="only the name"):
            llm.chat(prompt, max_tokens=1)
    with pytest.raises(InvalidRequestError, match="list them in its content"):
        llm.chat([{"role": "user", "content": "What is it?", "images": [str(path)]}])


def test_a_name_is_a_text_among_texts_or_if_the_prompt_is_for_texts(llm, path):
    with pytest.raises(InvalidRequestError, match="names no file"):
        llm.classify("none.png", LABELS)
    for texts in (["I cannot open none.png"], ["none.png", "Hello", "Goodbye"]):
        with pytest.warns(TruetokenWarning, match="labelled as a text"):
            assert [result.text for result in llm.classify(texts, LABELS)] == texts
    result = llm.classify(str(path), ["x", "y"], prompt="{text} is")
    assert list(result.logprobs.values()) == logprobs(llm, f"{path} is", [" x", " y"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrate": "N/A"}, "calibrate cannot be a text"),
        ({"prompt": "{text} is"}, "must hold {image}"),
        ({"prompt": "{image} and {text}"}, "and no {text}"),
        ({"start_token": "bos"}, "start_token cannot"),
    ],
)
def test_what_is_only_for_texts_is_refused(llm, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.classify(IMAGE, LABELS, **options)


def test_a_model_that_takes_no_images_says_so(llm, path, tmp_path):
    with LLM(random_models.build(tmp_path / "m", max_position_embeddings=2048), threads=1) as plain:
        assert (llm.takes_images, plain.takes_images) == (True, False)
        for item, prompt in ((path, None), ("a.png", "{image}")):
            with pytest.raises(InvalidRequestError, match="this model takes no images"):
                plain.classify(item, LABELS, prompt=prompt)
        name = str(path)
        with pytest.warns(TruetokenWarning, match="labelled as a text, since this model takes no"):
            before = plain.classify(name, LABELS)
        path.unlink()
        assert plain.classify(name, LABELS) == before
