"""Assembles the command line."""

import logging
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from truetoken import __version__
from truetoken.cli.flags import normalize_arguments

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
    "bench",
)


def run(arguments: Sequence[str]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("truetoken").setLevel(logging.INFO)
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # its tables cut long flag names short
    )
    app.callback()(_top_level)
    # Only the command that will run is imported, so that a model starts loading sooner.
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        function = name.replace("-", "_")
        app.command(name)(getattr(import_module(f"truetoken.cli.{function}"), function))
    app(normalize_arguments(arguments), prog_name="truetoken")


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """An LLM server whose logprobs are true and repeat bit for bit."""
