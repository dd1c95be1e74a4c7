import itertools
import json
import math

import numpy as np
import pytest

from truetoken.measure.decisions import Answer, Question

SYSTEM_ONE, DECISIONS = "/v1/systemone", "/v1/decisions"
STATE = "I was charged twice, and I am furious. Send my money back today."
REFUND = {"type": "noul", "instructions": "Is money wanted?"}
TEAM = {"type": "choice", "instructions": "Who?", "criteria": {"Billing": "Money", "배송": None}}
ANGER = {"type": "score", "instructions": "How angry?", "criteria": ["Calm", "Cross", "Furious"]}


def answers(server, **questions):
    return server.reply(SYSTEM_ONE, model="jev-latest", state=STATE, questions=questions)["answers"]


def test_confidences_follow_their_formulas():
    answer = Answer([0.1, 0.7, 0.2], 1)
    assert answer.expected_level == pytest.approx(1.1)
    assert answer.choice_confidence == pytest.approx((3 * 0.7 - 1) / 2)
    assert answer.score_confidence == pytest.approx(1 - 0.3 / (2 / 3))
    assert Answer([0.5, 0, 0.5], 0).score_confidence == Answer([0.25] * 4, 0).choice_confidence == 0


@pytest.mark.parametrize(
    "names", [["a", "a b", 'a"', True, "true"], ["same"] * 11, ["a", "long " * 30], ["a", "b\nc"]]
)
def test_names_that_cannot_be_labels_are_numbered_and_shown(names):
    question = Question("choice", "", names, [None] * len(names))
    assert sorted(map(int, question.labels)) == list(range(len(names)))
    assert not any(a.startswith(b) for a, b in itertools.permutations(question.labels, 2))
    assert all(
        f"- {a}: {json.dumps(b)}" in question.text
        for a, b in zip(question.labels, names, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices",
    [
        [{"value": name} for name in ("billing", "billing disputes", "shipping")],
        [
            {"value": "B", "description": "Money"},
            {"value": "A", "description": "Parcels"},
            {"value": "C"},
        ],
        [{"value": value} for value in (True, "true", "x" * 200)],
    ],
    ids=["names", "descriptions", "numbers"],
)
def test_the_order_of_choices_changes_no_probability(server, choices):
    questions = [
        {"type": "choice", "instructions": "Which team?", "choices": order}
        for order in itertools.permutations(choices)
    ]
    first, *others = (
        (x["choice"], {repr(p["value"]): p["probability"] for p in x["probabilities"]})
        for x in server.reply(DECISIONS, input=STATE, questions=questions)["answers"]
    )
    assert others == [first] * 5


@pytest.mark.slow
def test_an_answer_is_the_labels_normalised_likelihood(server):
    text = f"{STATE}\n\nQuestion: Is money wanted?\nAnswer Yes or No."
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "Answer:"}]
    asked = {"messages": messages, "continue_final_message": True, "continuations": [" Yes", " No"]}
    yes, no = (math.exp(x["logprob"]) for x in server.reply("/v1/loglikelihood", **asked)["data"])
    assert answers(server, q=REFUND)["q"] == {
        "type": "noul",
        "noul": pytest.approx(yes / (yes + no)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("about", [None, "Money"])
def test_a_choice_s_score_is_the_mean_of_its_logprob_and_its_gains(server, about):
    def logprobs(state, listed, texts):
        content = f"{state}\n\nQuestion: Who?\n{listed}Answer in a word or two."
        messages = [
            {"role": "user", "content": content},
            {"role": "assistant", "content": "Answer:"},
        ]
        asked = {"messages": messages, "continue_final_message": True, "continuations": texts}
        return np.array([x["logprob"] for x in server.reply("/v1/loglikelihood", **asked)["data"]])

    names = [" billing", " shipping"]
    phrasings = [("", names)]
    if about:
        phrasings += [(f"- billing: {about}\n- shipping\n", names), ("", [f" {about}", names[1]])]
    gains = [logprobs(STATE, *phrasing) - logprobs("N/A", *phrasing) for phrasing in phrasings]
    weights = np.exp(np.mean([logprobs(STATE, "", names), *gains], 0))
    criteria = {"billing": about, "shipping": None}
    found = answers(server, q={"type": "choice", "instructions": "Who?", "criteria": criteria})["q"]
    assert list(found["probabilities"].values()) == pytest.approx(weights / weights.sum())


@pytest.mark.slow
def test_no_question_or_id_affects_another_and_both_routes_agree(server):
    together = answers(server, a=REFUND, b=TEAM, c=ANGER)
    assert answers(server, z=ANGER)["z"] == together["c"]
    assert together["c"]["legend"] == {"0": "Calm", "1": "Cross", "2": "Furious"}
    choices = [{"value": "Billing", "description": "Money"}, {"value": "배송"}]
    levels = [{"label": label} for label in ANGER["criteria"]]
    score, choice, predicate = server.client.decisions.create(
        model=server.model,
        input=STATE,
        questions=[
            {"type": "score", "instructions": "How angry?", "levels": levels, "name": "anger"},
            {"type": "choice", "instructions": "Who?", "choices": choices},
            {
                "type": "predicate",
                "instructions": [{"type": "input_text", "text": "Is money wanted?"}],
            },
        ],
    ).answers
    assert (predicate.probability, predicate.name) == (together["a"]["noul"], None)
    assert {p.value: p.probability for p in choice.probabilities} == together["b"]["probabilities"]
    assert (choice.choice, choice.confidence) == (
        together["b"]["choice"],
        together["b"]["confidence"],
    )
    assert (score.name, score.score) == ("anger", together["c"]["score"])


@pytest.mark.slow
def test_the_state_is_read_once(server):
    state = "A state that nothing else has cached. " * 20
    questions = [{"type": "predicate", "instructions": f"Is it {n}?"} for n in range(4)]
    usage = server.reply(DECISIONS, input=state, questions=questions)["usage"]
    computed = usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"]
    assert usage["input_tokens"] > 4 * 160 and 160 < computed < 2 * 160


@pytest.mark.slow
def test_input_may_be_a_conversation(server):
    def probability(given):
        question = {
            "type": "choice",
            "instructions": "?",
            "choices": [{"value": True}, {"value": "true"}],
        }
        return server.reply(DECISIONS, input=given, questions=[question])["answers"]

    items = [
        {"role": "user", "content": [{"type": "input_json", "data": {"a": 1}}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "ok"},
    ]
    assert probability(items) == probability('user: {"a":1}\n\ncall c of f: {}\n\nresult of c: ok')


@pytest.mark.slow
def test_each_route_has_its_own_errors_and_warnings(server):
    good = {"state": "a", "questions": {"q": REFUND | {"colour": 1}}}
    assert "questions.q.colour" in server.reply(SYSTEM_ONE, **good)["x_warnings"][0]
    for bad in (
        {"state": "a b" * 9000},
        {"state": None},
        {"questions": {"q": TEAM | {"criteria": {}}}},
    ):
        response = server.post(SYSTEM_ONE, **good | bad)
        assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body", *bad])
        assert "truncate" not in response.text
    missing = server.post(SYSTEM_ONE, **good, model="other")
    assert (missing.status_code, missing.json()["detail"]["error_type"]) == (404, "not_found_error")

    good = {"input": "a", "questions": [{"type": "predicate", "instructions": "?", "colour": 1}]}
    assert "questions[0].colour" in server.reply(DECISIONS, **good)["warnings"][0]
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]
    many = {
        "type": "choice",
        "instructions": "?",
        "choices": [{"value": str(n)} for n in range(99)],
    }
    twice = many | {"choices": [{"value": "a"}] * 2}
    for bad in (
        {"input": image},
        {"input": "a b" * 9000},
        {"questions": [many] * 99},
        {"questions": [twice]},
    ):
        response = server.post(DECISIONS, **good | bad)
        assert (response.status_code, response.json()["error"]["param"]) == (400, *bad)


def test_unknown_keys_in_items_and_parts_are_named(server):
    part = {"type": "input_text", "text": "a", "colour": 1}
    items = [{"role": "user", "content": [part], "images": ["x"], "id": "msg_1"}]
    question = {"type": "predicate", "instructions": [part]}
    assert server.reply(DECISIONS, input=items, questions=[question])["warnings"] == [
        f"The field '{name}' was ignored."
        for name in ("input.images", "input.content.colour", "questions.instructions.colour")
    ]
