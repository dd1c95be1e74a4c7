"""What the front ends know of a loaded model and its adapters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from truetoken.images.processors import Processor

TOWER_NOT_ADAPTED = "its adapter changes the vision tower; merge it with PEFT's merge_and_unload"


class AdapterCard(NamedTuple):
    """A LoRA adapter that shares a model with the base and with other adapters."""

    name: str
    path: str
    id: str  # a hash of its content
    # The adapter's own, where they differ from the base's.
    chat_templates: Mapping[str, str] | None = None
    generation_config: Mapping[str, Any] | None = None
    changes_tower: bool = False  # that part of it is not applied


class LoadedAdapter(NamedTuple):
    card: AdapterCard
    weights: object = None  # the backend's; this reference keeps them in memory


class PullProgress(NamedTuple):
    """How far a model's download and preparation have come."""

    stage: str
    done: int = 0  # bytes
    total: int = 0


class ChatInput(NamedTuple):
    """How an embedding model that reads each text as a user's message calls its chat template."""

    has_parts: bool  # a message's content is a list of parts, not a string
    variables: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class PoolingCard:
    """What the front ends know of a model that embeds or, if it has labels, classifies."""

    size: int  # of its vectors
    labels: tuple[str, ...] = ()
    activation: str = "none"  # from a classifier's logits to probabilities: softmax or sigmoid
    normalizes: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; one goes before a text
    default_prompt: str = ""
    pools_prompt: bool = True
    lowercases: bool = False
    default_size: int | None = None  # unless a call says otherwise, finished vectors are cut to it
    similarity: str = "cosine"  # or dot, euclidean or manhattan
    adds_special_tokens: bool = True
    chat_input: ChatInput | None = None

    @property
    def job(self) -> str:
        """The model's job as a phrase for a message, such as "reranks"."""
        if not self.labels:
            return f"makes embeddings of {self.default_size or self.size} dimensions"
        return "reranks" if self.size == 1 else f"classifies with {self.size} labels"


@dataclass(frozen=True, kw_only=True)
class ScoreHeadCard(PoolingCard):
    """What the front ends know of a decoder that classifies by its last token's state."""

    padding_id: int | None = None  # the head reads the last token that is not this one
    joins_pairs: bool = False  # a pair is tokenised as one text


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """What a list of models says of a model's files."""

    family: str = ""  # transformers' model_type
    format: str = ""  # gguf or safetensors
    quantization: str = ""  # such as Q4_K_M or BF16
    num_parameters: int = 0
    num_bytes: int = 0
    modified: float = 0.0  # in seconds since 1970
    digest: str = ""  # changes whenever the files do


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What the front ends know of the loaded model."""

    name: str  # as the user gave it; a caikit folder goes by the folder's name
    vocab_size: int  # the width of the logits; valid ids lie below it
    context_len: int  # prompt and output together
    eos_ids: frozenset[int]
    is_encoder_decoder: bool
    num_layers: int = 0  # 0 if it cannot give hidden states
    fingerprint: str  # names everything that may change the bits
    # generation_config.json or, without one, the model's own configuration with its `model_type`
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    adapters: tuple[AdapterCard, ...] = ()  # those that were loaded with it
    generates: bool = True  # the model predicts the next token
    mask_id: int | None = None  # set for a masked language model, which answers `Request.masked`
    pooling: PoolingCard | None = None
    image_processor: Processor | None = None  # set for a model that takes images
    why_no_images: str = ""  # for one that was made to take them
    files: ModelFiles = ModelFiles()
    weight_bytes: int = 0  # in memory
    is_on_gpu: bool = False
