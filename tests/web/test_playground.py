"""The page against a real server, with its numbers compared to the API's."""

import json
import math
import re

import pytest
from playwright.sync_api import expect
from support.serving import CHAT, COMPLETIONS

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 6}
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; <script>1</script>'
PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True, "is_mobile": True}


def marked(text):
    return text.replace(" ", "␣").replace("\n", "↵")


def shown(text, logprob):
    return marked(text), pytest.approx(logprob, abs=5.1e-4)


def level_of(logprob):
    return str(sum(math.exp(logprob) < floor for floor in (0.9, 0.5, 0.1, 0.01, 0.001, 0.0001)))


def levels(tokens):
    return tokens.evaluate_all("spans => spans.map(span => span.dataset.level)")


def test_chat_shows_the_apis_tokens_and_keeps_the_history(ui, server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello!"}]
    ui.run(system="Be brief.", message="Hello!")
    reply = server.reply(CHAT, messages=messages, logprobs=5, **GREEDY)
    choice, usage = reply["choices"][0], reply["usage"]
    entries = choice["logprobs"]["content"]
    assert ui.tokens.all_text_contents() == [entry["token"] for entry in entries]
    assert levels(ui.tokens) == [level_of(entry["logprob"]) for entry in entries]
    ui.tokens.nth(1).hover()
    assert ui.alternatives() == [
        shown(o["token"], o["logprob"]) for o in entries[1]["top_logprobs"]
    ]
    ending, read, written, model = ui.facts()
    assert model == reply["model"]
    assert ending.endswith(f"({choice['finish_reason']})")
    assert read.startswith(f"{usage['prompt_tokens']} prompt tokens")
    assert written == f"{usage['completion_tokens']} new tokens"

    ui.run(message="Go on.")
    messages += [
        {"role": "assistant", "content": choice["message"]["content"]},
        {"role": "user", "content": "Go on."},
    ]
    assert ui.posted[-1]["messages"] == messages
    assert int(re.search(r"(\d+) cached", ui.facts()[1])[1]) > 0

    ui.panel.get_by_role("button", name="New chat").click()
    ui.run(message="Say only the word yes.", max_tokens=200)
    assert len(ui.posted[-1]["messages"]) == 2
    assert ui.panel.locator(".token.end").all_text_contents() == ["<|im_end|>"]
    ui.panel.locator(".tokens").last.select_text()
    ui.page.keyboard.press("ControlOrMeta+c")
    copied = ui.page.evaluate("navigator.clipboard.readText()")
    assert copied.strip() == "".join(ui.tokens.all_text_contents()[:-1]).strip()


def test_completion_follows_the_settings_and_marks_a_stop(ui, server):
    options = {"temperature": 1.3, "top_p": 0.9, "top_k": 30, "min_p": 0.01, "seed": 7}
    options |= {"repetition_penalty": 1.2, "max_tokens": 6, "prompt": "Once upon a time"}
    ui.mode("Completion")
    ui.run(**options, alternatives=3)
    assert options.items() <= ui.posted[-1].items()
    logprobs = server.reply(COMPLETIONS, **options, logprobs=3)["choices"][0]["logprobs"]
    assert ui.tokens.all_text_contents() == logprobs["tokens"]
    assert levels(ui.tokens) == list(map(level_of, logprobs["token_logprobs"]))
    mean = sum(logprobs["token_logprobs"]) / 6
    assert ui.facts()[-1] == f"perplexity of the new tokens {math.exp(-mean):.2f}"
    ui.tokens.last.hover()
    assert ui.alternatives() == [shown(*pair) for pair in logprobs["top_logprobs"][-1].items()]

    ui.run(prompt="one, two, three, four,", temperature=0, repetition_penalty=1, stop="ve, s")
    assert ui.tokens.all_text_contents() == [" five", ",", " six"]
    assert ui.panel.locator("del").all_text_contents() == ["ve", ",", " six"]
    assert ui.facts()[0] == 'Met "ve, s" (stop)'

    ui.run(prompt="five, six, seven, eight,", stop="n")
    assert ui.tokens.last.text_content() == " nine"
    assert ui.panel.locator("del").all_text_contents() == ["nine"]


def test_measuring_and_a_completions_settings_leave_the_chat_alone(ui):
    ui.mode("Measure")
    ui.run(text="\u00a0")
    assert ui.panel.locator("mark").all_text_contents() == ["\\u{a0}"]
    ui.mode("Completion")
    ui.fill(max_tokens=1, stop="e")
    ui.mode("Chat")
    ui.run(message="Count to ten.")
    assert (ui.tokens.count(), "stop" in ui.posted[-1]) == (6, False)


def test_measure_gives_a_texts_perplexity_and_its_most_surprising_tokens(ui, server):
    text = "The cat sat on the piano, and purred quantum sausages."
    ui.mode("Measure")
    ui.run(text=text)
    reply = server.reply("/v1/loglikelihood", context="", continuations=[text], top_logprobs=1)
    [score] = reply["data"]
    tokens, bits = score["tokens"], -score["logprob"] / math.log(2)
    totals = [f"{score['perplexity']:.2f}", f"{bits:.1f}", f"{score['bits_per_byte']:.3f}"]
    assert ui.panel.locator(".totals dd").all_text_contents() == totals
    assert ui.facts() == [f"{len(tokens)} tokens", "Read after the start token <|endoftext|>"]
    assert ui.tokens.all_text_contents() == [token["token"] for token in tokens]
    assert levels(ui.tokens) == [level_of(token["logprob"]) for token in tokens]

    rarest = sorted(tokens, key=lambda token: token["logprob"])[:5]
    assert ui.panel.locator("mark").all_text_contents() == [t["token"].strip() for t in rarest]
    for (_, chance, expected), token in zip(ui.rows(".surprises"), rarest, strict=True):
        percent, token_bits = map(float, chance.removesuffix("bits").split("%"))
        assert percent == pytest.approx(100 * math.exp(token["logprob"]), rel=0.05)
        assert token_bits == round(token["surprisal"], 1)
        assert expected.startswith(marked(token["top_logprobs"][0]["token"]))
    ui.panel.locator(".excerpt").first.press("Enter")
    expect(ui.tokens.nth(tokens.index(rarest[0]))).to_be_focused()


def test_the_card_lets_the_pointer_through_to_the_tokens_beneath(ui):
    ui.mode("Measure")
    ui.run(text="first\nsecond\nthird")
    ui.tokens.last.evaluate("token => token.scrollIntoView({block: 'start'})")
    ui.tokens.nth(2).hover()
    card = ui.popover.bounding_box()
    covered = [
        (token, box)
        for token in ui.tokens.all()
        if card["y"]
        < (box := token.bounding_box())["y"] + box["height"] / 2
        < card["y"] + card["height"]
    ]
    token, box = covered[0]
    ui.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(token).to_have_attribute("aria-describedby", "popover")


def test_a_double_click_gives_one_reply_and_a_failure_wipes_nothing(ui):
    for mode, field in (("Chat", "message"), ("Completion", "prompt")):
        ui.mode(mode)
        ui.fill(**{field: "Count to ten."})
        ui.panel.locator("[name=run]").dblclick(delay=50)
        ui.wait()
        assert (ui.tokens.count(), ui.facts()[0]) == (6, "Reached max tokens (length)")
    assert len(ui.posted) == 2
    ui.run(repetition_penalty=0)
    expect(ui.error).to_contain_text("repetition_penalty")
    assert ui.tokens.count() == 6


def test_a_reload_or_a_step_back_keeps_the_chat_the_results_and_the_settings(ui, server):
    def everything():
        return ui.page.locator(".output").evaluate_all("all => all.map(one => one.textContent)")

    ui.run(system="Be brief.", message="Hello!")
    ui.mode("Completion")
    ui.run(prompt="Once")
    ui.mode("Measure")
    ui.run(text="Twice")
    ui.mode("Scoring")
    ui.run(context="Ice is", continuations="cold")
    ui.mode("Chat")
    ui.fill(message="A draft")
    before = everything()
    for leave_and_return in (
        ui.page.reload,
        lambda: (ui.page.goto(f"{server.url}/version"), ui.page.go_back()),
    ):
        leave_and_return()
        expect(ui.page.get_by_label("Message", exact=True)).to_have_value("A draft")
        assert everything() == before
    ui.run()
    roles = [message["role"] for message in ui.posted[-1]["messages"]]
    assert (roles, ui.posted[-1]["max_tokens"]) == (["system", "user", "assistant", "user"], 6)


def test_retry_replaces_the_last_reply_with_another_sample(ui):
    ui.run(message="Hello!", temperature=1)
    ui.panel.get_by_role("button", name="Retry").click()
    ui.wait()
    first, second = ui.posted
    assert first["messages"] == second["messages"]
    assert first["seed"] != second["seed"]
    assert (ui.panel.locator(".turn").count(), ui.facts()[-2]) == (1, f"seed {second['seed']}")


def test_a_full_context_gets_advice_that_the_page_can_take(ui):
    ui.run(message="7" * 9000)
    expect(ui.error).to_contain_text("Start a new chat, or shorten the message.")
    assert "truncate" not in ui.error.text_content()


def test_scoring_drops_stray_spaces_and_repeats_and_never_mixes_up_questions(ui):
    ui.mode("Scoring")
    ui.fill(context="This review is ")
    expect(ui.panel.get_by_role("button", name="Knowledge")).to_be_disabled()
    ui.run(continuations="positive \nnegative\n positive")
    sent = ui.posted[-1]
    assert (sent["context"], sent["continuations"]) == (
        "This review is",
        [" positive", " negative"],
    )
    expect(ui.panel).to_contain_text("Left out: 1 repeated line")

    expect(ui.stale).to_be_hidden()
    ui.fill(context="Another question")
    expect(ui.stale).to_be_visible()
    expect(ui.panel.locator(".scored-context")).to_have_text("This review is")

    ui.page.route("**/loglikelihood", lambda route: route.fulfill(body='{"data": ['))
    ui.run()
    expect(ui.error).to_contain_text("The connection broke")
    expect(ui.stale).to_be_visible()


def test_scoring_ranks_by_the_apis_numbers(ui, server):
    context, answers = "The capital of France is", [" Rome, Italy", " Paris", " Lyon"]
    ui.mode("Scoring")
    ui.run(context=context, continuations="Rome, Italy\n\nParis\n Lyon\n")
    reply = server.reply(
        "/v1/loglikelihood", context=context, continuations=answers, top_logprobs=5
    )
    ranked = sorted(reply["data"], key=lambda score: -score["logprob"])
    total = sum(math.exp(score["logprob"]) for score in ranked)
    for row, score in zip(ui.panel.locator("tbody tr").all(), ranked, strict=True):
        assert row.locator(".tokens").text_content() == answers[score["index"]]
        assert levels(row.locator(".token")) == [level_of(t["logprob"]) for t in score["tokens"]]
        assert row.locator("td").last.text_content() == f"−{-score['logprob']:.3f}"
        assert ("greedy" in row.text_content()) == score["is_greedy"]
    share = ui.panel.locator(".chance").first.text_content()
    assert share == f"{math.exp(ranked[0]['logprob']) / total:.1%}"
    ui.tokens.first.hover()
    top = ranked[0]["tokens"][0]["top_logprobs"]
    assert ui.alternatives() == [shown(other["token"], other["logprob"]) for other in top]

    ui.fill(as_chat=True)
    expect(ui.stale).to_be_visible()
    ui.run(continuations="Paris")
    sent = ui.posted[-1]
    assert (sent["messages"][0]["content"], sent["continuations"]) == (context, ["Paris"])
    assert ui.tokens.all_text_contents() == ["Paris"]


def test_markup_stays_text(ui):
    ui.run(message=MARKUP)
    assert ui.panel.locator(".question").text_content() == MARKUP
    ui.mode("Completion")
    ui.run(prompt=MARKUP)
    assert ui.panel.locator(".tokens").last.text_content().startswith(MARKUP)
    ui.mode("Measure")
    ui.run(text=MARKUP)
    assert ui.panel.locator(".tokens").text_content() == MARKUP
    ui.mode("Scoring")
    ui.run(context="HTML:", continuations=MARKUP)
    assert ui.panel.locator(".tokens").text_content() == f" {MARKUP}"
    assert ui.page.locator("main :is(img, b, script)").count() == 0


def test_split_characters_line_breaks_and_right_to_left_text(ui, server):
    prompt = "A 🦩 鑫\nשלום עולם"
    ui.mode("Measure")
    ui.run(text=prompt)
    assert "".join(ui.tokens.all_text_contents()) == prompt

    [score] = server.reply("/v1/loglikelihood", context="", continuations=["A 🦩"])["data"]
    parts = [token["logprob"] for token in score["tokens"][1:]]
    ui.tokens.filter(has_text="🦩").hover()
    expect(ui.popover).to_contain_text(f"{len(parts)} tokens spell this text")
    chosen = ui.popover.locator(".chosen td:last-child").all_text_contents()
    assert chosen == [f"−{-logprob:.3f}" for logprob in parts]

    ui.tokens.filter(has_text="🦩").focus()
    ui.page.keyboard.press("ArrowDown")
    assert ui.popover.evaluate("card => card.scrollTop") > 0

    first, last = ui.tokens.filter(has_text="ש").bounding_box(), ui.tokens.last.bounding_box()
    assert first["x"] > last["x"]
    assert first["y"] > ui.tokens.first.bounding_box()["y"]


def test_keyboard_alone(ui):
    keys = ui.page.keyboard
    ui.page.get_by_role("tab", name="Chat").focus()
    keys.press("ArrowRight")
    keys.press("Tab")
    keys.type("one two three")
    keys.press("Control+Enter")
    ui.wait()
    for _ in range(3):  # past the two buttons
        keys.press("Tab")
    expect(ui.tokens.first).to_be_focused()
    for key, index in [("ArrowRight", 1), ("End", 5), ("ArrowRight", 5), ("ArrowLeft", 4)]:
        keys.press(key)
        expect(ui.tokens.nth(index)).to_be_focused()
        assert ui.alternatives()[0][0] == marked(ui.tokens.nth(index).text_content())
    expect(ui.tokens.nth(4)).to_have_accessible_name(re.compile(r", >?\d+\.\d%$"))
    expect(ui.tokens.nth(4)).to_have_accessible_description(re.compile("this token"))
    keys.press("Escape")
    expect(ui.popover).to_be_hidden()
    keys.press("Tab")
    expect(ui.page.get_by_text("Settings", exact=True)).to_be_focused()
    keys.press("Shift+Tab")
    expect(ui.tokens.nth(4)).to_be_focused()


def test_stop_stays_in_reach_and_keeps_what_was_streamed(ui):
    ui.mode("Completion")
    ui.fill(prompt="\n".join(map(str, range(1, 30))), max_tokens=4000)
    ui.press_run()
    expect(ui.tokens.nth(2)).to_be_visible()
    ui.page.mouse.wheel(0, 10_000)
    expect(ui.page.get_by_label("Prompt", exact=True)).not_to_be_in_viewport()
    stop = ui.panel.get_by_role("button", name="Stop")
    expect(stop).to_be_in_viewport(ratio=1)
    stop.click()
    ui.wait()
    assert ui.facts()[0] == "Stopped by you"
    assert ui.facts()[2] == f"{ui.tokens.count()} new tokens"
    expect(ui.error).to_be_empty()


def test_errors_are_shown_and_lose_no_message(ui):
    ui.run(message="Hello", repetition_penalty=0)
    expect(ui.error).to_contain_text("repetition_penalty")
    expect(ui.page.get_by_label("Message", exact=True)).to_have_value("Hello")

    ui.run(repetition_penalty="", temperature=9)
    expect(ui.page.locator("#temperature")).to_be_focused()

    ui.page.context.set_offline(True)
    ui.run(temperature=0)
    expect(ui.error).to_contain_text("cannot be reached")
    ui.page.context.set_offline(False)
    ui.run()
    expect(ui.error).to_be_empty()
    assert ui.posted[-1]["messages"] == [{"role": "user", "content": "Hello"}]


def chunk(delta, token, **more):
    entry = {"token": token, "logprob": -1.0, "bytes": list(token.encode()), "top_logprobs": []}
    return {"choices": [{"delta": delta, "logprobs": {"content": [entry]}, **more}]}


def answer_with(ui, events):
    """For streams that the small model never sends."""
    body = "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)
    ui.page.route(f"**{CHAT}", lambda r: r.fulfill(body=body, content_type="text/event-stream"))


def test_reasoning_stands_apart_from_the_answer(ui):
    thinking = [chunk({}, "<think>"), chunk({"reasoning": "Say k"}, "Say k"), chunk({}, "</think>")]
    answer = chunk({"content": "k"}, "k", finish_reason="length", finish_cause="MAX_TOKENS")
    answer_with(ui, [*thinking, answer, "[DONE]"])
    ui.run(message="Which letter?")
    assert ui.panel.locator(".tokens").all_text_contents() == ["<think>Say k</think>", "k"]
    expect(ui.panel.locator(".reasoning")).to_be_visible()


def test_a_tool_call_is_shown_as_one_and_its_result_goes_back(ui, server):
    ui.page.get_by_role("button", name="Use an example").click()
    ui.run(message="What is the weather in Oslo?", require_call=True, max_tokens=60)
    unstreamed = ui.posted[-1] | {"stream": False, "stream_options": None}
    [call] = server.reply(CHAT, **unstreamed)["choices"][0]["message"]["tool_calls"]
    expect(ui.panel.locator(".call h3")).to_have_text("Tool call get_weather")
    assert ui.panel.locator(".call pre").text_content() == call["function"]["arguments"]
    assert ui.panel.locator(".calls .token").count() == ui.tokens.count()

    expect(ui.panel.get_by_text("You are writing the result of get_weather")).to_be_visible()
    ui.run(message="4 degrees", max_tokens=2)
    _, called, result = ui.posted[-1]["messages"]
    assert called["tool_calls"][0]["function"] == call["function"]
    assert (result["role"], result["tool_call_id"]) == ("tool", called["tool_calls"][0]["id"])
    expect(ui.error).to_be_empty()

    ui.run(tools="{not JSON", message="Hello")
    expect(ui.page.locator("[name=tools]")).to_be_focused()


def test_a_cut_call_is_marked_and_a_whole_one_can_be_declined(ui):
    ui.page.get_by_role("button", name="Use an example").click()
    decline = ui.panel.get_by_role("button", name="Decline the call")
    ui.run(message="What is the weather in Oslo?", require_call=True, max_tokens=20)
    expect(ui.panel.locator(".call h3")).to_have_text("Incomplete tool call get_weather")
    expect(decline).to_be_hidden()

    ui.fill(max_tokens=60)
    ui.page.set_viewport_size({"width": 1280, "height": 450})
    ui.panel.get_by_role("button", name="Retry").click()
    ui.wait()
    facts, form = (ui.panel.locator(part).bounding_box() for part in (".facts", "form"))
    assert facts["y"] + facts["height"] <= form["y"]  # the taller form covers none of the reply
    decline.click()
    ui.run(message="Never mind.", require_call=False, max_tokens=1)
    _, called, result, message = ui.posted[-1]["messages"]
    assert result["tool_call_id"] == called["tool_calls"][0]["id"]
    assert "declined" in result["content"]
    assert message == {"role": "user", "content": "Never mind."}
    expect(ui.error).to_be_empty()


def test_each_of_several_calls_gets_its_result_before_the_model_goes_on(ui):
    calls = [
        {"index": index, "id": name, "function": {"name": name, "arguments": "{}"}}
        for index, name in enumerate("fg")
    ]
    ending = chunk({"tool_calls": calls}, "<calls>", finish_reason="tool_calls")
    answer_with(ui, [chunk({"reasoning": "Both"}, "Both"), chunk({}, "</think>"), ending, "[DONE]"])
    ui.run(message="Go")
    assert ui.panel.locator(".tokens").all_text_contents() == ["Both</think>", "", "<calls>"]
    ui.run(message="one")
    ui.run(message="two")
    assert len(ui.posted) == 2
    results = [(m["tool_call_id"], m["content"]) for m in ui.posted[-1]["messages"][2:]]
    assert results == [("f", "one"), ("g", "two")]


def test_a_failed_stream_says_so_and_keeps_its_tokens(ui):
    for ending, message in [([{"error": {"message": "it fell"}}], "it fell"), ([], "broke")]:
        answer_with(ui, [chunk({"content": "So"}, "So"), *ending])
        ui.run(message="Hello")
        expect(ui.error).to_contain_text(message)
        assert (ui.tokens.last.text_content(), ui.facts()[0]) == ("So", "Broke off")


def test_a_phone_has_no_overflow_and_a_tap_shows_alternatives(open_playground, server):
    ui, long_word = open_playground(server.url, **PHONE), "Donaudampfschifffahrt" * 3
    ui.page.get_by_text("Settings", exact=True).tap()
    for mode, values in [
        ("Chat", {"message": long_word, **GREEDY}),
        ("Completion", {"prompt": long_word, **GREEDY}),
        ("Measure", {"text": long_word}),
        ("Scoring", {"context": "A", "continuations": long_word}),
    ]:
        ui.mode(mode)
        ui.run(**values)
        ui.tokens.nth(2).tap()
        assert len(ui.alternatives()) >= 5
        box = ui.popover.bounding_box()
        assert 0 <= box["x"] <= 320 - box["width"]
        assert 0 <= box["y"] <= 640 - box["height"]
        assert ui.page.evaluate("document.documentElement.scrollWidth") == 320


def luminance(css_colour):
    channels = [int(value) / 255 for value in re.findall(r"\d+", css_colour)]
    red, green, blue = (
        c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_lightness_alone_orders_the_scale_and_text_is_legible_on_it(ui):
    for scheme in ("light", "dark"):
        ui.page.emulate_media(color_scheme=scheme)
        ink = luminance(ui.page.evaluate("getComputedStyle(document.body).color"))
        assert (ink > 0.5) == (scheme == "dark")
        colours = ui.page.locator("#legend li").evaluate_all(
            "steps => steps.map(step => getComputedStyle(step, '::before').backgroundColor)"
        )
        pairs = [sorted((ink, luminance(colour))) for colour in colours]
        contrasts = [(lighter + 0.05) / (darker + 0.05) for darker, lighter in pairs]
        assert contrasts == sorted(set(contrasts), reverse=True)
        assert contrasts[-1] >= 4.5  # WCAG's level AA
