"""The kernels' tests again, with the kernels built for AddressSanitizer and alignment checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "tools" / "sanitize_cuda.sh"
# One encoding of each kind of codec. `make cuda-check` takes them all, and the models too.
SOME = "not (every_encoding or (segments and grouped)) or (every_encoding and (BF16 or Q3_K))"
READS_TOO_FAR = """
from truetoken.kernels.cuda.emulator import EmulatedGpu
from truetoken.kernels.cuda.planner import _ADD, along_rows
memory = (gpu := EmulatedGpu()).allocate(40)
rows = (memory.address, 0)
gpu.launch([along_rows(_ADD, 1, 11, out=rows, x=rows, width=11)])
"""


def sanitized(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "TRUETOKEN_TEST_GPU"}
    return subprocess.run(
        [SCRIPT, sys.executable, *arguments], capture_output=True, text=True, env=env
    )


def test_no_kernel_leaves_its_memory():
    tests = Path(__file__).with_name("test_operations.py")
    done = sanitized(
        "-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider", tests, "-k", SOME
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_one_that_did_would_be_seen():
    assert "heap-buffer-overflow" in sanitized("-c", READS_TOO_FAR).stderr
