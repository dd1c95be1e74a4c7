"""`truetoken classify`."""

import hashlib
import logging
from contextlib import closing
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

from typer import BadParameter, Option

from truetoken.cli.flags import engine_flags, flag_groups
from truetoken.cli.jobs.columns import FileFlags, open_rows
from truetoken.cli.jobs.run import CACHE_TOKENS, ROWS_IN_FLIGHT
from truetoken.cli.local import ModelOption, open_session, unescape
from truetoken.cli.rows.opening import open_input
from truetoken.cli.rows.reader import Row
from truetoken.config import EngineConfig
from truetoken.errors import field_names
from truetoken.library.classification import DEFAULT_PROMPT, Classifier
from truetoken.service import Likelihood, Service, ServiceConfig

logger = logging.getLogger(__name__)

_FLAGS = {"labels": "the labels", "prompt": "the prompt", "truncate_prompt_tokens": None}
_MAX_PROMPT_CHARS = 2**20


class Normalization(StrEnum):
    tokens = "tokens"
    characters = "characters"


@flag_groups(files=FileFlags, engine=engine_flags)
def classify(
    files: FileFlags,
    labels: Annotated[str | None, Option(help="The labels, with commas between them.")] = None,
    label: Annotated[
        list[str] | None, Option(help="One label, which may hold a comma. Repeat the flag.")
    ] = None,
    prompt: Annotated[
        str | None, Option(help=r"Comes before a label; has {text}, and may have {labels} and \n.")
    ] = None,
    prompt_file: Annotated[str | None, Option(help="A file that holds the prompt.")] = None,
    chat: Annotated[
        bool, Option("--chat", help="Send the prompt as a user's message; a label is the reply.")
    ] = False,
    normalize: Annotated[
        Normalization | None, Option(help="Divide each label's logprob by its length.")
    ] = None,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Divide out what the model says of the text N/A.")
    ] = False,
    model_option: ModelOption = None,
    *,
    engine: EngineConfig,
) -> None:
    """Add the likeliest label, and each label's probability, to a file's rows."""
    names = [name.strip() for name in (*(labels.split(",") if labels else ()), *(label or ()))]
    if not names:
        raise BadParameter("name the labels, as in --labels positive,negative")
    template = _template(prompt, prompt_file, files.output)
    with field_names(_FLAGS):
        source = [{"role": "user", "content": template}] if chat else template
        classifier = Classifier(names, source, normalize, calibrate)
    for warning in classifier.warnings:
        logger.warning("%s", warning)
    engine = replace(engine, max_cache_tokens=CACHE_TOKENS)
    with (
        open_rows(files) as file,
        closing(open_session(engine, model_option, ServiceConfig())) as session,
    ):
        # Even with no calibration, this shows a prompt that cannot be used before any row runs.
        neutral = session.run(lambda s: _scores(s, classifier, classifier.content_free or "a"))
        if calibrate:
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
                "--chat": chat,
                "--normalize": normalize,
                "--calibrate": calibrate,
            },
            optional={"error": True},
            rows_in_flight=max(2, ROWS_IN_FLIGHT // len(names)),
        )


def _template(prompt: str | None, file: str | None, output: str) -> str:
    if file is None:
        return DEFAULT_PROMPT if prompt is None else unescape(prompt)
    if prompt is not None:
        raise BadParameter("give --prompt or --prompt-file, not both")
    with open_input(file, output) as source:
        # An editor ends a file with a line break, which would come before each label.
        return "".join(source.pieces(_MAX_PROMPT_CHARS)).removesuffix("\n")


async def _scores(service: Service, classifier: Classifier, text: str) -> list[Likelihood]:
    with field_names(_FLAGS):
        split = await service.split(*classifier.question(text, service.card), apart=True)
        # Under one id the rows run in order, so they can be written as they finish.
        return await (await service.score(split, call_id="file")).whole()
