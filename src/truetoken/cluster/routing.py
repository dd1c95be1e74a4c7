"""Chooses a replica for a request: where its prefix is cached, unless that one is overloaded."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping

from truetoken.batch import BLOCK_SIZE
from truetoken.types import Request

_MAX_PREFIXES = 1 << 16  # remembered for each replica, in about 10 MB
_PREFIXES_PER_DOUBLING = 16
_MIN_LEAD = 4  # sequences


class ReplicaRouter:
    """Remembers which prefixes went where. A poor choice costs time and never changes a reply."""

    def __init__(self, *, max_lead: int, max_prefixes: int = _MAX_PREFIXES) -> None:
        """No prefix is worth a replica that has over `max_lead` sequences more than another."""
        self._max_lead = max_lead
        self._max_prefixes = max_prefixes
        self._prefixes: dict[int, OrderedDict[int, None]] = {}  # by replica, oldest first
        self._last_turns: dict[int, int] = {}
        self._turns = itertools.count(1)

    def choose(
        self, request: Request, loads: Mapping[int, int], *, whole_prompt: bool = False
    ) -> int:
        """The replica for a request. `loads` has each live replica's unfinished sequences.

        `whole_prompt` is for encoders, where only an identical input shares any work.
        """
        prefixes = list(self._hash_prefixes(request, whole_prompt))
        cached = {replica: self._num_cached(replica, prefixes) for replica in loads}
        by_load = sorted(loads, key=lambda r: (loads[r], self._last_turns.get(r, 0)))
        idlest = by_load[0]

        def is_overloaded(replica: int) -> bool:
            # The more work a replica's cache saves, the longer a queue is worth joining.
            saved_blocks = (cached[replica] - cached[idlest]) // BLOCK_SIZE
            return loads[replica] - loads[idlest] > min(_MIN_LEAD + saved_blocks, self._max_lead)

        chosen = max(itertools.filterfalse(is_overloaded, by_load), key=cached.__getitem__)
        self._remember(chosen, prefixes)
        return chosen

    def forget(self, replica: int) -> None:
        self._prefixes.pop(replica, None)

    def _hash_prefixes(self, request: Request, whole_prompt: bool) -> Iterator[tuple[int, int]]:
        """Lengths and hashes of prefixes: at every block at first, then ever further apart."""
        ids, key, start = request.prompt_ids, hash((request.cache_salt, request.adapter)), 0
        while start < len(ids):
            stride = BLOCK_SIZE * max(1, start // (BLOCK_SIZE * _PREFIXES_PER_DOUBLING))
            end = len(ids) if whole_prompt else min(start + stride, len(ids))
            images = tuple(view.image.digest for view in request.views if start <= view.start < end)
            key, start = hash((key, ids[start:end], images)), end
            yield end, key

    def _num_cached(self, replica: int, prefixes: list[tuple[int, int]]) -> int:
        known = self._prefixes.get(replica, ())
        return next((length for length, key in reversed(prefixes) if key in known), 0)

    def _remember(self, replica: int, prefixes: list[tuple[int, int]]) -> None:
        self._last_turns[replica] = next(self._turns)
        known = self._prefixes.setdefault(replica, OrderedDict())
        for _, key in reversed(prefixes):  # so that a prefix outlasts its continuations
            known[key] = None
            known.move_to_end(key)
        while len(known) > self._max_prefixes:
            known.popitem(last=False)
