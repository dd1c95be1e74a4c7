"""`make gpu-check` itself, at its smallest sizes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TOOL = Path(__file__).parents[2] / "tools" / "gpu_check"


def test_a_part_that_fails_hides_no_other(tmp_path):
    (sanitizer := tmp_path / "compute-sanitizer").write_text(
        "#!/bin/sh\necho an invalid read; exit 1"
    )
    sanitizer.chmod(0o755)
    env = os.environ | {"TRUETOKEN_CUDA": "emulate", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [sys.executable, TOOL, "--small", "--parts", "sanitizer", "sweep", "speed"]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    endings = dict(line.split() for line in done.stdout.splitlines()[-6:])
    failed = dict.fromkeys(("memcheck", "synccheck", "racecheck"), "FAILED")
    assert endings == failed | dict.fromkeys(("compile", "sweep", "speed"), "ok"), done.stdout
    assert done.returncode == 1
    assert "an invalid read" in done.stdout
    assert "Q4_K_M, exact decode" in done.stdout
