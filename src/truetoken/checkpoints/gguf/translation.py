"""The steps from a GGUF file's metadata and tensors back to transformers' config and names."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from truetoken.checkpoints import tensors
from truetoken.checkpoints.config_terms import FULL, SLIDING
from truetoken.checkpoints.gguf import yarn
from truetoken.checkpoints.gguf.header import Header
from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.checkpoints.tensors import Tensor
from truetoken.errors import LoadError

Config = dict[str, Any]

MAX_BLOCK_COUNT = _MAX_EXPERTS = 4096
_EXPERT = ("gate_proj", "up_proj", "down_proj")
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
QKV = ("attn_q", "attn_k", "attn_v")
# A layer as Llama names it. An architecture gives only what differs.
LLAMA_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
QK_NORM_NAMES = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}


class Translation:
    """Moves tensors from `unused`, under the file's names, to `tensors`, under transformers'."""

    def __init__(self, header: Header, architecture: str, repairs: list[str]) -> None:
        """Wherever the translation departs from what the file says, it adds a line to `repairs`."""
        keys = self.keys = Metadata(header.path, header.metadata, f"{architecture}.")
        self.header, self.repairs, stored = header, repairs, header.tensors
        self.unused: dict[str, Tensor] = dict(stored)
        self.tensors: dict[str, Tensor] = {}
        self._stored = stored
        num_blocks = keys.count("block_count")
        self.num_layers = num_blocks - keys.count("nextn_predict_layers", 0)
        if self.num_layers < 1 or num_blocks > MAX_BLOCK_COUNT:
            keys.invalid("block_count", f"from 1 to {MAX_BLOCK_COUNT}")
        draft_head = tuple(f"blk.{index}." for index in range(self.num_layers, num_blocks))
        self.unused = {n: t for n, t in self.unused.items() if not n.startswith(draft_head)}
        self._names = {*self.unused, *(re.sub(r"^blk\.\d+\.", "", name) for name in self.unused)}

    def has(self, name: str) -> bool:
        """Whether the file has this tensor, by itself or in any layer."""
        return name in self._names

    def has_attention_bias(self) -> bool:
        return self.has("attn_q.bias") or self.has("attn_qkv.bias")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._stored:
            raise LoadError(f"{self.keys.path} lacks the tensor {name}")
        return self._stored[name].shape

    def take_numbers(self, name: str) -> list[float]:
        """The values of a small tensor that transformers has in its config."""
        if len(self.shape(name)) != 1 or self.shape(name)[0] > 4096:
            raise LoadError(f"{self.keys.path} is damaged: {name} must be a short list")
        numbers: list[float] = self.unused.pop(name).view().to_float32().tolist()
        return numbers

    def sizes(self) -> Config:
        """The keys that most families spell as Llama does."""
        keys, layers = self.keys, self.num_layers
        heads = keys.uniform("attention.head_count", layers)
        hidden_size = keys.count("embedding_length", least=1)
        head_size = keys.count("attention.key_length", hidden_size // max(heads, 1), least=1)
        if keys.count("attention.value_length", head_size) != head_size:
            keys.unsupported("attention.value_length")
        return {
            "vocab_size": self.shape("token_embd.weight")[0],
            "hidden_size": hidden_size,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "head_dim": head_size,
            "max_position_embeddings": keys.count("context_length"),
            "tie_word_embeddings": not self.has("output.weight"),
        }

    def decoder(self, model_type: str, **overrides: Any) -> Config:
        """A config like Llama's. What `overrides` names is not read from the file."""
        keys, layers = self.keys, self.num_layers
        config = {"model_type": model_type, **self.sizes()}
        heads = config["num_attention_heads"]
        readers: dict[str, Callable[[], Any]] = {
            "intermediate_size": lambda: keys.uniform("feed_forward_length", layers),
            "num_key_value_heads": lambda: keys.uniform("attention.head_count_kv", layers, heads),
            "rms_norm_eps": lambda: keys.number("attention.layer_norm_rms_epsilon"),
            "rope_parameters": lambda: self.rope(config["head_dim"]),
        }
        return config | {k: read() for k, read in readers.items() if k not in overrides} | overrides

    def rope(self, head_size: int, theta: float = 10000) -> Config:
        keys = self.keys
        rope: Config = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", theta)}
        width = keys.count("rope.dimension_count", head_size)
        if width != head_size:  # transformers rounds head_size * fraction down
            rope["partial_rotary_factor"] = math.nextafter(width / head_size, 1)
        kind = keys.text("rope.scaling.type", "linear")
        factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0))
        original = keys.count("rope.scaling.original_context_length", 0)
        if kind == "yarn" and factor:
            rope |= {"rope_type": "yarn", "factor": factor}
            rope |= {"original_max_position_embeddings": original} if original else {}
            rope["truncate"] = keys.flag("rope.scaling.yarn_truncate", True)
            for ours in ("beta_fast", "beta_slow"):
                if (key := f"rope.scaling.yarn_{ours}") in keys:
                    rope[ours] = keys.number(key)
            rope |= yarn.attention_scale(keys, factor, self.repairs)
        elif kind == "linear" and factor not in (0, 1):
            rope |= {"rope_type": "linear", "factor": factor}
        elif kind not in ("", "default", "none", "linear", "yarn", "longrope"):
            keys.unsupported("rope.scaling.type")
        if rope["rope_type"] != "yarn":
            keys.ignore("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow")
        if self.has("rope_freqs.weight"):
            rope["frequency_divisors"] = self.take_numbers("rope_freqs.weight")
        if self.has("rope_factors_short.weight"):
            rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
            rope["short_factor"] = self.take_numbers("rope_factors_short.weight")
            rope["long_factor"] = self.take_numbers("rope_factors_long.weight")
            rope["attention_factor"] = keys.number("rope.scaling.attn_factor", 1)
        return rope

    def sliding_rope(self, theta: float) -> Config:
        """The rotary settings of layers with a window: a base of their own, and no scaling."""
        return {"rope_type": "default", "rope_theta": self.keys.number("rope.freq_base_swa", theta)}

    def windows(self, period: int, *, first_full: int = -1) -> Config:
        """The window and the layer types. By default, each `period`th layer has full attention.

        `first_full` is that layer's index within its period.
        """
        keys, key = self.keys, "attention.sliding_window_pattern"
        window = keys.count("attention.sliding_window", 0)
        if isinstance(keys.values.get(key), np.ndarray):
            slides = keys.per_layer(key, self.num_layers)
        else:
            period = keys.count(key, period)
            slides = [(i - first_full) % period if period else 1 for i in range(self.num_layers)]
        kinds = [SLIDING if window and slide else FULL for slide in slides]
        return {"sliding_window": window or None, "layer_types": kinds}

    def labels(self, family: str, count: int) -> Config:
        """The class and the labels of a classifier with `count` outputs."""
        key, names = "classifier.output_labels", [f"LABEL_{index}" for index in range(count)]
        if key in self.keys and len(names := self.keys.texts(key)) != count:
            self.keys.invalid(key, f"a list of {count} names")
        return {
            "architectures": [f"{family}ForSequenceClassification"],
            "id2label": {str(index): name for index, name in enumerate(names)},
        }

    def rename(
        self,
        names: Mapping[str, str] = _OUTER,
        *,
        biased: Collection[str] = (),
        saved: str = "",
        prefix: str = "",
    ) -> None:
        """Moves tensors to transformers' names.

        A module's name moves its weight, and its bias if `biased`.
        """
        for ours, theirs in names.items():
            for suffix in ("", ".weight", ".bias") if ours in biased else ("", ".weight"):
                if tensor := self.unused.pop(saved + ours + suffix, None):
                    self.tensors[prefix + theirs + suffix] = tensor

    def rename_layers(
        self,
        names: Mapping[str, str],
        *,
        biased: Collection[str] = (),
        prefix: str = "model.layers",
    ) -> None:
        for index in range(self.num_layers):
            if "attn_qkv" not in names:
                self.split_qkv(index)
            self.rename(names, biased=biased, saved=f"blk.{index}.", prefix=f"{prefix}.{index}.")

    def split_qkv(self, index: int, *, query_copies: int = 1) -> None:
        """Splits a layer's fused query, key and value tensor.

        A gated query has 2 `query_copies`.
        """
        for suffix in (".weight", ".bias"):
            if fused := self.unused.pop(f"blk.{index}.attn_qkv{suffix}", None):
                queries = query_copies * self.shape(f"blk.{index}.attn_output.weight")[-1]
                keys = (fused.shape[0] - queries) // 2
                parts = tensors.split_rows(fused, [queries, keys, keys])
                for name, part in zip(QKV, parts, strict=True):
                    self.unused[f"blk.{index}.{name}{suffix}"] = part

    def split(self, fused: str, parts: Mapping[str, int]) -> None:
        """In each layer that has it, replaces a weight by parts with so many rows."""
        for index in range(self.num_layers):
            if tensor := self.unused.pop(f"blk.{index}.{fused}.weight", None):
                for name, part in zip(
                    parts, tensors.split_rows(tensor, [*parts.values()]), strict=True
                ):
                    self.unused[f"blk.{index}.{name}.weight"] = part

    def experts(
        self, module: str, names: Sequence[str] = _EXPERT, *, biased: bool = False
    ) -> Config:
        """Gives each expert of the file's stacks a module of its own, with these `names`."""
        count = self.keys.count("expert_count", least=1)
        if count > _MAX_EXPERTS:
            self.keys.invalid("expert_count", f"at most {_MAX_EXPERTS}")
        gate, up, down = names
        stacks = {"gate": [gate], "up": [up], "gate_up": [gate, up], "down": [down]}
        suffixes = ("weight", "bias")[: 1 + biased]
        for index, stack, suffix in product(range(self.num_layers), stacks, suffixes):
            if tensor := self.unused.pop(f"blk.{index}.ffn_{stack}_exps.{suffix}", None):
                for number, expert in enumerate(tensors.unstack(tensor, count)):
                    shares = len(stacks[stack])
                    parts = tensors.split_rows(expert, [expert.shape[0] // shares] * shares)
                    for name, part in zip(stacks[stack], parts, strict=True):
                        self.tensors[f"model.layers.{index}.{module}.{number}.{name}.{suffix}"] = (
                            part
                        )
        return {
            "num_experts": count,
            "num_local_experts": count,
            "num_experts_per_tok": self.keys.count("expert_used_count"),
            "moe_intermediate_size": self.keys.uniform(
                "expert_feed_forward_length", self.num_layers, 0
            ),
        }

    def edit(self, endings: str | tuple[str, ...], change: Callable[[Tensor], Tensor]) -> None:
        """Changes the renamed tensors whose names end so."""
        for name, tensor in self.tensors.items():
            if name.endswith(endings):
                self.tensors[name] = change(tensor)

    def subtract_one_from_norms(self, *, but: tuple[str, ...] = ()) -> None:
        """Takes back the 1 that the converter adds to the weight of a norm that scales by 1 + w."""
        for name, tensor in self.tensors.items():
            if name.endswith("norm.weight") and not name.endswith(but):
                self.tensors[name] = tensors.with_values(tensor, lambda values: values - 1)
