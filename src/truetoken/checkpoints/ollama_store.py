"""The models that Ollama has downloaded. Its store is only ever read."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from truetoken.checkpoints.files import is_file, read_json, reading
from truetoken.errors import LoadError, UnsupportedModelError
from truetoken.ollama_options import own_settings
from truetoken.paths import expand_user

_ROOTS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and the service's
_DEFAULT_PLACE = ("registry.ollama.ai", "library")
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_MEDIA_TYPE = "application/vnd.ollama.image."
# A Go template gives way to the file's own, and no token depends on a draft.
_READ_LAYERS = {"model", "params", "system", "template", "projector", "draft", "license"}


@dataclass(frozen=True)
class OllamaModel:
    name: str  # as Ollama lists it
    manifest: Path

    def weights(self) -> Path:
        """The model's GGUF file. Raises LoadError if it has none, or has parts that we lack."""
        layers = self._layers()
        if "model" not in layers:
            self._refuse("it is stored as tensors" if layers else "it runs in Ollama's cloud")
        if other := layers.keys() - _READ_LAYERS:
            self._refuse(f"it has a layer of the type {min(other)!r:.40}, which is not applied")
        if not is_file(layers["model"]):
            raise LoadError(f"{self.name} is incomplete in Ollama's store")
        return layers["model"]

    def projector(self) -> Path | None:
        """Its mmproj file, if its tower is not inside the model's."""
        return self._layers().get("projector")

    def generation_config(self) -> dict[str, Any]:
        """The parameters and the system prompt of its Modelfile, as generation settings."""
        layers, settings = self._layers(), {}
        if "params" in layers:
            settings = own_settings(read_json(layers["params"]))
        if "system" in layers:
            with reading(layers["system"]):
                settings["system_prompt"] = layers["system"].read_text("utf-8", errors="replace")
        return settings

    def _layers(self) -> dict[str, Path]:
        blobs, layers = self.manifest.parents[4] / "blobs", {}
        listed = read_json(self.manifest).get("layers") or []
        for layer in listed if isinstance(listed, list) else [listed]:
            match layer:
                case {"mediaType": str(kind), "digest": str(text)} if hex := _DIGEST.fullmatch(
                    text
                ):
                    layers[kind.removeprefix(_MEDIA_TYPE)] = blobs / f"sha256-{hex[1]}"
                case _:
                    raise LoadError(f"the manifest of {self.name} in Ollama's store is damaged")
        return layers

    def _refuse(self, reason: str) -> NoReturn:
        raise UnsupportedModelError(
            f"Ollama's {self.name} cannot run here: {reason}; {hub_advice(self.name)}"
        )


def hub_advice(name: str) -> str:
    """Says where the same model is to be had in llama.cpp's layout."""
    family = name.rpartition("/")[2].partition(":")[0]
    return (
        "take a GGUF file of it from the Hugging Face Hub, as OWNER/REPO-GGUF:Q4_K_M "
        f"(https://huggingface.co/models?library=gguf&search={family})"
    )


def ollama_models() -> Iterator[OllamaModel]:
    """Each model of each store that can be read. Of two with one name, the first is meant."""
    own = os.environ.get("OLLAMA_MODELS")
    for root in map(expand_user, [own] if own else _ROOTS):
        try:
            manifests = [path for path in root.glob("manifests/*/*/*/*") if path.is_file()]
        except OSError:
            continue
        for manifest in sorted(manifests):
            *place, model, tag = manifest.parts[-4:]
            if place[0] == _DEFAULT_PLACE[0]:
                place = [] if tuple(place) == _DEFAULT_PLACE else place[1:]
            if not tag.startswith("."):
                yield OllamaModel(f"{'/'.join((*place, model))}:{tag}", manifest)


def find_in_ollama(name: str) -> OllamaModel | None:
    """As in Ollama, case does not matter, and the tag is `latest` unless it is given."""
    wanted = name.lower(), f"{name.lower()}:latest"
    return next((model for model in ollama_models() if model.name.lower() in wanted), None)
