"""Files as cameras and scanners save them, damaged ones, and those past a limit."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.pictures import claiming, data_url, file_of, in_base64, picture
from support.vision_models import vision_model

from truetoken import LLM, InvalidRequestError, TruetokenWarning

pytestmark = pytest.mark.slow

UPRIGHT = picture(48, 31)
GREY = UPRIGHT.convert("L")
FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF"]


@pytest.fixture(scope="module")
def llm():
    with LLM(vision_model("qwen3_vl"), threads=1) as llm:
        yield llm


def about(*parts):
    return [{"role": "user", "content": [*parts, "What is it?"]}]


def assert_twins(llm, first, second):
    assert np.array_equal(llm.distributions(about(first)), llm.distributions(about(second)))


def test_every_way_to_give_an_image(llm, tmp_path):
    (path := tmp_path / "no extension").write_bytes(file := file_of(UPRIGHT))
    path.with_name("a.png").write_bytes(file)
    wrapped = "\n".join(in_base64(file)[at : at + 76] for at in range(0, 2 * len(file), 76))
    urls = [data_url(file), "DATA:image/jpeg;name=a;BASE64," + wrapped, in_base64(file).rstrip("=")]
    urls.append(in_base64(file).replace("+", "-").replace("/", "_"))
    for given in (
        *(path, str(path.with_name("a.png")), file, data_url(file), Image.open(io.BytesIO(file))),
        *({"type": "image", key: str(path)} for key in ("image", "path", "url")),
        {"type": "image_pil", "image_pil": UPRIGHT},
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
    ):
        assert_twins(llm, given, UPRIGHT)
    assert not np.array_equal(*(llm.distributions(about(one)) for one in (UPRIGHT, GREY)))


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format(llm, kind):
    file = file_of(UPRIGHT, kind)
    assert_twins(llm, file, Image.open(io.BytesIO(file)).convert("RGB"))


# What a camera did to the upright picture, by the orientation that it then writes.
STORED = {
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_every_exif_orientation(llm, kind):
    for orientation, turn in STORED.items():
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        file = file_of(Image.fromarray(turn(np.asarray(UPRIGHT))), kind, exif=exif, lossless=True)
        assert_twins(llm, file, UPRIGHT)
        assert_twins(llm, Image.open(io.BytesIO(file)), UPRIGHT)


def test_a_phones_jpeg_is_turned_and_its_second_picture_draws_no_warning(llm):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    stored = UPRIGHT.transpose(Image.Transpose.ROTATE_90)
    file = file_of(stored, "MPO", exif=exif, save_all=True, append_images=[picture(8, 8)])
    assert_twins(llm, file, Image.fromarray(np.rot90(Image.open(io.BytesIO(file)), -1)))


def test_what_is_transparent_is_white(llm):
    (alpha := Image.new("L", UPRIGHT.size, 255)).paste(0, corner := (0, 0, 20, 20))
    for image in (UPRIGHT, GREY):
        (clear := image.copy()).putalpha(alpha)
        (twin := image.convert("RGB")).paste("white", corner)
        assert_twins(llm, file_of(clear), twin)
    indexed = UPRIGHT.quantize(9)
    (twin := indexed.convert("RGB")).paste("white", Image.fromarray(np.asarray(indexed) == 3))
    for kind in ("PNG", "GIF"):
        assert_twins(llm, file_of(indexed, kind, transparency=3), twin)


def test_grey_black_and_white_and_cmyk(llm):
    for image in (GREY, GREY.convert("1")):
        assert_twins(llm, file_of(image, "TIFF"), image.convert("RGB"))
    assert_twins(llm, file_of(UPRIGHT.convert("CMYK"), "TIFF"), UPRIGHT)


def test_16_bits(llm):
    deep = np.asarray(GREY).astype(np.uint16) * 257
    for kind in ("PNG", "TIFF", "PPM"):
        assert_twins(llm, file_of(Image.fromarray(deep), kind), GREY)
    assert_twins(llm, file_of(Image.fromarray(deep.astype(">u2")), "TIFF"), GREY)
    colours = (np.asarray(UPRIGHT).astype(np.uint16) * 257).astype(">u2")
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in colours))
    assert_twins(llm, claiming(*UPRIGHT.size, rows, depth=16), UPRIGHT)


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "PNG"])
def test_only_the_first_frame_is_read_and_a_warning_says_so(llm, kind):
    file = file_of(GREY, kind, save_all=True, append_images=[picture(48, 31, 1).convert("L")])
    with pytest.warns(TruetokenWarning, match=r"first frame or page of messages\[0\].content\[0\]"):
        assert_twins(llm, file, GREY)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (b"", "is empty"),
        (b"<svg></svg>", "is of no known format; give PNG"),
        (b"%PDF-1.7", "is a PDF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is of no known format"),
        (struct.pack(">I", 24) + b"ftypheic" + bytes(20), "is HEIC"),
        *((file_of(picture(200, 200), kind)[:900], "is damaged") for kind in FORMATS),
        *((file_of(GREY.convert(mode), "TIFF"), "has 32-bit pixels") for mode in "FI"),
        (claiming(100_000, 100_000), "has 100000 by 100000 pixels; the limit is 268,435,456"),
        (file_of(picture(1, 300)), "200 times"),
        ({"type": "image_url", "image_url": "https://images.example/a.png"}, "none is ever read"),
        ({"type": "image_url", "image_url": "data:image/png;base64,a!"}, "is not in base64"),
        ({"type": "image_url", "image_url": {"url": 5}}, "holds no image"),
        ({"type": "image", "path": "missing.png"}, r"\(missing.png\) cannot be read"),
        ({"type": "image", "path": "~no-user.png"}, r"\(~no-user.png\) cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_place(llm, given, reason):
    with pytest.raises(InvalidRequestError, match=rf"messages\[0\].content\[1\] .*{reason}"):
        llm.chat(about(UPRIGHT, given), max_tokens=1)


@pytest.mark.parametrize("kind", FORMATS)
def test_any_damage_gives_an_answer_or_a_refusal(llm, kind):
    rng, num_refused = random.Random(0), 0
    for _ in range(40):
        file = bytearray(file_of(picture(12, 9), kind))
        for _ in range(rng.randint(1, 6)):
            file[rng.randrange(min(len(file), rng.choice([40, 999])))] = rng.randrange(256)
        try:
            assert llm.tokenize(about(bytes(file)))
        except InvalidRequestError:
            num_refused += 1
    assert num_refused > 0


def test_more_image_tokens_than_the_context(llm):
    with pytest.raises(InvalidRequestError, match="the images have at least"):
        llm.chat(about(*[picture(64, 64)] * 40))


def test_mistakes_with_python_objects_are_explained(llm):
    with Image.open(io.BytesIO(file_of(UPRIGHT))) as closed:
        pass
    for chat, reason in (
        (about(closed), "was closed before it was read"),
        (about(np.asarray(UPRIGHT)), r"holds ndarray; .* Image\.fromarray"),
        ([{"role": "user", "content": "a", "images": [UPRIGHT]}], "list them in its content"),
    ):
        with pytest.raises(InvalidRequestError, match=reason):
            llm.chat(chat)


def test_a_chats_ids_and_text_are_refused_without_its_images(llm):
    for prompt in (llm.tokenize(about(UPRIGHT)), llm.render_chat(about(UPRIGHT))):
        for use in (llm.generate, llm.distributions, lambda given: llm.score(given, ["a"])):
            with pytest.raises(InvalidRequestError, match="tokens without the image"):
                use(prompt)
    assert llm.generate("<|image_pad|> is a token. " * 9, max_tokens=1).tokens
