"""Assembles the command line."""

import difflib
import inspect
import logging
from collections.abc import Sequence
from importlib import import_module

from truetoken import __version__
from truetoken.cli.help_text import overview
from truetoken.cli.parser import Command, CommandParser
from truetoken.errors import UsageError, field_names

# Each is a function of that name in a module of that name.
COMMANDS = (
    "serve",
    "chat",
    "score",
    "classify",
    "run-batch",
    "compare",
    "audit",
    "models",
    "pull",
    "rm",
    "bench",
)
_FROM_OLLAMA = {"run": "chat", "list": "models", "ls": "models", "show": "models"}


def run(arguments: Sequence[str]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("truetoken").setLevel(logging.INFO)
    name, *rest = arguments or ["--help"]
    if name == "--version":
        print(__version__)
    elif name in ("-h", "--help"):
        docs = {name: inspect.getdoc(command_named(name)) or "" for name in COMMANDS}
        print(overview({name: doc.partition("\n")[0] for name, doc in docs.items()}), end="")
    elif name in COMMANDS:
        command = command_named(name)
        with field_names({}):  # the library's errors name its arguments, and here those are flags
            command(**CommandParser(name, command).read(rest))
    else:
        close = (
            [_FROM_OLLAMA[name]]
            if name in _FROM_OLLAMA
            else difflib.get_close_matches(name, COMMANDS, 1)
        )
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise UsageError(
            f"there is no command {name.partition('=')[0]}{hint}; see truetoken --help"
        )


def command_named(name: str) -> Command:
    """Imports this command alone, so that a model starts loading sooner."""
    function = name.replace("-", "_")
    command: Command = getattr(import_module(f"truetoken.cli.{function}"), function)
    return command
