"""Megatron-LM's routes, and the right behaviour wherever its own server has a bug."""

import pytest
from compat.caikit_callers import ANSWER, COUNTING, QUESTION
from support.serving import CHAT, COMPLETIONS

pytestmark = pytest.mark.slow

ROUTE, CHAT_ROUTE = "/completions", "/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
ARRAYS = ("tokens", "token_logprobs", "text_offset")


def complete(server, prompt=COUNTING, **fields):
    fields = {"temperature": 0, "max_tokens": 4, **fields}
    return server.reply(ROUTE, prompt=prompt, **fields)["choices"][0]


def put(server, **body):
    response = server.http.put("/api", json={"top_k": 1, **body})
    assert response.status_code == 200, response.text
    return response.json()


def ids_of(server, text):
    return server.reply("/tokenize", prompt=text)["tokens"]


def assert_refused(response, name):
    assert response.status_code == 400, response.text
    body = response.json()
    assert body["error"]["param"] == name
    assert name in body["message"] == body["error"]["message"]


def test_logprobs_are_always_sent_and_line_up_with_the_tokens(server):
    choice = complete(server)
    logprobs = choice["logprobs"]
    assert logprobs["tokens"] == [" five", ",", " six", ","]
    assert logprobs["text_offset"] == [0, 5, 6, 10]
    assert len(logprobs["token_logprobs"]) == 4 and max(logprobs["token_logprobs"]) < 0
    assert logprobs["top_logprobs"] is None
    assert choice["generation_log_probs"] == logprobs["token_logprobs"]
    assert choice["generation_token_ids"] == ids_of(server, choice["text"])


def test_echo_puts_the_prompt_in_front_and_only_its_first_token_lacks_a_logprob(server):
    plain, echoed = complete(server), complete(server, echo=True)
    values = echoed["logprobs"]["token_logprobs"]
    assert values[0] is None and None not in values[1:]
    assert values[8:] == plain["logprobs"]["token_logprobs"] == echoed["generation_log_probs"]
    assert "".join(echoed["logprobs"]["tokens"]) == echoed["text"] == COUNTING + plain["text"]


def test_token_prompts_are_used_whole_and_unchanged(server):
    letters = [i for letter in "hello" for i in ids_of(server, letter)]
    assert letters != ids_of(server, "hello")
    for prompt in (letters, [letters]):
        choice = complete(server, prompt, max_tokens=0, echo=True)
        assert choice["prompt_token_ids"] == letters
        assert choice["logprobs"]["tokens"] == list("hello")


@pytest.mark.parametrize("echo", [False, True])
def test_a_stop_ends_generation_cuts_inside_a_token_and_keeps_the_arrays_aligned(server, echo):
    reply = server.reply(
        ROUTE, prompt=COUNTING, temperature=0, max_tokens=50, stop=["ix"], echo=echo
    )
    choice, longer = reply["choices"][0], complete(server, echo=echo)
    assert choice["text"] == COUNTING * echo + " five, s"
    assert reply["usage"]["completion_tokens"] == 3
    for key in ARRAYS:
        assert choice["logprobs"][key] == longer["logprobs"][key][:-1]


def test_stops_are_not_looked_for_in_the_prompt(server):
    prompt = "<|endoftext|><|im_end|>" + COUNTING
    choice = complete(server, prompt, echo=True, stop="two", max_tokens=2)
    assert choice["text"].startswith(prompt)
    assert choice["finish_reason"] == "length"


def test_every_seed_is_honoured_exactly(server):
    def sample(seed):
        return complete(server, "Once", temperature=2, seed=seed, max_tokens=5)["text"]

    seeds = (0, 2**53, 2**53 + 1)  # the last two are one float
    samples = [sample(seed) for seed in seeds]
    assert samples == [sample(str(seed)) for seed in seeds]
    assert len(set(samples)) == 3


def test_nulls_and_a_missing_limit_take_the_defaults(server):
    nulls = dict.fromkeys(["max_tokens", "top_p", "top_k", "logprobs", "echo", "seed", "stop", "n"])
    assert len(complete(server, **nulls)["logprobs"]["tokens"]) == 16


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"max_tokens": 0}, "echo"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"logprobs": "some"}, "logprobs"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"streaming_interval": 4}, "streaming_interval"),
    ],
)
def test_bad_input_is_a_400_with_the_message_on_top(server, fields, name):
    assert_refused(server.post(ROUTE, **{"prompt": "Hi", **fields}), name)


def test_no_request_names_a_file(server, tmp_path):
    fields = {"debug_fname": str(tmp_path / "debug.pt")}
    assert_refused(server.post(ROUTE, prompt="Hi", **fields), "debug_fname")
    assert_refused(server.post(CHAT_ROUTE, messages=MESSAGES, **fields), "debug_fname")
    assert_refused(server.http.put("/api", json={"prompts": ["Hi"], **fields}), "debug_fname")
    assert not list(tmp_path.iterdir())


def test_the_request_of_lm_evaluation_harness(server):
    prompts = [ids_of(server, COUNTING), ids_of(server, "Hello there")]
    fields = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True, "seed": 1234}
    reply = server.reply(ROUTE, model="any", prompt=prompts, **fields)
    same = server.reply(COMPLETIONS, prompt=prompts, **fields)
    for ids, choice, other in zip(prompts, reply["choices"], same["choices"], strict=True):
        logprobs = choice["logprobs"]
        assert logprobs == other["logprobs"]
        assert {len(array) for array in logprobs.values()} == {len(ids) + 1}
        assert logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())


