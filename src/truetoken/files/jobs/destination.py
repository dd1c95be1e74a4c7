"""Where a job writes, and what becomes of an earlier job's output there."""

import json
import logging
import math
import re
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from truetoken.config import ServiceConfig
from truetoken.errors import UsageError
from truetoken.files.jobs.output import Output, written_rows
from truetoken.files.jobs.record import (
    INPUT,
    MODEL,
    Conventions,
    JobRecord,
    UnreadableRecordError,
    read_record,
    record_path,
)
from truetoken.files.lines import FileError
from truetoken.files.opening import STANDARD, naming_failure
from truetoken.settings import Topic, flag

logger = logging.getLogger(__name__)

OUTPUT_FLAGS = ("--output", "--output-file", "-o")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".parquet", ".gz")


@dataclass(frozen=True)
class RestartFlags:
    resume: bool = flag(False, Topic.FILES, "Go on with the output of a run that was stopped.")
    overwrite: bool = flag(False, Topic.FILES, "Erase the output of a run that was stopped.")


class Destination:
    """Creating one finds the mistakes that can be told before a model loads."""

    def __init__(self, name: str, flags: RestartFlags) -> None:
        if flags.resume and flags.overwrite:
            raise UsageError("give --resume or --overwrite, not both")
        if "://" in name:
            raise FileError(f"cannot write {name}: the output is a local file")
        if Path(name).suffix.lower() in _OTHER_FORMATS:
            raise FileError(f"cannot write {name}: the output is JSONL, CSV or TSV")
        with naming_failure(f"cannot write {name}"):
            is_file = name != STANDARD and (Path(name).is_file() or not Path(name).exists())
        if flags.resume and not is_file:
            raise FileError("--resume needs a file to go on with; name it with --output")
        self.name, self._flags = name, flags
        self.path = Path(name).resolve() if is_file else None
        earlier = self.resumed_job()
        self.conventions = earlier.conventions if earlier else Conventions()

    def dated(self, config: ServiceConfig) -> ServiceConfig:
        """The configuration with the job's day: the one that it names, or else the first run's."""
        if config.chat_template_date:
            self.conventions = replace(self.conventions, date=config.chat_template_date)
        return replace(config, chat_template_date=self.conventions.date)

    @property
    def date_setting(self) -> dict[str, str]:
        """For the settings of a job that renders chats."""
        return {"--chat-template-date": self.conventions.date.isoformat()}

    def resumed_job(self) -> JobRecord | None:
        """The job to go on with, if that was asked for and it has written a row."""
        if not (self._flags.resume and self.path and _size_of(self.path)):
            return None
        try:
            record = read_record(self.path)
        except UnreadableRecordError as error:
            raise self.refusal(str(error)) from None
        rows = written_rows(self.path, is_table=record.is_table)
        return record if any(islice(rows, record.is_table, None)) else None

    def check_same_job(self, earlier: JobRecord, record: JobRecord) -> None:
        """A setting that the earlier release did not record cannot differ."""
        settings = json.loads(record.as_json())["settings"]
        if earlier.conventions.follows_0_2_0:  # which read no images
            settings[MODEL] = [re.sub(r"-images-\w+", "", name) for name in settings[MODEL]]
        if changed := [name for name, was in earlier.settings.items() if settings.get(name) != was]:
            reason = f"this run differs from the earlier one in {', '.join(changed)}"
            if changed == [MODEL] and earlier.conventions.follows_0_2_0:
                reason += "; if you changed nothing, 0.2.0 misread this model (see the changelog)"
            elif changed == [MODEL]:  # which may be the same weights on other hardware
                was, now = (" ".join(own[MODEL]) for own in (earlier.settings, settings))
                reason += f"; the fingerprint was {was}, and is {now}"
                reason += "; give the same model and flags as before"
            raise self.refusal(reason)

    def refusal(self, reason: str) -> FileError:
        advice = "--overwrite, in place of --resume, starts again"
        return FileError(f"cannot resume {self.name}: {reason}; {advice}")

    def refuse_to_erase(self, input_digest: str, num_rows: int) -> None:
        """Raises FileError if starting this job would erase the rows of an unfinished one."""
        path, is_asked = self.path, self._flags.resume or self._flags.overwrite
        if is_asked or not (path and _size_of(path) and record_path(path).exists()):
            return
        try:
            record = read_record(path)
        except UnreadableRecordError:
            held = "rows of a run that may be unfinished"
        else:
            done = sum(1 for _ in written_rows(path, is_table=record.is_table)) - record.is_table
            total = record.num_rows
            if record.conventions.follows_0_2_0 and record.settings.get(INPUT) == input_digest:
                total = num_rows
            if done <= 0 or done >= (total or math.inf):
                return
            held = f"{done:,} rows of a run that may be unfinished"
            held = f"{done:,} of the {total:,} rows of an unfinished run" if total else held
        raise FileError(
            f"{self.name} holds {held}; add --resume to go on with it, or --overwrite to erase it"
        )

    def begin(self, output: Output, record: JobRecord) -> None:
        """Empties the output first, so that no row ever stands beside another job's record."""
        if self.path is None:
            return
        output.keep(0)
        if not self.save(record):
            logger.warning(
                "%s cannot be written, so this run cannot be resumed", record_path(self.path)
            )
            output.advice = ""

    def save(self, record: JobRecord) -> bool:
        """Replaces the record at one stroke. Returns whether the folder allows that."""
        assert self.path is not None
        path = record_path(self.path)
        new = path.with_name(f"{path.name}~")
        with naming_failure(f"cannot write {path}"):
            try:
                new.unlink(missing_ok=True)
                with new.open("x", encoding="utf-8") as file:
                    file.write(record.as_json())
                new.replace(path)
            except PermissionError:
                return False
        return True


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
