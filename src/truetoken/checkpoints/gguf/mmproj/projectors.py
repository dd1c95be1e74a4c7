"""Each kind of mmproj file, as the tower that transformers has.

A setting that the file lacks takes the value of the family's published models, which is the
towers' default unless a translation gives it.
"""

from collections.abc import Callable
from typing import NamedTuple

from truetoken.checkpoints.files import content_digest
from truetoken.checkpoints.gguf.architectures.gemma import LARGE_GEMMA3
from truetoken.checkpoints.gguf.header import Header
from truetoken.checkpoints.gguf.mmproj import gemma4, qwen, siglip
from truetoken.checkpoints.gguf.mmproj.translation import TextModel, TowerTranslation, Translated
from truetoken.checkpoints.gguf.tensor_types import check_readable
from truetoken.checkpoints.vision_files import VisionFiles
from truetoken.errors import LoadError, UnsupportedModelError


class _Projector(NamedTuple):
    translate: Callable[[TowerTranslation], Translated]
    text_types: tuple[str, ...]  # the text models that it is made for


_QWEN = ("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text")
# By clip.projector_type.
PROJECTORS = {
    "gemma3": _Projector(siglip.gemma3, ("gemma3_text",)),
    "gemma4uv": _Projector(gemma4.gemma4uv, ("gemma4_text",)),
    "gemma4v": _Projector(gemma4.gemma4v, ("gemma4_text",)),
    "idefics3": _Projector(siglip.idefics3, ("llama",)),
    "lfm2": _Projector(siglip.lfm2, ("lfm2", "lfm2_moe")),
    "qwen3vl_merger": _Projector(qwen.qwen3vl_merger, _QWEN),
}


def translate_mmproj(header: Header, text: TextModel) -> VisionFiles:
    """Reads no weights. Raises LoadError if the file is damaged, unknown or another model's."""
    file, path = TowerTranslation(header, text), header.path
    keys = file.keys
    if not keys.values:
        raise LoadError(f"{path} is not an mmproj file")
    if not keys.flag("has_vision_encoder", False):
        raise LoadError(f"{path} has no vision tower")
    # A file that has an audio tower too names a type for each.
    kind = keys.text("vision.projector_type", keys.text("projector_type", ""))
    if kind not in PROJECTORS:
        raise UnsupportedModelError(
            f"{path} has the projector type {kind!r:.80}, "
            f"and truetoken reads {', '.join(PROJECTORS)}"
        )
    if text.model_type not in PROJECTORS[kind].text_types:
        raise LoadError(f"{path} is a {kind} tower, which does not fit a {text.model_type} model")
    if not keys.flag("use_gelu", True):
        keys.unsupported("use_gelu")
    config, processor = PROJECTORS[kind].translate(file)
    processor |= file.normalization()
    file.check_all_is_read(kind)
    check_readable(header.tensors.values())
    return VisionFiles(
        config=config,
        processor=processor,
        tensors=lambda: file.tensors,
        identity=lambda: content_digest(path),
    )


def may_have_tower(model_type: object) -> bool:
    return any(model_type in projector.text_types for projector in PROJECTORS.values())


def was_made_with_tower(text: TextModel) -> bool:
    """Whether the text model's own file shows that it was published with a tower."""
    if text.model_type == "gemma3_text":
        return text.config["num_hidden_layers"] in LARGE_GEMMA3
    if text.model_type in (*_QWEN, "gemma4_text"):
        return True
    template = text.header.metadata.get("tokenizer.chat_template")
    writes_images = isinstance(template, bytes) and b"<image>" in template
    return writes_images and may_have_tower(text.model_type)
