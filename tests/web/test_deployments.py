"""Copied code, API keys, path prefixes and several models of several kinds."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from support.serving import CHAT, COMPLETIONS, start_server
from support.tiny_model import tiny_model

pytestmark = pytest.mark.slow

KEY = "a-key-for-this-test"
AWKWARD = 'It\'s "$HOME" `id` \\n \\ !! true 🦩\nand a second line'


def run_code(code, language, **variables):
    command = ["sh", "-c", code] if language == "curl" else [sys.executable, "-c", code]
    env = os.environ | {"no_proxy": "*", "PYTHONUTF8": "1"} | variables
    return subprocess.run(
        command, env=env, capture_output=True, encoding="utf-8", check=True
    ).stdout


def test_copied_code_gives_the_pages_numbers(ui, server):
    def printed(text, pairs):
        return "".join([f"{text}\n", *(f"{token!r} {logprob}\n" for token, logprob in pairs)])

    ui.run(message=AWKWARD, temperature=1.5, top_k=40)
    options = {"temperature": 1.5, "top_k": 40, "seed": ui.posted[-1]["seed"], "max_tokens": 6}
    ui.fill(temperature=0.1, max_tokens=2)  # they are for the next turn
    messages = [{"role": "user", "content": AWKWARD}]
    [choice] = server.reply(CHAT, messages=messages, logprobs=5, **options)["choices"]
    assert json.loads(run_code(ui.copy_code("curl"), "curl"))["choices"] == [choice]
    entries = choice["logprobs"]["content"]
    shown = b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")
    assert "".join(ui.tokens.all_text_contents()) == shown
    programs = [ui.copy_code("Python")]
    expected = printed(choice["message"]["content"], [(e["token"], e["logprob"]) for e in entries])

    ui.mode("Completion")
    ui.fill(prompt=AWKWARD, echo=True, **options)
    programs.append(ui.copy_code("Python"))
    [choice] = server.reply(COMPLETIONS, prompt=AWKWARD, echo=True, logprobs=5, **options)[
        "choices"
    ]
    logprobs = choice["logprobs"]
    expected += printed(
        choice["text"], zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    )

    ui.mode("Scoring")
    ui.fill(context=AWKWARD, continuations="it's")
    programs.append(ui.copy_code("Python"))
    [score] = server.reply("/v1/loglikelihood", context=AWKWARD, continuations=[" it's"])["data"]
    expected += f"""" it's" {score["logprob"]}\n"""
    assert all("pip install openai" in program for program in programs)
    assert run_code("\n".join(programs), "Python") == expected


def test_it_works_under_a_path_prefix(open_playground, server):
    ui, prefix = open_playground(server.url), f"{server.url}/team/llm/"
    ui.page.wait_for_load_state("networkidle")

    def strip_prefix(route):
        route.continue_(url=route.request.url.replace(prefix, f"{server.url}/"))

    asked = []
    ui.page.route("**", lambda route: (asked.append(route.request.url), strip_prefix(route)))
    ui.page.goto(prefix)
    ui.run(message="Hello", max_tokens=2)
    assert ui.tokens.count() == 2
    assert [url for url in asked if not url.startswith(prefix)] == []
    assert f"'{prefix}v1/chat/completions'" in ui.copy_code("curl")


@pytest.fixture(scope="module")
def guarded_t5():
    """An encoder-decoder model with no chat template, and two more, behind a key."""
    others = [str(tiny_model(name)) for name in ("b", "c")]
    flags = (
        *others,
        "--served-model-name",
        "t5",
        "b",
        "c",
        "--max-logprobs",
        "3",
        "--api-key",
        KEY,
    )
    with start_server("google/flan-t5-small", *flags) as running:
        yield running


def enter_key(ui, key):
    ui.page.get_by_label("API key", exact=True).fill(key)
    ui.page.keyboard.press("Enter")


def test_the_key_is_asked_for_and_stays_out_of_the_code(open_playground, guarded_t5):
    ui = open_playground(guarded_t5.url)
    ui.page.get_by_role("button", name="Cancel").click()
    expect(ui.page.get_by_role("alert")).to_have_text("This server needs an API key.")
    ui.page.get_by_role("button", name="Try again").click()
    enter_key(ui, "wrong")
    expect(ui.page.get_by_role("dialog")).to_contain_text("refused")
    enter_key(ui, KEY)
    ui.run(prompt="translate English to German: Thank you.", temperature=0, max_tokens=2)
    assert ui.tokens.count() == 2
    ui.page.reload()
    assert KEY not in ui.page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    enter_key(ui, KEY)

    ui.mode("Scoring")
    ui.fill(context="Is ice cold?", continuations="yes")
    for language, expected in [("curl", '"is_greedy"'), ("Python", "'yes' -")]:
        code = ui.copy_code(language)
        assert KEY not in code
        assert expected in run_code(code, language, TRUETOKEN_API_KEY=KEY)


def test_an_encoder_decoder_model_gets_pages_that_suit_it(open_playground, guarded_t5):
    ui = open_playground(guarded_t5.url)
    enter_key(ui, KEY)
    expect(ui.panel).to_contain_text("encoder-decoder")
    expect(ui.page.get_by_label("Colour the prompt too")).to_be_hidden()
    ui.fill(temperature=0)
    ui.panel.get_by_role("button", name="Translate").click()
    ui.wait()
    assert ui.panel.locator(".tokens").last.text_content().strip().startswith("Das Haus")
    assert ui.tokens.last.text_content() == "</s>"

    ui.mode("Scoring")
    ui.panel.get_by_role("button", name="Sentiment").click()
    ui.wait()
    assert "positive" in ui.panel.locator("tbody tr").first.text_content()

    ui.mode("Chat")
    expect(ui.panel.get_by_role("heading")).to_have_text("This model has no chat template")
    expect(ui.panel.get_by_role("textbox")).to_have_count(0)


def test_two_models_are_chosen_and_compared_on_one_text(open_playground, guarded_t5):
    ui, headers = open_playground(guarded_t5.url), {"x-api-key": KEY}
    enter_key(ui, KEY)
    ui.page.get_by_label("Model", exact=True).select_option("b")
    ui.page.get_by_label("Compare with").select_option("c")
    ui.run(prompt="One text", max_tokens=0)
    columns = ui.panel.locator(".columns > *")
    assert columns.locator("h2").all_text_contents() == ["b", "c"]
    left, right = (column.bounding_box() for column in columns.all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]
    for name, column in zip("bc", columns.all(), strict=True):
        body = {"model": name, "prompt": "One text", "echo": True, "max_tokens": 0, "logprobs": 0}
        [choice] = guarded_t5.http.post(COMPLETIONS, json=body, headers=headers).json()["choices"]
        total = sum(choice["logprobs"]["token_logprobs"][1:])
        assert "".join(column.locator(".token").all_text_contents()) == "One text"
        assert column.locator(".summary td").nth(1).text_content() == f"−{-total:.3f}"
    assert ui.copy_code("curl").count("curl ") == 2

    ui.mode("Scoring")
    ui.run(context="A", continuations="x\ny")
    assert sorted(body["model"] for body in ui.posted[-2:]) == ["b", "c"]
    assert columns.locator("tbody tr").count() == 4

    ui.mode("Chat")
    ui.run(message="Hi", max_tokens=1)
    assert (ui.posted[-1]["model"], ui.facts()[-1]) == ("b", "b")


def test_the_page_follows_a_server_that_comes_back_with_other_models(ui, server, guarded_t5):
    def from_the_other_server(route):
        url = route.request.url.replace(server.url, guarded_t5.url)
        reply = guarded_t5.http.request(
            route.request.method, url, content=route.request.post_data, headers={"x-api-key": KEY}
        )
        route.fulfill(status=reply.status_code, body=reply.content)

    ui.mode("Completion")
    ui.page.route("**/v1/**", from_the_other_server)
    ui.run(prompt="translate English to German: Thank you.", max_tokens=2)
    expect(ui.error).to_be_empty()
    assert (ui.posted[-1]["model"], ui.posted[-1]["logprobs"], ui.tokens.count()) == ("t5", 3, 2)
    expect(ui.page.get_by_label("Model", exact=True)).to_have_value("t5")
