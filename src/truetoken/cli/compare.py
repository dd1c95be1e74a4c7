"""`truetoken compare`."""

import json
import os
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from truetoken.cli.flags import Only
from truetoken.cli.local import StartFlag, WindowFlags, open_llm
from truetoken.config import COMPARE_WINDOW, MAX_DIFFERENCES, EngineConfig
from truetoken.errors import field_names
from truetoken.files.jobs.columns import EncodingFlag, VerbatimFlag
from truetoken.files.lines import FileError
from truetoken.files.opening import STANDARD, naming_failure, open_input
from truetoken.files.reader import Notes
from truetoken.files.whole_text import WholeText
from truetoken.reports.html import comparison_page
from truetoken.reports.summary import comparison_text
from truetoken.settings import REQUIRED, Topic, flag, flag_of

_PER_MODEL = ("revision", "dtype", "quantization", "backend", "device")
_SHARED = (
    "tokenizer",
    "download_dir",
    "trust_remote_code",
    "threads",
    "kv_cache_dir",
    "kv_cache_disk",
)
_FLAGS = {"window": "--window", "stride": "--stride", "start_token": "--start-token"}


def _for_b(name: str) -> Any:
    """B's own flag for one of the engine's settings, with the same words for its values."""
    [own] = (flag_of(field) for field in fields(EngineConfig) if field.name == name)
    return flag(None, Topic.ENGINE, f"--{name}, for B alone.", synonyms=own.synonyms if own else {})


@dataclass(frozen=True, kw_only=True)
class CompareFlags(WindowFlags, StartFlag, EncodingFlag, VerbatimFlag):
    a: str = flag(
        REQUIRED, Topic.COMMAND, "The reference: a model, named as for `serve`.", is_positional=True
    )
    b: str = flag(REQUIRED, Topic.COMMAND, "The model to measure against it.", is_positional=True)
    file: str = flag(
        REQUIRED, Topic.FILES, "A text, or a file of rows; - is standard input.", is_positional=True
    )
    column: str | None = flag(None, Topic.FILES, "In a file of rows, the texts' column.")
    json_file: str | None = flag(
        None, Topic.FILES, "A file for the figures; - is standard output.", "--json"
    )
    html_file: str | None = flag(None, Topic.FILES, "A file for a page with plots.", "--html")
    b_revision: str | None = flag(None, Topic.MODEL, "--revision, for B alone.")
    b_dtype: Literal["float32", "bfloat16", "int8"] | None = _for_b("dtype")
    b_quantization: Literal["int8"] | None = _for_b("quantization")
    b_backend: Literal["auto", "native", "torch"] | None = _for_b("backend")
    b_device: str | None = _for_b("device")
    differences: int = flag(
        10, Topic.COMMAND, "How many of the largest to show.", low=0, high=MAX_DIFFERENCES
    )


def compare(
    flags: CompareFlags, engine: Annotated[EngineConfig, Only(*_PER_MODEL, *_SHARED)]
) -> None:
    """Measure how two models differ on a text: perplexity, KL divergence and agreement."""
    own = {name: value for name in _PER_MODEL if (value := getattr(flags, f"b_{name}"))}
    cache_tokens = 2 * (flags.window or COMPARE_WINDOW)
    first = replace(engine, model=flags.a, speculation=False, max_cache_tokens=cache_tokens)
    second = replace(first, model=flags.b, **own)
    writers = ((flags.json_file, _as_json), (flags.html_file, comparison_page))
    outputs = {name: write for name, write in writers if name}
    if flags.json_file and flags.json_file == flags.html_file:
        raise FileError("--json and --html name one file")
    for name in outputs:
        _check_writable(name)

    with ExitStack() as stack:
        source = stack.enter_context(
            open_input(flags.file, *outputs, encoding=flags.encoding, verbatim=flags.verbatim)
        )
        text = WholeText(source, flags.column)
        with closing(Notes(source)) as notes:
            if not sum(map(len, text.parts(notes))):
                raise FileError(f"{source.name} holds no text")
        a, b = (stack.enter_context(open_llm(config)) for config in (first, second))
        with field_names({**_FLAGS, "texts": source.name}):
            rules = {name: getattr(flags, name) for name in (*_FLAGS, "differences")}
            figures = a.compare(b, text, separator="", **rules).to_dict()
    report = {"version": figures["version"], "file": source.name, **figures}

    for name, write in outputs.items():
        data = write(report).encode(errors="backslashreplace")
        with naming_failure(f"cannot write {name}"):
            (sys.stdout.buffer.write if name == STANDARD else Path(name).write_bytes)(data)
    print(comparison_text(report), file=sys.stderr if STANDARD in outputs else sys.stdout)


def _check_writable(name: str) -> None:
    """Before the work, which may take hours."""
    path = Path(name)
    if name != STANDARD and (
        path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise FileError(f"cannot write {name}")


def _as_json(report: Any) -> str:
    return json.dumps(report, ensure_ascii=False, indent=1) + "\n"
