import asyncio
import pickle
import random

import pytest
import tokenizers
from support.scripted import shared_tokenizer

from truetoken.errors import InvalidRequestError
from truetoken.measure.continuations import Scorer, ScoringRules
from truetoken.service import Chat, Limits, Options, ServiceConfig
from truetoken.text.tokenizer import Tokenizer
from truetoken.types import Delta, Finish, OutputToken, Sampling

TEXT = "one two three four five six seven"


def framed(template):
    backend = tokenizers.Tokenizer.from_str(shared_tokenizer().to_json())
    special = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, None, special)
    return Tokenizer(backend, {}, {}, {"default": "{{ messages[0].content }}"})


@pytest.fixture(scope="module", params=["<|im_start|> $A", "<|im_start|> $A <|im_end|>"])
def framing(request):
    return framed(request.param)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_is_the_tokenizers_own(make_service, prepare, framing, side):
    reference = tokenizers.Tokenizer.from_str(framing.to_json())
    service, chat = make_service(framing), Chat(messages=[{"role": "user", "content": TEXT}])
    for most in (3, 4, 20):
        reference.enable_truncation(most, direction=side)
        cut = {"truncate_prompt_tokens": most, "truncation_side": side}
        (prompt,) = prepare(service, TEXT, echo=True, **cut).prompts
        assert list(prompt.ids) == reference.encode(TEXT).ids
        assert len(prompt.offsets) == len(prompt.ids)
        assert prepare(service, chat, add_special_tokens=True, **cut).prompts[0].ids == prompt.ids


def test_every_other_cut_of_a_text_keeps_its_bos_and_ids_stay_as_given(make_service, prepare):
    tokenizer = framed("<|im_start|> $A")
    service, ids = make_service(tokenizer), tokenizer.encode(TEXT)
    assert prepare(service, TEXT, mean_gen_len=61).prompts[0].ids == (1, *ids[-2:])
    assert prepare(service, ids, truncate_prompt_tokens=3).prompts[0].ids == tuple(ids[-3:])
    scorer = Scorer(service, ScoringRules(options=Options(truncate_prompt_tokens=3)))
    [planned] = asyncio.run(scorer.plan(TEXT, [[9]])).texts
    assert list(planned.sequences()) == [((1, *ids[-2:]), (9,), ())]


def test_a_cut_that_leaves_none_of_the_text_is_refused(make_service, prepare):
    with pytest.raises(InvalidRequestError, match="none of the text"):
        prepare(make_service(framed("<|im_start|> $A")), "a b c", truncate_prompt_tokens=1)


def test_a_token_that_the_embedding_lacks_is_the_callers_mistake(make_service, prepare):
    service = make_service(vocab_size=30_000, context_len=100)
    rare = shared_tokenizer().decode([40_000])
    attempts = {
        "prompt": lambda: prepare(service, rare),
        "messages": lambda: prepare(service, Chat(messages=[{"role": "user", "content": rare}])),
        "context": lambda: asyncio.run(Scorer(service, ScoringRules()).plan(rare, ["."])),
        "continuations": lambda: asyncio.run(Scorer(service, ScoringRules()).plan(".", [rare])),
    }
    for param, attempt in attempts.items():
        with pytest.raises(InvalidRequestError, match=f"^{param} holds the token .*40000"):
            attempt()
    (request,) = prepare(service, "a", bad_words=[rare]).requests
    assert request.sampling.id_range[1] < 30_000
    assert asyncio.run(service.detokenize([40_000])) == rare


class Endless:
    """An engine whose sequences each give one token at a time, `length` times."""

    def __init__(self, length=10**9):
        self.length, self.is_cancelled = length, False

    async def submit(self, requests):
        self.count = len(requests)
        return self

    async def __aiter__(self):
        for left in reversed(range(self.length)):
            finish = None if left else Finish.EOS_TOKEN
            delta = Delta("a", (OutputToken(5, b"a", 0, None),), finish=finish)
            yield dict.fromkeys(range(self.count), delta)

    def cancel(self):
        self.is_cancelled = True


@pytest.mark.parametrize("max_tokens", [None, -1, 100_000])
def test_the_reply_limit_counts_what_is_produced(make_service, max_tokens):
    async def reply(engine, **more):
        service = make_service(None, engine, Limits(max_reply_entries=1000), context_len=2**17)
        call = await service.start(["a"], Options(n=3, logprobs=20, max_tokens=max_tokens, **more))
        return await call.whole()

    assert [choice.text for choice in asyncio.run(reply(Endless(15)))] == ["a" * 15] * 3
    with pytest.raises(InvalidRequestError, match=r"grew to too many .* the limit is 1000"):
        asyncio.run(reply(engine := Endless(16)))
    assert engine.is_cancelled
    for certain in ({"ignore_eos": True}, {"min_tokens": 16}):
        with pytest.raises(InvalidRequestError, match="would hold"):
            asyncio.run(reply(None, **certain))


