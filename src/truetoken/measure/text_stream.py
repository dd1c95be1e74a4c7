"""A text of any size, which arrives in pieces, as tokens in rolling windows."""

import re
from collections.abc import Iterable, Iterator

from truetoken.measure.start_token import TextStart
from truetoken.measure.tokenizing import ContinuationTokenizer
from truetoken.measure.windows import Ids, RollingWindows, Window
from truetoken.service import Service

_PIECE_CHARS = 16_384
_LEAD_CHARS = 64
_LAST_WORD_START = re.compile(r"(?s).*\S(?= \S)")


def in_pieces(parts: Iterable[str]) -> Iterator[str]:
    """The same text in short pieces. They end before a space where they can, as tokens do."""
    text = ""
    for part in parts:
        text, start = text + part, 0
        while len(text) - start > _PIECE_CHARS:
            match = _LAST_WORD_START.match(text, start, start + _PIECE_CHARS)
            end = match.end() if match else start + _PIECE_CHARS
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


class WindowStream:
    """Turns a text's pieces into the rolling windows that the whole text has."""

    def __init__(self, service: Service, start: TextStart, rolling: RollingWindows) -> None:
        self._service, self._rolling = service, rolling
        self._context: Ids = () if start.token_id is None else (start.token_id,)
        self._waiting: Ids = ()
        self._lead = ""  # the end of the last piece, behind which the next is tokenised
        self.num_unscored_bytes = 0

    def windows(self, piece: str | None) -> Iterator[Window]:
        """Those that this piece completes. None gives the rest."""
        if piece is not None:
            self._waiting += self._tokenize(piece)
        if self._waiting and not self._context:  # nothing predicts the first token
            self._context, self._waiting = self._waiting[:1], self._waiting[1:]
            self.num_unscored_bytes = len(self._service.tokenizer.token_bytes(self._context[0]))
        while len(self._waiting) >= (1 if piece is None else self._rolling.size):
            window = next(self._rolling.over(self._context, self._waiting))
            self._context = window.context + window.ids
            self._waiting = self._waiting[len(window.ids) :]
            yield window

    def _tokenize(self, piece: str) -> Ids:
        tokenized = ContinuationTokenizer(self._service).tokenize(
            self._lead, [piece], TextStart(None), add_special_tokens=False, apart=True
        )
        self._lead = "" if piece[-1].isspace() else piece[-_LEAD_CHARS:]
        return tokenized.continuations[0]
