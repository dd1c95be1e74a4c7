import json

import pytest
from support.serving import CHAT, COMPLETIONS, MODEL, start_server

pytestmark = pytest.mark.slow

CONTEXT, ROOM = 128, 96
DEFAULTS = {"mean_gen_len": CONTEXT - ROOM, "max_gen_len": 3, "min_tokens": 3, "stop": ["b"]}
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [
    {"role": role, "content": f"This is message {number}."}
    for number, role in enumerate(["user", "assistant"] * 8 + ["user"])
]


@pytest.fixture(scope="module")
def small():
    flags = ("--max-model-len", str(CONTEXT), "--override-generation-config", json.dumps(DEFAULTS))
    with start_server(MODEL, *flags) as running:
        yield running


def test_old_turns_go_and_the_system_message_stays(small):
    def ids(dropped):
        return small.reply("/tokenize", messages=[SYSTEM, *TURNS[dropped:]])["tokens"]

    body = {"messages": [SYSTEM, *TURNS], "return_token_ids": True}
    reply = small.reply(CHAT, **body)
    dropped = reply["dropped_messages"]
    assert dropped % 2 == 0
    assert reply["prompt_token_ids"] == ids(dropped)
    assert ROOM / 4 < len(ids(dropped)) <= ROOM
    assert f"{dropped} oldest messages" in reply["warnings"][0]
    assert reply["usage"]["completion_tokens"] == 3
    assert small.chunks(CHAT, **body)[0]["dropped_messages"] == dropped
    assert small.reply(CHAT, **body, mean_gen_len=100)["dropped_messages"] == len(TURNS) - 1
    assert small.reply(CHAT, messages=TURNS[:3])["dropped_messages"] == 0


def test_a_prompt_still_too_long_keeps_its_last_tokens(small):
    long = [{"role": "user", "content": "word " * 200}]
    reply = small.reply(CHAT, messages=[*TURNS[:2], *long], return_token_ids=True)
    assert reply["dropped_messages"] == 2
    assert reply["prompt_token_ids"] == small.reply("/tokenize", messages=long)["tokens"][-ROOM:]
    ids = list(range(100, 400))
    reply = small.reply(COMPLETIONS, prompt=ids, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == ids[-ROOM:]


def test_it_must_leave_room_for_a_prompt(small):
    response = small.post(COMPLETIONS, prompt="a", mean_gen_len=CONTEXT)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "mean_gen_len")


def test_defaults_spoil_neither_scores_nor_a_grammar(small):
    scored = small.reply(COMPLETIONS, prompt=[100] * 120, echo=True, logprobs=0, max_tokens=0)
    assert scored["usage"]["prompt_tokens"] == 120
    choice = small.reply(COMPLETIONS, prompt="a", guided_choice=["b"])["choices"][0]
    assert (choice["text"], choice["finish_cause"]) == ("b", "EOS_TOKEN")
