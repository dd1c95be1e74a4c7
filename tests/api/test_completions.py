import math

import pytest
from support.serving import COMPLETIONS

pytestmark = pytest.mark.slow

PROMPT = "The old lighthouse keeper opened the route and"
UNICODE = "naïve 日本語 🦀 and then"
ARRAYS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@pytest.fixture(scope="module")
def reply(server):
    def ask(**body):
        start = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
        return server.reply(COMPLETIONS, **start | body)

    return ask


@pytest.fixture(scope="module")
def complete(reply):
    return lambda **body: reply(**body)["choices"][0]


@pytest.fixture(scope="module")
def plain(complete):
    return complete(logprobs=5)


@pytest.fixture(scope="module")
def eos_id(server):
    return ids_of(server, "<|im_end|>")[0]


def ids_of(server, text):
    return server.reply("/tokenize", prompt=text)["tokens"]


def test_the_sdk_gets_a_whole_reply_and_the_same_streamed(server):
    ask = {"model": server.model, "prompt": "The capital of France is", "temperature": 0}
    whole = server.client.completions.create(**ask, max_tokens=2, logprobs=2)
    choice = whole.choices[0]
    assert choice.text == " Paris."
    assert (choice.finish_reason, choice.finish_cause) == ("length", "MAX_TOKENS")
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" Paris", "."], [0, 6])
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 2)
    assert (whole.object, whole.model) == ("text_completion", server.model)
    chunks = list(server.client.completions.create(**ask, max_tokens=2, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert {chunk.system_fingerprint for chunk in chunks} == {whole.system_fingerprint}


def test_the_default_limit_is_openais(reply):
    assert reply(max_tokens=None, ignore_eos=True)["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize("name", ["max_completion_tokens", "max_gen_len"])
def test_the_tightest_of_the_limits_names_holds(reply, name):
    assert reply(**{name: 2})["usage"]["completion_tokens"] == 2
    assert reply(**{name: 9}, max_tokens=1)["usage"]["completion_tokens"] == 1


def test_all_four_prompt_forms_agree(server, reply):
    def answers(prompt):
        choices = reply(prompt=prompt, max_tokens=2, echo=True, logprobs=1)["choices"]
        return [(choice["text"], choice["logprobs"]) for choice in choices]

    texts = [PROMPT, UNICODE]
    ids = [ids_of(server, text) for text in texts]
    assert answers(texts) == answers(ids) == answers(texts[0]) + answers(ids[1])


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": [PROMPT, UNICODE], "n": 2, "temperature": 1, "seed": 4, "echo": True},
        {"prompt": UNICODE, "echo": True, "max_tokens": 0, "prompt_logprobs": 1},
        {"prompt": "日本語日本語日", "stop": ["日本§", " the"]},
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(server, options):
    body = {"max_tokens": 6, "temperature": 0, "logprobs": 2, "return_token_ids": True} | options
    whole = server.reply(COMPLETIONS, **body)
    *chunks, last = server.chunks(COMPLETIONS, **body, stream_options={"include_usage": True})
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert all(chunk["usage"] is None for chunk in chunks)
    for choice in whole["choices"]:
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [i for part in parts for i in part["token_ids"]] == choice["token_ids"]
        for key in ARRAYS:
            assert [v for part in parts for v in part["logprobs"][key]] == choice["logprobs"][key]
        for key in ("prompt_logprobs", "prompt_token_ids"):
            assert parts[0].get(key) == choice.get(key)
        reasons = [part["finish_reason"] for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice["finish_reason"]]


def test_usage_can_be_on_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.chunks(
        COMPLETIONS, prompt=PROMPT, max_tokens=3, ignore_eos=True, stream_options=options
    )
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-2:] == [3, 3]


def test_echo_spells_tokens_and_points_into_the_callers_text(complete):
    choice = complete(prompt=UNICODE, echo=True, logprobs=1, max_tokens=2)
    text, logprobs = choice["text"], choice["logprobs"]
    assert text.startswith(UNICODE)
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert any(token.startswith("bytes:\\x") for token in logprobs["tokens"])
    for token, value, row, offset in zip(*(logprobs[key] for key in ARRAYS), strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)
        assert row is None or row[token] == value


def test_a_large_echo_is_rendered_like_a_small_one(reply):
    def choices(n):
        return reply(prompt=PROMPT * 4, echo=True, logprobs=20, max_tokens=0, n=n)["choices"]

    assert choices(24) == [choices(1)[0] | {"index": index} for index in range(24)]


def test_prompt_logprobs_agree_with_echo_and_keep_their_own_count(complete):
    choice = complete(echo=True, logprobs=1, prompt_logprobs=3, max_tokens=0)
    rows, ids = choice["prompt_logprobs"], choice["prompt_token_ids"]
    own = [row[str(i)] for row, i in zip(rows[1:], ids[1:], strict=True)]
    assert rows[0] is None
    assert [entry["logprob"] for entry in own] == choice["logprobs"]["token_logprobs"][1:]
    assert [entry["decoded_token"] for entry in own] == choice["logprobs"]["tokens"][1:]
    for row, entry in zip(rows[1:], own, strict=True):
        assert {other["rank"] for other in row.values()} == {1, 2, 3, entry["rank"]}
    assert {len(row) for row in choice["logprobs"]["top_logprobs"][1:]} <= {1, 2}
    assert complete(logprobs=3, prompt_logprobs=True, max_tokens=0)["prompt_logprobs"] == rows


def test_logprobs_zero_and_true(complete, plain):
    none, one = (complete(logprobs=k, max_tokens=1)["logprobs"] for k in (0, True))
    best = {plain["logprobs"]["tokens"][0]: plain["logprobs"]["token_logprobs"][0]}
    assert none["top_logprobs"] == one["top_logprobs"] == [best]
    assert complete(logprobs=False, max_tokens=1)["logprobs"] is None


def test_listed_ids_are_reported_under_their_ids(complete, plain):
    choice = complete(logprob_token_ids=[7, 900], return_tokens_as_token_ids=True, max_tokens=1)
    row = choice["logprobs"]["top_logprobs"][0]
    assert row.keys() == {f"token_id:{i}" for i in (7, 900, plain["token_ids"][0])}
    forced = complete(logit_bias={"900": 100}, logprobs=0, max_tokens=1)
    assert forced["token_ids"] == [900]
    assert forced["logprobs"]["token_logprobs"] == [row["token_id:900"]]


@pytest.mark.parametrize(
    ("options", "num_kept"),
    [({"top_k": 2}, 2), ({"top_p": 0}, 1), ({"min_p": 1}, 1), ({"typical_p": 1e-9}, 1)],
)
def test_processed_logprobs_show_each_filter(complete, options, num_kept):
    choice = complete(
        **options,
        temperature=1,
        max_tokens=1,
        logprobs=3,
        logprob_token_ids=[7],
        logprobs_mode="processed_logprobs",
    )
    values = list(choice["logprobs"]["top_logprobs"][0].values())
    assert sum(value > -9999.0 for value in values) == num_kept
    assert min(values) == -9999.0
    assert math.fsum(map(math.exp, values)) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "drops"),
    [({"presence_penalty": 2}, [0, 2, 2]), ({"frequency_penalty": 2}, [0, 2, 4])],
)
def test_penalties_lower_the_odds_of_a_repeated_token(complete, options, drops):
    def log_odds(**options):
        choice = complete(
            **options,
            max_tokens=3,
            temperature=1,
            logit_bias={"900": 60},
            logprob_token_ids=[901],
            logprobs_mode="processed_logprobs",
            return_tokens_as_token_ids=True,
        )
        rows = choice["logprobs"]["top_logprobs"]
        return [row["token_id:900"] - row["token_id:901"] for row in rows]

    expected = [odds - drop for odds, drop in zip(log_odds(), drops, strict=True)]
    assert log_odds(**options) == pytest.approx(expected, abs=1e-4)


