"""A LoRA adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from truetoken.checkpoints import hub
from truetoken.checkpoints.files import content_digest, is_file, read_json, short_digest
from truetoken.checkpoints.layouts import WRAPPERS
from truetoken.checkpoints.safetensors import list_tensors
from truetoken.checkpoints.tensors import Tensor
from truetoken.errors import LoadError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NAME_THE_BASE = "to choose the base yourself, use --lora-modules or LLM.with_adapter"
_PICKLE = "adapter_model.bin"
# Settings under which PEFT computes something else.
_REFUSED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("monteclora_config", "target_parameters", "trainable_token_indices", "use_bdlora"),
    "use_qalora",
)
_READ = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "peft_type")
# These matter only in training, or the file's tensors show their effect.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "exclude_modules"),
    *("fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern", "lora_bias"),
    *("layers_to_transform", "lora_dropout", "megatron_config", "megatron_core", "peft_version"),
    *("modules_to_save", "qalora_group_size", "revision", "runtime_config", "target_modules"),
    *("task_type", "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("velora_config", "enable_lora", "merge_weights"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # ms-swift's
)
# The other ways to initialise an adapter change the base's weights as well.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal")
_WRAPPER = re.compile("|".join((*WRAPPERS, r"(?<=\.)(?:base_layer|modules_to_save)\.")))
_LORA_TENSOR = re.compile(
    r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?"
)
# A state dict that was saved without PEFT's help still has the adapter's own name in each key.
_NAMED = re.compile(
    r"(\.(?:lora_(?:[AB]|embedding_[AB]|magnitude_vector)|modules_to_save))"
    r"\.(?!(?:weight|bias)$)([^.]+)"
)
# Which of these a name carries depends on the class that held the model.
_PREFIX = re.compile(r"^(?:(?:model|language_model|transformer|gpt_neox|bert|roberta)\.)+")
_NOT_TEXT = re.compile(
    r"(?:visual|vision_(?:model|embedder)|connector|(?:vision|audio)_tower|embed_(?:vision|audio)|multi_modal_\w+)\."
)


def core_name(name: str) -> str:
    """A module's or a tensor's name without the prefix that a model class adds."""
    return _PREFIX.sub("", name).replace("embed_out", "lm_head")


@dataclass(frozen=True)
class LoraFactors:
    """One module's LoRA update: its output gains (x @ a.T @ b.T + bias) * scale."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    bias: Tensor | None = None
    magnitude: Tensor | None = None  # DoRA's: the length of each row of the sum with the base

    @property
    def rank(self) -> int:
        return self.a.shape[0]


