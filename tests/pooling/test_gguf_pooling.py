"""Embedders and rerankers as llama.cpp's converter writes them, against their own libraries."""

import base64
import functools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer
from support import llama_cpp_converter
from support import pooling_models as models
from support.random_models import edit_config

from truetoken import LLM, LoadError
from truetoken.checkpoints.gguf import checkpoint
from truetoken.checkpoints.gguf.header import read_header
from truetoken.text.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

CASED, ROBERTA = "google-bert/bert-base-cased", "FacebookAI/roberta-base"
XLMR = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"  # for its tokenizer
CHARSMAP = "tokenizer.ggml.precompiled_charsmap"
CLASSIFIER = "AutoModelForSequenceClassification"
HARD_TEXTS = [
    "Zoë's CAFÉ, naïve re\u0301sume\u0301; İstanbul STRASSE Straße",
    "東京タワーと北京，한국어 ｆｕｌｌ ﬁ ½",
    "🙂👩‍👩‍👧 \u200b\x00 ▁x ##ing [unused1] [x]",
    "  two  spaces\n\n\ttabs      end ",
    "a  [MASK] b <mask> c [SEP] </s>",
    "Привет, мир! مرحبا " + "x" * 120,
]
QUERY = "Is it blue?"
TEXTS = ["a", HARD_TEXTS[0], "A b, c. D e; " * 45]
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
_WORDPIECE = {"tokenizer": models.MINILM, "vocab_size": 30528}
_XLMR = {**models.BERT, "model_type": "xlm-roberta", "tokenizer": XLMR, "vocab_size": 250002}
_XLMR |= {"type_vocab_size": 1, "pad_token_id": 1}
_MODERN = {**models.MODERN, "tokenizer": models.MODERNBERT, "vocab_size": 50368}
_DISTILBERT = {"model_type": "distilbert", "dim": 32, "hidden_dim": 44, "n_heads": 2, "n_layers": 2}
# Each with its pooling mode.
EMBEDDERS = {
    "cased": (models.BERT | {"tokenizer": CASED, "vocab_size": 28996}, "cls"),
    "nomic": (models.NOMIC | _WORDPIECE, "mean"),
    "modernbert": (_MODERN, "cls"),
    "gemma": (models.GEMMA, "mean"),
    "qwen3": (models.QWEN3, "lasttoken"),
}
RERANKERS = {
    "xlmr": _XLMR | {"hidden_size": 8},
    "roberta": _XLMR | {"model_type": "roberta", "tokenizer": ROBERTA, "vocab_size": 50265},
    "distilbert": _DISTILBERT | _WORDPIECE,
    "modernbert-head": _MODERN,
    "bert-head": models.BERT | _WORDPIECE,
}


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, np.array(theirs), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By name, each model's file and the model that it was made from."""
    root, theirs = tmp_path_factory.mktemp("converted"), {}
    for name, (config, mode) in EMBEDDERS.items():
        models.build(root / name, {}, **config)
        dense = [(32, 50), (50, 32)] * (name == "gemma")
        theirs[name] = models.add_modules(root / name, mode, dense=dense)
    edit_config(root / "nomic", **models.NOMIC_AS_PUBLISHED)  # the converter reads both spellings
    for name, config in RERANKERS.items():
        theirs[name] = models.build(root / name, ONE_LABEL, CLASSIFIER, **config)
    unbiased = {"decoder_bias": False}  # the converter fails on that bias
    theirs["masked"] = models.build(root / "masked", unbiased, "AutoModelForMaskedLM", **_MODERN)
    name = "Qwen3-Reranker"  # by which the converter knows it
    theirs[name] = models.build(root / name, models.QWEN3, "AutoModelForCausalLM")
    models.add_yes_and_no(root / name)
    files = snapshot_download(models.MINILM, allow_patterns=["*.json", "model.safetensors"])
    theirs["minilm"] = SentenceTransformer(
        str(shutil.copytree(files, root / "minilm")), device="cpu"
    )
    in_bytes = ("gemma", "qwen3", name)
    others = [root / name for name in theirs if name not in in_bytes]
    llama_cpp_converter.convert([root / name for name in in_bytes], others)
    return {name: (root / name / llama_cpp_converter.FILE, model) for name, model in theirs.items()}


@pytest.fixture
def rewrite(monkeypatch):
    """Changes what is read of a file: its keys, of which None removes one, and its tensors."""

    def change(keys, tensors=lambda stored: stored):
        def read(path):
            header = read_header(path)
            metadata = {k: v for k, v in (header.metadata | keys).items() if v is not None}
            return replace(header, metadata=metadata, tensors=tensors(header.tensors))

        monkeypatch.setattr(checkpoint, "read_header", read)

    return change


@functools.cache
def tokenizer_of(folder):
    return Tokenizer.from_folder(folder, {}).backend


def assert_the_ids_of_its_folder(path):
    ours = checkpoint.GgufCheckpoint("file", [path]).read_tokenizer().backend
    theirs = tokenizer_of(path.parent)
    for text in HARD_TEXTS:
        assert ours.encode(text).ids == theirs.encode(text).ids, text
    one, other = (backend.encode(*HARD_TEXTS[:2]) for backend in (ours, theirs))
    assert (one.ids, one.type_ids) == (other.ids, other.type_ids)


@pytest.mark.parametrize("name", ["minilm", *EMBEDDERS])
def test_embedders(converted, name):
    path, theirs = converted[name]
    theirs.max_seq_length = 700
    with LLM(path, threads=1) as llm:
        assert len(llm.tokenize(TEXTS[2])) > 256
        assert_close(llm.embed(TEXTS), theirs.encode(TEXTS))