def test_top_k_combines_with_top_p_and_zero_turns_either_off(server):
    def support(**fields):
        fields |= {"logprobs": 10, "logprobs_mode": "processed_logprobs", "max_tokens": 1}
        row = complete(server, "The", temperature=1, top_k=3, **fields)["logprobs"]["top_logprobs"]
        return sum(logprob > -9999 for logprob in row[0].values())

    assert support() == support(top_p=1.0) == support(top_p=0) == 3
    assert support(top_p=0.5) < 3
    sampled = {"prompt": "Once", "temperature": 1, "seed": 1}
    assert complete(server, **sampled, top_k=0, top_p=0) == complete(server, **sampled)


def test_the_envelope_is_openais_and_usage_sums_the_prompts(server):
    reply = server.reply(ROUTE, prompt=[COUNTING, "Hi"], max_tokens=1, n=2, temperature=0)
    assert reply["id"] and reply["created"]
    assert (reply["object"], reply["model"]) == ("text_completion", server.model)
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 4
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (9, 4)


@pytest.mark.parametrize(
    ("route", "fields"),
    [(ROUTE, {"prompt": "Once"}), (CHAT_ROUTE, {"messages": MESSAGES})],
)
def test_numbers_may_be_strings_and_the_model_is_not_read(server, route, fields):
    numbers = {"max_tokens": 3, "temperature": 2.5, "top_k": 9, "top_p": 0.9, "logprobs": 2}
    numbers |= {"seed": 5}
    plain = server.reply(route, **fields, **numbers, logit_bias={"9": -1.5}, stop_token_ids=[9])
    strings = {name: str(value) for name, value in numbers.items()}
    strings |= {"logit_bias": {"9": "-1.5"}, "stop_token_ids": ["9"]}
    for model in ("EMPTY", 7):
        assert server.reply(route, model=model, **fields, **strings)["choices"] == plain["choices"]


def test_chat_is_openais_whole_and_streamed(server):
    fields = {"messages": MESSAGES, "max_tokens": 4, "temperature": 0}
    choices = server.reply(CHAT_ROUTE, **fields)["choices"]
    assert choices == server.reply(CHAT, **fields)["choices"]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.chunks(CHAT_ROUTE, **fields)]
    assert "".join(delta["content"] for delta in deltas) == choices[0]["message"]["content"]
    assert_refused(server.post(CHAT_ROUTE), "messages")


def test_api_returns_prompt_and_generation_for_each_prompt(server):
    reply = put(server, prompts=[COUNTING, "Hi"], tokens_to_generate="2", logprobs=True, model=1)
    assert reply["text"][0] == COUNTING + " five,"
    assert reply["tokens"][0] == ids_of(server, reply["text"][0])
    assert ["".join(segments) for segments in reply["segments"]] == reply["text"]
    assert [len(row) for row in reply["tokens"]] == [10, 3]
    assert [len(row) for row in reply["logprobs"]] == [9, 2]
    scored = put(server, prompts=reply["text"][:1], tokens_to_generate=0, logprobs=True)
    assert scored["logprobs"] == reply["logprobs"][:1]


def test_api_generates_64_tokens_by_default_and_no_logprobs(server):
    reply = put(server, prompts=[COUNTING])
    assert set(reply) == {"text", "tokens", "segments"}
    assert len(reply["tokens"][0]) == 8 + 64


def test_api_adds_one_bos_when_asked(server):
    bos = server.http.get("/tokenizer_info").json()["bos_token"]
    reply = put(server, prompts=["", "Hi", bos + "Hi"], add_BOS=True, tokens_to_generate=1)
    assert [row[:-1] for row in reply["segments"]] == [[bos], [bos, "Hi"], [bos, "Hi"]]


def test_api_stops_at_line_ends_and_at_a_token(server):
    def generated(prompt, **fields):
        return put(server, prompts=[prompt], **fields)["text"][0].removeprefix(prompt)

    verses = "a\nb\n\na\nb\n\na\nb\n\n" * 2 + "a"
    assert generated(verses, stop_on_eol=True) == "\n"
    assert generated(verses, stop_on_double_eol=True) == "\nb\n\n"
    assert generated(COUNTING, stop_token=ids_of(server, " six")[0]) == " five,"


def test_api_takes_the_field_that_its_refusal_of_a_long_prompt_suggests(short_server):
    body = {"prompts": ["word " * 200 + COUNTING], "tokens_to_generate": 1}
    assert "truncate_prompt_tokens" in short_server.http.put("/api", json=body).json()["message"]
    reply = put(short_server, **body, truncate_prompt_tokens=4)
    assert "".join(reply["segments"][0][:-1]) == " three, four,"


def test_api_serves_an_encoder_decoder_but_cannot_score_its_input(t5_server):
    assert put(t5_server, prompts=[QUESTION])["text"] == [QUESTION + ANSWER]
    for name in ("logprobs", "add_BOS"):
        assert_refused(t5_server.http.put("/api", json={"prompts": ["Hi"], name: True}), name)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompts": None},
        {"prompts": "Hi"},
        {"prompts": []},
        {"prompts": [""]},
        {"prompts": ["Hi"] * 129},
        {"tokens_to_generate": -1},
        {"logprobs": False, "tokens_to_generate": 0},
        {"temperature": 0},
        {"top_k": 1001},
        {"top_p": 1.5},
        {"top_p": 0.5, "top_k": 5},
        {"top_p_decay": 0.5},
        {"top_p_bound": 0.5},
        {"prevent_newline_after_colon": True},
        {"random_seed": -1},
        {"stop_token": 10**9},
        {"length_penalty": 2},
        {"max_len": 5},
        {"sentences": ["Hi"]},
        {"beam_width": 1},
    ],
)
def test_api_refuses_with_400_and_never_200(server, fields):
    assert_refused(server.http.put("/api", json={"prompts": ["Hi"], **fields}), next(iter(fields)))
