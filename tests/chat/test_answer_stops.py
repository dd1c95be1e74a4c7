"""In a chat, stop strings wait for the answer."""

import random

import pytest
from chat.test_formats import FAMILIES, FINAL, ask
from support.tiny_model import tiny_model

from truetoken import LLM
from truetoken.chat.formats import reasoning_formats
from truetoken.text.answer_stops import AnswerStops
from truetoken.types import Finish

REASONING = {family: text for family, (_, text, _) in FAMILIES.items() if text}
each_family = pytest.mark.parametrize("family", REASONING)


@each_family
@pytest.mark.parametrize("stop", ["Hm", "\n", "<", "i", "H"])
def test_a_stop_applies_to_the_answer_alone(family, stop):
    for reasoning in (REASONING[family], ""):
        text = f"{reasoning}{FINAL.get(family, '')}Yes.{stop}No."
        choice = ask(family, text, {"stop": ["", stop]})
        assert (choice.reasoning, choice.content) == ("Hm." if reasoning else "", "Yes.")
        assert (choice.finish, choice.stop_reason) == (Finish.STOP_SEQUENCE, stop)


@each_family
@pytest.mark.parametrize("keeps", [False, True])
def test_the_end_of_the_reasoning_is_still_a_stop(family, keeps):
    closer = ask(family).prompt.reply_format.reasoning.closer
    options = {"stop": [closer, "Hm"], "include_stop_str_in_output": keeps}
    choice = ask(family, REASONING[family] + "Yes.", options)
    assert choice.text == REASONING[family].partition(closer)[0] + closer * keeps
    assert (choice.content, choice.stop_reason) == ("", closer)


def test_text_that_only_began_like_the_reasoning_is_the_answer():
    choice = ask("hermes", "<thin air", {"stop": ["th"]})
    assert (choice.content, choice.stop_reason) == ("<", "th")
    assert ask("hermes", "<thi", {"stop": ["x"]}).content == "<thi"


def test_a_hidden_token_stops_a_reply_that_has_no_text_yet():
    assert ask("hermes", "[ARGS]Yes.", {"stop": ["[ARGS]"]}).text == ""
    assert ask("hermes", "<think>[ARGS]</think>Yes.", {"stop": ["[ARGS]"]}).content == "Yes."


@pytest.mark.parametrize("form", reasoning_formats(), ids=lambda form: form.names[0])
def test_where_the_tokens_end_changes_nothing(form):
    rng = random.Random(0)
    stock = [form.opener, form.closer, form.answer_opener, "<|start|>", "\n", " ", "a", "b", "<"]

    def read(pieces, stops, is_open):
        matcher, shown = AnswerStops(stops, form.outline(is_open), keep_match=False), ""
        for piece in pieces:
            text, stop = matcher.push(piece, "", may_match=True)
            shown += text
            if stop:
                return shown, stop
        return shown + matcher.flush(), None

    for _ in range(500):
        text, is_open = "".join(rng.choices(stock, k=8)), rng.random() < 0.5
        stops = tuple(rng.sample(["a", "\n", "b<", "\n\n", form.closer], 2))
        shown, stop = read([text], stops, is_open)
        assert read(text, stops, is_open) == (shown, stop)
        assert text.startswith(shown + stop) if stop else shown == text


@pytest.mark.parametrize("speculation", [False, True])
def test_the_library_does_not_stop_inside_the_reasoning(speculation):
    template = "{{ messages[0].content }}{{ '<think>' if opens }}"
    with LLM(tiny_model(), chat_template=template, speculation=speculation, threads=1) as llm:

        def chat(opens, **options):
            options |= {"temperature": 0, "max_tokens": 40, "allowed_token_ids": range(65, 69)}
            return llm.chat("abcd" * 9, chat_template_kwargs={"opens": opens}, **options)

        stops = list("abcd")
        assert chat(False, stop=stops).stop_reason in stops
        stopped = chat(True, stop=stops)
        assert (stopped.stop_reason, stopped.reasoning) == (None, chat(True).reasoning)
        assert len(stopped.reasoning) == 40
