"""Assembles the command line. A new command adds its function to COMMANDS."""

import logging
from collections.abc import Sequence
from typing import Annotated

import typer

from truetoken import __version__
from truetoken.cli.bench import bench
from truetoken.cli.chat import chat
from truetoken.cli.flags import normalize_arguments
from truetoken.cli.score import score
from truetoken.cli.serve import serve

COMMANDS = (serve, chat, score, bench)


def run(arguments: Sequence[str]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("truetoken").setLevel(logging.INFO)
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # its tables cut long flag names short
    )
    app.callback()(_top_level)
    for command in COMMANDS:
        app.command()(command)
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
