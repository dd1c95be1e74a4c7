"""Opens a command's input file, and words the system's errors."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from truetoken.cli.rows.lines import FileError, Source, open_source

STANDARD = "-"


@contextmanager
def open_input(
    name: str, *outputs: str, encoding: str | None = None, verbatim: bool = False
) -> Iterator[Source]:
    """Refuses an input that is one of the outputs. A pipe is copied, since it is read twice."""
    if "://" in name:
        raise FileError(f"cannot read {name}: download it first, or pipe it in as the file -")
    shown = "standard input" if name == STANDARD else name
    with ExitStack() as stack:
        with naming_failure(f"cannot read {shown}"):
            file = sys.stdin.buffer
            if name != STANDARD:
                file = stack.enter_context(Path(name).open("rb"))
            own = os.fstat(file.fileno())
            for output in outputs:
                with suppress(OSError):
                    other = os.stat(sys.stdout.fileno() if output == STANDARD else output)  # noqa: PTH116
                    if stat.S_ISREG(own.st_mode) and os.path.samestat(own, other):
                        raise FileError("the output is the input file; choose another")
            if not (stat.S_ISREG(own.st_mode) and file.tell() == 0):
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
            source = open_source(shown, file, encoding, verbatim)
        yield source


@contextmanager
def naming_failure(action: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has seen enough, and the command line exits quietly
    except OSError as error:
        raise FileError(f"{action}: {(error.strerror or str(error)).lower()}{advice}") from None
