"""`truetoken bench`."""

import asyncio
import json
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from truetoken.cli.flags import Only
from truetoken.config import DEFAULT_MODEL, EngineConfig
from truetoken.errors import LoadError, UsageError
from truetoken.settings import Topic, flag


@dataclass(frozen=True, kw_only=True)
class BenchFlags:
    target: tuple[str, ...] = flag(
        (DEFAULT_MODEL,),
        Topic.COMMAND,
        "A server's URL, or a model to serve here. NAME=TARGET names its column.",
        is_positional=True,
    )
    only: str | None = flag(None, Topic.COMMAND, "Such as decode,batch.", metavar="WORKLOADS")
    runs: int = flag(3, Topic.COMMAND, "Each rate is the median of so many.", low=1)
    json_file: Path | None = flag(None, Topic.COMMAND, "Also write the results here.", "--json")
    api_key: tuple[str, ...] = flag(
        (),
        Topic.COMMAND,
        "The key of the target of that name; repeat the flag. One URL alone needs no name.",
        metavar="NAME=KEY",
        variable="TRUETOKEN_BENCH_API_KEY",
    )


def bench(
    flags: BenchFlags, config: Annotated[EngineConfig, Only(without=["model", Topic.ADAPTERS])]
) -> None:
    """Time OpenAI-compatible servers on a few workloads, taking turns.

    The engine's flags apply to the models that are served here.
    """
    from rich.console import Console
    from rich.progress import Progress

    from truetoken.bench import report
    from truetoken.bench.run import measure
    from truetoken.bench.targets import local, remote

    workloads, named = _workloads(flags.only), _named(flags.target)
    keys, json_file = _keys(flags.api_key, named), flags.json_file
    if config != EngineConfig() and all(map(_is_url, named.values())):
        raise UsageError("the flags for models served here cannot change a server at a URL")
    if json_file:
        _write(json_file, "", "a")  # a bad path should fail now, not after the measuring

    # Redrawn only between turns, so that drawing takes nothing from the servers.
    progress = Progress(console=Console(stderr=True), auto_refresh=False, transient=True)
    with ExitStack() as stack:
        opened = [
            remote(name, target, keys.get(name))
            if _is_url(target)
            else stack.enter_context(local(name, replace(config, model=target)))
            for name, target in named.items()
        ]
        task = stack.enter_context(progress).add_task("")

        def on_turn(description: str, total: int) -> None:
            shown = description.replace("[", r"\[")
            progress.update(task, description=shown, total=total, refresh=True)
            progress.advance(task)

        results = asyncio.run(measure(opened, workloads, runs=flags.runs, on_turn=on_turn))
    Console().print(report.as_table(opened, results))
    if json_file:
        _write(json_file, json.dumps(report.as_json(opened, results), indent=2) + "\n", "w")
    if all(result.failure for row in results.values() for result in row.values()):
        raise LoadError("every workload failed")


def _workloads(only: str | None) -> list[str]:
    from truetoken.bench.workloads import WORKLOADS

    names = list(dict.fromkeys(re.findall(r"[^,\s]+", only or "")))
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise UsageError(f"no workload is called {unknown[0]}; there are {', '.join(WORKLOADS)}")
    return names


def _named(targets: tuple[str, ...]) -> dict[str, str]:
    named = {}
    for text in targets:
        labelled = re.fullmatch(r"([^=/]+)=(.+)", text)
        name, target = labelled.groups() if labelled else (text, text)
        if name in named:
            raise UsageError(f"{name} is given twice; tell them apart with NAME=TARGET")
        named[name] = target
    return named


def _keys(given: tuple[str, ...], named: dict[str, str]) -> dict[str, str]:
    """Each key by the name of the one target that may see it."""
    servers, keys = [name for name, target in named.items() if _is_url(target)], {}
    for text in given:
        name, _, key = text.partition("=")
        if name not in servers or not key:
            # A key with no name may hold `=` itself, but not behind another target's name.
            if len(servers) != 1 or len(given) > 1 or name in named:
                raise UsageError(
                    "--api-key must say which server it is for: write the target as NAME=URL, "
                    "and its key as NAME=KEY"
                )
            name, key = servers[0], text
        keys[name] = key
    return keys


def _is_url(target: str) -> bool:
    return target.startswith(("http://", "https://"))


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise LoadError(f"cannot write {path}: {error.strerror}") from None