def test_the_repetition_penalty_can_spare_the_prompt(complete):
    ask = {"prompt": "red green blue red green blue red green", "max_tokens": 1}
    repeated = complete(**ask)["text"]
    assert repeated in ask["prompt"]
    ask["repetition_penalty"] = 50
    assert complete(**ask)["text"] != repeated
    assert complete(**ask, repetition_penalty_scope="output")["text"] == repeated


def test_the_repetition_penalty_can_look_only_so_far_back(complete):
    ask = {"prompt": "one two three four one two three four one two", "max_tokens": 1}
    assert complete(**ask)["text"] == " three"  # the fourth token from the end
    for last_n, is_spared in ((0, True), (3, True), (4, False), (99, False), (-1, False)):
        penalised = complete(**ask, repetition_penalty=50, repeat_last_n=last_n)
        assert (penalised["text"] == " three") == is_spared


def test_seeds_repeat_and_choices_are_ordered_by_prompt(reply):
    def texts(**options):
        return [c["text"] for c in reply(temperature=1.5, max_tokens=4, **options)["choices"]]

    alone = texts(n=3, seed=5)
    assert len(set(alone)) == 3
    assert texts(prompt=["Once", PROMPT], n=3, seed=5)[3:] == alone
    assert texts(n=3, seed=6) != alone
    assert len(set(texts(prompt=[PROMPT] * 4, seed=-1))) > 1


