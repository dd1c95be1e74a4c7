"""Names each page's file by a hash of everything that decides its bits."""

import hashlib
import json
import re
from collections.abc import Hashable

import numpy as np

from truetoken.batch import BLOCK_SIZE, CacheStore

FORMAT_VERSION = 1  # of the names, of a file's header, and of the layout of a saved page
_SUFFIXES = ("block", "window", "state")  # by CacheStore
_DIGITS, _HASH_BYTES = 40, 32
FILE_NAME = re.compile(rf"[0-9a-f]{{{_DIGITS}}}\.(?:{'|'.join(_SUFFIXES)})")


class PageNames:
    """The names of the pages of one sequence, whose `tokens` may grow.

    The hash is cryptographic, so that no caller can make up tokens that name another's page. An
    instance is for one thread at a time.
    """

    def __init__(self, model: str, key: Hashable, tokens: list[int]) -> None:
        self.tokens = tokens
        origin = json.dumps([FORMAT_VERSION, model, key]).encode()
        self._chain = [hashlib.sha256(origin).digest()]  # item i hashes the first i blocks

    def of(self, store: CacheStore, end: int) -> str:
        """The name of the block whose last position is `end - 1`, or of the state after that."""
        index, num_rows = divmod(end, BLOCK_SIZE)
        self._extend(index)
        digest = self._hash(index, end) if num_rows else self._chain[index]
        return f"{digest.hex()[:_DIGITS]}.{_SUFFIXES[store]}"

    def _extend(self, num_blocks: int) -> None:
        for index in range(len(self._chain) - 1, num_blocks):
            self._chain.append(self._hash(index, (index + 1) * BLOCK_SIZE))

    def _hash(self, index: int, end: int) -> bytes:
        """The row of an image counts as -1, and its own hash follows the ids."""
        tokens = self.tokens[index * BLOCK_SIZE : end]
        ids = np.array([max(token, -1) for token in tokens], "<i4").tobytes()
        images = b"".join((-1 - token).to_bytes(_HASH_BYTES) for token in tokens if token < 0)
        return hashlib.sha256(self._chain[index] + ids + images).digest()
