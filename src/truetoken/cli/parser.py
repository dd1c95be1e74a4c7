"""Reads a command's arguments with argparse, over its environment and its `--config` file."""

import argparse
import difflib
import inspect
import os
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args, get_origin

from truetoken.cli.config_file import CONFIG_FLAG, read_config_file
from truetoken.cli.flags import Only, Setting, filled, settings_in
from truetoken.cli.help_text import command_help
from truetoken.errors import UsageError
from truetoken.images.file_names import is_image_name

Command = Callable[..., None]
Texts = dict[Setting, list[str]]

_TYPESET_FLAG = re.compile("[\u2010-\u2015\u2212]{1,2}-?([a-z-]+)(?:=|$)")
_HUB_NAME = re.compile(r"(?:hf\.co/)?[\w.-]+/[\w.-]+(?::[\w.-]+)?", re.ASCII)


class CommandParser(argparse.ArgumentParser):
    """The parser of one command, whose parameters declare its flags."""

    def __init__(self, name: str, command: Command) -> None:
        super().__init__(f"truetoken {name}", allow_abbrev=False)
        # As from Python 3.14 on, so that `--labels -1,0,1` has a value.
        self._negative_number_matcher = re.compile(r"-\.?\d")
        self._command = command
        self._configs: dict[str, Any] = {}
        self.settings: list[Setting] = []
        for parameter in inspect.signature(command).parameters.values():
            config, only = parameter.annotation, Only()
            if get_origin(config) is Annotated:
                config, only = get_args(config)
            self._configs[parameter.name] = config
            self.settings += settings_in(config, only)
        self._names = [name for setting in self.settings for name in setting.names]
        self.add_argument(CONFIG_FLAG)
        for setting in self.settings:
            self._add(setting)

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The command's parameters, by name. Raises UsageError or LoadError."""
        for pasted in filter(None, map(_TYPESET_FLAG.match, arguments)):
            if f"--{pasted[1]}" in self._names:
                self.error(f"--{pasted[1]} is written with a typographic dash")
        parsed, unknown = self.parse_known_intermixed_args(arguments)
        self._refuse_unknown(unknown)
        self._shift_places(parsed)
        texts: Texts = {}
        for setting in self.settings:
            if text := setting.flag.variable and os.environ.get(setting.flag.variable):
                texts[setting] = text.split() if setting.is_list else [text]
        if parsed.config is not None:
            texts |= read_config_file(parsed.config, self.settings)
        for setting in self.settings:
            if given := self._given(setting, parsed):
                texts[setting] = given
            elif setting.is_required and setting not in texts:
                self.error(f"{setting.name} is required")
        self._refuse_swallowed_model(parsed, any(s.field.name == "model" for s in texts))
        values = {setting.field: setting.value(given) for setting, given in texts.items()}
        return {name: filled(config, values) for name, config in self._configs.items()}

    def format_help(self) -> str:
        return command_help(self.prog, inspect.getdoc(self._command) or "", self.settings)

    def error(self, message: str) -> NoReturn:
        if found := re.match(r"argument (-[\w-]+)\S*: expected .*(one|1) argument", message):
            message = f"{found[1]} needs a value; one that begins with a dash is {found[1]}=VALUE"
        raise UsageError(f"{message}; see {self.prog} --help")

    def _add(self, setting: Setting) -> None:
        """Adds a setting's flags, each of which collects a list of texts each time it is given."""
        if setting.flag.is_positional:
            self.add_argument(_place_of(setting), nargs="*" if setting.is_list else "?")
        for name, switched_to in setting.names.items():
            # vLLM also takes underscores.
            spellings = dict.fromkeys((name, name[:2] + name[2:].replace("-", "_")))
            details: dict[str, Any] = {"nargs": "+" if setting.flag.takes_many else 1}
            if switched_to is not None:
                details = {"action": "append_const", "const": [str(switched_to)]}
            self.add_argument(*spellings, dest=setting.name, **{"action": "append", **details})

    def _shift_places(self, parsed: argparse.Namespace) -> None:
        """In `chat --model MODEL PROMPT`, the flag leaves the first place to the next argument."""
        placed = [s for s in self.settings if s.flag.is_positional and s.names and not s.is_list]
        for first, second in pairwise(placed):
            word, flagged = getattr(parsed, _place_of(first)), getattr(parsed, first.name)
            if flagged and [word] not in flagged and getattr(parsed, _place_of(second)) is None:
                setattr(parsed, _place_of(first), None)
                setattr(parsed, _place_of(second), word)

    def _given(self, setting: Setting, parsed: argparse.Namespace) -> list[str]:
        # Before Python 3.13, argparse leaves nothing of the value in `--separator=--`.
        runs = getattr(parsed, setting.name, None) or ()
        flagged = [text for run in runs for text in run or ["--"]]
        placed = getattr(parsed, _place_of(setting), None)
        placed = [placed] if isinstance(placed, str) else placed or []
        if placed and flagged and placed != flagged:
            both = f"{' '.join(placed)} and {' '.join(flagged)}"
            self.error(f"give {setting.metavar} or {setting.name}, not both {both}")
        return placed or flagged

    def _refuse_unknown(self, unknown: list[str]) -> None:
        """Refuses an unknown flag without quoting the word after it, which may be a key."""
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            close = difflib.get_close_matches(flags[0], self._names, 1, cutoff=0.8)
            hint = f" (did you mean {close[0]}?)" if close else ""
            others = "".join(f", nor {flag}" for flag in flags[1:] if flag.startswith("--"))
            self.error(f"there is no flag {flags[0]}{hint}{others}")
        if unknown:
            hint = (
                "for several images, name their folder"
                if is_image_name(unknown[0])
                else "a text needs quotes"
            )
            self.error(f"there is one argument too many: {unknown[0]}; {hint}")

    def _refuse_swallowed_model(self, parsed: argparse.Namespace, has_model: bool) -> None:
        """Refuses a model or a flag that a list would swallow, as in `--api-key KEY MODEL`."""
        for setting in self.settings:
            if not (setting.flag.takes_many and setting.kind is str):
                continue
            is_key = setting.name == "--api-key"
            for _, *later in filter(None, getattr(parsed, setting.name) or ()):
                if lost := [word for word in later if f"--{word.replace('_', '-')}" in self._names]:
                    self.error(f"{lost[0]} would be a value of {setting.name}; write --{lost[0]}")
                could_be_model = later and not has_model and "://" not in later[-1]
                if could_be_model or (is_key and any(map(_looks_like_model, later))):
                    self.error(
                        f"a later value of {setting.name} may be a model; name the models before "
                        f"that flag, or give each of its values as {setting.name}=VALUE"
                    )


def _place_of(setting: Setting) -> str:
    """The name under which argparse keeps a positional argument."""
    return f"{setting.field.name} by place"


def _looks_like_model(text: str) -> bool:
    return bool(_HUB_NAME.fullmatch(text)) or (0 < len(text) < 256 and Path(text).exists())
