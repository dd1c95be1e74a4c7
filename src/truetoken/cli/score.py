"""`truetoken score`."""

import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import tee
from typing import TYPE_CHECKING, Any, Literal

from truetoken.cli.local import (
    JOB_CACHE_TOKENS,
    OneModelConfig,
    StartFlag,
    WindowFlags,
    open_llm,
    unescape,
)
from truetoken.config import ClusterConfig
from truetoken.errors import UsageError, field_names
from truetoken.files.jobs.columns import FileFlags, RowFile, open_rows
from truetoken.files.reader import Row
from truetoken.settings import Topic, flag

if TYPE_CHECKING:
    from truetoken import LLM, Score, WordScores

logger = logging.getLogger(__name__)

_OPTIONS = ("window", "stride", "start_token", "temperature", "tokenize_apart", "within_word")
_WORD_OPTIONS = ("entropy", "correct_spaces")
_FLAGS: dict[str, str | None] = {
    **{name: "--" + name.replace("_", "-") for name in (*_OPTIONS, *_WORD_OPTIONS)},
    "truncate_prompt_tokens": None,
}
_NO_SCORE = {"logprob": None, "token_count": 0, "perplexity": None, "unscored": None}
_COLUMNS = {
    "word": ("word", "start", "end", "logprob", "surprisal", "tokens", "context_tokens"),
    "token": (
        *("token", "token_id", "start", "end"),
        *("logprob", "surprisal", "rank", "context_tokens"),
    ),
}
_SPANNED = "a token spans context and text, so {}; --tokenize-apart prevents it"
# By a warning's code. These are the same for every row, so that they can be counted.
_NOTES = {
    "text_unscored": _SPANNED.format("the text's start was not scored"),
    "context_scored": _SPANNED.format("the context's end was scored too"),
    "no_space": "context and text were joined with no space; --separator ' ' puts one in",
    "unknown_token": "the model has no token for a part of the text, so it scored that as unknown",
    "span_crossed": "a token crosses a span's edge, so a span that begins inside it has no score",
}


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(WindowFlags, StartFlag):
    by: Literal["word", "token"] | None = flag(
        None, Topic.COMMAND, "Write a row for each word or token, with its surprisal in bits."
    )
    context_column: str | None = flag(
        None, Topic.COMMAND, "A column that comes before the text, and is not scored."
    )
    separator: str | None = flag(
        None, Topic.COMMAND, r"Goes between context and text, as in ' ' or '\n'.", metavar="TEXT"
    )
    tokenize_apart: bool = flag(False, Topic.COMMAND, "Let no token span context and text.")
    spans_column: str | None = flag(
        None, Topic.COMMAND, "A column of JSON lists: each text's words, or their offsets."
    )
    entropy: bool = flag(False, Topic.COMMAND, "Add the entropy before each word or token.")
    correct_spaces: bool = flag(False, Topic.COMMAND, "Let a word pay for the space after it.")
    temperature: float | None = flag(None, Topic.COMMAND, "Divides the logits.")
    within_word: bool = flag(
        False, Topic.COMMAND, "On a masked model, also mask the rest of a token's word."
    )

    def check(self) -> None:
        for is_given, name, is_met, needed in (
            (self.separator is not None, "--separator", self.context_column, "--context-column"),
            (self.entropy, "--entropy", self.by, "--by word or --by token"),
            (self.correct_spaces, "--correct-spaces", self.by == "word", "--by word"),
            (self.spans_column, "--spans-column", self.by == "word", "--by word"),
        ):
            if is_given and not is_met:
                raise UsageError(f"{name} needs {needed}")


