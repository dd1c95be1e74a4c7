"""The `truetoken` command. Commands import what is heavy only when they run."""

import io
import os
import sys

from truetoken.errors import TruetokenError, UsageError

INTERRUPTED = 130  # the shell's status for Ctrl-C
_WRONG_USAGE = 2


def main() -> None:
    # Set before anything imports NumPy: its BLAS threads would compete with the kernels'.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from truetoken.cli.commands import run

        run(sys.argv[1:])
        sys.stdout.flush()
    except TruetokenError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_WRONG_USAGE if isinstance(error, UsageError) else 1)
    except BrokenPipeError:  # the reader has seen enough, and Python must not flush again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
