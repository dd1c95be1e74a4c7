"""The real caikit-nlp-client, which pins old packages and so gets an environment of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from compat.caikit_callers import ANSWER, CAIKIT_NAME, QUESTION

pytestmark = pytest.mark.slow

CLIENT = "caikit-nlp-client==0.0.8"
HERE = Path(__file__).parent

both = pytest.mark.parametrize("protocol", ["grpc", "http"])


@pytest.fixture(scope="module")
def client_python():
    """Made once and kept under build/."""
    folder = HERE.parents[1] / "build" / f"caikit-client-{sys.implementation.cache_tag}"
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not (python.exists() and stamp.exists() and stamp.read_text() == CLIENT):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-I", "-m", "pip", "install", "--quiet", CLIENT], check=True)
        stamp.write_text(CLIENT)
    return python


@pytest.fixture(scope="module")
def seen(client_python, t5_server):
    arguments = [t5_server.url, t5_server.grpc_address, CAIKIT_NAME, QUESTION]
    done = subprocess.run(
        [client_python, "-I", HERE / "real_client.py", *arguments],
        env=os.environ | {"no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@both
def test_it_gets_the_answer_whole_and_streamed(seen, protocol):
    saw = seen[protocol]
    assert saw["whole"] == "".join(saw["chunks"]) == ANSWER
    assert len(saw["chunks"]) > 1
    assert saw["limited"] == "74"
    assert saw["preserved"] == QUESTION + ANSWER


@both
def test_it_raises_our_errors_whole_and_streamed(seen, protocol):
    for error in seen[protocol]["wrong_model"]:
        assert error.startswith("RuntimeError") and CAIKIT_NAME in error
    for error in seen[protocol]["wrong_value"]:
        assert error.startswith("RuntimeError") and "top_p" in error


def test_it_lists_the_same_parameters_over_both(seen):
    grpc, http = seen["grpc"]["parameters"], seen["http"]["parameters"]
    assert set(grpc) == {"text", *http} and len(grpc) == 20
    assert (grpc["seed"], http["seed"], http["stop_sequences"]) == ("uint64", "integer", "array")
    penalty = {"start_index": "integer", "decay_factor": "number"}
    assert http["exponential_decay_length_penalty"] == penalty


def test_stops_and_misspelt_options_over_http(seen):
    assert seen["stopped"] == "74 deg"
    assert seen["misspelt"].startswith("RuntimeError") and "max_tokens" in seen["misspelt"]
