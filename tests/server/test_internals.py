"""What we rely on in Ray and uvicorn although it is not public. A failure names what has moved."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import truetoken

SOURCE = Path(truetoken.__file__).parent
OWNERS = {"ray": "cluster/ray_internals.py", "uvicorn": "server/http_server.py"}
# By file, patterns for what we define over, call, or expect the package itself to call.
RELIED_ON = {
    "ray/_private/node.py": [r"def start_api_server\(", r"self\.start_api_server\("],
    "ray/_private/utils.py": [r"def get_dashboard_dependency_error\(\)"],
    "ray/_private/services.py": [r"if ray\._private\.utils\.get_dashboard_dependency_error\(\)"],
    "ray/_private/state.py": [r"def available_resources_per_node\(\)"],
    "ray/_private/worker.py": [r'"_node_ip_address"', r"def print_to_stdstream\(data, ignore_"],
    "ray/_private/ray_constants.py": [r'"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"'],
    "ray/serve/_private/replica.py": [r'= add_port_to_grpc_server\(self\._server, "\[::\]:0"\)'],
    "ray/serve/api.py": [r"def delete\(name: str, _blocking"],
    "uvicorn/server.py": [
        *(rf"async def {name}\(self" for name in ("startup", "on_tick", "shutdown")),
        r"self\.lifespan = config\.lifespan_class\(config\)",
        r"self\.server_state\.connections",
    ],
    "uvicorn/protocols/http/httptools_impl.py": [
        *(rf"def on_{name}\(self" for name in ("message_begin", "headers_complete", "body")),
        *(rf"def {name}\(self" for name in ("on_response_complete", "send_400_response")),
        *(rf"self\.{name}\b" for name in ("parser", "url", "headers", "timeout_keep_alive")),
        *(rf"self\.cycle\.{name}\b" for name in ("disconnected", "message_event")),
        r"self\.cycle\.response_complete",
        *(rf"def {name}\(self" for name in ("_unset_keepalive_if_required", "on_message_complete")),
    ],
}


@pytest.mark.parametrize("file", RELIED_ON)
def test_the_internals_are_where_we_expect_them(file):
    package = file.partition("/")[0]
    path = Path(find_spec(package).origin).parents[1] / file
    text = path.read_text() if path.exists() else ""
    moved = [pattern for pattern in RELIED_ON[file] if not re.search(pattern, text)]
    assert not moved, f"{file} has changed; update {OWNERS[package]}"


def test_each_packages_internals_are_used_in_one_file():
    def users(pattern):
        files = (path for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text()))
        return {str(path.relative_to(SOURCE)) for path in files}

    assert users(r"ray(\.\w+)*\._private|_node_ip_address|_blocking=") == {OWNERS["ray"]}
    assert users(r"(import|from) uvicorn") == {OWNERS["uvicorn"]}
    assert not users(r"(import|from) unittest")
