import pytest
from support.serving import CHAT

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
BEGUN = [*QUESTION, {"role": "assistant", "content": "The capital is"}]


@pytest.fixture(scope="module")
def create(server):
    def ask(messages=QUESTION, **options):
        create = server.client.chat.completions.create
        return create(model=server.model, messages=messages, **{"temperature": 0} | options)

    return ask


def test_a_reply_ends_at_eos_and_has_an_entry_for_each_token(create):
    reply = create(logprobs=True, top_logprobs=3)
    choice = reply.choices[0]
    entries = choice.logprobs.content
    assert (reply.object, choice.message.role) == ("chat.completion", "assistant")
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, choice.finish_cause) == ("stop", "EOS_TOKEN")
    assert len(entries) == reply.usage.completion_tokens
    assert b"".join(bytes(e.bytes) for e in entries).decode() == (
        choice.message.content + "<|im_end|>"
    )
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert entry.top_logprobs[0].to_dict() == entry.model_dump(exclude={"top_logprobs"})


def test_streamed_choices_add_up_to_the_whole_ones(create):
    ask = {"n": 2, "temperature": 1.5, "seed": 3, "max_completion_tokens": 6, "stop": ["is of"]}
    ask |= {"logprobs": True, "top_logprobs": 2}
    whole = create(**ask)
    *chunks, last = create(**ask, stream=True, stream_options={"include_usage": True})
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    for choice in whole.choices:
        parts = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content
        assert parts[-1].finish_reason == choice.finish_reason


def test_prompt_logprobs_and_ids_come_once_at_the_top(server):
    body = {"messages": QUESTION, "max_tokens": 2, "n": 2, "prompt_logprobs": 1}
    whole = server.reply(CHAT, **body, return_token_ids=True)
    first, *rest = server.chunks(CHAT, **body, return_token_ids=True)
    assert whole["prompt_token_ids"] == server.reply("/tokenize", messages=QUESTION)["tokens"]
    assert len(whole["prompt_logprobs"]) == whole["usage"]["prompt_tokens"]
    for key in ("prompt_logprobs", "prompt_token_ids"):
        assert first[key] == whole[key]
        assert not any(key in chunk for chunk in rest)


def test_an_integer_logprobs_is_the_older_spelling(server):
    def logprobs(**body):
        reply = server.reply(CHAT, messages=QUESTION, max_tokens=1, temperature=0, **body)
        return reply["choices"][0]["logprobs"]

    assert logprobs(logprobs=2) == logprobs(logprobs=True, top_logprobs=2)
    assert logprobs(logprobs=0) == logprobs(logprobs=True) != logprobs(logprobs=False)


def test_half_a_character_is_escaped_and_keeps_its_bytes(server, create):
    piece = server.reply("/tokenize", prompt="🦀")["tokens"][0]
    reply = create(logit_bias={str(piece): 100}, logprobs=True, max_tokens=1)
    entry = reply.choices[0].logprobs.content[0]
    assert entry.bytes[0] == 0xF0
    assert entry.token == "".join(f"\\x{byte:02x}" for byte in entry.bytes)


def test_a_last_message_can_be_continued_and_echoed(server, create):
    def text(messages=BEGUN, **extra):
        return create(messages, max_tokens=1, extra_body=extra).choices[0].message.content

    assert text(continue_final_message=True) == " Paris"
    assert text(continue_final_message=True, echo=True) == "The capital is Paris"
    assert text(QUESTION, echo=True) == text(QUESTION)
    body = {"messages": BEGUN, "max_tokens": 1, "temperature": 0, "continue_final_message": True}
    chunks = server.chunks(CHAT, **body, echo=True, logprobs=True)
    assert "".join(c["choices"][0]["delta"]["content"] for c in chunks) == "The capital is Paris"
    assert chunks[0]["prompt_logprobs"][0] is None


def test_what_the_model_is_shown(server):
    def shown(messages=QUESTION, **body):
        reply = server.reply(CHAT, messages=messages, max_tokens=0, return_token_ids=True, **body)
        return server.reply("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]

    assert shown() == shown(add_generation_prompt=False) + "<|im_start|>assistant\n"
    parts = [{"type": "text", "text": QUESTION[0]["content"]}]
    assert shown([{"role": "user", "content": parts}]) == shown()
    assert "The capital is<|im_end|>\n<|im_start|>user\nWhat" in shown([*BEGUN, *QUESTION])
