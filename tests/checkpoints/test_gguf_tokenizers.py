"""A tokenizer that went through a GGUF file gives its original's ids."""

import base64
import io
import json

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support.gguf_files import byte_vocabulary, write

from truetoken.checkpoints.gguf.pre_tokenizers import SPLITTINGS
from truetoken.checkpoints.opening import open_checkpoint

TEXTS = [
    "Hello world, the user's singing; I'LL say it's 1234567 times.",
    "🦊🌊 山川 naïve cafe\u0301, Ελλάδα नमस्ते",
    "def f():\n        return camelCase/2\r\n\n\n\ta\n\n1  ",
    "<think>a</think> b<|im_end|>\nc</s> d",
    "",
]


def through_gguf(folder, architecture="llama", **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write(folder / "vocabulary.gguf", architecture, metadata, {})
    return open_checkpoint(str(path), default_config={}).read_tokenizer()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")],
)
def test_byte_level_bpe(model, pre, tmp_path):
    original = open_checkpoint(model).read_tokenizer()
    ids = range(original.vocab_size)
    merges = json.loads(original.to_json())["model"]["merges"]
    ours = through_gguf(
        tmp_path,
        model="gpt2",
        pre=pre,
        tokens=[*map(original.backend.id_to_token, ids), "[PAD]"],
        token_type=[3 if i in original.special_ids else 1 for i in ids] + [5],
        merges=list(map(" ".join, merges)),
    )
    for text in TEXTS:
        assert ours.encode_with_offsets(text) == original.encode_with_offsets(text)
    assert (ours.vocab_size, ours.special_ids) == (original.vocab_size, original.special_ids)
    assert ours.decode(ids) == original.decode(ids)


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", "I|'|LL| 12345|.|\n| camelCase| e|\u0301"),
        ("smollm", "I|'|LL| |1|2|3|4|5|.|\n| camelCase| e|\u0301"),
        ("llama-bpe", "I|'LL| |123|45|.\n| camelCase| e|\u0301"),
        ("qwen2", "I|'LL| |1|2|3|4|5|.\n| camelCase| e|\u0301"),
        ("qwen35", "I|'LL| |1|2|3|4|5|.\n| camelCase| e\u0301"),
        ("tekken", "I|'LL| |1|2|3|4|5|.\n| camel|Case| e\u0301"),
        ("tekken-num3", "I|'LL| |12|345|.\n| camel|Case| e\u0301"),
        ("gpt-4o", "I'LL| |123|45|.\n| camel|Case| e\u0301"),
    ],
)
def test_how_each_pattern_splits(pre, pieces):
    text = pieces.replace("|", "")
    spans = SPLITTINGS[pre].pre_tokenizer().pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in spans) == pieces


def test_every_named_pre_tokenizer_keeps_the_text(tmp_path):
    keys = {k.rpartition(".")[2]: v for k, v in byte_vocabulary().items() if "ggml" in k}
    text = "".join(TEXTS).replace("e\u0301", "é")
    for pre in SPLITTINGS:
        ours = through_gguf(tmp_path, **keys | {"pre": pre, "add_bos_token": False})
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({}, [261, 259]),
        ({"pre": "llama-bpe"}, [2, 261, 259]),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, [261, 259, 1]),
    ],
)
def test_bos_and_user_defined_tokens(tmp_path, keys, ids):
    known = {k.rpartition(".")[2]: v for k, v in byte_vocabulary().items() if "ggml" in k}
    ours = through_gguf(tmp_path, **known | keys)
    assert ours.encode("<think>he") == ids
    assert ours.decode(ids, skip_special_tokens=True) == "<think>he"


def train(**options):
    """A SentencePiece model, and its vocabulary as the converter writes it."""
    import sentencepiece

    lines, model = [this for text in TEXTS[:3] for this in text.splitlines()], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 3),
        model_writer=model,
        vocab_size=420,
        hard_vocab_limit=False,
        byte_fallback=True,
        model_type="bpe",
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = [theirs.id_to_piece(i) for i in range(len(theirs))]
    defined = options.get("user_defined_symbols", ())
    kinds = [4 if p in defined else 6 if theirs.is_byte(i) else 1 for i, p in enumerate(pieces)]
    return theirs, {
        "model": "llama",
        "tokens": [p.replace("▁", " ") if p in defined else p for p in pieces],
        "scores": [-1e3 if p in defined else theirs.get_score(i) for i, p in enumerate(pieces)],
        "token_type": [2, 3, 3, *kinds[3:]],
    }


@pytest.mark.filterwarnings("ignore:builtin type:DeprecationWarning")
@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_merges_are_rebuilt(tmp_path, has_scores):
    theirs, keys = train()
    if not has_scores:
        keys["scores"] = [-1000.0] * len(theirs)
    ours = through_gguf(tmp_path, **keys)
    for text in (*TEXTS[:3], "the singer's return, Hello times"):
        assert ours.encode(text) == [1, *theirs.encode(text)]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    assert ours.encode("a</s>\nb") == [1, *theirs.encode("a"), 2, *theirs.encode("\nb")]
    phi3 = {"phi3.block_count": 1} | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write(tmp_path / "phi3.gguf", "phi3", phi3, {})
    ours = open_checkpoint(str(path), default_config={}).read_tokenizer()
    assert ours.encode("a</s>\nb") == [1, *theirs.encode("a"), 2, *theirs.encode("b")]


@pytest.mark.filterwarnings("ignore:builtin type:DeprecationWarning")
def test_gemmas_kind_of_sentencepiece(tmp_path):
    symbols = ["\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "<think>"]
    theirs, keys = train(add_dummy_prefix=False, user_defined_symbols=symbols)
    ours = through_gguf(tmp_path, "gemma3", **keys, add_space_prefix=False)
    for text in (*TEXTS[:3], " a<think>    b   c"):
        assert ours.encode(text) == [1, *theirs.encode(text)]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


@pytest.mark.slow
def test_unigram(tmp_path):
    path = hf_hub_download("google/flan-t5-small", "tokenizer.json")
    theirs = tokenizers.Tokenizer.from_file(path)
    spec = json.loads(theirs.to_str())
    (table,) = (s["precompiled_charsmap"] for s in spec["normalizer"]["normalizers"][:1])
    pieces, scores = zip(*spec["model"]["vocab"], strict=True)
    ours = through_gguf(
        tmp_path,
        "t5",
        model="t5",
        tokens=list(pieces),
        scores=list(scores),
        token_type=[3, 3, 2] + [1] * 31997 + [3] * 100,
        precompiled_charsmap=base64.b64decode(table),
    )
    for text in (*TEXTS[:2], "Ｆull  width ﬁ<extra_id_0> a"):
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.decode(ours.encode(text)) == theirs.decode(ours.encode(text), False)
