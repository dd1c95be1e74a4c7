"""The `truetoken` command. Commands import what is heavy only when they run."""

import os
import sys

from truetoken.errors import TruetokenError

INTERRUPTED = 130  # the shell's status for Ctrl-C


def main() -> None:
    # Set before anything imports NumPy: its BLAS threads would compete with the kernels'.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from truetoken.cli.commands import run

        run(sys.argv[1:])
    except TruetokenError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
