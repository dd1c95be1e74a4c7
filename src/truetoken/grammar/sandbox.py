"""Tries a caller's grammar in a process of its own. This file is also that process's program.

llguidance's own limits do not cover everything: a long chain of rules or references overflows its
stack, and some short grammars take minutes. Neither can be caught or stopped inside the server.
"""

import contextlib
import json
import resource
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CPU_SECONDS = 4
_MAX_WAIT_S = 60
_MAX_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2 * 2**20  # well below that of the server's threads
_MAX_REASON_CHARS = 300


class SandboxError(Exception):
    """`part` is the number of the part at fault, if it is one alone."""

    def __init__(self, reason: str, part: int | None = None) -> None:
        super().__init__(reason)
        self.part = part


def tried_source(lark: str, parts: Sequence[tuple[str, str]]) -> str:
    """The whole grammar in llguidance's format, safe to compile. Raises SandboxError."""
    if not parts and len(lark) < 4096:  # a few literals, and no recursion
        return _source(lark, [])
    try:
        done = subprocess.run(
            [sys.executable, "-P", __file__],
            input=json.dumps({"path": list(map(str, sys.path)), "lark": lark, "parts": parts}),
            capture_output=True,
            text=True,
            timeout=_MAX_WAIT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SandboxError("it is too costly to compile") from None
    if done.returncode < 0:
        raise SandboxError(
            "it is too costly to compile: its rules are chained too deeply, or it needs more than "
            f"{MAX_CPU_SECONDS} s or {_MAX_MEMORY_BYTES >> 30} GiB"
        )
    if not done.stdout:
        raise RuntimeError(f"the grammar sandbox did not run: {done.stderr}")
    verdict = json.loads(done.stdout)
    if "source" not in verdict:
        raise SandboxError(verdict["reason"], verdict["part"])
    return str(verdict["source"])


def open_matcher(tokenizer: "LLTokenizer", source: str) -> "LLMatcher":
    """A matcher whose first mask is known to exist. Raises SandboxError."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()
    if matcher.is_error():
        raise SandboxError(reason_of(matcher))
    return matcher


def reason_of(matcher: "LLMatcher") -> str:
    """A matcher's error in one line."""
    line, *others = matcher.get_error().strip().split("\n")
    if line.startswith("NoExtension"):
        return "no text in this model's vocabulary matches it"
    causes = [other.removeprefix("error:") for other in others if other.startswith("error:")]
    return line[:_MAX_REASON_CHARS] + "".join(causes[:1])[:_MAX_REASON_CHARS]


def _source(lark: str, parts: list[dict[str, Any]]) -> str:
    # With forcing, llguidance would tokenise fixed text itself and allow only that one spelling.
    frame = {"lark_grammar": '%llguidance {"no_forcing": true}\n' + lark}
    return json.dumps({"grammars": [frame, *parts]})


def _translate(kind: str, text: str, name: str) -> dict[str, Any]:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if kind == "schema":
        return {"name": name, "json_schema": json.loads(text)}
    if kind == "regex":
        return {"name": name, "lark_grammar": f"start: /{regex_to_lark(text, 'd')}/"}
    try:
        return {"name": name, "lark_grammar": any_to_lark(text)}
    except Exception as error:  # the converter raises nothing narrower
        reason = " ".join(str(error).split())[:_MAX_REASON_CHARS]
        raise SandboxError(f"it has no Lark rule `start:`, and is not GBNF: {reason}") from None


def _judge(lark: str, parts: list[list[str]]) -> dict[str, Any]:
    from llguidance import LLTokenizer

    tokenizer = LLTokenizer("byte")
    translated = []
    for number, (kind, text) in enumerate(parts):
        try:
            translated.append(_translate(kind, text, f"part{number}"))
            open_matcher(tokenizer, _source(f"start: @part{number}", translated[-1:]))
        except SandboxError as error:
            return {"reason": str(error), "part": number}
    source = _source(lark, translated)
    try:
        open_matcher(tokenizer, source)
    except SandboxError as error:
        return {"reason": str(error), "part": None}
    return {"source": source}


def _main() -> None:
    for kind, most in (
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_AS, _MAX_MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError, OSError):  # a lower limit holds already
            resource.setrlimit(kind, (most, most))
    task = json.load(sys.stdin)
    sys.path[:] = task["path"]
    threading.stack_size(_STACK_BYTES)
    threading.Thread(
        target=lambda: json.dump(_judge(task["lark"], task["parts"]), sys.stdout)
    ).start()


if __name__ == "__main__":
    _main()