def test_best_of_keeps_the_likeliest_and_counts_every_candidate(reply):
    ask = {"temperature": 1.2, "seed": 1, "max_tokens": 4, "ignore_eos": True}
    every = reply(**ask, n=5, logprobs=0)["choices"]
    every.sort(key=lambda choice: -sum(choice["logprobs"]["token_logprobs"]))
    best = reply(**ask, n=2, best_of=5)
    assert [(c["index"], c["text"], c["logprobs"]) for c in best["choices"]] == [
        (index, every[index]["text"], None) for index in range(2)
    ]
    assert best["usage"]["completion_tokens"] == 20
    assert best["usage"]["prompt_tokens"] == len(every[0]["prompt_token_ids"])


def test_stops_are_named_and_can_be_kept(complete, plain):
    text, stop = plain["text"], plain["text"][3:9]
    cut = complete(stop=stop)
    assert (cut["text"], cut["stop_reason"]) == (text[:3], stop)
    assert (cut["finish_reason"], cut["finish_cause"]) == ("stop", "STOP_SEQUENCE")
    assert complete(stop=[stop], include_stop_str_in_output=True)["text"] == text[:9]
    by_id = complete(stop_token_ids=[plain["token_ids"][1]])
    assert by_id["text"] == plain["logprobs"]["tokens"][0]
    assert (by_id["token_ids"], by_id["stop_reason"]) == (
        plain["token_ids"][:2],
        plain["token_ids"][1],
    )


def test_eos_and_what_delays_it(complete, eos_id):
    ask = {"logit_bias": {str(eos_id): 100}, "max_tokens": 3}
    ended = complete(**ask, logprobs=0)
    assert (ended["text"], ended["finish_cause"]) == ("", "EOS_TOKEN")
    assert ended["logprobs"]["tokens"] == ["<|im_end|>"]
    assert complete(**ask, min_tokens=2)["token_ids"].index(eos_id) == 2
    assert complete(**ask, ignore_eos=True)["text"] == ""
    assert complete(**ask, ignore_eos=True, skip_special_tokens=False)["text"] == "<|im_end|>" * 3


def test_masks(complete):
    assert set(complete(allowed_token_ids=[900, 901])["token_ids"]) <= {900, 901}
    ask = {"prompt": "The capital of France is", "max_tokens": 2}
    assert "Paris" not in complete(**ask, bad_words=["Paris"])["text"]
    phrase = complete(**ask, bad_words=["Paris."])["text"]
    assert phrase.startswith(" Paris") and phrase != " Paris."


def test_max_time_ends_with_length(complete):
    choice = complete(max_time=0.01, max_tokens=4000, ignore_eos=True, echo=True, logprobs=0)
    assert (choice["finish_reason"], choice["finish_cause"]) == ("length", "TIME_LIMIT")
    num_tokens = len(choice["prompt_token_ids"]) + len(choice["token_ids"])
    assert {len(choice["logprobs"][key]) for key in ARRAYS} == {num_tokens}


def test_truncation_keeps_one_end_and_echo_stays_whole(complete, plain):
    ids = plain["prompt_token_ids"]
    choice = complete(truncate_prompt_tokens=3, echo=True, logprobs=0, max_tokens=0)
    assert (choice["prompt_token_ids"], choice["text"]) == (ids[-3:], PROMPT)
    assert PROMPT[choice["logprobs"]["text_offset"][0] :] == " the route and"
    choice = complete(truncate_prompt_tokens=3, truncation_side="right", max_tokens=0)
    assert choice["prompt_token_ids"] == ids[:3]


def test_only_the_same_salt_shares_a_prefix(reply):
    def cached(salt):
        usage = reply(prompt=list(range(2000, 2070)), max_tokens=1, n=2, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached("one") == 0
    assert 64 <= cached("one") <= 70
    assert cached("two") == 0
