"""Copied code, API keys, path prefixes and several models of several kinds."""

import json
import math
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from support.serving import CHAT, COMPLETIONS, start_server
from support.tiny_model import tiny_model

pytestmark = pytest.mark.slow

KEY = "a-key-for-this-test"
LONG_NAME = "an-organisation/A-Model-With-A-Long-Name-Instruct"
AWKWARD = 'It\'s "$HOME" `id` \\n \\ !! true 🦩\nand a second line'


def run_code(code, language, **variables):
    command = ["sh", "-c", code] if language == "curl" else [sys.executable, "-c", code]
    env = os.environ | {"no_proxy": "*", "PYTHONUTF8": "1"} | variables
    return subprocess.run(
        command, env=env, capture_output=True, encoding="utf-8", check=True
    ).stdout


def test_copied_code_gives_the_pages_numbers(ui, server):
    model = server.http.get("/v1/models").json()["data"][0]["id"]

    def printed(text, pairs):
        return "".join(
            [f"{model}\n{text}\n", *(f"{token!r} {logprob}\n" for token, logprob in pairs)]
        )

    ui.run(message=AWKWARD, temperature=1.5, top_k=40)
    ui.panel.get_by_role("button", name="Copy as code").click()
    expect(ui.page.get_by_role("region", name="Code")).to_contain_text("print(reply.model)")
    ui.page.keyboard.press("Escape")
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
    ui.fill(prompt=AWKWARD, **options)
    programs.append(ui.copy_code("Python"))
    [choice] = server.reply(COMPLETIONS, prompt=AWKWARD, logprobs=5, **options)["choices"]
    logprobs = choice["logprobs"]
    expected += printed(
        choice["text"], zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    )
    mean = sum(logprobs["token_logprobs"]) / len(logprobs["tokens"])
    expected += f"perplexity of the new tokens {math.exp(-mean):.2f}\n"

    ui.mode("Scoring")
    ui.run(context=AWKWARD, continuations="it's\nits")
    programs.append(ui.copy_code("Python"))
    expected += f"{model}\n"
    for text in (" it's", " its"):
        row = ui.panel.locator("tbody tr", has_text=text.strip())
        _, share, logprob = row.locator("td").all_text_contents()
        expected += f"{text!r} share {float(share[:-1]):.1f}% logprob {logprob.replace('−', '-')}\n"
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
    """An encoder-decoder model, and three more with two tokenizers, behind a key."""
    others = [str(tiny_model("b")), str(tiny_model("c", chats=False)), "distilbert/distilgpt2"]
    flags = (
        *others,
        "--served-model-name",
        "t5",
        "b",
        "c",
        LONG_NAME,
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
    for language, expected in [("curl", '"is_greedy"'), ("Python", "'yes' share 100.0%")]:
        code = ui.copy_code(language)
        assert KEY not in code
        assert expected in run_code(code, language, TRUETOKEN_API_KEY=KEY)


def test_an_encoder_decoder_model_gets_pages_that_suit_it(open_playground, guarded_t5):
    ui = open_playground(guarded_t5.url)
    enter_key(ui, KEY)
    expect(ui.panel).to_contain_text("encoder-decoder")
    ui.fill(temperature=0)
    ui.panel.get_by_role("button", name="Translate").click()
    ui.wait()
    assert ui.panel.locator(".tokens").last.text_content().strip().startswith("Das Haus")
    assert ui.tokens.last.text_content() == "</s>"

    ui.mode("Scoring")
    ui.panel.get_by_role("button", name="Sentiment").click()
    ui.wait()
    assert "positive" in ui.panel.locator("tbody tr").first.text_content()

    ui.mode("Measure")
    ui.run(text="A text")
    expect(ui.error).to_contain_text("Use Scoring")

    ui.mode("Chat")
    expect(ui.panel.get_by_role("heading")).to_have_text("This model has no chat template")
    expect(ui.panel.get_by_role("textbox")).to_have_count(0)


def test_choosing_a_model_loads_it_on_demand(open_playground, tmp_path):
    for name in "ab":
        (tmp_path / name).symlink_to(tiny_model(name))
    flags = "--models-dir", tmp_path, "--download-dir", tmp_path / "none"
    with start_server("--on-demand", *flags) as server:
        ui = open_playground(server.url)
        ui.page.get_by_label("Model", exact=True).select_option("b")
        server.wait_for_log("b is ready")
        expect(ui.page.locator("#model span")).to_have_text("8,192-token context")
        assert [model["name"] for model in server.http.get("/api/ps").json()["models"]] == ["b"]
        ui.mode("Measure")
        ui.run(text="A text")
        assert ui.tokens.count() > 3


def open_pair(open_playground, server, first, second):
    ui = open_playground(server.url)
    enter_key(ui, KEY)
    ui.page.get_by_label("Model", exact=True).select_option(first)
    ui.mode("Measure")
    ui.page.get_by_label("Compare with").select_option(second)
    return ui


def test_a_comparison_marks_and_lists_where_two_tokenizers_differ(open_playground, guarded_t5):
    # One model has a token for each byte, and the other for each word.
    words = ["🦩", " One", " small", " text", " for", " two", " different", " models"]
    ui, text = open_pair(open_playground, guarded_t5, "b", LONG_NAME), "".join(words)
    ui.run(text=text)
    bits_by_word, perplexities = {word.strip(): [] for word in words}, []
    for name in ("b", LONG_NAME):
        body = {"model": name, "context": "", "continuations": [text]}
        reply = guarded_t5.http.post("/v1/loglikelihood", json=body, headers={"x-api-key": KEY})
        [score] = reply.json()["data"]
        perplexities.append(f"{score['perplexity']:.2f}")
        tokens = iter(score["tokens"])
        for word in words:
            spelled, logprob = b"", 0
            while spelled != word.encode():
                token = next(tokens)
                spelled, logprob = spelled + bytes(token["bytes"]), logprob + token["logprob"]
            bits_by_word[word.strip()].append(-logprob / math.log(2))
    largest = sorted(bits_by_word.items(), key=lambda item: -abs(item[1][0] - item[1][1]))[:5]

    assert ui.panel.locator(".differences mark").all_text_contents() == [w for w, _ in largest]
    for row, (_, both) in zip(ui.rows(".differences"), largest, strict=True):
        for cell, bits in zip(row[1:3], both, strict=True):
            percent, shown = map(float, cell.removesuffix("bits").split("%"))
            assert (percent, shown) == pytest.approx((100 * 2**-bits, bits), rel=0.05, abs=0)
    columns = ui.panel.locator(".columns").first.locator("> *").all()
    for column, perplexity in zip(columns, perplexities, strict=True):
        assert column.locator("dd").first.text_content() == perplexity
        underlined = "".join(column.locator(".differs").all_text_contents())
        assert sorted(underlined.split()) == sorted(word for word, _ in largest)
    assert columns[1].locator("[data-number='1']").text_content().strip() == largest[0][0]
    left, right = (column.bounding_box() for column in columns)
    assert left["x"] + left["width"] < right["x"]
    expect(ui.panel).to_contain_text("compare their bits")

    printed = run_code(ui.copy_code("Python"), "Python", TRUETOKEN_API_KEY=KEY)
    for name, perplexity in zip(("b", LONG_NAME), perplexities, strict=True):
        assert f"{name}\nperplexity {perplexity}\n" in printed


def test_a_text_longer_than_the_context_is_measured_in_windows(open_playground, guarded_t5):
    ui, text = open_pair(open_playground, guarded_t5, LONG_NAME, ""), " so" * 1030
    with ui.page.expect_response("**/loglikelihood") as answered:
        ui.run(text=text)
    [score] = answered.value.json()["data"]
    assert ui.panel.locator(".tokens").text_content() == text
    least = score["tokens"][1023]["context_tokens"]  # the start token and 1,023 fill a window
    windows = f"Scored in 2 windows, with {least:,} or more tokens of overlap"
    assert (ui.facts()[0], ui.facts()[-1]) == ("1,030 tokens", windows)


def test_a_result_keeps_its_models_name_when_another_is_chosen(open_playground, guarded_t5):
    ui = open_pair(open_playground, guarded_t5, "b", "")
    picker = ui.page.get_by_label("Model", exact=True)
    for mode, values in [
        ("Measure", {"text": "A"}),
        ("Completion", {"prompt": "A", "max_tokens": 1}),
        ("Scoring", {"context": "A", "continuations": "x"}),
    ]:
        ui.mode(mode)
        ui.run(**values)
        expect(ui.stale).to_be_hidden()
        picker.select_option("c")
        expect(ui.stale).to_be_visible()
        expect(ui.panel.locator(".model-name:visible")).to_have_text("b")
        picker.select_option("b")


def test_the_model_that_failed_is_named_in_view(open_playground, guarded_t5):
    def break_second(route):
        if route.request.post_data_json["model"] == "b":
            return route.continue_()
        return route.fulfill(body='data: {"error": {"message": "it fell"}}\n\n')

    ui = open_pair(open_playground, guarded_t5, "b", "c")
    ui.mode("Completion")
    ui.page.route(f"**{COMPLETIONS}", break_second)
    ui.run(prompt="A line\n" * 100, max_tokens=2)
    ui.tokens.last.scroll_into_view_if_needed()
    expect(ui.failures).to_have_text("c failed: it fell")
    expect(ui.failures).to_be_in_viewport(ratio=1)

    ui.mode("Scoring")
    ui.run(context="A", continuations="x\ny", as_chat=True)
    expect(ui.failures).to_contain_text("c failed: this model has no chat template")
    assert len(ui.rows(".scores")) == 2


def test_a_phones_model_picker_is_large_and_shows_the_whole_name(open_playground, guarded_t5):
    phone = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
    ui = open_playground(guarded_t5.url, **phone)
    enter_key(ui, KEY)
    picker = ui.page.get_by_label("Model", exact=True)
    short = picker.bounding_box()
    assert short["height"] >= 44
    assert short["width"] >= 350
    picker.select_option(LONG_NAME)
    assert picker.bounding_box()["height"] > short["height"]  # the name takes a second line
    assert ui.page.evaluate("document.documentElement.scrollWidth") == 390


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
