"""The steps from an mmproj file's metadata and tensors back to transformers' config and names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from truetoken.checkpoints import tensors
from truetoken.checkpoints.gguf.header import Header
from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.checkpoints.gguf.translation import MAX_BLOCK_COUNT, Config
from truetoken.checkpoints.tensors import Tensor
from truetoken.errors import LoadError, UnsupportedModelError

_AUDIO_TENSORS = ("a.", "mm.a.")
_AUDIO_KEYS = ("audio.", "has_audio_encoder")
WEIGHT, BIASED = (".weight",), (".weight", ".bias")


@dataclass(frozen=True)
class TextModel:
    """The model that a tower must fit."""

    header: Header
    config: Config

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def keys(self) -> Metadata:
        return architecture_keys(self.header)


FindMmproj = Callable[[TextModel], Header | None]
"""Gives the header of a model's mmproj file, if it has one. Raises LoadError."""


class Translated(NamedTuple):
    config: Config  # of the whole model
    processor: Config


def architecture_keys(header: Header) -> Metadata:
    architecture = Metadata(header.path, header.metadata, "general.").text("architecture")
    return Metadata(header.path, header.metadata, f"{architecture}.")


class TowerTranslation:
    """Moves tensors from `unused`, under the file's names, to `tensors`, under transformers'."""

    def __init__(self, header: Header, text: TextModel) -> None:
        self.keys, self.text = Metadata(header.path, header.metadata, "clip."), text
        self.keys.ignore(*(key for key in self.keys.values if key.startswith(_AUDIO_KEYS)))
        self.unused: dict[str, Tensor] = {
            name: tensor
            for name, tensor in header.tensors.items()
            if not name.startswith(_AUDIO_TENSORS)
        }
        self.tensors: dict[str, Tensor] = {}
        self._stored = header.tensors

    @property
    def num_layers(self) -> int:
        if (count := self.keys.count("vision.block_count")) > MAX_BLOCK_COUNT:
            self.keys.invalid("vision.block_count", f"at most {MAX_BLOCK_COUNT}")
        return count

    @property
    def width(self) -> int:
        return self.keys.count("vision.embedding_length", least=1)

    @property
    def patch_side(self) -> int:
        return self.keys.count("vision.patch_size", least=1)

    @property
    def num_heads(self) -> int:
        return self.keys.count("vision.attention.head_count")

    @property
    def norm_eps(self) -> float:
        return self.keys.number("vision.attention.layer_norm_epsilon")

    def block_side(self, default: int) -> int:
        """The patches on a side of the square that makes one row of the text model."""
        return self.keys.count("vision.projector.scale_factor", default, least=1)

    def normalization(self) -> Config:
        """The processor's settings that every file has."""
        names = "image_mean", "image_std"
        channels = {name: self.keys.array(f"vision.{name}", 3) for name in names}
        # As their author wrote them: 0.485, and not the nearest float32.
        as_written = {name: [float(str(each)) for each in own] for name, own in channels.items()}
        return as_written | {"do_normalize": True}

    def has(self, name: str) -> bool:
        return name in self._stored

    def size(self, name: str, axis: int) -> int:
        """The length of one axis of a tensor, which is 1 if the tensor has fewer."""
        if name not in self._stored:
            raise self._lacking(name)
        shape = self._stored[name].shape
        return shape[axis] if -len(shape) <= axis < len(shape) else 1

    def take(self, name: str, *shape: int) -> Tensor:
        """Removes a tensor from `unused`. With `shape`, it must have that one."""
        if name not in self.unused:
            raise self._lacking(name)
        if shape and self.unused[name].shape != shape:
            raise LoadError(
                f"{self.keys.path}: tensor {name} has shape {list(self.unused[name].shape)}, "
                f"but the metadata calls for {list(shape)}"
            )
        return self.unused.pop(name)

    def rename(
        self, names: Mapping[str, str], suffixes: tuple[str, ...] = BIASED, *, prefix: str = ""
    ) -> None:
        """Moves each module's tensors, all of which must be there."""
        for ours, theirs in names.items():
            for suffix in suffixes:
                self.tensors[prefix + theirs + suffix] = self.take(ours + suffix)

    def rename_layers(
        self, names: Mapping[str, str], prefix: str, suffixes: tuple[str, ...] = BIASED
    ) -> None:
        for index in range(self.num_layers):
            own = {f"v.blk.{index}.{ours}": theirs for ours, theirs in names.items()}
            self.rename(own, suffixes, prefix=f"{prefix}.{index}.")

    def take_kernel(self, name: str = "v.patch_embd.weight") -> Tensor:
        return self.take(name, self.width, 3, self.patch_side, self.patch_side)

    def check_output(self, name: str, axis: int = 0) -> None:
        """Refuses a tower whose last matrix, `name`, makes rows of another model's width."""
        self.keys.ignore("vision.projection_dim")  # the matrix itself is surer
        if (width := self.size(name, axis)) != (wanted := self.text.config["hidden_size"]):
            raise LoadError(
                f"{self.keys.path} is another model's tower: it makes rows of {width} numbers, "
                f"and this model's have {wanted}"
            )

    def check_all_is_read(self, projector_type: str) -> None:
        """A key that was not read is refused, unless it is 0 or false."""
        for key in sorted(self.keys.unread):
            if not self.keys.equals(key, 0):
                self.keys.unsupported(key)
        if self.unused:
            raise UnsupportedModelError(
                f"{self.keys.path} has the tensor {min(self.unused)}, "
                f"which truetoken does not apply in a {projector_type} tower"
            )

    def _lacking(self, name: str) -> LoadError:
        return LoadError(f"{self.keys.path} lacks the tensor {name}")


def channels_last(tensor: Tensor, side: int, shape: tuple[int, ...]) -> Tensor:
    """Reorders each patch in a tensor from (channel, row, column) to (row, column, channel)."""
    return tensors.with_values(
        tensor, lambda values: values.reshape(-1, 3, side * side).swapaxes(1, 2).copy(), shape
    )
