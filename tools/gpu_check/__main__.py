"""Checks both backends on a GPU, with no network, in under ten minutes: `make gpu-check`.

Each part is a process with a time limit, and reports by itself. The exit status is 1 if a part
fails. Speeds are printed beside their goals, and fail nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from truetoken.errors import TruetokenError
from truetoken.kernels.cuda.device import open_gpu
from truetoken.machine import usable_cores

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider")
OPERATIONS = "tests/cuda/test_operations.py"
# Checking for races is far slower than checking memory, so it takes each kernel only once or twice.
RACY = "Q4_K or BF16-int8 or rows or (segments and narrow) or recurrent or uneven or samples and 70"
# The bindings ask the driver for functions that it may lack, and we check its answers ourselves.
SANITIZER_FLAGS = ("--error-exitcode", "1", "--print-limit", "10", "--report-api-errors", "no")
PARTS = ("bits", "sanitizer", "sweep", "speed", "torch")


class Check(NamedTuple):
    name: str
    command: tuple[str, ...]
    seconds: int


def rounds_of(parts, device, small):
    """Lists of checks that may run together. Whatever is timed has the machine to itself."""
    together = []
    if "bits" in parts:
        files = (OPERATIONS, "tests/cuda/test_models.py", "tests/cuda/test_engine.py")
        workers = ("-n", str(max(1, min(8, usable_cores() - 3))))
        together.append(Check("bits", (*PYTEST, *workers, *files), 150))
    if "sanitizer" in parts:
        program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        for tool, chosen in (("memcheck", ""), ("synccheck", RACY), ("racecheck", RACY)):
            prefix = (program, "--tool", tool, *SANITIZER_FLAGS)
            together.append(Check(tool, (*prefix, *PYTEST, OPERATIONS, "-k", chosen), 150))
    scripts = {
        "sweep": (("sweep.py",), 60),
        "speed": (("speed.py",), 220),
        "torch": (("torch_backend.py", device), 120),
    }
    alone = [
        [Check(name, (sys.executable, str(HERE / file), *more, *["--small"] * small), seconds)]
        for name, ((file, *more), seconds) in scripts.items()
        if name in parts
    ]
    if not together:
        return alone
    # Otherwise each process would compile the same kernels, one at a time.
    compiling = Check("compile", (sys.executable, str(HERE / "compiling.py")), 40)
    return [[compiling], together, *alone]


def run(check):
    """Prints the check's output in one piece, and returns how it ended."""
    paths = filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH")))
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    env["HF_HUB_OFFLINE"] = "1"
    if not env.get("TRUETOKEN_CUDA"):
        env["TRUETOKEN_TEST_GPU"] = "1"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    started = time.monotonic()
    try:
        process = subprocess.Popen(check.command, cwd=ROOT, env=env, process_group=0, **streams)
    except OSError as error:
        output, ending = f"{error.filename} is not installed\n", "FAILED to start"
    else:
        try:
            output = process.communicate(timeout=check.seconds)[0]
            ending = "FAILED" if process.returncode else "ok"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, ending = process.communicate()[0], "FAILED to end in time"
    print(f"== {check.name}: {ending}, {time.monotonic() - started:.0f} s\n{output}", flush=True)
    return ending


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", help="mps and cpu check only torch")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="each then gets thrice the time")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the check itself")
    args = parser.parse_args()
    kind, _, number = args.device.partition(":")
    parts = args.parts or (PARTS if kind == "cuda" else ["torch"])
    if number:  # every part then sees that GPU alone
        os.environ["CUDA_VISIBLE_DEVICES"] = number
    if set(parts) != {"torch"}:
        try:
            print(f"On {open_gpu(0).description}\n", flush=True)
        except TruetokenError as error:
            sys.exit(f"error: {error}")
    endings = {}
    for checks in rounds_of(parts, kind, args.small):
        if args.parts:
            checks = [check._replace(seconds=3 * check.seconds) for check in checks]
        with ThreadPoolExecutor(len(checks)) as threads:
            endings |= zip((check.name for check in checks), threads.map(run, checks), strict=True)
    print(*(f"{name:10} {ending}" for name, ending in endings.items()), sep="\n")
    return int(set(endings.values()) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