def test_max_tokens_minus_one_lifts_every_default(make_service):
    service = make_service(generation_config={"max_new_tokens": 9})
    call = asyncio.run(service.prepare(["a"], Options(max_tokens=-1), Options(max_tokens=16)))
    assert call.requests[0].stopping.max_tokens is None


def test_processed_logprobs_are_never_silently_raw(make_service, prepare):
    asked = {"logprobs_mode": "processed_logprobs", "temperature": 0.5, "prompt_logprobs": 0}
    call = prepare(make_service(), TEXT, **asked, max_tokens=0)
    assert (call.requests[0].logprobs.temperature, call.warnings) == (0.5, ())
    for other in ({"top_k": 3}, {"temperature": 0}):
        assert "Only a temperature" in prepare(make_service(), TEXT, **asked | other).warnings[0]
        with pytest.raises(InvalidRequestError, match=r"^logprobs_mode"):
            prepare(make_service(), TEXT, **asked | other, max_tokens=0)


def test_a_servers_seed_and_generation_config(make_service, prepare):
    config = ServiceConfig(seed=1, generation_config={"top_k": 3})
    one, other = (make_service(config=config, generation_config={"top_p": 0.5}) for _ in "ab")
    first, second, again = (prepare(service, "a").requests[0] for service in (one, one, other))
    assert first.seed == again.seed != second.seed
    assert (first.sampling.top_k, first.sampling.top_p) == (3, 1)


def test_a_calls_sequences_share_tables_that_are_already_built(make_service, prepare):
    call = prepare(make_service(), "a", n=3, bad_words=["red fox"])
    first, *others = pickle.loads(pickle.dumps(call.requests))
    assert {"_bans", "id_range"} <= vars(first.sampling).keys()
    assert all(other.sampling is first.sampling for other in others)


def test_the_table_of_bans_agrees_with_its_definition():
    rng = random.Random(0)
    for _ in range(300):
        banned = tuple(tuple(rng.choices(range(3), k=rng.randint(1, 4))) for _ in range(5))
        output = rng.choices(range(3), k=rng.randint(0, 5))
        wanted = {ids[-1] for ids in banned if (*output, ids[-1])[-len(ids) :] == ids}
        assert set(Sampling(banned_sequences=banned).banned_after(output)) == wanted


def test_settings_that_can_change_a_reply_are_in_the_fingerprint(make_service):
    def fingerprint(**settings):
        return make_service(config=ServiceConfig(**settings), fingerprint="base").card.fingerprint

    assert fingerprint(served_model_names=("a",), limits=Limits(max_prompts=1)) == "base"
    changed = [{"chat_template": "{{ 1 }}"}, {"chat_template": "{{ 2 }}"}, {"seed": 0}]
    changed += [{"trust_special_tokens": True}, {"override_generation_config": {"top_k": 1}}]
    assert len({"base", *(fingerprint(**settings) for settings in changed)}) == 6


def with_tokens(*tokens):
    backend = tokenizers.Tokenizer.from_str(shared_tokenizer().to_json())
    backend.add_special_tokens(list(tokens))
    return Tokenizer(backend, {}, {}, {})


QWEN = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>")


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        (QWEN, "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|>"),
        (("[PREFIX]", "[MIDDLE]", "[SUFFIX]"), "[SUFFIX]\nb[PREFIX]a = "),
    ],
)
def test_a_suffix_makes_the_models_own_prompt(make_service, prepare, tokens, text):
    tokenizer = with_tokens(*tokens)
    service = make_service(tokenizer, generation_config={"mean_gen_len": 63})
    (request,) = prepare(service, "a = ", suffix="\nb", stop_token_ids=[9]).requests
    assert list(request.prompt_ids) == tokenizer.encode(text)
    ends = {9, *map(tokenizer.backend.token_to_id, [*tokens, "<|endoftext|>", "<file_sep>"])}
    assert set(request.stopping.token_ids) == ends


def test_a_suffix_that_cannot_take_effect_is_refused(make_service, prepare):
    able = make_service(with_tokens(*QWEN))
    cases = [(make_service(), "a", {}), (able, [5], {}), (able, "a", {"echo": True})]
    for service, source, more in [*cases, (able, "a", {"truncate_prompt_tokens": 9})]:
        with pytest.raises(InvalidRequestError, match=r"^suffix "):
            prepare(service, source, suffix="b", **more)
    assert prepare(make_service(), [5], suffix="").prompts[0].ids == (5,)
