"""`truetoken classify` and `truetoken chat` on images."""

import csv
import json
import os
import shlex
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from support import random_models
from support.commands import run, run_here
from support.pictures import file_of, openai_part, picture, user
from support.serving import CHAT, COMMAND, start_server
from support.vision_models import vision_model

from truetoken import LLM, InvalidRequestError, TruetokenError
from truetoken.cli.chat.attachments import typed_paths
from truetoken.cli.chat.conversation import LEFT_OUT, Conversation, Piece
from truetoken.cli.chat.local_partner import LocalPartner
from truetoken.config import EngineConfig, ServiceConfig

NAMES = ["2.png", "10.JPG", "=1+1.png", "a/b/cafe\u0301 1.webp", "B.png"]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def llm():
    with LLM(vision_model("idefics3"), threads=1) as loaded:
        yield loaded


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        (path := Path("photos", name)).parent.mkdir(parents=True, exist_ok=True)
        picture(30, 20, seed).save(path)
    Path("cut.png").write_bytes(file_of(picture(30, 20))[:200])


def classify(file, *flags, output="out.jsonl", model=None):
    model = model or vision_model("idefics3")
    run_here("classify", file, "--labels", "x,y", "-o", output, "-m", model, *flags)
    lines = Path(output).read_text().splitlines()
    return list(csv.DictReader(lines) if output.endswith("csv") else map(json.loads, lines))


def shares(llm, *names, **options):
    results = llm.classify([Path("photos", name) for name in names], ["x", "y"], **options)
    return [result.probabilities["x"] for result in results]


def test_a_folder_is_read_in_natural_order(llm, caplog):
    for name in ("._2.png", ".git/3.png", "notes.txt", "a/index.html", "z.png"):
        Path("photos", name).parent.mkdir(exist_ok=True)
        Path("photos", name).write_text("no image")
    Path("photos/a/loop").symlink_to("..")
    *rows, bad = classify("photos", output="photos/out.csv")
    assert [row["path"] for row in rows] == [*NAMES[:2], "'=1+1.png", *NAMES[3:]]
    assert [float(row["p_x"]) for row in rows] == shares(llm, *NAMES)
    assert (bad["path"], bad["label"]) == ("z.png", "")
    assert "z.png) is of no known format" in bad["error"]
    assert "2 files that are not images were left out: a/index.html, notes.txt" in caplog.text


def test_one_image_with_a_prompt(llm):
    (row,) = classify("photos/B.png", "--prompt", "{image}Is it {labels}?")
    assert [row["p_x"]] == shares(llm, "B.png", prompt="{image}Is it {labels}?")


@pytest.mark.parametrize("flag", ["--image-column", "--column"])
def test_a_column_of_paths(llm, flag):
    picture(9, 9).save("2.png")  # the table's folder comes first
    cells = ["2.png", " a\\b\\café 1.webp", "photos/B.png", Path("photos/10.JPG").absolute()]
    cells += ["none.png", "https://example.com/a.png", "../cut.png", ""]
    Path("photos/t.csv").write_text("id;File\n" + "".join(f"7;{cell}\n" for cell in cells))
    rows = classify("photos/t.csv", flag, "file")
    assert [row["File"] for row in rows] == list(map(str, cells))
    assert [row["p_x"] for row in rows[:4]] == shares(llm, "2.png", NAMES[3], "B.png", "10.JPG")
    for row, reason in zip(rows[4:7], ("no file 'none.png'", "is a URL", "damaged"), strict=True):
        assert reason in row["error"]
    assert (rows[-1]["label"], rows[-1].get("error")) == (None, None)


