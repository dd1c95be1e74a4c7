"""Reads `--config`: a YAML file that maps flags to their values, as vLLM's does."""

import json
from collections.abc import Iterable, Sequence

from truetoken.cli.flags import Setting, parse_truth
from truetoken.errors import LoadError
from truetoken.settings import read_text

CONFIG_FLAG = "--config"

Entry = tuple[str, list[str], bool]  # a key, its texts, and whether they are a list


def read_config_file(path: str, settings: Sequence[Setting]) -> dict[Setting, list[str]]:
    """The texts that the file gives each setting. Raises LoadError."""
    try:
        return texts_by_setting(_entries(read_text(path)), settings)
    except ValueError as error:
        raise LoadError(f"{CONFIG_FLAG}: {path}: {error}") from None
    except LoadError as error:
        raise LoadError(f"{CONFIG_FLAG}: {error}") from None


def texts_by_setting(
    entries: Iterable[Entry], settings: Sequence[Setting], lack: str = ""
) -> dict[Setting, list[str]]:
    """Raises ValueError. `lack` says what a key is that none of the settings has."""
    by_name = {name: setting for setting in settings for name in setting.names}
    texts: dict[Setting, list[str]] = {}
    for key, values, is_sequence in entries:
        name = "--" + key.replace("_", "-").removeprefix("--")
        if (setting := by_name.get(name)) is None:
            reason = f"which is {lack}" if lack else f"and there is no flag {name}"
            raise ValueError(f"it has {key!r}, {reason}")
        if not values:
            # A template's unset variable must not open the server.
            if name.startswith("--api-key"):
                raise ValueError(f"{key} has no value")
            continue
        if setting in texts:
            raise ValueError(f"it gives {name} twice")
        if is_sequence and not setting.is_list:
            raise ValueError(f"{name} takes one value, not a list")
        if (switched_to := setting.names[name]) is not None:
            values = [str(parse_truth(values[0]) == switched_to)]
        texts[setting] = values
    return texts


def _entries(source: str) -> list[Entry]:
    """A scalar is taken as it is written: as a YAML value, `010` would be 8 and `1.10` be 1.1."""
    import yaml

    def text_of(node: yaml.Node) -> str:
        if isinstance(node, yaml.ScalarNode):
            return str(node.value)
        return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)

    try:
        root = yaml.compose(source, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode | None):
            raise ValueError("it must map flags to values, as in `port: 8001`")
        entries = []
        for key, node in root.value if root else ():
            is_sequence = isinstance(node, yaml.SequenceNode)
            items = node.value if is_sequence else [node]
            texts = [text_of(item) for item in items if item.tag != "tag:yaml.org,2002:null"]
            entries.append((text_of(key), texts, is_sequence))
        return entries
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        # YAML's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise ValueError(
            "it is not YAML" + (f", at line {mark.line + 1}" if mark else "")
        ) from None
