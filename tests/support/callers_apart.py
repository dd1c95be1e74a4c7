"""Shows that what one key is told does not depend on another key's prompts, on every route."""

import secrets

KEYS = ("ann-secret", "bob-secret")
QUESTION = {"type": "predicate", "instructions": "?"}


def bodies(text, model):
    """A request about this text for each route that reads a prompt."""
    chat, one = [{"role": "user", "content": text}], {"max_tokens": 1}
    caikit = {"model_id": model, "inputs": text, "parameters": {"max_new_tokens": 1}}
    return {
        "POST /v1/completions": {"prompt": text, "prompt_logprobs": 0, **one},
        "POST /v1/chat/completions": {"messages": chat, **one},
        "POST /completions": {"prompt": text, **one},
        "POST /chat/completions": {"messages": chat, **one},
        "PUT /api": {"prompts": [text], "tokens_to_generate": 1},
        "POST /v1/responses": {"input": text, "max_output_tokens": 1},
        "POST /v1/messages": {"messages": chat, **one},
        "POST /v1/loglikelihood": {"context": text, "continuations": [" a"]},
        "POST /v1/decisions": {"input": text, "questions": [QUESTION]},
        "POST /v1/systemone": {"state": text, "questions": {"a": {"type": "noul"}}},
        "POST /api/v1/task/text-generation": caikit,
        "POST /api/v1/task/server-streaming-text-generation": caikit,
    }


def cached_tokens(server, route, body, key):
    """As the log has it, since some protocols' replies do not say."""
    method, path = route.split()
    response = server.http.request(method, path, json=body, headers={"x-api-key": key})
    assert response.status_code == 200, response.text
    name = response.headers["x-request-id"]
    return int(server.wait_for_log(rf"id={name} .* cached_tokens=(\d+)")[1])


def check_every_route(server):
    """Each key finds its own prompt cached, and no more of the other's than of any other text."""
    ann, bob = KEYS
    for route in bodies("", server.model):
        secret, other = (f"{mark}{secrets.token_hex(24)} is my number." for mark in "xy")

        def cached(key, text, route=route, **more):
            return cached_tokens(server, route, bodies(text, server.model)[route] | more, key)

        cached(ann, secret)
        unrelated = cached(bob, other)
        assert cached(bob, secret) < unrelated + 24 < cached(ann, secret), route
        salted = [cached(key, secret, cache_salt=route) for key in (ann, bob, ann)]
        assert salted[0] == salted[1] < salted[2] - 24, route