def test_resuming_gives_the_same_file_and_notices_a_changed_image():
    classify("photos")
    whole = (output := Path("out.jsonl")).read_bytes()
    output.write_bytes(whole[: len(whole) // 2])
    classify("./photos/", "--resume")
    assert output.read_bytes() == whole

    output.write_bytes(whole[: len(whole) // 2])
    picture(30, 20, 9).save("photos/2.png")
    with pytest.raises(TruetokenError, match="differs from the earlier one in the images"):
        classify("photos", "--resume")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photos", "--column", "a"], "--column is for a file of rows"),
        (["photos", "--prompt", "{text}"], "must hold {image}"),
        (["photos", "--start-token", "bos"], "--start-token is for texts"),
        (["none.png"], "cannot read none.png"),
        (["empty"], "empty holds no images"),
    ],
)
def test_a_mistake_is_told_before_anything_is_written(arguments, message):
    Path("empty").mkdir()
    with pytest.raises(TruetokenError, match=message):
        classify(*arguments)
    assert not Path("out.jsonl").exists()


def test_a_model_that_takes_no_images(tmp_path, caplog):
    model = random_models.build(tmp_path / "m", max_position_embeddings=2048)
    with pytest.raises(TruetokenError, match="this model takes no images"):
        classify("photos", model=model)
    Path("paths.txt").write_text("photos/2.png\n")
    assert classify("paths.txt", model=model)[0]["label"]
    assert "are labelled as texts" in caplog.text


def test_among_a_files_texts_a_path_stays_a_text():
    Path("texts.txt").write_text("https://example.com/a.png\nphotos/2.png\nGood\nBad\nSo so\n")
    before = classify("texts.txt")
    assert all(row["label"] for row in before)
    Path("photos/2.png").unlink()
    assert classify("texts.txt") == before


@pytest.mark.slow
def test_chat_sends_images_here_and_to_a_server(llm):
    model, images = vision_model("idefics3"), ["photos/2.png", "photos/10.JPG"]
    flags = ["-p", "Hi", "--temperature", "0", "--max-tokens", "8", "--image", images[0], "--image"]
    expected = llm.chat([user(*map(Path, images), "Hi")], **GREEDY).text
    assert expected != llm.chat([user(Path(images[0]), "Hi")], **GREEDY).text
    here = run(model, "chat", *flags, images[1]).stdout
    assert [c for c in here if c.isprintable()] == [c for c in expected if c.isprintable()]
    with start_server(model) as server:
        assert remote(server, *flags, images[1]).stdout == here
        assert "cut.png is damaged" in remote(server, *flags, "cut.png").stderr


@pytest.mark.slow
def test_a_piped_image_is_not_taken_for_a_text():
    model = str(vision_model("idefics3"))
    for words in (["chat", model, "What is it?"], ["classify", "-", model, "--labels", "a,b"]):
        with Path("photos/10.JPG").open("rb") as file:
            done = subprocess.run([*COMMAND, *words], stdin=file, capture_output=True, text=True)
        assert done.returncode
        assert "standard input is an image; give its path" in done.stderr


def test_a_large_image_fails_only_its_own_line_of_a_batch():
    files = [file_of(picture(30, 20)) + bytes(size) for size in (0, 13 << 20)]
    with Path("batch.jsonl").open("w") as batch:
        for number, file in enumerate(files):
            body = {"messages": [{"role": "user", "content": [openai_part(file)]}], "max_tokens": 1}
            line = {"custom_id": str(number), "method": "POST", "url": CHAT, "body": body}
            print(json.dumps(line), file=batch)
    command = ("run-batch", "--model", vision_model("idefics3"), "-i", "batch.jsonl", "-o")
    for name, flags, expected in (("a", [], 413), ("b", ["--max-body-size", "64MiB"], 200)):
        run_here(*command, name, *flags)
        lines = map(json.loads, Path(name).read_text().splitlines())
        assert [line["response"]["status_code"] for line in lines] == [200, expected]


def remote(server, *flags):
    command = [*COMMAND, "chat", "--url", server.url, *flags]
    return subprocess.run(command, input="", capture_output=True, encoding="utf-8", timeout=120)


class Recorder:
    """Notes how many images each message of the last chat had."""

    def check(self, messages):
        pass

    def reply(self, messages):
        self.counts = [
            0 if isinstance(m["content"], str) else len(m["content"]) - 1 for m in messages
        ]
        yield Piece("Yes", num_tokens=1)


def test_an_image_goes_with_the_next_message_and_stays_in_the_history():
    conversation = Conversation(partner := Recorder(), None, shows_speed=False)
    for line in ("/image photos/2.png photos/B.png", "/image cut.png", "/undo", "One", "Two"):
        conversation.take(line)
    assert partner.counts == [2, 0, 0]
    Path("photos/2.png").unlink()
    for line in ("/undo", "/image photos/B.png", "Three"):
        conversation.take(line)
    assert partner.counts == [2, 0, 1]
    for line in ("/image photos/B.png", "/clear", "Four"):
        conversation.take(line)
    assert partner.counts == [0]


def test_old_images_give_way_and_a_bad_one_is_refused_at_once(llm, capsys):
    length = len(llm.tokenize([user(Path("photos/2.png"), "Hi")]))
    engine = EngineConfig(model=str(vision_model("idefics3")), threads=1, max_model_len=2 * length)
    with closing(LocalPartner(engine, ServiceConfig(), GREEDY)) as partner:
        conversation = Conversation(partner, None, shows_speed=False)
        with pytest.raises(InvalidRequestError, match=r"^cut\.png is damaged"):
            conversation.take("/image cut.png")
        for turn in range(5):
            conversation.take("/image photos/2.png")
            conversation.take("Hi")
            assert (LEFT_OUT in capsys.readouterr().err) == (turn > 0)


@pytest.mark.parametrize(
    "typed", [str, shlex.quote, '"{}" '.format, lambda x: x.replace(" ", "\\ ").replace("'", "\\'")]
)
def test_a_path_may_be_typed_quoted_or_dragged(typed, monkeypatch):
    monkeypatch.setenv("HOME", os.fspath(Path("photos").absolute()))
    Path("photos/Jo's cat 1.png").touch()
    assert typed_paths(typed("~/Jo's cat 1.png")) == ["~/Jo's cat 1.png"]
