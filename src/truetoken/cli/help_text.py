"""Writes `--help`, with the flags grouped by task."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from truetoken.cli.config_file import CONFIG_FLAG
from truetoken.cli.flags import Setting
from truetoken.settings import Topic

_WIDTH, _INDENT = 100, 34
_HELP_ROW = ("-h, --help", "Show this help and exit.")
_CONFIG_ROW = (f"{CONFIG_FLAG} FILE", "A YAML file of flags, which the command line overrides.")


def overview(summaries: Mapping[str, str]) -> str:
    """The help of `truetoken` itself, from each command's summary."""
    return (
        "Usage: truetoken COMMAND [FLAGS]\n\n"
        "An LLM server whose logprobs are true and repeat bit for bit.\n"
        + _section("Commands", summaries.items(), indent=14)
        + _section("Flags", [_HELP_ROW, ("--version", "Show the version and exit.")], indent=14)
    )


def command_help(program: str, description: str, settings: Sequence[Setting]) -> str:
    placed = [setting for setting in settings if setting.flag.is_positional]
    required = [f"{s.name} {s.metavar}" for s in settings if s.is_required and s not in placed]
    usage = " ".join([program, *map(_placeholder, placed), *required, "[FLAGS]"])
    text = f"Usage: {usage}\n\n{description}\n"
    text += _section("Arguments", [(s.metavar, _about(s)) for s in placed])
    for topic in Topic:
        rows = [
            (_spelling(s), f"Another way to give {s.metavar}." if s in placed else _about(s))
            for s in settings
            if s.flag.topic is topic and s.names
        ]
        text += _section(topic.value, rows)
    return text + _section("Other flags", [_CONFIG_ROW, _HELP_ROW])


def _placeholder(setting: Setting) -> str:
    text = setting.metavar + " ..." * setting.is_list
    return text if setting.is_required else f"[{text}]"


def _spelling(setting: Setting) -> str:
    value = "" if setting.kind is bool else f" {setting.metavar}"
    return ", ".join(sorted(setting.names, key=len)) + value + " ..." * setting.flag.takes_many


def _about(setting: Setting) -> str:
    default, variable = setting.field.default, setting.flag.variable
    is_shown = type(default) in (int, float, str) and default != ""
    text = setting.flag.help + (f" [default: {default}]" if is_shown else "")
    return text + (f" [or {variable}]" if variable else "")


def _section(title: str, rows: Iterable[tuple[str, str]], indent: int = _INDENT) -> str:
    lines = []
    for term, about in rows:
        head, margin = f"  {term}  ".ljust(indent), " " * indent
        if len(head) > indent:
            lines.append(head.rstrip())
            head = margin
        lines += textwrap.wrap(
            about, _WIDTH, initial_indent=head, subsequent_indent=margin, break_on_hyphens=False
        )
    return "\n".join(["", f"{title}:", *lines, ""]) if lines else ""
