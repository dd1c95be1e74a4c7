"""Errors name flags and request fields. The library's callers know them as arguments."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from truetoken.errors import TruetokenError
from truetoken.library.arguments import CONSTRAINTS
from truetoken.service import field_names

_ARGUMENTS = (
    "revision|dtype|quantization|backend|device|trust-remote-code|threads|max-model-len"
    "|max-num-seqs|kv-cache-memory|draft-model|chat-template|trust-special-tokens"
)
_FLAG = re.compile(rf"--({_ARGUMENTS})\b(?: (native|torch|float32|bfloat16|int8)\b)?")


@contextmanager
def in_library_terms(options: Mapping[str, object] | None = None) -> Iterator[None]:
    given = (name for name in CONSTRAINTS if options and options.get(name) is not None)
    names = {"logprobs": "top_logprobs", "structured": next(given, "structured")}
    try:
        with field_names(names):
            yield
    except TruetokenError as error:
        message = str(error).replace("start the server with", "load the model with")
        message = message.replace("--no-speculation", "speculation=False")
        error.args = (_FLAG.sub(_as_argument, message),)
        raise


def _as_argument(flag: re.Match[str]) -> str:
    return flag[1].replace("-", "_") + (f"={flag[2]!r}" if flag[2] else "")
