"""Masked models by every way in, against a direct computation in transformers."""

import json

import pytest
from support.commands import run_here
from support.serving import start_server
from support.tiny_encoders import PIECES, tiny_encoder, transformers_encoder, write_json

from truetoken import LLM, InvalidRequestError, TruetokenWarning

pytestmark = pytest.mark.slow

MASK, MASK_ID = "[UNK]", PIECES.index("[UNK]")
TEXT = "the cat, a dog"  # each letter is a token


class MaskedModel:
    def __init__(self, folder, family):
        self.folder = folder
        self.reference, self.tokenizer = transformers_encoder(
            folder, family, "AutoModelForMaskedLM"
        )
        write_json(folder / "tokenizer_config.json", {"mask_token": MASK})

    def rows(self, ids):
        import torch

        return self.reference(torch.tensor([ids])).logits[0].log_softmax(-1)

    def token_logprobs(self, text, within_word=False):
        encoding = self.tokenizer.encode(text)
        ids, words, found = encoding.ids, encoding.word_ids, []
        for at in range(1, len(ids) - 1):
            hidden = [i for i in range(at, len(ids)) if words[i] == words[at]]
            hidden = hidden if within_word else [at]
            masked = [MASK_ID if i in hidden else token for i, token in enumerate(ids)]
            found.append(self.rows(masked)[at, ids[at]].item())
        return found


@pytest.fixture(scope="module", params=["bert", "roberta", "distilbert"])
def model(request, tmp_path_factory):
    return MaskedModel(tmp_path_factory.mktemp("masked"), request.param)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model.folder, threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize("within_word", [False, True])
def test_the_pseudo_log_likelihood_is_true_and_the_same_in_any_batch(model, llm, within_word):
    score = llm.score_masked(TEXT, within_word=within_word)
    expected = model.token_logprobs(TEXT, within_word)
    assert [token.logprob for token in score.tokens] == pytest.approx(expected, abs=1e-4)
    assert score.logprob == pytest.approx(sum(expected), abs=1e-3)
    others = [TEXT[:length] + "x" for length in range(12)]
    assert llm.score_masked([*others, TEXT], within_word=within_word)[-1] == score
    words = llm.score_words(TEXT, within_word=within_word)
    assert ([word.text for word in words], words.tokens) == (TEXT.split(), score.tokens)
    after = llm.score("the cat,", [" a dog"], within_word=within_word)[0]
    assert after.tokens == score.tokens[-4:]


def test_each_mask_is_filled(model, llm):
    text = f"a {MASK} b {MASK}"
    rows = model.rows(model.tokenizer.encode(text).ids)[[2, 4]]
    listed = llm.fill_mask(text, candidates=["q", "c"])
    for row, best, own in zip(rows, llm.fill_mask(text), listed, strict=True):
        assert [token.id for token in best] == row.topk(5).indices.tolist()
        expected = [row[PIECES.index(word)].item() for word in "qc"]
        assert [token.logprob for token in own] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("model", ["bert"], indirect=True)
def test_the_command_and_the_routes_give_the_library_s_numbers(model, llm, tmp_path):
    score, source, output = llm.score_masked(TEXT, within_word=True), tmp_path / "a", tmp_path / "b"
    source.write_text(TEXT)
    files = (source, "-o", output, "--input-format", "text")
    run_here("score", *files, "-m", model.folder, "--within-word")
    assert json.loads(output.read_text())["logprob"] == score.logprob
    with start_server(str(model.folder)) as server:
        body = {"context": "", "continuations": [TEXT], "within_word": True}
        reply = server.reply("/v1/loglikelihood", **body)
        assert (reply["data"][0]["logprob"], reply["pseudo_loglikelihood"]) == (score.logprob, True)
        [found] = server.reply("/v1/fill-mask", text=f"a {MASK}", top_k=2)["data"]
        [expected] = llm.fill_mask(f"a {MASK}", top_k=2)
        assert [(x["id"], x["logprob"]) for x in found] == [(x.id, x.logprob) for x in expected]
        many = server.post("/v1/loglikelihood", context="", continuations=["a " * 150] * 100)
        assert (many.status_code, "15000 sequences" in many.text) == (400, True)


@pytest.mark.parametrize("model", ["bert"], indirect=True)
def test_a_mistake_is_named(llm):
    for call, words in [
        (lambda: llm.fill_mask("a"), r"must hold this model's mask, \[UNK\]"),
        (lambda: llm.fill_mask(MASK, candidates=["cat"]), "one token; 'cat' has 3"),
        (lambda: llm.score_masked("a " * 300), "has 302 tokens"),
        (lambda: llm.score_masked(["a", ""]), "item 1: .* empty"),
        (lambda: llm.score_words("a", start_token="a"), "needs a decoder-only model"),
    ]:
        with pytest.raises(InvalidRequestError, match=words):
            call()
    with (
        LLM(tiny_encoder(), threads=1) as embedder,
        pytest.raises(InvalidRequestError, match="mask"),
    ):
        embedder.score_masked("a")


def test_a_mask_that_no_config_names_is_found_as_in_bert_s_own_files(tmp_path):
    transformers_encoder(tmp_path, "bert", "AutoModelForMaskedLM")
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("[PAD]", "[MASK]"))
    with LLM(tmp_path, threads=1) as llm:
        assert llm.special_tokens["mask_token"] == "[MASK]"
        assert len(llm.fill_mask("a [MASK]", candidates=["b"])) == 1


@pytest.mark.parametrize("model", ["bert"], indirect=True)
def test_text_that_the_vocabulary_lacks_is_named(llm):
    with pytest.warns(TruetokenWarning, match="no token for a part of 'a 😀'"):
        llm.score_masked("a 😀")
    with pytest.raises(InvalidRequestError, match="no token for '😀'"):
        llm.fill_mask(MASK, candidates=["a", "😀"])
