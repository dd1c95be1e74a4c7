"""`truetoken score`."""

import logging
from contextlib import closing
from dataclasses import replace
from math import fsum
from typing import Annotated

from typer import Option

from truetoken.cli.flags import engine_flags, flag_groups
from truetoken.cli.jobs.columns import FileFlags, open_rows
from truetoken.cli.jobs.run import CACHE_TOKENS
from truetoken.cli.local import ModelOption, open_session, unescape
from truetoken.cli.rows.reader import Notes, Row
from truetoken.config import EngineConfig
from truetoken.errors import InvalidRequestError
from truetoken.service import Service, ServiceConfig
from truetoken.service.scoring import perplexity

logger = logging.getLogger(__name__)

_NO_SCORE = {"logprob": None, "token_count": 0, "perplexity": None}


@flag_groups(files=FileFlags, engine=engine_flags)
def score(
    files: FileFlags,
    context_column: Annotated[
        str | None, Option(help="A column that comes before the text, and is not scored.")
    ] = None,
    separator: Annotated[
        str | None, Option(help=r"Goes between context and text, as in ' ' or '\n'.")
    ] = None,
    model_option: ModelOption = None,
    *,
    engine: EngineConfig,
) -> None:
    """Add each row's logprob, token count and perplexity to a file's rows."""
    if separator is not None and context_column is None:
        raise InvalidRequestError("--separator needs --context-column")
    engine = replace(engine, max_cache_tokens=CACHE_TOKENS)
    with (
        open_rows(files, context_column) as file,
        closing(open_session(engine, model_option, ServiceConfig())) as session,
    ):
        card = session.service.card
        if card.is_encoder_decoder and context_column is None:
            logger.warning("This model scores targets; name their inputs with --context-column")
        scorer = _RowScorer(session.service, file.notes, separator and unescape(separator))
        file.add_columns(
            _NO_SCORE,
            scorer.score,
            card=card,
            settings={
                "the command": "score",
                "--context-column": context_column,
                "--separator": separator,
            },
            expects_errors=card.is_encoder_decoder,
        )


class _RowScorer:
    def __init__(self, service: Service, notes: Notes, separator: str | None) -> None:
        self._service, self._notes, self._separator = service, notes, separator

    async def score(self, row: Row) -> tuple[float, int, float]:
        service, card = self._service, self._service.card
        split = await service.split(row.context, [self._continuation(row)])
        size = len(split.context) + len(split.continuations[0])
        if not split.continuations[0]:
            raise InvalidRequestError("the text has no tokens")
        if size > card.context_len:
            if card.is_encoder_decoder:
                raise InvalidRequestError(
                    f"it is longer than the model's {card.context_len} tokens"
                )
            note = f"rows longer than the model's {card.context_len} tokens are scored in windows"
            self._notes.add(row.line, note)
        # Under one id the rows run in order, so they can be written as they finish.
        calls = [await service.score(w, call_id="file") for w in split.windows(card.context_len)]
        logprobs = [score.logprob for call in calls for score in (await call.whole())[0].scores]
        return fsum(logprobs), len(logprobs), perplexity(fsum(logprobs), len(logprobs))

    def _continuation(self, row: Row) -> str:
        if not row.context:
            return row.text
        touches = not row.context[-1].isspace() and row.text[0].isalnum()
        if touches and self._separator is None and not self._service.card.is_encoder_decoder:
            note = "context and text were joined with no space; --separator ' ' puts one in"
            self._notes.add(row.line, note)
        return (self._separator or "") + row.text
