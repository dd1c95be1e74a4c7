"""From a checkpoint to transformers' model, with every weight taken from its files."""

import logging
import pickle
from collections.abc import Collection
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from truetoken.backends.torch.devices import free_memory
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.checkpoints.layouts import WRAPPERS
from truetoken.errors import LoadError, setting
from truetoken.machine import size_text
from truetoken.models.rotary import yarn_scale
from truetoken.models.settings import Settings

logger = logging.getLogger(__name__)

# How transformers' names for models with some other head end.
_OTHER_TASKS = ("MaskedLM", "Classification", "QuestionAnswering", "MultipleChoice", "EncoderModel")


def load_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, *, trust_remote_code: bool
) -> PreTrainedModel:
    """Loads transformers' model. The config is checked before any weights are fetched."""
    config, auto_class = choose_class(checkpoint, trust_remote_code=trust_remote_code)
    checkpoint.fetch_weights()
    _check_memory(checkpoint, config, device, dtype)
    logger.info("Loading %s of weights onto %s", size_text(checkpoint.weight_bytes), device)
    try:
        model, report = auto_class.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=dtype,
            device_map=device,  # so that the host holds only a few tensors at a time
            trust_remote_code=trust_remote_code,
            weights_only=True,
            use_kernels=False,  # or, on a GPU, transformers fetches code from the Hub and runs it
            key_mapping=_unwrapping(checkpoint),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
        )
    except pickle.UnpicklingError as error:
        raise LoadError(
            f"the pickled weights of {checkpoint.name} are damaged or hold more than tensors, "
            "and pickles are loaded weights-only"
        ) from error
    _check_report(checkpoint.name, report)
    if device.type == "cpu":
        # A tensor that needed no conversion is a mapping of its file, and would change with it.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    placed: PreTrainedModel = model.eval()
    return placed


def choose_class(
    checkpoint: Checkpoint, *, trust_remote_code: bool
) -> tuple[PreTrainedConfig, Any]:
    """transformers' configuration, and its class for the model. It needs no weights."""
    checkpoint.fetch_for_transformers(trust_remote_code=trust_remote_code)
    config = _read_config(checkpoint, trust_remote_code)
    return config, _auto_class(checkpoint, config, trust_remote_code)


def _unwrapping(checkpoint: Checkpoint) -> dict[str, str] | None:
    """Renames the tensors that were saved under a training wrapper's names."""
    if not any(checkpoint.folder.glob("model*.safetensors*")):
        return dict.fromkeys(WRAPPERS, "")  # a pickle's names are not known yet
    renamed = {tensor.name: name for name, tensor in checkpoint.tensors.items()}
    return {f"^{saved}$": name for saved, name in renamed.items() if saved != name} or None


def _read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> PreTrainedConfig:
    model_type = checkpoint.config.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        if "AutoConfig" not in _own_classes(checkpoint):
            raise LoadError(
                f"{checkpoint.name} has model_type {model_type!r:.80}, "
                f"which transformers {transformers.__version__} does not know"
            )
        _require_trust(checkpoint, trust_remote_code)
    config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
        checkpoint.folder, trust_remote_code=trust_remote_code
    )
    # A config.json may name kernels that this device lacks, or that are code on the Hub.
    config._attn_implementation = config._experts_implementation = None
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            _apply_attn_factor(getattr(part, "rope_parameters", None))
            part.return_dict = True
            part.output_attentions = part.output_hidden_states = False
    return config


def _apply_attn_factor(rope: Any) -> None:
    """Restates vLLM's multiplier of YaRN's scale, which transformers ignores, as the scale."""
    if not isinstance(rope, dict):
        return
    for of_layer_type in rope.values():
        _apply_attn_factor(of_layer_type)
    if rope.get("rope_type") == "yarn" and "attn_factor" in rope and rope.get("factor"):
        rope["attention_factor"] = yarn_scale(Settings(rope), rope["factor"])


def _auto_class(checkpoint: Checkpoint, config: PreTrainedConfig, trust_remote_code: bool) -> Any:
    names = config.architectures or []
    if names and all(name.endswith(_OTHER_TASKS) for name in names):
        raise LoadError(f"{checkpoint.name} does not generate text: it is a {names[0]}")
    auto_class: Any = transformers.AutoModelForCausalLM
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder:
        auto_class = transformers.AutoModelForSeq2SeqLM
        known = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if type(config) in known:
        return auto_class
    if auto_class.__name__ in _own_classes(checkpoint):
        _require_trust(checkpoint, trust_remote_code)
        return auto_class
    # A decoder that can also see images is served as a text model.
    with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not config.is_encoder_decoder and type(config) in with_images:
        return transformers.AutoModelForImageTextToText
    raise LoadError(
        f"{checkpoint.name} does not generate text from text: transformers has no causal or "
        f"encoder-decoder language model of type {config.model_type!r:.80}"
    )


def _own_classes(checkpoint: Checkpoint) -> Collection[str]:
    classes = checkpoint.config.get("auto_map")
    return classes if isinstance(classes, dict) else ()


def _require_trust(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    if not trust_remote_code:
        raise LoadError(
            f"{checkpoint.name} needs its own Python code to run: read that code, "
            f"and pass {setting('trust_remote_code', True)} if you trust it"
        )


def _check_memory(
    checkpoint: Checkpoint, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> None:
    stored = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    needed = checkpoint.weight_bytes * dtype.itemsize // stored.itemsize
    if needed > (available := free_memory(device)):
        advice = f"; {setting('dtype', 'bfloat16')} halves that" if dtype == torch.float32 else ""
        raise LoadError(
            f"too little memory for {checkpoint.name} on {device}: {size_text(available)} are "
            f"available, and its weights need about {size_text(needed)}{advice}"
        )


def _check_report(name: str, report: dict[str, Any]) -> None:
    if missing := report["missing_keys"]:
        raise LoadError(f"{name} lacks weights, which would be random: {_some(missing)}")
    if misshapen := [key for key, *_ in report["mismatched_keys"]]:
        raise LoadError(f"{name} has weights that do not fit its config.json: {_some(misshapen)}")
    if unused := report["unexpected_keys"]:
        logger.warning("Weights of %s that the model does not use: %s", name, _some(unused))


def _some(keys: Collection[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
