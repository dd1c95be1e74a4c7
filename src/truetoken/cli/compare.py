"""`truetoken compare`."""

import asyncio
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from truetoken.cli.comparison.text import Text, token_ids
from truetoken.cli.flags import Only
from truetoken.cli.local import StrideFlag, open_session, unescape
from truetoken.config import EngineConfig, ServiceConfig
from truetoken.errors import InvalidRequestError, field_names
from truetoken.files.jobs.columns import EncodingFlag
from truetoken.files.lines import FileError
from truetoken.files.opening import STANDARD, naming_failure, open_input
from truetoken.library.arguments import start_ids
from truetoken.library.progress import Progress
from truetoken.library.rolling import Rolling
from truetoken.reports.html import as_html
from truetoken.reports.summary import as_text
from truetoken.service import TokenizedContinuations, checks
from truetoken.settings import REQUIRED, Topic, flag

if TYPE_CHECKING:
    from truetoken.library.session import Session

_WINDOW = 2048
_PER_MODEL = ("revision", "dtype", "quantization", "backend")
_SHARED = ("tokenizer", "download_dir", "device", "trust_remote_code", "threads")
_FLAGS = {"window": "--window", "stride": "--stride", "start_token": "--start-token"}


@dataclass(frozen=True, kw_only=True)
class CompareFlags(StrideFlag, EncodingFlag):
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
    b_dtype: str | None = flag(None, Topic.ENGINE, "--dtype, for B alone.")
    b_quantization: str | None = flag(None, Topic.ENGINE, "--quantization, for B alone.")
    b_backend: str | None = flag(None, Topic.ENGINE, "--backend, for B alone.")
    window: int | None = flag(
        None, Topic.COMMAND, f"Tokens read at once; by default {_WINDOW}, if they fit.", low=2
    )
    start_token: str | None = flag(
        None, Topic.COMMAND, "The token before the text; by default BOS, or else EOS."
    )
    differences: int = flag(10, Topic.COMMAND, "How many of the largest to show.", low=0, high=1000)


def compare(
    flags: CompareFlags, engine: Annotated[EngineConfig, Only(*_PER_MODEL, *_SHARED)]
) -> None:
    """Measure how two models differ on a text: perplexity, KL divergence and agreement."""
    own = {name: value for name in _PER_MODEL if (value := getattr(flags, f"b_{name}"))}
    window, json_output, html_output = flags.window, flags.json_file, flags.html_file
    with field_names({name: f"--b-{name}" for name in own}):
        checked = checks.engine_config(own)
    first = replace(
        engine, model=flags.a, speculation=False, max_cache_tokens=2 * (window or _WINDOW)
    )
    second = replace(first, model=flags.b, **{name: getattr(checked, name) for name in own})
    outputs = {
        name: write for name, write in ((json_output, _as_json), (html_output, as_html)) if name
    }
    if json_output and json_output == html_output:
        raise FileError("--json and --html name one file")
    for name in outputs:
        _check_writable(name)

    with ExitStack() as stack:
        source = stack.enter_context(open_input(flags.file, *outputs, encoding=flags.encoding))
        text = Text(source, flags.column)
        if not (num_bytes := sum(len(piece.encode()) for piece in text)):
            raise FileError(f"{source.name} holds no text")
        sessions = [
            stack.enter_context(closing(open_session(config, ServiceConfig())))
            for config in (first, second)
        ]
        with field_names(_FLAGS):
            figures = _measure(sessions, text, num_bytes, flags)
    report = {"version": 1, "file": source.name, "bytes": num_bytes, **figures}
    report["a"]["name"], report["b"]["name"] = _name(first), _name(second)

    for name, write in outputs.items():
        data = write(report).encode(errors="backslashreplace")
        with naming_failure(f"cannot write {name}"):
            (sys.stdout.buffer.write if name == STANDARD else Path(name).write_bytes)(data)
    print(as_text(report), file=sys.stderr if STANDARD in outputs else sys.stdout)


def _measure(
    sessions: list["Session"],
    text: Text,
    num_bytes: int,
    flags: CompareFlags,
) -> dict[str, Any]:
    from truetoken.cli.comparison.measure import Divergence, Fit, share_tokens

    cards = [session.service.card for session in sessions]
    for card in cards:
        if card.is_encoder_decoder:
            raise InvalidRequestError(f"compare needs decoder-only models, and {card.name} is not")
    shorter = min(cards, key=lambda card: card.context_len)
    rolling = Rolling.of(shorter, flags.window or min(_WINDOW, shorter.context_len), flags.stride)
    start_token = flags.start_token and unescape(flags.start_token)

    def windows(session: "Session") -> Iterator[TokenizedContinuations]:
        start = session.run(lambda service: start_ids(service, start_token))
        return rolling.windows(start, token_ids(session, text))

    a, b = (Fit(session.service, num_bytes) for session in sessions)
    is_shared = share_tokens(a.service, b.service)
    with closing(Progress(num_bytes * (1 if is_shared else 2), "B")) as progress:
        if is_shared:
            divergence = Divergence(a, b, num_bytes, flags.differences)
            asyncio.run(progress.during(divergence.measure(windows(sessions[0]), progress)))
        else:
            for fit, session in zip((a, b), sessions, strict=True):
                asyncio.run(progress.during(fit.score(windows(session), progress)))
    if not (a.offset and b.offset):
        raise FileError(f"{text.source.name} holds no text")
    return {
        "window": rolling.size,
        "stride": rolling.stride,
        "same_tokenizer": is_shared,
        **(divergence.report() if is_shared else dict.fromkeys(("kl_mean", "top1_agreement"))),
        "a": a.report(),
        "b": b.report(),
    }


def _check_writable(name: str) -> None:
    """Before the work, which may take hours."""
    path = Path(name)
    if name != STANDARD and (
        path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise FileError(f"cannot write {name}")


def _name(config: EngineConfig) -> str:
    """With the settings that tell two runs of one checkpoint apart."""
    changed = [
        f"{x} {getattr(config, x)}"
        for x in _PER_MODEL
        if getattr(config, x) != getattr(EngineConfig, x)
    ]
    return f"{config.model} ({', '.join(changed)})" if changed else config.model


def _as_json(report: Any) -> str:
    return json.dumps(report, ensure_ascii=False, indent=1) + "\n"
