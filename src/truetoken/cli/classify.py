"""`truetoken classify`."""

import hashlib
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from truetoken.cli.flags import Only
from truetoken.cli.local import OneModelConfig, open_session, unescape
from truetoken.errors import UsageError, field_names
from truetoken.files.jobs.columns import FileFlags, open_rows
from truetoken.files.jobs.run import CACHE_TOKENS, ROWS_IN_FLIGHT
from truetoken.files.opening import open_input
from truetoken.files.reader import Row
from truetoken.library.classification import DEFAULT_PROMPT, Classifier
from truetoken.service import Likelihood, Service, ServiceConfig
from truetoken.settings import Topic, flag

_FLAGS = {"labels": "the labels", "prompt": "the prompt", "truncate_prompt_tokens": None}
_MAX_PROMPT_CHARS = 2**20


@dataclass(frozen=True, kw_only=True)
class ClassifyFlags:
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
    calibrate: bool = flag(False, Topic.COMMAND, "Divide out what the model says of the text N/A.")


def classify(
    files: FileFlags,
    flags: ClassifyFlags,
    engine: OneModelConfig,
    config: Annotated[ServiceConfig, Only("chat_template", "chat_template_date")],
) -> None:
    """Add the likeliest label, and each label's probability, to a file's rows."""
    if not (names := [name.strip() for name in (*flags.labels, *flags.label)]):
        raise UsageError("name the labels, as in --labels positive,negative")
    if config != ServiceConfig() and not flags.chat:
        raise UsageError("the chat template's flags need --chat")
    template = _template(flags.prompt, flags.prompt_file, files.output)
    with field_names(_FLAGS):
        source = [{"role": "user", "content": template}] if flags.chat else template
        classifier = Classifier(names, source, flags.normalize, flags.calibrate)
    engine = replace(engine, max_cache_tokens=CACHE_TOKENS)
    with (
        open_rows(files) as file,
        closing(open_session(engine, file.destination.dated(config))) as session,
    ):
        classifier.separates_labels = file.destination.conventions.separates_labels
        # Even with no calibration, this shows a prompt that cannot be used before any row runs.
        neutral = session.run(lambda s: _scores(s, classifier, classifier.content_free or "a"))
        if flags.calibrate:
            classifier.calibrate(neutral)

        async def label_row(row: Row) -> list[Any]:
            result = classifier.result(row.text, await _scores(service, classifier, row.text))
            shares = result.probabilities
            return [result.label, shares[result.label], *shares.values()]

        service = session.service
        file.add_columns(
            dict.fromkeys(["label", "probability", *(f"p_{name}" for name in names)]),
            label_row,
            card=service.card,
            settings={
                "the command": "classify",
                "the labels": names,
                "the prompt": hashlib.sha256(ascii(template).encode()).hexdigest(),
                "--chat": flags.chat,
                "--normalize": flags.normalize,
                "--calibrate": flags.calibrate,
                **(file.destination.date_setting if flags.chat else {}),
            },
            rows_in_flight=max(2, ROWS_IN_FLIGHT // len(names)),
        )


def _template(prompt: str | None, file: str | None, output: str) -> str:
    if file is None:
        return DEFAULT_PROMPT if prompt is None else unescape(prompt)
    if prompt is not None:
        raise UsageError("give --prompt or --prompt-file, not both")
    with open_input(file, output) as source:
        # An editor ends a file with a line break, which would come before each label.
        return "".join(source.pieces(_MAX_PROMPT_CHARS)).removesuffix("\n")


async def _scores(service: Service, classifier: Classifier, text: str) -> list[Likelihood]:
    with field_names(_FLAGS):
        split = await service.split(*classifier.question(text, service.card), apart=True)
        # Under one id the rows run in order, so they can be written as they finish.
        return await (await service.score(split, call_id="file")).whole()
