"""Finds the flags that a command's parameters declare, and turns their texts into values.

Each parameter of a command is a dataclass whose fields are declared with `settings.flag`.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from enum import Enum, EnumType
from typing import Any, get_args, get_origin

from truetoken.errors import LoadError, UsageError
from truetoken.settings import Flag, Topic, flag_of, setting_type

logger = logging.getLogger(__name__)

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


class Only:
    """In `Annotated[EngineConfig, Only("dtype", Topic.MODEL)]`, keeps these settings and topics."""

    def __init__(self, *chosen: str | Topic, without: Sequence[str | Topic] = ()) -> None:
        self._chosen, self._without = set(chosen), set(without)

    def keeps(self, name: str, topic: Topic) -> bool:
        is_chosen = not self._chosen or bool(self._chosen & {name, topic})
        return is_chosen and not self._without & {name, topic}


@dataclass(frozen=True, eq=False)
class Setting:
    """One declared field, as the command line sees it."""

    field: Field[Any]
    flag: Flag

    @property
    def is_list(self) -> bool:
        return get_origin(setting_type(self.field)) is tuple

    @property
    def is_required(self) -> bool:
        return self.field.default is MISSING and self.field.default_factory is MISSING

    @property
    def kind(self) -> Any:
        """The type of one value."""
        kind = setting_type(self.field)
        return get_args(kind)[0] if self.is_list else kind

    @property
    def words(self) -> dict[str, Any]:
        """The values of a Literal or an Enum, by their words."""
        if isinstance(self.kind, tuple | EnumType):
            return {each.value if isinstance(each, Enum) else each: each for each in self.kind}
        return {}

    @property
    def names(self) -> dict[str, bool | None]:
        """The setting's flags. A switch's flag comes with the value that it sets."""
        own, default = self.field.name.replace("_", "-"), self.field.default
        if self.kind is not bool:
            usual = () if self.flag.is_positional else (f"--{own}",)
            return dict.fromkeys(self.flag.names or usual)
        if default is None:
            return {f"--{own}": True, f"--no-{own}": False}
        usual = (f"--no-{own}" if default else f"--{own}",)
        return dict.fromkeys(self.flag.names or usual, not default)

    @property
    def metavar(self) -> str:
        if self.words:
            return "{" + ",".join(self.words) + "}"
        by_type = {int: "N", float: "X"}.get(self.kind, self.field.name.rpartition("_")[2].upper())
        return self.flag.metavar or by_type

    @property
    def name(self) -> str:
        """The setting's name in messages."""
        return next(iter(self.names), self.metavar)

    def value(self, texts: Sequence[str]) -> Any:
        """The field's value. Of several texts for one value, the last holds."""
        try:
            if not self.is_list:
                return self._item(texts[-1])
            parsed = map(self._item, texts)
            return tuple(x for one in parsed for x in (one if isinstance(one, list) else [one]))
        except ValueError as error:
            raise UsageError(f"{self.name}: {error}") from None
        except LoadError as error:
            raise LoadError(f"{self.name}: {error.marked}") from None

    def _item(self, text: str) -> Any:
        flag, kind = self.flag, self.kind
        if remark := flag.remarks.get(text):
            logger.info("%s %s changes nothing here: %s", self.name, text, remark)
        if text in (words := {**self.words, **flag.synonyms}):
            return words[text]
        if self.words:
            raise ValueError(f"{text!r} is not one of {', '.join(self.words)}")
        if flag.parse:
            return flag.parse(text)
        if kind is bool:
            return parse_truth(text)
        return self._number(text) if kind in (int, float) else kind(text)

    def _number(self, text: str) -> Any:
        try:
            number = self.kind(text)
        except ValueError:
            wanted = "a whole number" if self.kind is int else "a number"
            raise ValueError(f"{text!r} is not {wanted}") from None
        # Negated, so that NaN fails.
        if self.flag.low is not None and not number >= self.flag.low:
            raise ValueError(f"it must be at least {self.flag.low}, not {text}")
        if self.flag.high is not None and not number <= self.flag.high:
            raise ValueError(f"it must be at most {self.flag.high}, not {text}")
        return number


def parse_truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError(f"{text!r} is neither true nor false")
    return _TRUTHS[text.lower()]


def settings_in(config: Any, only: Only) -> Iterator[Setting]:
    """The flags of a dataclass, and of the dataclasses in its fields."""
    for declared in fields(config):
        if is_dataclass(declared.type):
            yield from settings_in(declared.type, only)
        elif (flag := flag_of(declared)) and only.keeps(declared.name, flag.topic):
            yield Setting(declared, flag)


def filled(config: Any, values: Mapping[Field[Any], Any]) -> Any:
    """An instance of a dataclass, with the values that were given for its fields."""
    own = {f.name: values[f] for f in fields(config) if f in values}
    inner = {f.name: filled(f.type, values) for f in fields(config) if is_dataclass(f.type)}
    return config(**own, **inner)


def changed_flag(config: Any, usual: Any) -> str | None:
    """The first flag whose value differs between two instances of a dataclass."""
    own = (s for s in settings_in(type(config), Only()) if s.field in fields(config))
    return next(
        (s.name for s in own if vars(config)[s.field.name] != vars(usual)[s.field.name]), None
    )
