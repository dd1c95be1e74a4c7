import random

import pytest

from truetoken.text.transcript import Transcript
from truetoken.types import Delta, Finish, Request, Stopping, TokenScore, add_deltas

EOS = 2  # in SmolLM2 and in the small SentencePiece tokenizers


def start(tokenizer, *, context_len=100, skip=True, starts_text=False, **stopping):
    request = Request(
        call_id="call",
        prompt_ids=(5, 6, 7),
        seed=0,
        stopping=Stopping(**stopping),
        skip_special_tokens=skip,
        starts_text=starts_text,
    )
    return Transcript(request, tokenizer, eos_ids=frozenset({EOS}), context_len=context_len)


def run(tokenizer, output, **options):
    """Every delta of a sequence that samples `output`, and is cancelled if that runs out."""
    ids = tokenizer.encode(output, add_special_tokens=False) if isinstance(output, str) else output
    transcript = start(tokenizer, **options)
    deltas = [transcript.open((), 0)]
    for number, token_id in enumerate(ids):
        if deltas[-1].finish is None:
            deltas.append(transcript.push(token_id, TokenScore(-float(number), 1)))
    return deltas if deltas[-1].finish else [*deltas, transcript.end(Finish.CANCELLED)]


EOS_TOKEN, STOP = Finish.EOS_TOKEN, Finish.STOP_SEQUENCE
KEEP = {"include_in_output": True}


@pytest.mark.parametrize(
    ("options", "text", "offsets", "finish", "reason"),
    [
        ({}, "one two", [0, 3, 7], EOS_TOKEN, None),
        ({"skip": False}, "one two", [0, 3, 7], EOS_TOKEN, None),
        (KEEP, "one two", [0, 3, 7], EOS_TOKEN, None),
        ({**KEEP, "skip": False}, "one two<|im_end|>", [0, 3, 7], EOS_TOKEN, None),
        ({"max_tokens": 3, "token_ids": (EOS,)}, "one two", [0, 3, 7], EOS_TOKEN, None),
        ({"strings": ("two!",)}, "one two", [0, 3, 7], EOS_TOKEN, None),
        ({"ignore_eos": True}, "one two six", [0, 3, 7, 7], Finish.CANCELLED, None),
        ({"ignore_eos": True, "token_ids": (EOS,)}, "one two", [0, 3, 7], STOP, EOS),
        ({"strings": ("ne t",)}, "o", [0, 1], STOP, "ne t"),
        ({"strings": ("ne t",), **KEEP}, "one t", [0, 3], STOP, "ne t"),
        ({"strings": ("one two", "t", " t")}, "one", [0, 3], STOP, " t"),
        ({"strings": ("wo",), "max_tokens": 2}, "one t", [0, 3], STOP, "wo"),
        ({"strings": ("two!",), "max_tokens": 2}, "one two", [0, 3], Finish.MAX_TOKENS, None),
        ({"strings": ("o",), "min_tokens": 1}, "one tw", [0, 3], STOP, "o"),
        ({"strings": ("e t",), "min_tokens": 1}, "on", [0, 2], STOP, "e t"),
        ({"min_tokens": 2}, "one two", [0, 3, 7], EOS_TOKEN, None),
        ({"min_tokens": 3, "max_tokens": 4}, "one two six", [0, 3, 7, 7], Finish.MAX_TOKENS, None),
        ({"context_len": 4}, "one", [0], Finish.TOKEN_LIMIT, None),
        ({"context_len": 4, "max_tokens": 1}, "one", [0], Finish.MAX_TOKENS, None),
        ({"context_len": 4, "max_tokens": 2}, "one", [0], Finish.TOKEN_LIMIT, None),
        ({"context_len": 3, "max_tokens": 0}, "", [], Finish.MAX_TOKENS, None),
        ({"context_len": 3, "max_tokens": 5}, "", [], Finish.TOKEN_LIMIT, None),
    ],
)
def test_finishing(options, text, offsets, finish, reason, load):
    whole = add_deltas(run(load("smollm2"), "one two<|im_end|> six", **options))
    assert (whole.text, [token.offset for token in whole.tokens]) == (text, offsets)
    assert (whole.finish, whole.stop_reason) == (finish, reason)


