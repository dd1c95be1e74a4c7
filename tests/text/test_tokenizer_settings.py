"""What the files beside tokenizer.json add to it. transformers is the reference."""

import json
import shutil

import pytest

from truetoken.errors import LoadError
from truetoken.text.tokenizer import Tokenizer

TEXTS = ["Hello world", "a</s>\nb", "<s>the user<|eot|> x<|eot|>12 <tool>y <|user|>z", " the", ""]
EOT = {"content": "<|eot|>", "special": True, "normalized": False}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>"}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}


@pytest.fixture
def write(tokenizer_folder, tmp_path):
    def write(name, model_type="llama", **files):
        shutil.copy(tokenizer_folder(name) / "tokenizer.json", tmp_path)
        for file, content in {"config": {"model_type": model_type}, **files}.items():
            (tmp_path / f"{file}.json").write_text(json.dumps(content))
        return Tokenizer.from_folder(tmp_path, {"model_type": model_type})

    return write


def assert_as_in_transformers(ours, folder, texts=TEXTS):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    for text in texts:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
    return theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"eos_token": "<|eot|>", "added_tokens_decoder": {"50257": EOT}}},
        {"tokenizer_config": {"added_tokens_decoder": {"60000": EOT | {"rstrip": True}}}},
        {"tokenizer_config": {"eos_token": "<|eot|>", "additional_special_tokens": ["<tool>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"eot_token": "<|eot|>"}}},
        {
            "tokenizer_config": {},
            "added_tokens": {"<|eot|>": 50258, "<tool>": 50257},
            "special_tokens_map": {"eos_token": {"content": "<|eot|>", "lstrip": True}},
        },
        {"tokenizer_config": {"add_prefix_space": True, "pad_token": "<|eot|>"}},
    ],
)
def test_tokens_listed_only_in_other_files(write, tmp_path, files):
    ours = write("gpt2", "gpt2", **files | {"tokenizer_config": GPT2 | files["tokenizer_config"]})
    theirs = assert_as_in_transformers(ours, tmp_path)
    assert ours.encode("<|eot|>") == [theirs.convert_tokens_to_ids("<|eot|>")]
    assert ours.is_special(ours.encode("<|eot|>")[0])
    assert ours.eos_id in (None, theirs.eos_token_id)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model_type", "settings"),
    [
        ("llama2", "llama", {"legacy": False}),
        ("llama2", "llama", {"legacy": True, "add_prefix_space": False}),
        ("llama2", "phi3", {"legacy": False}),
        ("llama2", "mistral", {"legacy": False}),
        ("llama2", "llama", {"legacy": False, "tokenizer_class": "PreTrainedTokenizerFast"}),
        ("mistral", "llama", {"legacy": True}),
        ("mistral", "llama", {"legacy": False, "add_prefix_space": True}),
    ],
)
def test_where_sentencepiece_puts_a_space(write, tmp_path, name, model_type, settings):
    ours = write(name, model_type, tokenizer_config=LLAMA | settings)
    theirs = assert_as_in_transformers(ours, tmp_path)
    ids = ours.encode(" Hello world", add_special_tokens=False)
    assert ours.decode(ids) == theirs.decode(ids)


def test_a_prefix_space_opens_the_text_and_not_each_digit(write):
    ours = write("smollm2", tokenizer_config=GPT2 | {"add_prefix_space": True})
    assert ours.decode(ours.encode("a12 b")) == " a12 b"


@pytest.mark.slow
def test_a_wordpiece_vocabulary_needs_no_tokenizer_json(tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "cafe", "##s", "山", ","]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    (tmp_path / "config.json").write_text('{"model_type": "distilbert"}')
    ours = Tokenizer.from_folder(tmp_path, {"model_type": "distilbert"})
    assert_as_in_transformers(ours, tmp_path, ["Hello, Cafés 山川 [MASK]", ""])


@pytest.mark.parametrize("listed", [[], {"a": EOT}, {"5": "text"}, {"5": {"special": True}}])
def test_damaged_added_tokens_are_one_line(write, listed):
    with pytest.raises(LoadError, match=r"\ACannot read .*tokenizer_config.json: .+\Z"):
        write("llama2", tokenizer_config={"added_tokens_decoder": listed})


def test_identity_follows_every_file(write, tmp_path):
    seen = [write("llama2").identity, write("gemma").identity]
    seen.append(write("gemma", tokenizer_config={"eos_token": "</s>"}).identity)
    seen.append(write("gemma", added_tokens={"<tool>": 400}).identity)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    seen.append(write("gemma").identity)
    assert len({*seen, write("gemma").identity}) == 5


@pytest.mark.parametrize(
    "name, content",
    [
        ("vocab.json", '{"a": 0}'),
        ("merges.txt", "a b"),
        ("vocab.txt", "a"),
        ("added_tokens.json", '{"<|eot|>": 50257}'),
        ("special_tokens_map.json", '{"eos_token": "<|eot|>"}'),
        ("chat_template.json", '{"chat_template": "{{ messages }}"}'),
    ],
)
def test_identity_ignores_a_file_that_changes_nothing(write, tmp_path, name, content):
    """transformers downloads such files into the cache that it shares with us."""
    config = {
        "eos_token": "<|eot|>",
        "added_tokens_decoder": {"50257": EOT},
        "chat_template": "{{ messages }}",
    }
    before = write("gpt2", tokenizer_config=config).identity
    (tmp_path / name).write_text(content)
    assert write("gpt2").identity == before


def test_identity_follows_an_older_vocabulary(tmp_path):
    def identity(merges):
        (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2, "ba": 3}')
        (tmp_path / "merges.txt").write_text(merges)
        return Tokenizer.from_folder(tmp_path, {"model_type": "gpt2"}).identity

    assert identity("a b") == identity("a b") != identity("b a")