def score(
    files: FileFlags, flags: ScoreFlags, engine: OneModelConfig, cluster: ClusterConfig
) -> None:
    """Add each row's logprob and perplexity to a file's rows, or score each word or token."""
    flags.check()
    engine = replace(engine, max_cache_tokens=JOB_CACHE_TOKENS)
    with (
        open_rows(files, flags.context_column, flags.spans_column, bool(flags.separator)) as file,
        open_llm(engine, cluster=cluster) as llm,
        field_names(_FLAGS),
    ):
        if llm.kind == "encoder-decoder" and flags.context_column is None:
            logger.warning("This model scores targets; name their inputs with --context-column")
        if llm.kind == "masked":
            logger.warning("This is a masked model, so each logprob is a pseudo-log-likelihood")
        scorer = _RowScorer(llm, flags, file)
        columns = dict.fromkeys(("position", *_COLUMNS[flags.by])) if flags.by else _NO_SCORE
        file.add_columns(
            {**columns, **({"entropy": None} if flags.entropy else {}), "start_token": None},
            scorer.by_item if flags.by else scorer.whole,
            scorer.item_results if flags.by else scorer.whole_results,
            model=llm,
            settings={
                "the command": "score",
                **{"--" + name.replace("_", "-"): value for name, value in vars(flags).items()},
            },
            optional={
                "unscored": flags.context_column is not None or flags.start_token is not None,
                "start_token": not file.destination.conventions.follows_0_2_0,
            },
            is_itemized=flags.by is not None,
            names=_FLAGS,
            notes=_NOTES | ({"no_space": ""} if flags.separator is not None else {}),
        )


class _RowScorer:
    """Gives the library a file's rows, and turns its results into cells."""

    def __init__(self, llm: "LLM", flags: ScoreFlags, file: RowFile) -> None:
        self._llm, self._flags, self._notes = llm, flags, file.notes
        self._options = {name: getattr(flags, name) for name in _OPTIONS}
        self._follows_0_2_0 = file.destination.conventions.follows_0_2_0
        if self._follows_0_2_0:
            self._options["start_token"] = flags.start_token or "harness"
        if llm.kind == "decoder":
            self._options["window"] = flags.window or llm.max_model_len

    def whole(self, rows: Iterator[Row]) -> Generator[Any, None, None]:
        llm, questions = self._llm, ((row.context, [self._lead(row) + row.text]) for row in rows)
        return llm.iterate(llm.score_choices, questions, return_errors=True, **self._options)

    def whole_results(self, row: Row, scores: "list[Score]") -> list[dict[str, Any]]:
        [found], size = scores, self._options["window"]
        last = found.tokens[-1].context_tokens if found.tokens else None
        if self._flags.window is None and last is not None and last + 1 == size:
            self._notes.add(row.line, f"rows longer than {size} tokens are scored in windows")
        return [
            {
                "logprob": found.logprob if found.tokens else None,
                "token_count": len(found.tokens),
                "perplexity": found.perplexity,
                "unscored": found.unscored or None,
                "start_token": None if self._follows_0_2_0 else found.start_token,
            }
        ]

    def by_item(self, rows: Iterator[Row]) -> Generator[Any, None, None]:
        texts, contexts, spans = tee(rows, 3)
        return self._llm.iterate(
            self._llm.score_words,
            (self._lead(row) + row.text for row in texts),
            context=(row.context for row in contexts),
            spans=map(self._spans, spans),
            return_errors=True,
            **self._options,
            **{name: getattr(self._flags, name) for name in _WORD_OPTIONS},
        )

    def item_results(self, row: Row, found: "WordScores") -> list[dict[str, Any]]:
        """Offsets count in the row's own text, which the separator is no part of."""
        shift = len(self._lead(row))
        return [
            item
            | {name: max(item[name] - shift, 0) for name in ("start", "end")}
            | {"token_id": item.get("id"), "start_token": found.start_token}
            for item in found.to_rows(self._flags.by or "word")
        ]

    def _lead(self, row: Row) -> str:
        return unescape(self._flags.separator or "") if row.context else ""

    def _spans(self, row: Row) -> Any:
        shift = len(self._lead(row))
        if row.spans is None:
            return None
        return [x if isinstance(x, str) else (x[0] + shift, x[1] + shift) for x in row.spans]
