"""The tools of a conversation, which may be deferred, arrive in its course, or be withdrawn."""

import reprlib
from typing import Any

from truetoken.errors import InvalidRequestError

Json = dict[str, Any]

MAX_DECLARED = 8192  # deferred ones too; the chat's own limit holds for those that can be called


def function_tool(name: str, description: object, parameters: object, strict: object) -> Json:
    """A tool in the chat route's shape, which is the one that templates show."""
    given = {"name": name, "description": description, "parameters": parameters}
    function = {key: value for key, value in given.items() if value is not None}
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}


class ToolSet:
    """A conversation's tools. The template lists all that can be called, even late arrivals.

    Describing such a tool where it arrives would keep the earlier turns cached, but small models
    call only what their template lists.
    """

    def __init__(self, max_chars: int) -> None:
        self._max_chars, self._num_chars = max_chars, 0
        self._declared: dict[str, Json] = {}
        self._deferred: set[str] = set()
        self._listed: dict[str, None] = {}

    @property
    def listed(self) -> list[Json]:
        return [self._declared[name] for name in self._listed]

    @property
    def available_names(self) -> list[str]:
        return list(self._listed)

    def __contains__(self, name: str) -> bool:
        return name in self._declared

    def declare(self, tool: Json, *, is_deferred: bool = False) -> str:
        """Adds or redefines a tool, which `offer` then makes available. Returns its name."""
        name: str = tool["function"]["name"]
        if is_deferred and name not in self._declared:
            self._deferred.add(name)
        self._declared[name] = tool
        if len(self._declared) > MAX_DECLARED:
            raise InvalidRequestError(f"tools must be at most {MAX_DECLARED} in all", "tools")
        return name

    def declare_once(self, tool: Json, *, is_deferred: bool) -> None:
        """Declares one of the request's own `tools`, and refuses a name that is repeated."""
        if (name := tool["function"]["name"]) in self:
            raise InvalidRequestError(f"tools names {reprlib.repr(name)} twice", "tools")
        self.declare(tool, is_deferred=is_deferred)
        if not is_deferred:
            self.offer(name)

    def offer(self, name: str) -> None:
        """Makes a declared tool available."""
        self._deferred.discard(name)
        self._listed[name] = None

    def withdraw(self, name: str) -> None:
        self._deferred.discard(name)
        self._listed.pop(name, None)

    def list_deferred(self, *names: str) -> bool:
        """Lists the deferred tools among these, or among all. Returns whether there were any."""
        wanted = self._deferred.intersection(names) if names else set(self._deferred)
        self._listed |= dict.fromkeys(name for name in self._declared if name in wanted)
        self._deferred -= wanted
        return bool(wanted)

    def count_copy(self, num_chars: int) -> None:
        """Counts characters against the prompt's limit. Call it before copying a part of the body.

        A small body can ask for many copies.
        """
        self._num_chars += num_chars
        if self._num_chars > self._max_chars:
            message = f"tools would take more than {self._max_chars} characters of the prompt"
            raise InvalidRequestError(message, "tools")
