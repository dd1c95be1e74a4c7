"""`truetoken classify`."""

import hashlib
import logging
import sys
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from truetoken.cli.flags import Only
from truetoken.cli.local import JOB_CACHE_TOKENS, OneModelConfig, StartFlag, open_llm, unescape
from truetoken.config import DEFAULT_CALIBRATION, ClusterConfig, ServiceConfig
from truetoken.errors import UsageError, field_names
from truetoken.files.jobs.columns import FileFlags, RowFile, open_texts_or_images
from truetoken.files.jobs.record import PROMPT_OF_0_2_0
from truetoken.files.opening import open_input
from truetoken.files.reader import Row
from truetoken.images.file_names import PlainText, is_image_name
from truetoken.settings import Topic, flag

if TYPE_CHECKING:
    from truetoken import LLM, Classification

logger = logging.getLogger(__name__)

_FLAGS = {"labels": "the labels", "prompt": "the prompt", "start_token": "--start-token"}
_CHAT_PROMPT = "{text}\n\nWhat is the category of that text? Answer in a word or two."
_MAX_PROMPT_CHARS = 2**20
_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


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
    image_column: str | None = flag(
        None,
        Topic.FILES,
        "The column that holds the paths of images.",
        metavar="COLUMN",
    )
    prompt: str | None = flag(
        None,
        Topic.COMMAND,
        r"Comes before a label; has {text} or {image}, and may have {labels} and \n.",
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
        "Divide out what the model says of the text N/A, or of a grey image. With neither "
        "flag, the default prompt has half of that taken out.",
    )


def classify(
    files: FileFlags,
    flags: ClassifyFlags,
    engine: OneModelConfig,
    config: Annotated[ServiceConfig, Only("chat_template", "chat_template_date")],
    cluster: ClusterConfig,
) -> None:
    """Add the likeliest label, and each label's probability, to a file's rows or to images.

    FILE may be a folder of images, or one image.
    """
    if len(names := [name.strip() for name in (*flags.labels, *flags.label)]) < 2:
        raise UsageError("name two or more labels, with commas, as in --labels positive,negative")
    if is_image_name(engine.model):
        raise UsageError(f"{engine.model} is no model; for several images, name their folder")
    template = _template(flags.prompt, flags.prompt_file, files.output)
    engine = replace(engine, max_cache_tokens=JOB_CACHE_TOKENS)
    with (
        open_texts_or_images(files, flags.image_column) as opened,
        open_llm(engine, opened.destination.dated(config), cluster) as llm,
        field_names(_FLAGS),
    ):
        file = _as_meant(opened, template, llm.takes_images)
        if file.has_images:
            _check_for_images(flags, template, llm)
        is_chat = flags.chat or file.has_images
        if config != ServiceConfig() and not is_chat:
            raise UsageError("the chat template's flags need --chat")
        prompt, calibrate = template, flags.calibrate
        if is_old := file.destination.conventions.follows_0_2_0:
            template, calibrate = PROMPT_OF_0_2_0 if prompt is None else prompt, bool(calibrate)
            prompt = template.replace("{labels}", ", ".join(names))  # in the order given
        options: dict[str, Any] = {"prompt": prompt, "calibrate": calibrate}
        if flags.chat and not file.has_images:
            options["prompt"] = [{"role": "user", "content": prompt or _CHAT_PROMPT}]
            if prompt is None and calibrate is None:
                options["calibrate"] = DEFAULT_CALIBRATION

        def label(rows: Iterator[Row]) -> Generator[Any, None, None]:
            return llm.iterate(
                llm.classify,
                (Path(row.text) if file.has_images else PlainText(row.text) for row in rows),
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
                "--chat": is_chat,
                "--normalize": flags.normalize,
                "--calibrate": calibrate,
                "--start-token": flags.start_token,
                **(file.destination.date_setting if is_chat else {}),
            },
            names=_FLAGS,
            counted=("label", counts),
        )
    print(_count_table(names, counts), file=sys.stderr)


def _as_meant(file: RowFile, template: str | None, takes_images: bool) -> RowFile:
    """Reads texts as the paths of images, if the prompt says so or they plainly are."""
    is_for_texts = "{text}" in (template or "")
    if file.has_images or ("{image}" in (template or "") and not is_for_texts):
        return file.as_images()
    if not file.names_images():
        return file
    if takes_images and not is_for_texts:
        logger.warning("the texts are the paths of images, so those images are labelled")
        return file.as_images()
    why = "the prompt has {text} and not {image}" if takes_images else "this model takes no images"
    logger.warning("the texts look like paths of images, but are labelled as texts, since %s", why)
    return file


def _check_for_images(flags: ClassifyFlags, template: str | None, llm: "LLM") -> None:
    """The library would tell of these only at the first image, once the output has been begun."""
    if llm.why_no_images:
        raise UsageError(f"this model takes no images, since {llm.why_no_images}")
    if not llm.takes_images:
        raise UsageError(f"this model takes no images; name one that does, such as {_VISION_MODEL}")
    if flags.start_token is not None:
        raise UsageError("--start-token is for texts; the chat template opens an image's prompt")
    if template is not None and ("{image}" not in template or "{text}" in template):
        raise UsageError("a prompt for images must hold {image}, where each goes, and no {text}")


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
