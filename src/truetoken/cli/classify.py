"""`truetoken classify`."""

import hashlib
import sys
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from truetoken.cli.flags import Only
from truetoken.cli.local import JOB_CACHE_TOKENS, OneModelConfig, StartFlag, open_llm, unescape
from truetoken.config import DEFAULT_CALIBRATION, ClusterConfig, ServiceConfig
from truetoken.errors import UsageError, field_names
from truetoken.files.jobs.columns import FileFlags, open_rows
from truetoken.files.jobs.record import PROMPT_OF_0_2_0
from truetoken.files.opening import open_input
from truetoken.files.reader import Row
from truetoken.settings import Topic, flag

if TYPE_CHECKING:
    from truetoken import Classification

_FLAGS = {"labels": "the labels", "prompt": "the prompt", "start_token": "--start-token"}
_CHAT_PROMPT = "{text}\n\nWhat is the category of that text? Answer in a word or two."
_MAX_PROMPT_CHARS = 2**20


@dataclass(frozen=True, kw_only=True)
class ClassifyFlags(StartFlag):
    labels: tuple[str, ...] = flag(
        (),
        Topic.COMMAND,
        "The labels, with commas between them.",
        parse=lambda text: text.split(","),
    )
    label: tuple[str, ...] = flag(
        (), Topic.COMMAND, "One label, which may hold a comma. Repeat the flag."
    )
    prompt: str | None = flag(
        None, Topic.COMMAND, r"Comes before a label; has {text}, and may have {labels} and \n."
    )
    prompt_file: str | None = flag(None, Topic.COMMAND, "A file that holds the prompt.")
    chat: bool = flag(
        False, Topic.COMMAND, "Send the prompt as a user's message; a label is the reply."
    )
    normalize: Literal["tokens", "characters"] | None = flag(
        None, Topic.COMMAND, "Divide each label's logprob by its length."
    )
    calibrate: bool | None = flag(
        None,
        Topic.COMMAND,
        "Divide out what the model says of the text N/A. With neither flag, the default prompt "
        "has half of that taken out.",
    )


def classify(
    files: FileFlags,
    flags: ClassifyFlags,
    engine: OneModelConfig,
    config: Annotated[ServiceConfig, Only("chat_template", "chat_template_date")],
    cluster: ClusterConfig,
) -> None:
    """Add the likeliest label, and each label's probability, to a file's rows."""
    if len(names := [name.strip() for name in (*flags.labels, *flags.label)]) < 2:
        raise UsageError("name two or more labels, with commas, as in --labels positive,negative")
    if config != ServiceConfig() and not flags.chat:
        raise UsageError("the chat template's flags need --chat")
    template = _template(flags.prompt, flags.prompt_file, files.output)
    engine = replace(engine, max_cache_tokens=JOB_CACHE_TOKENS)
    with (
        open_rows(files) as file,
        open_llm(engine, file.destination.dated(config), cluster) as llm,
        field_names(_FLAGS),
    ):
        prompt, calibrate = template, flags.calibrate
        if is_old := file.destination.conventions.follows_0_2_0:
            template, calibrate = PROMPT_OF_0_2_0 if prompt is None else prompt, bool(calibrate)
            prompt = template.replace("{labels}", ", ".join(names))  # in the order given
        options: dict[str, Any] = {"prompt": prompt, "calibrate": calibrate}
        if flags.chat:
            options["prompt"] = [{"role": "user", "content": prompt or _CHAT_PROMPT}]
            if prompt is None and calibrate is None:
                options["calibrate"] = DEFAULT_CALIBRATION

        def label(rows: Iterator[Row]) -> Generator[Any, None, None]:
            return llm.iterate(
                llm.classify,
                (row.text for row in rows),
                names,
                return_errors=True,
                normalize=flags.normalize,
                start_token=flags.start_token,
                separate_labels=not is_old,
                **options,
            )

        counts = Counter[str | None]()
        file.add_columns(
            dict.fromkeys(["label", "probability", *(f"p_{name}" for name in names)]),
            label,
            _results,
            model=llm,
            settings={
                "the command": "classify",
                "the labels": names,
                "the prompt": template and hashlib.sha256(ascii(template).encode()).hexdigest(),
                "--chat": flags.chat,
                "--normalize": flags.normalize,
                "--calibrate": calibrate,
                "--start-token": flags.start_token,
                **(file.destination.date_setting if flags.chat else {}),
            },
            names=_FLAGS,
            counted=("label", counts),
        )
    print(_count_table(names, counts), file=sys.stderr)


def _template(prompt: str | None, file: str | None, output: str) -> str | None:
    if file is None:
        return prompt and unescape(prompt)
    if prompt is not None:
        raise UsageError("give --prompt or --prompt-file, not both")
    with open_input(file, output) as source:
        # An editor ends a file with a line break, which would come before each label.
        return "".join(source.pieces(_MAX_PROMPT_CHARS)).removesuffix("\n")


def _results(_: Row, result: "Classification") -> list[dict[str, Any]]:
    shares = {f"p_{name}": share for name, share in result.probabilities.items()}
    return [{"label": result.label, "probability": result.probabilities[result.label], **shares}]


def _count_table(names: Sequence[str], counts: Counter[str | None]) -> str:
    """A line for each label, with its rows in the whole output."""
    lines = [(name if name.isprintable() else repr(name), counts[name]) for name in names]
    lines += [("(no label)", counts[None])] * bool(counts[None])
    width, total = max(len(name) for name, _ in lines), counts.total()
    digits = len(f"{total:,}")
    return "\n".join(f"{name:{width}}  {n:{digits},}  {n / total:6.1%}" for name, n in lines)