@pytest.mark.parametrize(("keep", "text"), [(False, "one"), (True, "one two")])
def test_a_stop_id_is_counted_and_its_text_is_optional(keep, text, load):
    ids = load("smollm2").encode("one two six")
    whole = add_deltas(run(load("smollm2"), ids, token_ids=(ids[1],), include_in_output=keep))
    assert (whole.text, whole.finish, whole.stop_reason) == (text, STOP, ids[1])
    assert [(t.bytes, t.offset) for t in whole.tokens] == [(b"one", 0), (b" two", 3)]


@pytest.mark.parametrize(
    ("stop", "skip", "keep", "text", "num_tokens"),
    [
        ("<|im_start|>", True, False, "one", 2),
        ("<|im_start|>", True, True, "one", 2),
        ("<|im_start|>", False, False, "one", 2),
        ("<|im_start|>", False, True, "one<|im_start|>", 2),
        ("ne<|im_start|> t", True, False, "o", 3),
        ("ne<|im_start|> t", True, True, "one t", 3),
        ("start|> two s", True, False, "one", 4),
        ("e t", True, False, "on", 3),  # across the hidden token
    ],
)
def test_a_special_tokens_text_matches_even_when_hidden(stop, skip, keep, text, num_tokens, load):
    options = {"strings": (stop,), "skip": skip, "include_in_output": keep}
    whole = add_deltas(run(load("smollm2"), "one<|im_start|> two six", **options))
    assert (whole.text, whole.stop_reason, len(whole.tokens)) == (text, stop, num_tokens)


def test_an_unfinished_character_ends_as_one_replacement(load):
    tokenizer = load("gemma")
    ids = tokenizer.encode("a🦊", add_special_tokens=False)[:3]
    for ending, options in (([], {}), ([], {"max_tokens": 3}), ([EOS], {})):
        whole = add_deltas(run(tokenizer, ids + ending, **options))
        assert whole.text == "a\ufffd"
        assert [token.offset for token in whole.tokens] == [0, 1, 1, 2][: 3 + len(ending)]


def test_the_first_delta_carries_the_prompts_scores_and_an_end_may_come_first(load):
    scores = (None, TokenScore(-1.0, 2), TokenScore(-2.0, 3))
    assert start(load("gemma")).open(scores, 2) == Delta(prompt_scores=scores, cached_tokens=2)
    assert start(load("gemma")).end(Finish.ERROR, "why") == Delta(finish=Finish.ERROR, error="why")


@pytest.mark.parametrize("name", ["smollm2", "llama2", "gemma", "flan-t5"])
def test_deltas_add_up_to_the_whole_text_cut_at_the_first_stop(name, load):
    tokenizer, rng = load(name), random.Random(3)
    stock = [i for i in tokenizer.encode("Hello the 🦊山 é  world\n") if i != EOS] + [0, 10**6]
    for _ in range(1500):
        ids = rng.choices(stock, k=rng.randint(1, 10))
        skip, starts_text, keep = (rng.random() < 0.5 for _ in range(3))
        text, offsets = tokenizer.decode_with_offsets(
            ids, skip_special_tokens=skip, starts_text=starts_text
        )
        starts = [rng.randint(0, len(text)) for _ in range(rng.randint(0, 3))]
        stops = {text[at : at + rng.randint(1, 7)] + rng.choice(["", "§"]) for at in starts} - {""}
        if skip and 0 in ids:  # these also match in the hidden text, which is tested above
            stops = {stop for stop in stops if stop[-1] not in tokenizer.decode([0])}
        options = {"strings": tuple(stops), "max_tokens": len(ids), "include_in_output": keep}
        deltas = run(tokenizer, ids, skip=skip, starts_text=starts_text, **options)

        matches = [
            (text.index(stop) + len(stop), -len(stop), stop) for stop in stops if stop in text
        ]
        end, _, stop = min(matches, default=(len(text), 0, None))
        want = text[: end if keep or stop is None else end - len(stop)]
        whole = add_deltas(deltas)
        assert (whole.text, whole.stop_reason) == (want, stop)
        assert whole.finish == (STOP if stop else Finish.MAX_TOKENS)
        assert whole.tokens == tuple(
            (ids[n], tokenizer.token_bytes(ids[n]), min(offsets[n], len(want)), TokenScore(-n, 1))
            for n in range(len(deltas) - 1)
        )
