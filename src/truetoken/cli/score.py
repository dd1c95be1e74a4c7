"""`truetoken score`."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace

from truetoken.cli.local import OneModelConfig, StrideFlag, open_session, unescape
from truetoken.errors import InvalidRequestError, UsageError
from truetoken.files.jobs.columns import FileFlags, open_rows
from truetoken.files.jobs.run import CACHE_TOKENS
from truetoken.files.reader import Notes, Row
from truetoken.library.rolling import Rolling
from truetoken.service import Service, ServiceConfig
from truetoken.service.scoring import perplexity
from truetoken.settings import Topic, flag

logger = logging.getLogger(__name__)

_NO_SCORE = {"logprob": None, "token_count": 0, "perplexity": None, "unscored": None}


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(StrideFlag):
    context_column: str | None = flag(
        None, Topic.COMMAND, "A column that comes before the text, and is not scored."
    )
    separator: str | None = flag(
        None, Topic.COMMAND, r"Goes between context and text, as in ' ' or '\n'.", metavar="TEXT"
    )
    tokenize_apart: bool = flag(False, Topic.COMMAND, "Let no token span context and text.")


def score(files: FileFlags, flags: ScoreFlags, engine: OneModelConfig) -> None:
    """Add each row's logprob, token count and perplexity to a file's rows."""
    context_column, separator = flags.context_column, flags.separator
    if separator is not None and context_column is None:
        raise UsageError("--separator needs --context-column")
    engine = replace(engine, max_cache_tokens=CACHE_TOKENS)
    with (
        open_rows(files, context_column) as file,
        closing(open_session(engine, ServiceConfig())) as session,
    ):
        session.service.check_generates()
        card = session.service.card
        if card.is_encoder_decoder and context_column is None:
            logger.warning("This model scores targets; name their inputs with --context-column")
        rolling = Rolling.of(card, None, flags.stride)
        between = separator and unescape(separator)
        scorer = _RowScorer(session.service, file.notes, between, flags.tokenize_apart, rolling)
        file.add_columns(
            _NO_SCORE,
            scorer.score,
            card=card,
            settings={
                "the command": "score",
                "--context-column": context_column,
                "--separator": separator,
                "--tokenize-apart": flags.tokenize_apart,
                "--stride": flags.stride,
            },
            optional={"unscored": context_column is not None},
        )


@dataclass(frozen=True)
class _RowScorer:
    service: Service
    notes: Notes
    separator: str | None
    apart: bool
    rolling: Rolling

    async def score(self, row: Row) -> tuple[float, int, float, str | None]:
        service, size = self.service, self.rolling.size
        split = await service.split(row.context, [self._continuation(row)], apart=self.apart)
        if not split.continuations[0]:
            raise InvalidRequestError("the text has no tokens")
        if len(split.context) + len(split.continuations[0]) > size:
            if service.card.is_encoder_decoder:
                raise InvalidRequestError(f"it is longer than the model's {size} tokens")
            self.notes.add(row.line, f"rows longer than {size} tokens are scored in windows")
        if split.warnings:
            what = "the text's start was not scored (see `unscored`)"
            what = what if split.unscored[0] else "the context's end was scored too"
            note = f"a token spans context and text, so {what}; --tokenize-apart prevents it"
            self.notes.add(row.line, note)
        # Under one id the rows run in order, so they can be written as they finish.
        result = await self.rolling.score(service, split.context, split.continuations[0], "file")
        logprob, count = result.logprob, len(result.ids)
        return logprob, count, perplexity(logprob, count), split.unscored[0] or None

    def _continuation(self, row: Row) -> str:
        if not row.context:
            return row.text
        touches = not row.context[-1].isspace() and row.text[0].isalnum()
        if touches and self.separator is None and not self.service.card.is_encoder_decoder:
            note = "context and text were joined with no space; --separator ' ' puts one in"
            self.notes.add(row.line, note)
        return (self.separator or "") + row.text
