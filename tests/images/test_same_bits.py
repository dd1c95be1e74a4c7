"""An image's numbers do not depend on scheduling, caches or kernels, and none is computed twice."""

import json
import pickle
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from support.driving import INSTRUCTION_SETS, open_engine, request, run
from support.gpus import gpu_engine, numbers
from support.pictures import picture, user
from support.vision_models import FAMILIES, vision_model

from truetoken.backends import vision
from truetoken.config import ServiceConfig
from truetoken.engine import images
from truetoken.engine.cache.sizing import sequence_bytes
from truetoken.kernels import cpu
from truetoken.service import Chat
from truetoken.service.options import Options
from truetoken.service.prompts import PromptReader
from truetoken.types import Finish, Logprobs, Sampling, Stopping

pytestmark = pytest.mark.slow

# Tiles; rows that see each other in every layer, and in windows only; recurrent layers; positions
# on three axes; vectors for later layers; and embeddings for each layer.
NAMES = ["idefics3", "gemma3", "gemma4 joined", "lfm2_vl", "qwen3_5", "qwen3_vl", "gemma4"]
FIRST, SECOND = picture(90, 61), picture(40, 77, 1)
CHAT = [user("Look: ", FIRST, " and ", SECOND, "Which is red?")]


@pytest.fixture(scope="module", params=NAMES)
def folder(request):
    return vision_model(request.param)


def opened(folder, **config):
    return open_engine(folder, **{"threads": 1, "kv_cache_memory": 1 << 24, **config})


@pytest.fixture
def engine(folder):
    with opened(folder) as engine:
        yield engine


@pytest.fixture
def encoded():
    """The views that any tower has begun to encode."""
    views, encode = [], vision.NativeVision.encode
    with mock.patch.object(
        vision.NativeVision, "encode", lambda self, view: views.append(view) or encode(self, view)
    ):
        yield views


def asking(engine, messages=CHAT, length=12, **fields):
    reader = PromptReader(engine.card, engine.tokenizer, ServiceConfig())
    prompt = reader.read(Chat(messages=messages), Options())
    return request(
        prompt.ids,
        views=prompt.views,
        sampling=Sampling(temperature=1.5),
        stopping=Stopping(max_tokens=length, ignore_eos=True),
        **{"logprobs": Logprobs(prompt=2, output=2), **fields},
    )


@pytest.fixture(scope="module")
def cold(folder):
    """Answers requests one by one, from nothing, in one chunk and without drafts."""

    def answer(*asked):
        with opened(folder, speculation=False, max_num_batched_tokens=1024) as engine:
            alone = (replace(one, cache_salt=str(index)) for index, one in enumerate(asked))
            return numbers([run(engine, [one])[0] for one in alone])

    return answer


def test_in_a_batch_with_texts_and_other_images(engine, cold):
    chats = [[user("Hi")], [user(SECOND, "?")], CHAT, [user(picture(50, 50, 2))], [user(FIRST)]]
    asked = [asking(engine, chat) for chat in chats]
    assert numbers(run(engine, asked)) == cold(*asked)


@pytest.mark.parametrize(("chunk", "threads"), [(1, 1), (7, 2), (40, 5)])
def test_in_any_chunks(folder, cold, chunk, threads):
    """The smaller ones have less room than a view whose rows see each other."""
    with opened(folder, max_num_batched_tokens=chunk, max_num_seqs=1, threads=threads) as engine:
        assert numbers(run(engine, [asked := asking(engine)])) == cold(asked)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_with_the_towers_rows_in_chunks(folder, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "_PRODUCTS_PER_THREAD", 1)
    found = []
    for rows in (1024, 5):
        monkeypatch.setattr(cpu, "_ROWS_TOGETHER", rows)
        with opened(folder, dtype=dtype) as engine:
            found.append(numbers(run(engine, [asking(engine, length=1)])))
    assert found[0] == found[1]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_on_every_instruction_set_and_on_a_gpu(folder, dtype):
    engines = [opened(folder, isa=isa, dtype=dtype) for isa in INSTRUCTION_SETS]
    engines.append(gpu_engine(folder, dtype=dtype, max_num_batched_tokens=50, max_num_seqs=4))
    found = []
    for one in engines:
        with one as engine:
            found.append(numbers(run(engine, [asking(engine, [user("A", SECOND, "B")], 3)])))
    assert found == found[:1] * len(engines)


def test_preempted(folder, engine, cold):
    asked = [asking(engine, [user("A", picture(30, 40, seed))], 160) for seed in range(4)]
    shape, length = engine.backend.shape, len(asked[0].prompt_ids) + 170
    memory = sequence_bytes(shape, length, 80) + 2 * shape.state_bytes
    config = {"max_model_len": length, "max_num_batched_tokens": 80, "max_num_seqs": 4}
    with opened(folder, kv_cache_memory=memory, **config) as small:
        replies = run(small, asked)
        assert small.stats().preemptions > 0
    assert numbers(replies) == cold(*asked)


def test_with_no_room_to_keep_vectors(engine, cold, monkeypatch):
    monkeypatch.setattr(images, "KEPT_VECTOR_BYTES", 0)
    asked = [asking(engine, [user("A" * seed, picture(70, 40, seed), SECOND)]) for seed in range(4)]
    assert numbers(run(engine, asked)) == cold(*asked)


@pytest.mark.parametrize("at_once", [False, True])
def test_other_questions_and_later_turns_go_on_from_the_images_end(engine, cold, encoded, at_once):
    turns = [*CHAT, {"role": "assistant", "content": "Both"}, user("Why?")]
    chats = [CHAT, [user("Look: ", FIRST, " and ", SECOND, "Is one blue?")], turns]
    asked = [asking(engine, chat) for chat in chats]
    replies = run(engine, asked) if at_once else [run(engine, [one])[0] for one in asked]
    views = asked[0].views
    assert encoded == list(views)
    assert all(reply.cached_tokens >= views[-1].end for reply in replies[1:])
    assert numbers(replies) == cold(*asked)


