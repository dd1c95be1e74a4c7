"""A GGUF file in Ollama's store, with the settings of its Modelfile."""

from functools import cached_property
from typing import Any

from truetoken.checkpoints.files import short_digest
from truetoken.checkpoints.gguf.checkpoint import GgufCheckpoint
from truetoken.checkpoints.gguf.header import Header
from truetoken.checkpoints.gguf.mmproj.beside import read_mmproj
from truetoken.checkpoints.gguf.mmproj.translation import FindMmproj, TextModel
from truetoken.checkpoints.ollama_store import OllamaModel, hub_advice
from truetoken.errors import LoadError


class OllamaCheckpoint(GgufCheckpoint):
    def __init__(
        self,
        model: OllamaModel,
        default_config: dict[str, Any] | None,
        find_mmproj: FindMmproj | None = None,
    ) -> None:
        blob = model.weights()

        def projector(text: TextModel) -> Header | None:
            return read_mmproj(path) if (path := model.projector()) else None

        try:
            super().__init__(model.name, [blob], default_config, None, find_mmproj or projector)
        except LoadError as error:
            reason = error.marked.replace(str(blob), "its file").partition("; the file looks")[0]
            raise type(error)(
                f"Ollama's {model.name} cannot run here: {reason}; {hub_advice(model.name)}"
            ) from None
        self.source, self._settings = model.manifest, model.generation_config()
        self.generation_config |= self._settings

    @cached_property
    def identity(self) -> str:
        return short_digest(super().identity, self._settings)
