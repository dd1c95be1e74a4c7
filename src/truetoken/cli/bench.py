"""`truetoken bench`."""

import asyncio
import json
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from truetoken.cli.flags import flag_groups, flags_of
from truetoken.config import DEFAULT_MODEL, EngineConfig
from truetoken.errors import LoadError


@flag_groups(config=flags_of(without=["model"]))
def bench(
    targets: Annotated[
        list[str] | None,
        Argument(help="Server URLs, or models to serve here. NAME=TARGET names a column."),
    ] = None,
    only: Annotated[str | None, Option(help="Some workloads, such as decode,batch.")] = None,
    runs: Annotated[int, Option(help="Each rate is the median of so many.", min=1)] = 3,
    json_file: Annotated[
        Path | None, Option("--json", help="Also write the results to this file.", dir_okay=False)
    ] = None,
    api_key: Annotated[
        str | None, Option(help="Sent to every target.", envvar="TRUETOKEN_API_KEY")
    ] = None,
    *,
    config: EngineConfig,
) -> None:
    """Time OpenAI-compatible servers on a few workloads, taking turns.

    The engine's flags apply to the models that are served here.
    """
    from rich.console import Console
    from rich.progress import Progress

    from truetoken.bench import report
    from truetoken.bench.run import measure
    from truetoken.bench.targets import local, remote

    workloads, named = _workloads(only), _named(targets or [DEFAULT_MODEL])
    if config != EngineConfig() and all(map(_is_url, named.values())):
        raise BadParameter("the flags for models served here cannot change a server at a URL")
    if json_file:
        _write(json_file, "", "a")  # a bad path should fail now, not after the measuring

    # Redrawn only between turns, so that drawing takes nothing from the servers.
    progress = Progress(console=Console(stderr=True), auto_refresh=False, transient=True)
    with ExitStack() as stack:
        opened = [
            remote(name, target)
            if _is_url(target)
            else stack.enter_context(local(name, replace(config, model=target)))
            for name, target in named.items()
        ]
        task = stack.enter_context(progress).add_task("")

        def on_turn(description: str, total: int) -> None:
            shown = description.replace("[", r"\[")
            progress.update(task, description=shown, total=total, refresh=True)
            progress.advance(task)

        results = asyncio.run(
            measure(opened, workloads, runs=runs, api_key=api_key, on_turn=on_turn)
        )
    Console().print(report.as_table(opened, results))
    if json_file:
        _write(json_file, json.dumps(report.as_json(opened, results), indent=2) + "\n", "w")


def _workloads(only: str | None) -> list[str]:
    from truetoken.bench.workloads import WORKLOADS

    names = list(dict.fromkeys(re.findall(r"[^,\s]+", only or "")))
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise BadParameter(f"no workload is called {unknown[0]}; there are {', '.join(WORKLOADS)}")
    return names


def _named(targets: list[str]) -> dict[str, str]:
    named = {}
    for text in targets:
        labelled = re.fullmatch(r"([^=/]+)=(.+)", text)
        name, target = labelled.groups() if labelled else (text, text)
        if name in named:
            raise BadParameter(f"{name} is given twice; tell them apart with NAME=TARGET")
        named[name] = target
    return named


def _is_url(target: str) -> bool:
    return target.startswith(("http://", "https://"))


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise LoadError(f"cannot write {path}: {error.strerror}") from None
