"""The driver's side of the backend, through NVIDIA's bindings and a mock of the driver itself."""

import ctypes.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.tiny_model import tiny_model

pytestmark = pytest.mark.slow

MOCKED = (sys.executable, str(Path(__file__).with_name("mock_driver.py")))
MAIN = "import sys; from truetoken.cli import main; sys.exit(main())"
NATIVE = ("--backend", "native", "--device")


def failure(*flags, command=(*MOCKED, MAIN), env=None):
    """The one line that scoring fails with."""
    arguments = [*command, "score", "-", "--model", tiny_model(), *flags]
    env = os.environ | {"TRUETOKEN_CUDA": ""} | (env or {})
    done = subprocess.run(arguments, input="Hi", capture_output=True, text=True, env=env)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    return line


def without(*modules):
    hiding = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))"
    return sys.executable, "-c", f"{hiding}; {MAIN}"


GENERATING = """
import sys, truetoken
with truetoken.LLM(sys.argv[1], threads=1, backend="native", device=sys.argv[2]) as llm:
    prompts = ["The same start, and then " + ending for ending in ("one end.", "another.")]
    for reply in llm.generate(prompts, max_tokens=20, seed=1, top_logprobs=2, ignore_eos=True):
        print([(token.id, token.logprob) for token in reply.tokens])
    print([score.logprob for score in llm.score("", prompts)])
"""


def test_generating_and_scoring_give_the_cpus_bits_and_all_is_given_back(tmp_path):
    env = os.environ | {"TRUETOKEN_CUDA": "", "MOCK_REPORT": str(tmp_path / "report")}

    def printed(*command, device):
        arguments = [*command, GENERATING, tiny_model(), device]
        done = subprocess.run(arguments, capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert printed(*MOCKED, device="cuda:1") == printed(sys.executable, "-c", device="cpu")
    report = json.loads((tmp_path / "report").read_text())
    assert report["calls"]["cuGraphLaunch"] > 5
    assert report["calls"]["cuMemcpyDtoDAsync"] > 0
    assert report["left"] == {}


@pytest.mark.parametrize(
    ("gpu", "device", "message"),
    [
        ({"count": 0}, "cuda", "--device cuda: the NVIDIA driver finds 0 GPU(s) here"),
        ({}, "cuda:2", "--device cuda:2: the NVIDIA driver finds 2 GPU(s) here"),
        ({"version": 12080}, "cuda", "is for CUDA 12.8, and the kernels need one for CUDA 13"),
        ({"capability": [7, 0]}, "cuda", "Mock GPU 0 has compute capability 7.0"),
        ({"memory": 1 << 20}, "cuda", "too little memory"),
    ],
)
def test_a_gpu_that_will_not_do_is_one_line(gpu, device, message):
    assert message in failure(*NATIVE, device, env={"MOCK_GPU": json.dumps(gpu)})


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="a driver is installed")
@pytest.mark.parametrize("flags", [(*NATIVE, "cuda"), ("--device", "cuda")])
def test_with_no_driver_and_no_torch_there_is_one_line(flags):
    assert failure(*flags, command=without("torch")).endswith("no NVIDIA driver is installed here")


def test_a_missing_extra_and_a_wrong_setting_are_named():
    assert failure(*NATIVE, "cuda", command=without("cuda")).endswith('pip install ".[cuda]"')
    line = failure("--device", "cuda", command=without("cuda", "torch"))
    assert "unless --backend native is given" in line
    assert "TRUETOKEN_CUDA is 'yes'" in failure(*NATIVE, "cuda", env={"TRUETOKEN_CUDA": "yes"})
