"""The hidden file beside a job's output, `.NAME.resume`, which says what the job is.

It is written when the job begins. The output alone says how far the job has come.

    {"version": 2, "settings": {...}, "num_rows": 1500, "date": "2026-12-31"}

`num_rows` counts the output's rows. With a row for each word or token, it is null until the end.
"""

import datetime
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truetoken.files.jobs.output import written_rows

VERSION = 2
INPUT, MODEL = "its input", "the model"  # two of the settings
PROMPT_OF_0_2_0 = "Give each text one of these labels: {labels}.\n\nText: {text}\nLabel:"
# What a job of 0.2.0 has for the flags that came later, by its command.
_LATER_FLAGS: dict[str, dict[str, Any]] = {
    "classify": {"--start-token": None},
    "score": {
        **dict.fromkeys(("--by", "--start-token", "--temperature", "--window")),
        "--within-word": False,
    },
}


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What a job settles by itself when it begins, and keeps when it is resumed."""

    date: datetime.date = field(default_factory=datetime.date.today)  # for a chat template
    has_error_column: bool = True
    # 0.2.0 began it, so it keeps that release's start token, default prompt, order and treatment
    # of labels, spaces beside a separator, commas and decimal points, and guard against formulas.
    follows_0_2_0: bool = False


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    settings: Mapping[str, Any]  # what decides the results, by the names that a user knows
    num_rows: int | None  # of the finished output, where that is known
    conventions: Conventions

    @property
    def is_table(self) -> bool:
        return self.settings.get("--output-format") in ("csv", "tsv")

    def as_json(self) -> str:
        head = {"version": VERSION, "settings": self.settings, "num_rows": self.num_rows}
        return json.dumps(head | {"date": self.conventions.date.isoformat()})


class UnreadableRecordError(Exception):
    """Its text completes the sentence "cannot resume out.csv: ..."."""


def record_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.resume")


def without_release(fingerprint: str) -> str:
    """What is left names the checkpoint, the arithmetic and the settings that change a result."""
    return re.sub(r"^truetoken-[^-]+-", "", fingerprint)


def read_record(output: Path) -> JobRecord:
    """The record of this output, in any version up to ours. Raises UnreadableRecordError."""
    path = record_path(output)
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] == 1:
            return _from_version_1(dict(stored["settings"]), output)
        if stored["version"] != VERSION:
            raise UnreadableRecordError("a later version of truetoken began it")
        conventions = Conventions(date=datetime.date.fromisoformat(stored["date"]))
        settings, count = dict(stored["settings"]), stored["num_rows"]
        num_rows = None if count is None else int(count)
        return JobRecord(settings=settings, num_rows=num_rows, conventions=conventions)
    except (OSError, ValueError, LookupError, TypeError):
        reason = f"{path.name}, which says how it was made, is lost or damaged"
        raise UnreadableRecordError(reason) from None


def _from_version_1(settings: dict[str, Any], output: Path) -> JobRecord:
    """Version 1 had only the settings, with the release in the model's fingerprint.

    Its file's time is that of the job's start, and its table had an error column only if needed.
    """
    header = next(written_rows(output, is_table=True), b"")
    conventions = Conventions(
        date=datetime.date.fromtimestamp(record_path(output).stat().st_mtime),
        has_error_column=bool(re.search(rb"[,\t]error(_\d+)?\n$", header)),
        follows_0_2_0=True,
    )
    settings |= _LATER_FLAGS.get(settings["the command"], {})
    settings[MODEL] = list(map(without_release, settings[MODEL]))
    return JobRecord(settings=settings, num_rows=None, conventions=conventions)
