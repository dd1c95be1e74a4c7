import json
import random
import shutil

import pytest

from truetoken.errors import InvalidRequestError, LoadError
from truetoken.text.detokenizer import Detokenizer
from truetoken.text.tokenizer import Tokenizer

BYTE_LEVEL = ["smollm2", "gpt2", "pythia", "bart"]
SENTENCEPIECE = ["llama2", "mistral", "gemma"]
ALL = [*BYTE_LEVEL, *SENTENCEPIECE, "flan-t5", "t5"]
TEXTS = [
    "Hello world, the user is singing.",
    "🦊🌊🍋 山川 🦊 naïve café, Ελλάδα",
    "  two spaces ,\ta tab , and a line end\r\n\n",
    "def f():\n        return 12345",
    "a\n\n1",
    "",
]


@pytest.mark.parametrize("name", ALL)
def test_ids_and_text_match_tokenizers(name, load, load_reference):
    ours, theirs = load(name), load_reference(name)
    assert ours.vocab_size == theirs.get_vocab_size()
    for text in [*TEXTS, "a</s> b<|endoftext|>c <mask>"]:
        for add in (True, False):
            ids = theirs.encode(text, add_special_tokens=add).ids
            assert ours.encode(text, add_special_tokens=add) == ids
            assert ours.encode_with_offsets(text, add_special_tokens=add)[0] == ids
            for skip in (True, False):
                want = theirs.decode(ids, skip_special_tokens=skip)
                assert ours.decode(ids, skip_special_tokens=skip) == want


@pytest.mark.parametrize("name", [*BYTE_LEVEL, "flan-t5"])
def test_every_id_decodes_as_in_tokenizers(name, load, load_reference):
    ids = list(range(load(name).vocab_size))
    random.Random(0).shuffle(ids)
    assert load(name).decode(ids) == load_reference(name).decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("name", BYTE_LEVEL + SENTENCEPIECE)
def test_offsets_point_at_the_character_of_each_tokens_first_byte(name, load):
    tokenizer = load(name)
    for text in TEXTS[:-1]:
        ids, offsets = tokenizer.encode_with_offsets(text, add_special_tokens=False)
        owner = [n for n, char in enumerate(text) for _ in char.encode()]
        owner = [0] * (name in ("llama2", "mistral") and not _lacks_dummy(name, text)) + owner
        sizes = [len(tokenizer.token_bytes(i)) for i in ids]
        assert sum(sizes) == len(owner)
        assert offsets == [owner[sum(sizes[:n])] for n in range(len(ids))]
        if not _lacks_dummy(name, text):
            assert tokenizer.decode_with_offsets(ids) == (text, offsets)


def _lacks_dummy(name, text):
    return name == "mistral" and text.startswith(" ")


@pytest.mark.parametrize(
    ("name", "text", "offsets"),
    [
        ("bart", "Hello world <mask>", [0, 0, 5, 12, 18]),
        ("llama2", "Hello world", [0, 0, 5]),
        ("t5", "Hello world a", [0, 5, 11, 12, 13]),
        ("t5", "Hello   world ", [0, 7, 14]),
        ("flan-t5", "Hello world a", [0, 5, 11, 12, 13]),
        ("flan-t5", "", [0]),
        ("wordpiece", "playing the game", [0, 4, 7, 11]),
    ],
)
def test_offsets_of_added_tokens_and_dropped_spaces(name, text, offsets, load):
    assert load(name).encode_with_offsets(text)[1] == offsets


@pytest.mark.parametrize(("name", "opening"), [("llama2", "Hello"), ("gemma", " Hello")])
def test_the_dummy_space_goes_only_at_the_start_of_a_text(name, opening, load):
    tokenizer = load(name)
    ids = [tokenizer.bos_id, tokenizer.backend.token_to_id("▁Hello")]
    assert tokenizer.token_bytes(ids[1]) == b" Hello"
    assert tokenizer.decode(ids, skip_special_tokens=True) == opening
    assert tokenizer.decode(ids, skip_special_tokens=True, starts_text=False) == " Hello"


def test_wordpiece_round_trips(load):
    assert load("wordpiece").decode(load("wordpiece").encode("playing the")) == "playing the"


def test_ids_past_the_vocabulary_spell_nothing(load):
    assert [load("t5").token_bytes(i) for i in (32099, 32100, 2**40)] == [b"<extra_id_0>", b"", b""]


def test_detokenizing_in_pieces_equals_decoding_whole():
    rng = random.Random(1)
    stock = [*"a é山🦊".encode(), 0xED, 0xA0, 0x80, 0xE0, 0xF4, 0x90, 0xFF]
    for _ in range(5000):
        pieces = [bytes(rng.choices(stock, k=rng.randint(1, 3))) for _ in range(6)]
        detokenizer, text, before = Detokenizer(drop_first_space=False), "", b""
        for piece in pieces:
            new, offset = detokenizer.push(piece)
            assert offset == len((before + piece[:1]).decode(errors="replace")) - 1
            text, before = text + new, before + piece
        assert text + detokenizer.flush() == before.decode(errors="replace")


def test_a_lone_surrogate_is_the_callers_mistake(load):
    for encode in (load("gpt2").encode, load("gpt2").encode_with_offsets):
        with pytest.raises(InvalidRequestError, match="U\\+D800"):
            encode("a\ud800")


def test_special_tokens_that_the_config_omits_come_from_the_model(load, tokenizer_folder, tmp_path):
    assert (load("gpt2").eos_id, load("gpt2").special_tokens["bos_token"]) == (
        50256,
        "<|endoftext|>",
    )
    assert (load("t5").bos_id, load("t5").eos_id) == (None, 1)
    shutil.copy(tokenizer_folder("llama2") / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": null}')
    tokenizer = Tokenizer.from_folder(tmp_path, {"bos_token_id": 1, "eos_token_id": [2, 0]})
    assert tokenizer.special_tokens == {"eos_token": "</s>"}


def test_vocab_and_merges_load_without_tokenizer_json(load, tokenizer_folder, tmp_path):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(tokenizer_folder("gpt2") / name, tmp_path)
    tokenizer = Tokenizer.from_folder(tmp_path, {"eos_token_id": 50256})
    text = "<|endoftext|>".join(TEXTS)
    assert tokenizer.encode_with_offsets(text) == load("gpt2").encode_with_offsets(text)
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == "".join(TEXTS)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Other"}))
    with pytest.raises(LoadError, match="load the tokenizer with transformers"):
        Tokenizer.from_folder(tmp_path, {})


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", [b'{"version": ', b"[]", b"\xff"])
def test_a_broken_file_is_one_line(name, content, tokenizer_folder, tmp_path):
    shutil.copy(tokenizer_folder("llama2") / "tokenizer.json", tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LoadError, match=rf"\ACannot read .*{name}: .+\Z"):
        Tokenizer.from_folder(tmp_path, {})


def test_a_missing_tokenizer_is_one_line(tmp_path):
    with pytest.raises(LoadError, match=r"\A.* no other tokenizer files.* --tokenizer\Z"):
        Tokenizer.from_folder(tmp_path, {})
