"""The split of context from continuation, against lm-evaluation-harness's own."""

from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lm_eval.api.model import TemplateLM
from support.serving import MODEL
from tokenizers import decoders, models, pre_tokenizers

from truetoken.cards import ModelCard
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.measure.start_token import TextStart
from truetoken.measure.tokenizing import ContinuationTokenizer
from truetoken.service import Service
from truetoken.text.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

T5 = "google/flan-t5-small"
PIECES = ["the", " cat", "Hel", "lo", " ", "  ", "\n", "1", "23", ".", "=", "'s", "é", "猫", "🙂"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)


def build(name, *, is_encoder_decoder):
    checkpoint = open_checkpoint(name, None)
    tokenizer = Tokenizer.from_folder(checkpoint.folder, checkpoint.config)
    return parts_of(tokenizer, is_encoder_decoder=is_encoder_decoder)


def parts_of(tokenizer, *, is_encoder_decoder):
    card = ModelCard(
        name="m",
        vocab_size=tokenizer.vocab_size,
        context_len=512,
        eos_ids=frozenset(),
        is_encoder_decoder=is_encoder_decoder,
        fingerprint="",
    )
    harness = SimpleNamespace(
        backend="seq2seq" if is_encoder_decoder else "causal", tok_encode=tokenizer.encode
    )
    return ContinuationTokenizer(Service(card, tokenizer, None)), tokenizer, harness


@pytest.fixture(scope="module", params=[MODEL, "openai-community/gpt2", T5])
def parts(request):
    return build(request.param, is_encoder_decoder=request.param == T5)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(texts, st.sampled_from([0, 1, 70, 301]), texts, texts)
@example("a", 1, "Hel", "lo there")
@example("=", 301, "=", "==")
def test_the_split_is_the_harness_s(parts, filler, repeats, end, continuation):
    splitter, tokenizer, harness = parts
    context = "So" + filler * repeats + end
    context_ids, ids = TemplateLM._encode_pair(harness, context, continuation)
    if not ids:  # the harness cannot score this; we take the text's own tokens
        moved = context[len(context.rstrip()) :]
        ids = tokenizer.encode(moved + continuation, add_special_tokens=False)
    split = splitter.tokenize(context, [continuation], TextStart(50256))
    assert (list(split.context), list(split.continuations[0])) == (context_ids, ids)


def test_an_empty_context_is_the_first_token_once():
    splitter, tokenizer, _ = build("openai-community/gpt2", is_encoder_decoder=False)
    split = splitter.tokenize("", ["Hi there", "<|endoftext|>Hi there"], TextStart(50256))
    assert split.context == (tokenizer.bos_id,)
    assert split.continuations == (tuple(tokenizer.encode("Hi there")),) * 2


def test_a_dummy_space_is_not_put_into_a_text_that_goes_on():
    splitter, tokenizer, _ = build(T5, is_encoder_decoder=False)
    ids = tokenizer.encode("The sky", add_special_tokens=False)
    for context in ("The sky", ids):
        split = splitter.tokenize(context, [".", " is"], TextStart(50256))
        whole = [tokenizer.decode(split.context + rest) for rest in split.continuations]
        assert whole == ["The sky.", "The sky is"]


def test_a_long_context_is_tokenised_once(monkeypatch):
    splitter, _, _ = build(MODEL, is_encoder_decoder=False)
    sizes, encode = [], splitter._encode
    monkeypatch.setattr(splitter, "_encode", lambda ts: sizes.extend(map(len, ts)) or encode(ts))
    splitter.tokenize(
        "It was a long day. " * 200, [f"label {i}" for i in range(100)], TextStart(50256)
    )
    assert max(sizes) < 250


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(texts, texts)
@example("the Hel", "lo the")
@example("the cata", "'s23")
def test_a_warning_comes_exactly_when_the_tokens_are_not_the_text(parts, end, continuation):
    splitter, tokenizer, harness = parts
    if harness.backend == "seq2seq":
        return
    context = f"So {end}"
    text = (context + continuation)[len(context.rstrip()) :].encode()
    for apart in (False, True):
        split = splitter.tokenize(context, [continuation], TextStart(50256), apart=apart)
        scored = b"".join(map(tokenizer.token_bytes, split.continuations[0]))
        warned = any(warning.code != "no_space" for warning in split.warnings)
        assert warned == (scored != text)
        assert not (apart and warned)
        assert not split.unscored[0] or split.unscored[0].encode() + scored == text


def test_apart_adds_no_dummy_space_inside_a_word():
    vocab = ["<unk>", "▁", "a", "s", "\n", "▁a", "▁as", "▁s"]
    model = models.BPE(dict(map(reversed, enumerate(vocab))), [("▁", "a"), ("▁a", "s"), ("▁", "s")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    splitter, _, _ = parts_of(Tokenizer(backend, {}, {}, {}), is_encoder_decoder=False)
    assert splitter.tokenize("a", ["s", " s"], TextStart(50256), apart=True).continuations == (
        (3,),
        (7,),
    )
