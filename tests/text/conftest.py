"""Real tokenizers by name, and small ones built in the style of families that are not at hand."""

import json
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from truetoken.text.tokenizer import Tokenizer

REAL = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-70m",
    "flan-t5": "google/flan-t5-small",
    "t5": "google-t5/t5-small",
}
FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
WORDS = ["▁Hello", "▁world", "▁the", "▁user", "user", "▁▁", "ing"]
LETTERS = "▁abcdefghijklmnopqrstuvwxyzH<>|/_.,!é"


def sentencepiece(style):
    """Byte-fallback BPE. The styles differ in where a dummy space goes."""
    merges = list(dict.fromkeys((w[:n], w[n]) for w in WORDS for n in range(1, len(w))))
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *LETTERS]
    vocab = {piece: n for n, piece in enumerate(pieces + [a + b for a, b in merges])}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * (style != "gemma"))
    if style == "mistral":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        dummy = [normalizers.Prepend("▁")] * (style != "gemma")
        backend.normalizer = normalizers.Sequence([*dummy, normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    turns = ["<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]
    backend.add_special_tokens(
        [AddedToken(turn, rstrip=style == "phi3", normalized=False) for turn in turns]
    )
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(4)  # checkpoints do ship with these left on
    backend.enable_padding(length=9)
    return backend


def wordpiece():
    pieces = ["<unk>", "<s>", "</s>", "play", "##ing", "the", "game"]
    vocab = {piece: n for n, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocab, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    @cache
    def find(name):
        if name in REAL:
            try:
                path = snapshot_download(REAL[name], allow_patterns=FILES, local_files_only=True)
            except OSError:
                path = snapshot_download(REAL[name], allow_patterns=FILES)
            return Path(path)
        folder = tmp_path_factory.mktemp(name)
        if name == "bart":
            backend = tokenizers.Tokenizer.from_file(str(find("gpt2") / "tokenizer.json"))
            backend.add_special_tokens(["<s>", "</s>", AddedToken("<mask>", lstrip=True)])
            ends = [(token, backend.token_to_id(token)) for token in ("</s>", "<s>")]
            trimming = processors.RobertaProcessing(*ends, trim_offsets=True)
            backend.post_processor = processors.Sequence([trimming])
        else:
            backend = wordpiece() if name == "wordpiece" else sentencepiece(name)
        backend.save(str(folder / "tokenizer.json"))
        config = {"bos_token": {"content": "<s>", "__type": "AddedToken"}, "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        (folder / "config.json").write_text("{}")
        return folder

    return find


@pytest.fixture(scope="session")
def load(tokenizer_folder):
    @cache
    def ours(name):
        folder = tokenizer_folder(name)
        return Tokenizer.from_folder(folder, json.loads((folder / "config.json").read_text()))

    return ours


@pytest.fixture(scope="session")
def load_reference(tokenizer_folder):
    @cache
    def theirs(name):
        backend = tokenizers.Tokenizer.from_file(str(tokenizer_folder(name) / "tokenizer.json"))
        backend.no_truncation()
        backend.no_padding()
        return backend

    return theirs
