"""Keys keep their callers apart, and logs and metrics tell them apart."""

import grpc
import pytest
from support.callers_apart import KEYS, bodies, cached_tokens, check_every_route
from support.serving import COMPLETIONS
from support.tiny_model import start_tiny_server

pytestmark = pytest.mark.slow

ROUTE, OLD, NEW = f"POST {COMPLETIONS}", "cy-old-0123456789", "cy-new-0123456789"


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.txt"
    path.write_text(f"cy {OLD}\ncy {NEW}\n")
    with start_tiny_server("--api-key", *KEYS, "--api-key-file", path, "--grpc-port", "0") as one:
        yield one
        assert not any(key in one.log() for key in (*KEYS, OLD, NEW, "Traceback")), one.log()


def test_a_key_finds_only_its_own_prompts_cached(keyed):
    check_every_route(keyed)


def test_no_salt_leads_into_another_keys_cache(keyed):
    body = bodies("A text that one key has sent.", keyed.model)[ROUTE]
    cached_tokens(keyed, ROUTE, body, KEYS[0])
    for salt in ("key-1", '["key-1", null]', 'key-1", null]'):
        assert cached_tokens(keyed, ROUTE, body | {"cache_salt": salt}, KEYS[1]) == 0


def test_grpc_has_the_same_caches(keyed):
    text = "Q" * 40
    cached_tokens(keyed, ROUTE, {"prompt": text, "max_tokens": 1}, KEYS[0])
    with grpc.insecure_channel(keyed.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        generate = channel.unary_unary("/caikit.runtime.Nlp.NlpService/TextGenerationTaskPredict")

        def cached(key, *more):
            metadata = [("mm-model-id", keyed.model), ("x-api-key", key), *more]
            _, call = generate.with_call(b"\n\x28" + text.encode(), metadata=metadata)
            name = dict(call.trailing_metadata())["x-request-id"]
            return int(keyed.wait_for_log(rf"id={name} .* cached_tokens=(\d+)")[1])

        assert cached(KEYS[1]) < 4 < 30 < cached(KEYS[0])
        assert cached(KEYS[0], ("cache-salt", "s")) == 0


def test_keys_of_one_name_share_their_cache_and_their_series(keyed):
    body = {"prompt": list(range(5, 45)), "max_tokens": 2, "ignore_eos": True}
    assert [cached_tokens(keyed, ROUTE, body, key) for key in (OLD, NEW)] == [0, 40]
    assert keyed.log().count(" key=cy ") == 2
    metrics = keyed.http.get("/metrics", headers={"x-api-key": KEYS[0]}).text
    for name, count in (("requests", 2), ("prompt_tokens", 80), ("generation_tokens", 4)):
        assert (
            f'truetoken:key_{name}_total{{key="cy",model_name="{keyed.model}"}} {count}.0'
            in metrics
        )


def test_the_operator_may_let_keys_share():
    with start_tiny_server("--api-key", *KEYS, "--share-prefix-cache") as server:
        body = {"prompt": list(range(5, 45)), "max_tokens": 1}
        assert [cached_tokens(server, ROUTE, body, key) for key in KEYS] == [0, 40]
