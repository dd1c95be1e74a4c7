"""Copied code, API keys, path prefixes and other kinds of model."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from serving import CHAT, COMPLETIONS, start_server

KEY = "a-key-for-this-test"
AWKWARD = 'It\'s "$HOME" `id` \\n \\ !! true 🦩\nand a second line'


def run_code(code, language, **variables):
    command = ["sh", "-c", code] if language == "curl" else [sys.executable, "-c", code]
    env = os.environ | {"no_proxy": "*", "PYTHONUTF8": "1"} | variables
    return subprocess.run(
        command, env=env, capture_output=True, encoding="utf-8", check=True
    ).stdout


def test_copied_code_sends_the_same_request(ui, server):
    options = {"temperature": 1.5, "top_k": 40, "seed": 3, "max_tokens": 6}
    ui.run(message=AWKWARD, **options)
    expected = server.reply(
        CHAT, messages=[{"role": "user", "content": AWKWARD}], logprobs=5, **options
    )
    assert json.loads(run_code(ui.copy_code("curl"), "curl"))["choices"] == expected["choices"]
    text = expected["choices"][0]["message"]["content"]
    assert run_code(ui.copy_code("Python"), "Python") == f"{text}\n"

    ui.mode("Completion")
    ui.fill(prompt=AWKWARD, echo=True)
    text = server.reply(COMPLETIONS, prompt=AWKWARD, echo=True, **options)["choices"][0]["text"]
    assert run_code(ui.copy_code("Python"), "Python") == f"{text}\n"

    ui.mode("Scoring")
    ui.fill(context=AWKWARD, continuations="it's")
    [score] = server.reply("/v1/loglikelihood", context=AWKWARD, continuations=[" it's"])["data"]
    assert run_code(ui.copy_code("Python"), "Python") == f"0 {score['logprob']}\n"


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
    """An encoder-decoder model with no chat template, behind a key."""
    flags = ("--max-logprobs", "3", "--api-key", KEY)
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
    assert ui.page.evaluate("localStorage.length + sessionStorage.length") == 0

    ui.mode("Scoring")
    ui.fill(context="Is ice cold?", continuations="yes")
    for language, expected in [("curl", '"is_greedy"'), ("Python", "0 -")]:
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
