"""What sentence-transformers saves round a model: its modules, prompts and length."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from truetoken.checkpoints.files import is_file, read_json, read_json_list, stays_inside
from truetoken.errors import LoadError

# The weights of a dense module are small enough to be fetched with the settings.
PIPELINE_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]_*/config.json",
    "[0-9]_Dense/model.safetensors",
)


class Module(NamedTuple):
    kind: str  # its class, such as Pooling
    folder: Path
    # A GGUF file has no such folder. It gives the config, and has a Dense module among its tensors.
    given_config: dict[str, Any] | None = None
    name_in_model: str | None = None

    @property
    def config(self) -> dict[str, Any]:
        if self.given_config is not None:
            return self.given_config
        return read_json(self.folder / "config.json")


@dataclass(frozen=True)
class Pipeline:
    """A model's sentence-transformers modules and settings. Empty for a plain folder."""

    modules: tuple[Module, ...] = ()  # those that follow the first
    settings: dict[str, Any] = field(default_factory=dict)  # of the whole, such as the prompts
    transformer: dict[str, Any] = field(default_factory=dict)  # such as max_seq_length
    first: str = "Transformer"  # the class of the module that runs the model


def read_pipeline(folder: Path) -> Pipeline:
    """Reads the pipeline of the model in `folder`. Older models keep modules.json one level up."""
    for root in (folder, folder.parent):
        if not is_file(path := root / "modules.json"):
            continue
        modules = [_module(path, entry) for entry in read_json_list(path)]
        if modules and folder in (root, modules[0].folder):
            settings = root / "config_sentence_transformers.json"
            own = min(folder.glob("sentence_*_config.json"), default=None)
            return Pipeline(
                tuple(modules[1:]),
                read_json(settings) if is_file(settings) else {},
                read_json(own) if own else {},
                modules[0].kind,
            )
    return Pipeline()


def _module(path: Path, entry: object) -> Module:
    place = entry.get("path") if isinstance(entry, dict) else None
    if not isinstance(entry, dict) or not (place == "" or stays_inside(place)):
        raise LoadError(f"{path} lists a module that has no path inside its folder")
    return Module(str(entry.get("type")).rpartition(".")[2], path.parent / str(place))
