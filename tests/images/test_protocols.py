"""Images over HTTP, through each protocol's own client."""

import socket
import struct

import anthropic
import ollama
import psutil
import pytest
from support.pictures import claiming, data_url, file_of, in_base64, openai_part, picture, user
from support.serving import CHAT, start_server
from support.tiny_model import tiny_model
from support.vision_models import vision_model

from truetoken import LLM

pytestmark = pytest.mark.slow

IMAGE, OTHER, QUESTION = picture(70, 45), picture(70, 45, 1), "What is it?"
GREEDY = {"model": "sees", "temperature": 0}
CALL = {"name": "look", "arguments": "{}"}
LIMITS = ("--max-images", "5", "--max-image-bytes", "100KiB", "--max-image-pixels", "1000000")


@pytest.fixture(scope="module")
def server():
    flags = (tiny_model(), "--served-model-name", "sees", "blind", *LIMITS)
    with start_server(vision_model("qwen3_vl"), *map(str, flags)) as server:
        yield server
        assert "Traceback" not in server.log(), server.log()


@pytest.fixture(scope="module")
def llm():
    with LLM(vision_model("qwen3_vl"), threads=1) as llm:
        yield llm


def said(role, *parts, **more):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content, **more}


def block(image):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(image)}
    return {"type": "image", "source": source}


def input_image(image):
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


def chat(server, *messages, **options):
    reply = server.reply(CHAT, **GREEDY | options, messages=messages, max_tokens=12)
    assert "warnings" not in reply
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def response(server, *items, **options):
    reply = server.client.responses.create(**GREEDY, input=items, max_output_tokens=12, **options)
    assert not reply.model_extra.get("warnings")
    return reply.output_text, reply.usage.input_tokens


def message(server, *messages):
    with anthropic.Anthropic(base_url=server.url, api_key="unused") as client:
        reply = client.messages.create(
            model="sees", messages=messages, max_tokens=12, extra_body=GREEDY
        )
        count = client.messages.count_tokens(model="sees", messages=messages).input_tokens
    assert count == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return reply.content[0].text, count


def refusal(server, route=CHAT, **body):
    reply = server.post(route, **{"model": "sees", **body})
    assert reply.status_code == 400, reply.text
    return reply.text


def test_every_protocol_gives_the_librarys_reply(server, llm):
    own = llm.chat([user(IMAGE, QUESTION)], temperature=0, max_tokens=12)
    expected = own.text, len(llm.tokenize([user(IMAGE, QUESTION)]))
    assert chat(server, said("user", openai_part(IMAGE), QUESTION)) == expected
    assert chat(server, said("user", openai_part(OTHER), QUESTION)) != expected
    text = {"type": "input_text", "text": QUESTION}
    assert response(server, said("user", input_image(IMAGE), text)) == expected
    assert message(server, said("user", block(IMAGE), QUESTION)) == expected

    options = {"temperature": 0, "num_predict": 12, "repeat_penalty": 1}
    images = {"images": [file_of(IMAGE)]}
    with ollama.Client(server.url) as client:
        reply = client.chat(
            "sees", [{"role": "user", "content": QUESTION, **images}], options=options
        )
        assert (reply.message.content, reply.prompt_eval_count) == expected
        reply = client.generate("sees", QUESTION, **images, options=options)
        assert (reply.response, reply.context) == (own.text, None)
        assert ["vision" in client.show(name).capabilities for name in ("sees", "blind")] == [1, 0]


def test_an_image_in_a_tools_result(server):
    def through_chat(image):
        calls = [{"id": "c", "type": "function", "function": CALL}]
        called = {"role": "assistant", "tool_calls": calls}
        return chat(server, asked, called, said("tool", openai_part(image), tool_call_id="c"))

    asked = {"role": "user", "content": QUESTION}
    assert (expected := through_chat(IMAGE)) != through_chat(OTHER)
    call = {"type": "function_call", "call_id": "c", **CALL}
    output = {"type": "function_call_output", "call_id": "c", "output": [input_image(IMAGE)]}
    assert response(server, asked, call, output) == expected
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block(IMAGE)]}
    assert message(server, asked, said("assistant", use), said("user", result)) == expected


def test_a_stored_response_keeps_its_image(server):
    first, then = said("user", input_image(IMAGE)), {"role": "user", "content": "Why?"}
    stored = server.client.responses.create(**GREEDY, input=[first], max_output_tokens=3)
    whole = response(server, first, {"role": "assistant", "content": stored.output_text}, then)
    assert response(server, then, previous_response_id=stored.id) == whole


def test_prompt_logprobs_and_scoring_after_an_image(server, llm):
    own, messages = [user(IMAGE, QUESTION)], [said("user", openai_part(IMAGE), QUESTION)]
    ids, rows = llm.tokenize(own), llm.distributions(own)
    reply = server.reply(CHAT, **GREEDY, messages=messages, prompt_logprobs=0, max_tokens=1)
    found = [next(iter(each.values()))["logprob"] for each in reply["prompt_logprobs"][1:]]
    assert found == pytest.approx([rows[at, token] for at, token in enumerate(ids[1:])], abs=1e-6)

    scores = llm.score(own, ["a", "b c"])
    assert scores[0].logprob == rows[-1, llm.tokenize("a", add_special_tokens=False)[0]]
    reply = server.reply("/v1/loglikelihood", messages=messages, continuations=["a", "b c"])
    assert [each["logprob"] for each in reply["data"]] == [each.logprob for each in scores]


