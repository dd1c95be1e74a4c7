"""The `truetoken` command. Commands import what is heavy only when they run."""

import logging
import os
import sys
from typing import Annotated

import typer

from truetoken import __version__
from truetoken.errors import TruetokenError


def main() -> None:
    # Set before anything imports NumPy: its BLAS threads would compete with the kernels'.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from truetoken.cli.flags import normalize_arguments
    from truetoken.cli.serve import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("truetoken").setLevel(logging.INFO)
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_top_level)
    for command in (serve,):
        app.command()(command)
    try:
        app(normalize_arguments(sys.argv[1:]), prog_name="truetoken")
    except TruetokenError as error:
        sys.exit(f"error: {error}")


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