class PeftAdapter:
    """Reads and checks an adapter's files. Raises LoadError.

    `modules` and `saved` are keyed by `core_name`, and leave out the parts for images and sound.
    """

    def __init__(self, name: str, source: Path | hub.Snapshot) -> None:
        self.name, self.is_local = name, isinstance(source, Path)
        self.folder = _fetch(name, source, CONFIG)
        self.config = read_json(self.folder / CONFIG)
        self._check_settings()
        own = self.folder / "generation_config.json"
        self.generation_config = read_json(own) if is_file(own) else None
        path = _fetch(name, source, WEIGHTS) / WEIGHTS
        self.saved: dict[str, Tensor] = {}  # whole tensors, which replace the base's
        self.changes_tower = False
        parts: dict[str, dict[str, Tensor]] = {}
        for stored, tensor in self._without_its_name(list_tensors(path)).items():
            plain = _WRAPPER.sub("", _WRAPPER.sub("", stored))
            # PEFT may also save the module that a copy in modules_to_save stands in for.
            is_not_text = bool(_NOT_TEXT.match(core_name(plain)))
            self.changes_tower |= is_not_text and "audio" not in plain
            if is_not_text or ".original_module." in plain:
                continue
            if match := _LORA_TENSOR.fullmatch(plain):
                parts.setdefault(match[1], {})[match[2]] = tensor
            else:
                self.saved[core_name(plain)] = tensor
        if not parts and not self.saved:
            self.fail(f"{WEIGHTS} holds no weights for a model of text")
        rank_of, alpha_of = self._per_module("r", "rank"), self._per_module("lora_alpha", "alpha")
        self.modules = {
            core_name(module): self._module(module, tensors, rank_of(module), alpha_of(module))
            for module, tensors in parts.items()
        }
        scales = {module: lora.scale for module, lora in self.modules.items()}
        self.identity = short_digest(
            content_digest(path), scales, sorted(map(str, self.config.get("modules_to_save") or ()))
        )

    def fail(self, reason: str) -> NoReturn:
        raise LoadError(f"the adapter {self.name} cannot be applied: {reason}")

    def _without_its_name(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        found = filter(None, map(_NAMED.search, tensors))
        names = sorted({match[2] for match in found if match[1] != ".modules_to_save"})
        if len(names) > 1:
            self.fail(
                f"{WEIGHTS} holds several adapters ({', '.join(names):.200}); "
                "save one with PEFT's save_pretrained"
            )
        return {
            _NAMED.sub(lambda match: match[1] if match[2] in names else match[0], key): tensor
            for key, tensor in tensors.items()
        }

    def _check_settings(self) -> None:
        config = self.config
        if config.get("peft_type") != "LORA":
            self.fail(f"its peft_type is {config.get('peft_type')!r:.80}, and only LORA is read")
        for key in _REFUSED:
            if config.get(key) not in (None, False, [], ()):
                self.fail(f"{key} is not supported; merge it with PEFT's merge_and_unload")
        if (init := config.get("init_lora_weights")) not in _PLAIN_INITS:
            self.fail(
                f"init_lora_weights is {init!r:.80}, so it was not trained on the base as it is; "
                "save it with path_initial_model_for_weight_conversion, or merge it"
            )
        if not isinstance(config.get("modules_to_save") or [], list):
            self.fail("modules_to_save must be a list")
        known = {*_REFUSED, *_READ, *_HARMLESS}
        if unknown := [
            key
            for key, value in config.items()
            if value and not (key in known or key.startswith("unsloth"))
        ]:
            self.fail(
                f"{CONFIG} sets {unknown[0]:.80}, which truetoken does not know; merge the adapter "
                "with PEFT's merge_and_unload, or remove the key if it only concerns training"
            )

    def _per_module(self, key: str, kind: str) -> Callable[[str], float]:
        """A function from a module's name to its rank or alpha.

        As in PEFT, the first pattern that matches the end of the name decides.
        """
        default, patterns = self.config.get(key, 8), self.config.get(f"{kind}_pattern") or {}
        if not isinstance(patterns, dict) or not all(
            type(value) in (int, float) and abs(value) < 1e30
            for value in (default, *patterns.values())
        ):
            self.fail(f"{key} must be a number, and {kind}_pattern must map names to numbers")
        try:
            rules = [(re.compile(rf"(.*\.)?({text})$"), n) for text, n in patterns.items()]
        except (re.error, OverflowError, RecursionError) as error:
            self.fail(f"{kind}_pattern has a key that is no regular expression: {error}")
        return lambda module: next((n for rule, n in rules if rule.match(module)), default)

    def _module(
        self, name: str, parts: dict[str, Tensor], rank: float, alpha: float
    ) -> LoraFactors:
        a, b = parts.get("A.weight"), parts.get("B.weight")
        if {"embedding_A", "embedding_B"} <= parts.keys():  # a table is [vocabulary, width]
            if self.config.get("use_dora"):
                self.fail(f"use_dora is not supported on the embedding {name}")
            a, b = parts["embedding_B"].transposed(), parts["embedding_A"].transposed()
        if a is None or b is None:
            self.fail(f"{name} lacks lora_A or lora_B")
        if len(a.shape) != 2 or len(b.shape) != 2:
            self.fail(f"{name} is not a linear module")
        if not 0 < rank == a.shape[0] == b.shape[1]:
            self.fail(
                f"{CONFIG} gives {name} the rank {rank}, "
                f"and its weights have the shapes {list(a.shape)} and {list(b.shape)}"
            )
        bias, magnitude = parts.get("B.bias"), parts.get("magnitude_vector")
        if bool(self.config.get("use_dora")) != (magnitude is not None):
            self.fail(f"use_dora and the tensors of {name} disagree")
        for vector in filter(None, (bias, magnitude)):
            if vector.shape != b.shape[:1]:
                self.fail(f"tensor {vector.name} has shape {list(vector.shape)}")
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return LoraFactors(a, b, scale, bias, magnitude)

    def base_name(self) -> tuple[str, str | None]:
        """The name and the revision of the model that the adapter was trained on."""
        name: Any = self.config.get("base_model_name_or_path")
        revision = self.config.get("revision")
        if not (name and isinstance(name, str)):
            self.fail(f"{CONFIG} has no base_model_name_or_path; {NAME_THE_BASE}")
        return name, revision if isinstance(revision, str) and not Path(name).exists() else None


def _fetch(name: str, source: Path | hub.Snapshot, file: str) -> Path:
    """Downloads `file` if it is on the Hub, and returns the folder that holds it."""
    if isinstance(source, Path):
        if is_file(source / file):
            return source
        has_pickle = is_file(source / _PICKLE)
    else:
        if source.has(file) or source.matching([file]):
            source.fetch([file])
            return source.folder
        has_pickle = bool(source.matching([_PICKLE]))
    hint = ""
    if has_pickle and file == WEIGHTS:
        hint = f"; {_PICKLE} is a pickle, so load it with PEFT and save it again"
    raise LoadError(f"{name} is not a whole PEFT adapter: it has no {file}{hint}")