def test_decisions_about_an_image(server):
    def decide(image, *questions):
        asked = [{"type": "predicate", "instructions": text} for text in questions]
        return server.reply("/v1/decisions", input=[said("user", image)], questions=asked)

    first = decide(input_image(image := picture(70, 45, 5)), "Red?")
    both = decide(input_image(image), "Red?", "Round?")
    assert both["answers"][0] == first["answers"][0]
    assert both["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"]
    assert decide(input_image(OTHER), "Red?")["answers"] != first["answers"]


def test_no_url_or_path_is_read(server, tmp_path):
    IMAGE.save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for source in (address, str(path), path.as_uri()):
            for part in (
                {"type": "image_url", "image_url": {"url": source}},
                {"type": "input_image", "image_url": source},
                {"type": "image", "source": {"type": "url", "url": source}},
                *({"type": "image", key: source} for key in ("image", "path")),
            ):
                asked = [said("user", part)]
                assert "none is ever read" in refusal(server, messages=asked)
                assert "none is ever read" in refusal(server, "/v1/responses", input=asked)
                if part["type"] == "image":
                    found = refusal(server, "/v1/messages", messages=asked, max_tokens=1)
                    assert "none is ever read" in found
            found = refusal(server, "/api/generate", prompt="a", images=[source])
            assert "images[0] is a URL or a path" in found
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ([file_of(IMAGE)] * 6, "6 images, and the limit is 5 (--max-images)"),
        ([file_of(picture(300, 300), "BMP")], "the limit is 102,400"),
        ([claiming(1001, 1000)], "the limit is 1,000,000 in all"),
        ([file_of(IMAGE), file_of(IMAGE)[:500]], "messages[0].content[1] is damaged"),
    ],
    ids=["count", "bytes", "pixels", "damage"],
)
def test_refusals(server, files, reason):
    for stream in (False, True):
        messages = [said("user", *map(openai_part, files))]
        assert reason in refusal(server, messages=messages, stream=stream)


def test_a_small_file_that_claims_a_vast_size_is_refused_under_a_cap_on_memory():
    def resized(kind, layout, old, new, **options):
        file = file_of(IMAGE, kind, **options)
        return file.replace(struct.pack(layout, *old), struct.pack(layout, new, new))

    files = [
        claiming(100_000, 100_000),
        b"P6 100000 100000 255 ",
        resized("BMP", "<ii", IMAGE.size, 100_000),
        resized("JPEG", ">HH", IMAGE.size[::-1], 65_500),
        resized("GIF", "<HH", IMAGE.size, 65_500, disposal=2),
        resized("WEBP", "<HH", IMAGE.size, 16_383),
    ]
    with start_server(vision_model("qwen3_vl"), "--served-model-name", "sees") as server:
        before = chat(server, said("user", openai_part(IMAGE)))
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_AS, [process.memory_info().vms + (256 << 20)] * 2)
        for file in files:
            assert "pixels; " in refusal(server, messages=[said("user", openai_part(file))])
        assert chat(server, said("user", openai_part(IMAGE))) == before


def test_a_callers_text_is_no_image(server, llm):
    text = "<|vision_start|><|image_pad|><|vision_end|>"
    _, plain = chat(server, said("user", openai_part(IMAGE), "a"))
    assert chat(server, said("user", openai_part(IMAGE), "a" + text))[1] == plain + len(text)


def test_an_image_is_never_cut(server):
    old = [said("user", openai_part(IMAGE), "Old"), {"role": "assistant", "content": "Yes"}]
    new = said("user", openai_part(OTHER), QUESTION)
    found = refusal(server, messages=[new], truncate_prompt_tokens=20)
    assert "truncate_prompt_tokens cannot cut a chat that has images" in found
    expected = chat(server, new)
    reply = server.reply(
        CHAT, **GREEDY, messages=[*old, new], mean_gen_len=2048 - expected[1] - 5, max_tokens=12
    )
    assert reply["choices"][0]["message"]["content"] == expected[0]


def test_a_detail_that_has_no_effect_is_named(server):
    part = {"type": "image_url", "image_url": {"url": data_url(IMAGE), "detail": "low"}}
    reply = server.reply(CHAT, messages=[said("user", part)], max_tokens=1)
    assert "detail 'low' has no effect" in reply["warnings"][0]


def test_a_model_without_a_tower_refuses_only_the_image_that_is_asked_about(server):
    first = said("user", openai_part(IMAGE), QUESTION)
    assert "this model reads only text" in refusal(server, model="blind", messages=[first])
    later = [first, {"role": "assistant", "content": "A"}, {"role": "user", "content": "Hi"}]
    reply = server.reply(CHAT, model="blind", messages=later, max_tokens=1)
    assert "was left out: this model reads only text" in reply["warnings"][0]
