import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest
from support import growing_bodies
from support.gpus import IS_THOROUGH

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def test_every_route_with_a_body_is_grown(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    with_body = {
        f"{method.upper()} {path}"
        for path, methods in paths.items()
        for method, described in methods.items()
        if "requestBody" in described
    }
    assert with_body <= growing_bodies.BODIES.keys()


def test_a_body_under_2_mb_is_refused_cheaply():
    """In processes of their own, whose memory and processor time no other test shares."""
    share = "1" if IS_THOROUGH else "0.2"

    def cases_of(routes):
        command = [sys.executable, growing_bodies.__file__, "0", share, *routes]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
        return list(map(json.loads, lines))

    routes = list(growing_bodies.BODIES)
    with ThreadPoolExecutor(2) as threads:
        cases = [*chain(*threads.map(cases_of, (routes[::2], routes[1::2])))]
    assert max(case["size"] for case in cases) < 2_000_000
    failed = {(case["route"], case["status"]) for case in cases if case["status"] >= 500}
    # Ollama's protocol has 503 for a full queue.
    assert all(status == 503 and route.startswith("POST /api/") for route, status in failed)
    refused = [case for case in cases if case["status"] != 200 and not case["is_servable"]]
    assert {case["route"] for case in refused} >= set(routes) - {"POST /v1/messages/count_tokens"}
    assert not [case for case in refused if case["bytes"] >= 100e6 or case["held_s"] >= 0.2]
