"""llama.cpp's real vocabularies give the ids that it lists for its own test texts."""

import functools
import unicodedata
from dataclasses import replace

import pytest
from support import published

from truetoken import LoadError
from truetoken.checkpoints.gguf.checkpoint import GgufCheckpoint
from truetoken.checkpoints.gguf.header import read_header

pytestmark = pytest.mark.slow

READ = (
    *("command-r", "deepseek-coder", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt"),
    *("phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)
REFUSED = ("deepseek-llm", "falcon")


def path_of(name, ending=""):
    return published.llama_cpp() / "models" / f"ggml-vocab-{name}.gguf{ending}"


@functools.lru_cache(1)
def header_of(name):
    return read_header(path_of(name))


def opened(name, **keys):
    """`keys` replace those under tokenizer.ggml, and None removes one."""
    header = header_of(name)
    metadata = header.metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    changed = replace(header, metadata={k: v for k, v in metadata.items() if v is not None})
    return GgufCheckpoint(name, [header.path], {}, lambda path: changed)


def cases(name):
    separator = "\n__ggml_vocab_test__\n"
    texts = path_of(name, ".inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path_of(name, ".out").read_text().splitlines()
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


def test_every_vocabulary_with_test_texts_is_listed():
    found = path_of("").parent.glob("ggml-vocab-*.inp")
    assert set(found) == {path_of(name, ".inp") for name in (*READ, *REFUSED, "bert-bge")}


@pytest.mark.parametrize("name", READ)
def test_the_ids_of_its_test_texts(name):
    # Qwen3.5's tokenizer.json composes accents. Its texts here test the splitting without that.
    keys = {"normalizer.nfc": False} if name == "qwen35" else {}
    tokenizer = opened(name, **keys).read_tokenizer()
    for text, ids in cases(name):
        assert tokenizer.encode(text, add_special_tokens=False) == ids, text
        assert tokenizer.decode(ids) == text


def test_wordpiece_which_cannot_give_its_texts_back():
    tokenizer = opened("bert-bge").read_tokenizer()
    for text, ids in cases("bert-bge"):
        assert tokenizer.encode(text) == [101, *ids, 102], text


def test_sentencepiece_stored_as_wordpiece_is_refused():
    tokens = [*header_of("bert-bge").metadata["tokenizer.ggml.tokens"][:-1], "▁▁the".encode()]
    with pytest.raises(LoadError, match=r"SentencePiece vocabulary .* --tokenizer"):
        opened("bert-bge", tokens=tokens).read_tokenizer()


@pytest.mark.parametrize("name", REFUSED)
def test_a_kind_that_is_not_read_is_refused(name):
    with pytest.raises(LoadError, match=r"unknown .* --tokenizer"):
        opened(name).read_tokenizer()


def test_qwen_composes_accents_unless_the_file_says_otherwise():
    encode = opened("qwen35").read_tokenizer().encode
    assert encode(unicodedata.normalize("NFD", "résumé")) == encode("résumé")


def test_llama_3_is_known_without_the_name_of_its_pre_tokenizer():
    tokenizer = opened("llama-bpe", pre=None).read_tokenizer()
    for text, ids in cases("llama-bpe"):
        assert tokenizer.encode(text) == [128000, *ids]


def test_an_early_gemma_4_with_tokens_that_lost_their_byte_order_marks():
    stored = header_of("gemma-4").metadata
    tokens, kinds = (
        stored["tokenizer.ggml.tokens"].copy(),
        stored["tokenizer.ggml.token_type"].copy(),
    )
    ids = {token.decode(): token_id for token_id, token in enumerate(tokens)}
    for piece in ("//", "<?", "#"):
        tokens[ids["\ufeff" + piece]] = piece.encode()
    kinds[[ids["<eos>"], ids["<|turn>"], ids["<turn|>"]]] = 1
    early = opened("gemma-4", tokens=tokens, token_type=kinds, add_bos_token=False, model=b"llama")
    tokenizer, pieces = early.read_tokenizer(), ["<bos>", "<|turn>", "#", "<turn|>", "//", "<eos>"]
    assert tokenizer.encode("".join(pieces[1:])) == [ids[piece] for piece in pieces]
    assert tokenizer.encode("\ufeff#") == [ids["<bos>"], ids["\ufeff#"]]
    ends = {ids[piece] for piece in ("<eos>", "<turn|>", "<|tool_response>")}
    assert set(early.generation_config["eos_token_id"]) == ends
