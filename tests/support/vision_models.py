"""Small checkpoints with a tower and random weights, and transformers' numbers for their chats."""

import contextlib
import copy
import functools
import importlib
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from support import random_models
from support.random_models import SMALL

VOCAB_SIZE = 400
_TEMPLATE = (
    "{{ bos_token }}{%% for m in messages %%}{{ m.role }}: {%% if m.content is string %%}"
    "{{ m.content }}{%% else %%}{%% for part in m.content %%}{{ part.text or '%s' }}{%% endfor %%}"
    "{%% endif %%}</s>{%% endfor %%}{%% if add_generation_prompt %%}assistant:{%% endif %%}"
)
_SIGLIP = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "patch_size": 4}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TILES = range(1, 7)


class Family(NamedTuple):
    """`tokens` are by their names in tokenizer_config.json, and `others` have no name."""

    config: dict
    processor: str  # transformers' class
    image_processor: str  # its module and class
    settings: dict  # of the image processor
    tokens: dict
    in_template: str
    others: tuple = ()
    own_settings: dict = {}  # noqa: RUF012  (of the processor itself)


def _text(model_type, **config):
    sizes = SMALL.get(model_type, SMALL["qwen3"])
    return {"model_type": model_type, **sizes, "max_position_embeddings": 2048, **config}


