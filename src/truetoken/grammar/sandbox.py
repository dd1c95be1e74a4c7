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
from dataclasses import replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from truetoken.types import Grammar

MAX_CPU_SECONDS = 4
_MAX_WAIT_S = 60
_MAX_RUNS = 3  # for one grammar; in the last, every part is at its simplest
_MAX_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2 * 2**20  # a quarter of what the server's own threads get
# llguidance's own limits are too low for 512 tools, each with all the openings of its format.
_MAX_ALTERNATIVES = 10_000  # at one place of a text
_LEXER_FUEL = 800_000  # for one mask
_MAX_REASON_CHARS = 300
_TOO_COSTLY = (
    "it is too costly to compile: its rules are chained too deeply, or it needs more than "
    f"{MAX_CPU_SECONDS} s or {_MAX_MEMORY_BYTES >> 30} GiB"
)


class SandboxError(Exception):
    """A grammar failed in the sandbox. `part` numbers the part at fault, if it is one alone."""

    def __init__(self, reason: str, part: int | None = None) -> None:
        super().__init__(reason)
        self.part = part


def validate_in_subprocess(grammar: "Grammar") -> "Grammar":
    """The grammar with a `source` that is safe to compile. Raises SandboxError.

    A part that fails gives way to its fallback, if it has one.
    """
    if not grammar.parts and len(grammar.lark) < 4096:  # a few literals, and no recursion
        return replace(grammar, source=_source(grammar.lark, []))
    chains = [[part] for part in grammar.parts]
    for chain in chains:
        while chain[-1].fallback:
            chain.append(chain[-1].fallback)
    for runs_left in reversed(range(_MAX_RUNS)):
        verdict = _run(grammar.lark, [[part[:2] for part in chain] for chain in chains])
        if "source" in verdict:
            used = (chain[n] for chain, n in zip(chains, verdict["used"], strict=True))
            warnings = tuple(text for part in used for text in part.warnings)
            return replace(grammar, lark="", parts=(), source=verdict["source"], warnings=warnings)
        number = verdict["part"]
        if number is not None and verdict["version"] == len(chains[number]) - 1:
            break
        if number is not None and runs_left > 1:
            del chains[number][: verdict["version"] + 1]
        elif any(len(chain) > 1 for chain in chains):
            chains = [chain[-1:] for chain in chains]
        else:
            break
    raise SandboxError(verdict["reason"], number)


def _run(lark: str, parts: list[list[tuple[str, str]]]) -> dict[str, Any]:
    """Runs the sandbox process, and returns its last report.

    Before each step, the process reports what would be true if it died there.
    """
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
    if done.returncode > 0 or done.stderr.startswith("Exception") or "\n" not in done.stdout:
        raise RuntimeError(f"the grammar sandbox did not run: {done.stderr}")
    verdict: dict[str, Any] = json.loads(done.stdout.split("\n")[-2])
    return verdict


def open_matcher(tokenizer: "LLTokenizer", source: str) -> "LLMatcher":
    """A matcher whose first mask is known to exist. Raises SandboxError."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        verbose_errors=False, max_items_in_row=_MAX_ALTERNATIVES, step_lexer_fuel=_LEXER_FUEL
    )
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()
    if matcher.is_error():
        raise SandboxError(matcher_error(matcher))
    return matcher


def matcher_error(matcher: "LLMatcher") -> str:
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
    if kind == "lark":
        return {"name": name, "lark_grammar": text}
    if kind == "regex":
        return {"name": name, "lark_grammar": f"start: /{regex_to_lark(text, 'd')}/"}
    try:
        return {"name": name, "lark_grammar": any_to_lark(text)}
    except Exception as error:  # the converter raises nothing narrower
        reason = " ".join(str(error).split())[:_MAX_REASON_CHARS]
        raise SandboxError(f"it has no Lark rule `start:`, and is not GBNF: {reason}") from None


def _report(**verdict: object) -> None:
    print(json.dumps(verdict), flush=True)


def _judge(lark: str, parts: list[list[list[str]]]) -> None:
    from llguidance import LLTokenizer

    tokenizer = LLTokenizer("byte")
    translated, used = [], []
    for number, versions in enumerate(parts):
        for version, (kind, text) in enumerate(versions):
            _report(reason=_TOO_COSTLY, part=number, version=version)
            try:
                part = _translate(kind, text, f"part{number}")
                open_matcher(tokenizer, _source(f"start: @part{number}", [part]))
                break
            except SandboxError as error:
                _report(reason=str(error), part=number, version=version)
        else:
            return
        translated.append(part)
        used.append(version)
    _report(reason=_TOO_COSTLY, part=None)
    source = _source(lark, translated)
    try:
        open_matcher(tokenizer, source)
    except SandboxError as error:
        _report(reason=str(error), part=None)
    else:
        _report(source=source, used=used)


def _main() -> None:
    for kind, most in (
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_AS, _MAX_MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError, OSError):  # a lower limit holds already
            resource.setrlimit(kind, (most, most))
    _report(reason=_TOO_COSTLY, part=None)
    task = json.load(sys.stdin)
    sys.path[:] = task["path"]
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_judge, args=(task["lark"], task["parts"])).start()


if __name__ == "__main__":
    _main()
