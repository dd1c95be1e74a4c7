"""The model whose numbers are taken for true."""

from collections.abc import Sequence
from functools import cached_property

from truetoken.audit.replies import AuditRequest
from truetoken.library.session import Session
from truetoken.service import Chat, Options, Service, TokenizedContinuations
from truetoken.types import TokenScore

_NUM_TOP = 64  # far more than is asked of the server, so that its alternatives are among them


class Reference:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.card, self.tokenizer = session.service.card, session.service.tokenizer

    def prompt_ids(self, request: AuditRequest) -> tuple[int, ...]:
        """Raises InvalidRequestError if the checkpoint cannot render the request's messages."""
        source = request.body.get("prompt") or Chat(messages=request.body["messages"])
        return self._session.run(lambda service: service.tokenize(source)).ids

    def scores(self, context: Sequence[int], ids: Sequence[int]) -> tuple[TokenScore, ...]:
        async def score(service: Service) -> tuple[TokenScore, ...]:
            split = TokenizedContinuations(tuple(context), (tuple(ids),))
            (result,) = await (await service.score(split, Options(logprobs=_NUM_TOP))).whole()
            return result.scores

        return self._session.run(score) if ids else ()

    def ids_of(self, data: bytes) -> list[int]:
        """The tokens with these bytes. Most have one, but a byte may also have a fallback token."""
        if ids := self._ids_by_bytes.get(data):
            return ids
        # Some servers write the vocabulary's own pieces, such as ĠHello.
        piece_id = self.tokenizer.backend.token_to_id(data.decode(errors="replace"))
        return [piece_id] if piece_id is not None and piece_id < self.card.vocab_size else []

    def continuation_ids(self, context: Sequence[int], text: str) -> list[int]:
        """How the tokenizer would write `text` there."""
        split = self._session.run(lambda service: service.split(list(context), [text]))
        return list(split.continuations[0])

    def is_special(self, data: bytes) -> bool:
        """Such a token's text is left out of a reply's, and some servers leave its entry empty."""
        return not data or any(map(self.tokenizer.is_special, self.ids_of(data)))

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, list[int]]:
        ids: dict[bytes, list[int]] = {}
        for token_id in reversed(range(self.card.vocab_size)):  # fallback tokens have low ids
            if data := self.tokenizer.token_bytes(token_id):
                ids.setdefault(data, []).append(token_id)
        return ids