def _idefics(**config):
    return Family(
        {"text_config": _text("llama"), "vision_config": _SIGLIP | {"image_size": 24}, **config},
        "Idefics3Processor",
        "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
        {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
        "<image>",
        (
            "<global-img>",
            "<end_of_utterance>",
            *(f"<row_{r}_col_{c}>" for r in _TILES for c in _TILES),
        ),
        {"image_seq_len": (6 // config["scale_factor"]) ** 2},
    )


def _qwen(text, sections, **vision):
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": sections}
    rope |= {"partial_rotary_factor": 0.75} if "qwen3_5" in text["model_type"] else {}
    sizes = {"depth": 3, "hidden_size": 24, "intermediate_size": 37, "num_heads": 2}
    sizes |= {"patch_size": 4, "out_hidden_size": 40, "num_position_embeddings": 49}
    return Family(
        {"text_config": text | {"rope_parameters": rope}, "vision_config": sizes | vision},
        "Qwen3VLProcessor",
        "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil",
        {"size": {"shortest_edge": 512, "longest_edge": 4096}, "patch_size": 4, **_HALVES},
        {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
        | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
        "<|vision_start|><|image_pad|><|vision_end|>",
    )


def _gemma4(text, vision, processor="Gemma4"):
    module = "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"
    if processor != "Gemma4":
        module = "gemma4_unified.image_processing_gemma4_unified.Gemma4UnifiedImageProcessor"
    text |= {"sliding_window": 23, "layer_types": ["sliding_attention", "full_attention"]}
    return Family(
        {"text_config": text, "vision_config": {"patch_size": 2, **vision}},
        f"{processor}Processor",
        module,
        {"patch_size": 2, "max_soft_tokens": 70},
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "<|image|>",
        ("<|video|>",),
    )


_GEMMA4_TEXT = _text("gemma4_text", vocab_size_per_layer_input=VOCAB_SIZE)
_GEMMA4_TOWER = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2, "head_dim": 8}
_GEMMA4_TOWER |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "position_embedding_size": 210,
}
_QWEN3_VL_MOE = _text("qwen3_vl_moe_text", **SMALL["qwen3_moe"], head_dim=12)

# By a model_type, which may have a variant after a space.
FAMILIES = {
    "idefics3": _idefics(scale_factor=2),
    "smolvlm": _idefics(scale_factor=3),
    "gemma3": Family(
        {
            "text_config": _text("gemma3_text", sliding_window=11, sliding_window_pattern=2),
            "vision_config": _SIGLIP | {"image_size": 40, "vision_use_head": False},
            "mm_tokens_per_image": 25,
        },
        "Gemma3Processor",
        "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil",
        {"size": {"height": 40, "width": 40}},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
        | {"eoi_token": "<end_of_image>"},
        "<start_of_image>",
        own_settings={"image_seq_length": 25},
    ),
    "lfm2_vl": Family(
        {
            "text_config": _text("lfm2"),
            "vision_config": _SIGLIP | {"num_patches": 49, "vision_use_head": False},
            "projector_hidden_size": 29,
        },
        "Lfm2VlProcessor",
        "lfm2_vl.image_processing_lfm2_vl.Lfm2VlImageProcessor",
        {"encoder_patch_size": 4, "tile_size": 32, "max_tiles": 6}
        | {"min_image_tokens": 4, "max_image_tokens": 24},
        {"image_token": "<image>", "image_start_token": "<|image_start|>"}
        | {"image_end_token": "<|image_end|>", "image_thumbnail_token": "<|img_thumbnail|>"},
        "<image>",
        tuple(f"<|img_row_{r}_col_{c}|>" for r in _TILES for c in _TILES),
    ),
    "qwen3_5": _qwen(_text("qwen3_5_text"), [3, 2, 1]),
    "qwen3_5_moe": _qwen(_text("qwen3_5_moe_text"), [2, 2, 2]),
    "qwen3_vl": _qwen(_text("qwen3_vl_text"), [3, 2, 1], deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen(_QWEN3_VL_MOE, [2, 2, 2], deepstack_visual_indexes=[1]),
    "gemma4": _gemma4(_GEMMA4_TEXT, _GEMMA4_TOWER | {"use_clipped_linears": True}),
    "gemma4 joined": _gemma4(
        _GEMMA4_TEXT | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        _GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4_unified": _gemma4(
        _text("gemma4_unified_text"),
        {"mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 70},
        "Gemma4Unified",
    ),
}


@functools.cache
def _home():
    return tempfile.TemporaryDirectory()


@functools.cache
def vision_model(name):
    """The folder of one of FAMILIES, which all tests share."""
    return build(Path(_home().name) / name.replace(" ", "-"), name, FAMILIES[name])


def build(folder, name, family, **options):
    """Saves a checkpoint with its processor's files. `options` are those of random_models.build."""
    specials = [*family.tokens.values(), *family.others]
    ids = {key: 259 + specials.index(text) for key, text in family.tokens.items()}
    usual = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    config = family.config | {"text_config": usual | family.config["text_config"]}
    named = ("image_token", "video_token", "vision_start_token", "vision_end_token")
    config |= {f"{key}_id": ids[key] for key in named if key in ids}
    with mock.patch.object(random_models, "_randomize", _with_tower(random_models._randomize)):
        random_models.build(folder, name.split()[0], **config, **options)

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    own = {"chat_template": _TEMPLATE % family.in_template, "extra_special_tokens": family.tokens}
    files = {
        "tokenizer_config.json": json.loads((folder / "tokenizer_config.json").read_text()) | own,
        "preprocessor_config.json": family.settings,
        "processor_config.json": family.own_settings,
    }
    for file, values in files.items():
        (folder / file).write_text(json.dumps(values))
    return folder


def _with_tower(randomize):
    @torch.no_grad()
    def randomize_all(model, seed):
        randomize(model, seed)
        generator = torch.Generator().manual_seed(seed)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith(("_min", "_max")):  # each clamp cuts a part of its values
                tensor.copy_((1.5 + 0.2 * noise) * (1 if name.endswith("max") else -1))
            elif name.endswith("std_scale"):
                tensor.copy_(1 + 0.3 * noise)
            elif "vis" in name and "norm" in name and name.endswith("weight"):
                tensor.copy_(
                    (0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1) + 0.2 * noise
                )
            elif tensor.ndim > 3:  # a convolution
                tensor.copy_(noise / tensor[0].numel() ** 0.5)

    return randomize_all


@contextlib.contextmanager
def _resizing_with_pillow():
    """Lets the two processors that exist only for torchvision run without it."""

    def resize(images, size, interpolation, antialias):
        if images.ndim == 4:
            return torch.stack([resize(one, size, interpolation, antialias) for one in images])
        image = Image.fromarray(images.permute(1, 2, 0).numpy())
        return as_tensor(image.resize(tuple(size)[::-1], interpolation))

    def as_tensor(image):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def normalize(images, mean, std, **_):
        mean, std = (torch.as_tensor(x, dtype=images.dtype)[:, None, None] for x in (mean, std))
        return (images - mean) / std

    functional = SimpleNamespace(resize=resize, pil_to_tensor=as_tensor, normalize=normalize)
    functional.InterpolationMode = Image.Resampling
    package = SimpleNamespace(functional=functional)
    backends = importlib.import_module("transformers.image_processing_backends")
    filters = {value: value for value in Image.Resampling}
    with mock.patch.multiple(
        backends, tvF=functional, pil_torch_interpolation_mapping=filters, create=True
    ):
        yield {
            "torchvision": package,
            "torchvision.transforms": package,
            "torchvision.transforms.v2": package,
        }


def reference_inputs(folder, family, messages, template=None, **settings):
    """What transformers' processor makes of a chat. `settings` override its image processor's."""
    module, _, name = f"transformers.models.{family.image_processor}".rpartition(".")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    parts = (p for m in messages if isinstance(m["content"], list) for p in m["content"])
    images = [part["image"] for part in parts if part["type"] == "image"]
    kind = getattr(transformers, family.processor)
    with (
        _resizing_with_pillow() as stand_ins,
        mock.patch.object(kind, "check_argument_for_proper_class"),
    ):
        sys.modules.update(stand_ins)
        try:
            image_processor = getattr(importlib.import_module(module), name)
        finally:
            for key in stand_ins:
                del sys.modules[key]
        given = {"image_processor": image_processor(**copy.deepcopy(family.settings) | settings)}
        given = dict.fromkeys(kind.get_attributes()) | given | {"tokenizer": tokenizer}
        processor = kind(**given, **family.own_settings)
        return processor(
            text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
        )


@torch.no_grad()
def reference_logprobs(model, inputs):
    """[tokens, vocabulary]. Row i is what follows token i."""
    return model(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()
