"""Who made the current call. A server sets this from the API key, and other front ends do not."""

import json
from contextvars import ContextVar
from typing import NamedTuple


class Caller(NamedTuple):
    """The owner of an API key. Keys of one name are one caller, as is everybody without keys."""

    name: str = ""  # no secret: logs and metrics show it
    # Says whose cache it uses, also to a later server with the same cache folder. Empty for the one
    # that is shared.
    cache_owner: str = ""
    num_callers: int = 1  # on the whole server, which divides its stores among them

    def own_salt(self, salt: str | None) -> str:
        """The cache salt that no other caller can bring about, whatever salt that one sends."""
        return json.dumps([self.cache_owner, salt])


ANYONE = Caller()
CALLER: ContextVar[Caller] = ContextVar("caller", default=ANYONE)
