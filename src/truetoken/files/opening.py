"""Opens a command's input file, and words the system's errors."""

import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from truetoken.files.lines import FileError, Source, open_source
from truetoken.files.unchanged import UnchangedFile

STANDARD = "-"


@contextmanager
def open_input(
    name: str, *outputs: str, encoding: str | None = None, verbatim: bool = False
) -> Iterator[Source]:
    """Opens an input. Refuses one that is also an output, or that changes while it is open.

    A pipe is copied, since it is read twice.
    """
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
            is_copied = not (stat.S_ISREG(own.st_mode) and file.tell() == 0)
            if is_copied:
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
            watched = UnchangedFile(file.fileno(), shown)
            reader = stack.enter_context(io.BufferedReader(watched))
            source = open_source(shown, reader, encoding, verbatim)
        yield replace(source, digest=watched.digest)
        with naming_failure(f"cannot read {shown}"):
            watched.check_whole(None if is_copied or name == STANDARD else name)


@contextmanager
def naming_failure(action: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has seen enough, and the command line exits quietly
    except OSError as error:
        raise FileError(f"{action}: {(error.strerror or str(error)).lower()}{advice}") from None
