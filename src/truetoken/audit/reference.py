"""The model whose numbers are taken for true."""

from collections.abc import Sequence
from functools import cached_property

from truetoken.audit.replies import AuditRequest
from truetoken.config import EngineConfig, ServiceConfig
from truetoken.library.session import Session
from truetoken.measure.continuations import Scorer, ScoringRules
from truetoken.service import Chat, Options
from truetoken.types import TokenScore

_NUM_TOP = 64  # far more than is asked of the server, so that its alternatives are among them


class Reference:
    """A model in this process, which must be closed."""

    def __init__(self, engine: EngineConfig, config: ServiceConfig) -> None:
        self._session = Session(engine, config)
        self._service = self._session.service()
        self.card, self.tokenizer = self._service.card, self._service.tokenizer

    def close(self) -> None:
        self._session.close()

    def prompt_ids(self, request: AuditRequest) -> tuple[int, ...]:
        """Raises InvalidRequestError if the checkpoint cannot render the request's messages."""
        source = request.body.get("prompt") or Chat(messages=request.body["messages"])
        return self._session.run(self._service.tokenize(source)).ids

    def scores(self, context: Sequence[int], ids: Sequence[int]) -> Sequence[TokenScore]:
        if not ids:
            return ()
        plan = self._session.run(self._scorer.plan(context, [ids]))
        return self._session.run(self._scorer.score(plan))[0].scores

    def ids_of(self, data: bytes) -> list[int]:
        """The tokens with these bytes. Most have one, but a byte may also have a fallback token."""
        if ids := self._ids_by_bytes.get(data):
            return ids
        # Some servers write the vocabulary's own pieces, such as ĠHello.
        piece_id = self.tokenizer.backend.token_to_id(data.decode(errors="replace"))
        return [piece_id] if piece_id is not None and piece_id < self.card.vocab_size else []

    def continuation_ids(self, context: Sequence[int], text: str) -> list[int]:
        """How the tokenizer would write `text` there."""
        return list(self._session.run(self._scorer.plan(context, [text])).texts[0].ids)

    def is_special(self, data: bytes) -> bool:
        """Such a token's text is left out of a reply's, and some servers leave its entry empty."""
        return not data or any(map(self.tokenizer.is_special, self.ids_of(data)))

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._service, ScoringRules(options=Options(logprobs=_NUM_TOP)))

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, list[int]]:
        ids: dict[bytes, list[int]] = {}
        for token_id in reversed(range(self.card.vocab_size)):  # fallback tokens have low ids
            if data := self.tokenizer.token_bytes(token_id):
                ids.setdefault(data, []).append(token_id)
        return ids
