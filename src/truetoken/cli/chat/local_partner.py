"""A chat's model, loaded in this process."""

import warnings
from collections.abc import Generator
from contextlib import closing
from typing import Any

from truetoken.cli.chat.conversation import LEFT_OUT, History, Piece, cut_short, room_for_reply
from truetoken.cli.local import open_llm
from truetoken.config import EngineConfig, ServiceConfig
from truetoken.errors import ContextLengthError, TruetokenWarning


class LocalPartner:
    def __init__(
        self, engine: EngineConfig, config: ServiceConfig, options: dict[str, Any]
    ) -> None:
        self.name, self._llm, self._options = engine.model, open_llm(engine, config), options
        self._num_left_out = 0  # of the turns' tokens, in the last prompt

    def check(self, messages: History) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._llm.stream(messages, **self._options).close()

    def reply(self, messages: History) -> Generator[Piece, None, None]:
        llm = self._llm
        # The reply gets its room, but never at the cost of the last message.
        room = room_for_reply(self._options["max_tokens"], llm.max_model_len)
        with warnings.catch_warnings(
            record=True, action="always", category=TruetokenWarning
        ) as said:
            alone = [*(m for m in messages if m["role"] == "system"), messages[-1]]
            length_alone, whole_length = len(llm.tokenize(alone)), self._length_of(messages)
            fits = length_alone + room <= llm.max_model_len
            cut: dict[str, Any] = {"mean_gen_len": room if fits else None}
            parts = llm.stream(messages if fits else alone, **self._options | cut)
        num_tokens = 0
        with closing(parts):
            yield Piece(notes=tuple(f"warning: {warning.message}" for warning in said))
            for part in parts:
                before = self._num_left_out
                self._num_left_out = (whole_length or 0) - part.prompt_tokens
                num_tokens += len(part.tokens)
                notes = [LEFT_OUT] * (whole_length is None or self._num_left_out > max(before, 0))
                if part.finish_reason == "length":
                    is_full = part.prompt_tokens + num_tokens >= llm.max_model_len
                    notes.append(cut_short(is_context_full=is_full))
                yield Piece(part.text, part.reasoning, len(part.tokens), tuple(notes))

    def close(self) -> None:
        self._llm.close()

    def _length_of(self, messages: History) -> int | None:
        """None if the images alone are more than a chat may have, and so are not counted."""
        try:
            return len(self._llm.tokenize(messages))
        except ContextLengthError:
            return None