def test_an_image_after_another_text_is_not_encoded_again(engine, cold, encoded):
    asked = [asking(engine, [user(text, FIRST)]) for text in ("What?", "And where is it?")]
    replies = [run(engine, [one])[0] for one in asked]
    assert encoded == list(asked[0].views)
    assert numbers(replies) == cold(*asked)


def test_another_salt_shares_no_vectors(engine, encoded):
    for salt in "ab":
        run(engine, [asked := asking(engine, cache_salt=salt)])
    assert encoded == [*asked.views] * 2


def test_pictures_that_differ_in_one_pixel_share_no_row(engine, cold):
    other = FIRST.copy()
    other.putpixel((89, 60), tuple(value ^ 1 for value in other.getpixel((89, 60))))
    asked = [asking(engine, [user("Look: ", image, "?")]) for image in (FIRST, other)]
    assert asked[0].prompt_ids == asked[1].prompt_ids
    replies = [run(engine, [one])[0] for one in asked]
    assert replies[1].cached_tokens <= asked[1].views[0].start
    assert numbers(replies) == cold(*asked)


def test_the_ids_of_an_images_rows_do_not_find_them(engine):
    run(engine, [asked := asking(engine)])
    assert run(engine, [replace(asked, views=())])[0].cached_tokens <= asked.views[0].start


def test_a_restart_with_a_cache_folder_runs_no_tower(folder, cold, encoded, tmp_path):
    with opened(folder, kv_cache_dir=str(tmp_path)) as engine:
        run(engine, [asked := asking(engine)])
    other = asking(engine, [user("Look: ", FIRST, " and ", SECOND, "Is one blue?")])
    with opened(folder, kv_cache_dir=str(tmp_path)) as engine:
        replies = [run(engine, [one])[0] for one in (other, asked)]
    assert encoded == list(asked.views)
    assert replies[0].disk_tokens >= asked.views[-1].end
    assert numbers(replies) == cold(other, asked)


def test_other_settings_of_the_processor_find_no_image_on_the_disk(tmp_path):
    folder, found = shutil.copytree(vision_model("idefics3"), tmp_path / "model"), []
    for mean in (0.5, 0.4, 0.5):
        settings = FAMILIES["idefics3"].settings | {"image_mean": [mean] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        with opened(folder, kv_cache_dir=str(tmp_path / "cache")) as engine:
            (reply,) = run(engine, [asked := asking(engine)])
        found.append(reply.disk_tokens > asked.views[0].start)
    assert found == [False, False, True]


def test_a_request_can_travel_to_a_replica(engine, cold):
    asked = asking(engine)
    assert numbers(run(engine, [pickle.loads(pickle.dumps(asked))])) == cold(asked)


def test_the_tower_is_loaded_with_the_first_image(caplog):
    with caplog.at_level("INFO"), opened(vision_model("qwen3_5")) as engine:
        counts = []
        for chat in ([user("Hi")], [user(FIRST)], [user(SECOND)]):
            run(engine, [asking(engine, chat)])
            counts.append(caplog.text.count("Loaded the vision tower"))
    assert counts == [0, 1, 1]


def test_a_reply_goes_on_between_the_towers_layers():
    with opened(vision_model("qwen3_vl"), speculation=False) as engine:
        run(engine, [asking(engine, [user(SECOND)])])
        talking = engine.add(asking(engine, [user("Hi")], 1000))
        looking, num_steps = engine.add(asking(engine, [user(FIRST)], 1)), 0
        advance = engine._images.advance
        with mock.patch.object(engine._images, "advance", lambda _: advance(None)):
            while looking not in (deltas := engine.step()):
                assert talking in deltas
                num_steps += 1
        assert num_steps > 6  # two parts in each of three layers
        engine.cancel(talking)


def test_a_tower_with_long_parts_gets_half_of_the_time(monkeypatch):
    clock = SimpleNamespace(now=0)

    def encode(view):
        while True:
            clock.now += 7
            yield True

    with opened(vision_model("qwen3_vl")) as engine:
        waiting = images.SequenceImages(asking(engine), engine.backend.shape)
    monkeypatch.setattr(images, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    encoder = images.ImageEncoder(SimpleNamespace(encode=encode))
    for _ in range(350):
        encoder.span_end(waiting, 0, 99, False)
        encoder.advance(2)
    assert 700 <= clock.now <= 707


def test_a_tower_that_fails_ends_only_the_sequences_that_need_it(monkeypatch, caplog):
    with opened(vision_model("idefics3")) as engine:
        asked = [asking(engine), asking(engine, [user("Hi")]), asking(engine, choice=1)]
        with monkeypatch.context() as patch:
            patch.setattr(vision, "available_memory", lambda: 0)
            finishes = [reply.finish for reply in run(engine, asked)]
        assert finishes == [Finish.ERROR, Finish.MAX_TOKENS, Finish.ERROR]
        assert "too little memory for its vision tower" in caplog.text
        assert {reply.finish for reply in run(engine, asked)} == {Finish.MAX_TOKENS}


def test_an_image_that_nobody_waits_for_is_left(engine, cold, encoded):
    left = engine.add(asking(engine, [user(FIRST)]))
    while not encoded:
        engine.step()
    engine.cancel(left)
    replies = run(engine, [asked := asking(engine, [user(SECOND)])])
    assert encoded[1:] == list(asked.views)
    assert numbers(replies) == cold(asked)