@pytest.mark.parametrize("name", ["minilm", "cased", "nomic", "modernbert", "xlmr", "roberta"])
def test_tokenizers(converted, name):
    assert_the_ids_of_its_folder(converted[name][0])


def assert_its_logits(path, model, documents):
    encode = tokenizer_of(path.parent).encode
    with LLM(path, threads=1) as llm:
        for item in llm.rerank(QUERY, documents, use_activation=False):
            ids = encode(QUERY, item.document).ids
            assert_close(item.score, model(torch.tensor([ids])).logits.item())


@pytest.mark.parametrize("name", ["xlmr", "roberta", "distilbert", "modernbert-head"])
def test_cross_encoders(converted, name):
    assert_its_logits(*converted[name], TEXTS)


def test_a_masked_model_embeds_as_a_bare_encoder(converted):
    path, model = converted["masked"]
    with LLM(path, threads=1) as llm:
        states = model.model(torch.tensor([llm.tokenize(TEXTS[2])])).last_hidden_state
        assert_close(llm.embed(TEXTS[2]), states[0].mean(0).numpy())


def test_qwen3_reranker_reads_the_files_prompt_and_gives_the_share_of_yes(converted):
    path, model = converted["Qwen3-Reranker"]
    prompt = read_header(path).metadata["tokenizer.chat_template.rerank"].decode()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path.parent)
    answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
    with LLM(path, threads=1) as llm:
        for item in llm.rerank(QUERY, [*TEXTS[:2], "{query} {{ 1 }}"]):
            ids = tokenizer.encode(prompt.format(query=QUERY, document=item.document))
            assert_close(
                item.score, model(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[0].item()
            )


@pytest.mark.parametrize("name", ["minilm", "cased"])
def test_a_wordpiece_file_from_an_old_converter(converted, rewrite, name):
    path, prefix = converted[name][0], "tokenizer.ggml."
    stored = read_header(path).metadata
    kept = [prefix + key for key in ("model", "tokens", "token_type")]
    tokens = [t[3:] if t.startswith("▁[unused".encode()) else t for t in stored[kept[1]]]
    gone = dict.fromkeys(key for key in stored if key.startswith(prefix) and key not in kept)
    rewrite(gone | {kept[1]: tokens, prefix + "bos_token_id": 0})
    assert_the_ids_of_its_folder(path)


def test_an_old_reranker_with_no_labels_and_no_axis_of_one(converted, rewrite):
    def squeezed(stored):
        return {
            n: replace(t, shape=t.shape[t.shape[0] == 1 < len(t.shape) :])
            for n, t in stored.items()
        }

    path, model = converted["xlmr"]
    table = base64.b64encode(read_header(path).metadata[CHARSMAP].tobytes())
    keys = {f"tokenizer.ggml.add_{end}_token": None for end in ("bos", "eos", "sep")}
    keys |= {"bert.classifier.output_labels": None, CHARSMAP: [bytes([c]) for c in table]}
    rewrite(keys | {"tokenizer.ggml.unknown_token_id": None}, squeezed)
    assert_its_logits(path, model, HARD_TEXTS)


def test_embedding_gemma_as_ollama_stores_it_and_without_its_dense_modules(
    converted, rewrite, caplog
):
    path, theirs = converted["gemma"]
    stored, old = read_header(path).metadata, "gemma-embedding."
    own = {key: value for key, value in stored.items() if key.startswith(old)}
    keys = {k.replace(old, "gemma3."): v for k, v in own.items() if "_feat_" not in k}
    names = {"dense_2.weight": "dense.0.weight", "dense_3.weight": "dense.1.weight"}
    rewrite(
        keys | dict.fromkeys(own) | {"general.architecture": b"gemma3"},
        lambda tensors: {names.get(name, name): tensor for name, tensor in tensors.items()},
    )
    with LLM(path, threads=1) as llm:
        assert_close(llm.embed(TEXTS), theirs.encode(TEXTS))
    assert "no Dense modules" not in caplog.text
    rewrite(
        dict.fromkeys(key for key in own if "_feat_" in key),
        lambda tensors: {name: tensor for name, tensor in tensors.items() if name not in names},
    )
    LLM(path, threads=1).close()
    assert "no Dense modules" in caplog.text


def test_the_first_files_of_qwen3_embedding_get_their_last_token(converted, rewrite):
    rewrite({"general.name": b"Qwen3 Embedding 0.6b", "tokenizer.ggml.add_eos_token": False})
    with LLM(converted["qwen3"][0], threads=1) as llm:
        assert llm.detokenize(llm.tokenize("a")) == "a<|endoftext|>"


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("bert-head", {}, "converter drops BERT's pooler"),
        ("nomic", {"general.architecture": b"nomic-bert-moe"}, "architecture 'nomic-bert-moe'"),
        ("cased", {"general.architecture": b"jina-bert-v2"}, "architecture 'jina-bert-v2'"),
        ("cased", {"bert.attention.causal": True}, "bert.attention.causal = True"),
        ("cased", {"bert.pooling_type": 4}, "has no head"),
        ("cased", {"bert.pooling_type": 9}, "bert.pooling_type = 9"),
        ("qwen3", {"qwen3.attention.causal": False}, "qwen3.attention.causal = False"),
        ("xlmr", {"bert.classifier.output_labels": [b"a", b"b"]}, "a list of 1 names"),
    ],
)
def test_what_cannot_be_run_rightly_is_refused(converted, rewrite, name, keys, words):
    rewrite(keys)
    with pytest.raises(LoadError, match=words):
        LLM(converted[name][0], threads=1)
