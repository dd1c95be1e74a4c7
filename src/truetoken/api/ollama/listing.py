"""A model as Ollama's /api/tags, /api/ps and /api/show describe it."""

import json
import time

from truetoken.api.common.tool_set import Json
from truetoken.api.ollama.writer import timestamp
from truetoken.chat.parsers import Parsers
from truetoken.ollama_options import OWN_NAMES
from truetoken.service import Listing, can_chat, can_generate
from truetoken.service.listing import can_embed
from truetoken.service.models import Resident

_PARAMETERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repeat_last_n")},
    **{own: theirs for theirs, own in OWN_NAMES.items()},
    "stop_strings": "stop",
    "max_new_tokens": "num_predict",
}
# Continue fills in the middle only if a template names the suffix as Go does.
_SUFFIX_NOTE = "{# .Suffix is supported #}"


def tag_of(name: str, model: Listing) -> Json:
    return _head(name, model) | {
        "modified_at": timestamp(model.files.modified),
        "capabilities": _capabilities(model),
    }


def running(resident: Resident) -> Json:
    model = resident.listing
    return _head(model.names[0], model) | {
        "size": resident.num_bytes,
        "size_vram": resident.num_bytes if resident.is_on_gpu else 0,
        "expires_at": timestamp(time.time() + resident.seconds_left),
        "context_length": model.context_len,
    }


def shown(model: Listing) -> Json:
    settings, family = model.generation_config, model.files.family
    parameters = [("num_ctx", model.context_len)] if model.context_len else []
    for own, theirs in _PARAMETERS.items():
        if (value := settings.get(own)) is not None:
            parameters += [
                (theirs, item) for item in (value if isinstance(value, list) else [value])
            ]
    info = {
        "general.architecture": family,
        "general.basename": model.names[0].rpartition("/")[2].partition(":")[0],
        "general.parameter_count": model.files.num_parameters,
        f"{family}.context_length": model.context_len,
    }
    if model.pooling and can_embed(model):
        info[f"{family}.embedding_length"] = model.pooling.default_size or model.pooling.size
    lines = (f"{key:30} {json.dumps(value, ensure_ascii=False)}" for key, value in parameters)
    return {
        "template": (model.chat_template or "") + _SUFFIX_NOTE * model.fills_middles,
        **({"system": settings["system_prompt"]} if settings.get("system_prompt") else {}),
        "parameters": "\n".join(lines),
        "details": _details(model),
        "model_info": info,
        "modified_at": timestamp(model.files.modified),
        "capabilities": _capabilities(model),
    }


def _head(name: str, model: Listing) -> Json:
    files = {"size": model.files.num_bytes, "digest": model.files.digest}
    return {"name": name, "model": name, **files, "details": _details(model)}


def _details(model: Listing) -> Json:
    files, count = model.files, model.files.num_parameters
    return {
        "parent_model": model.parent or "",
        "format": files.format,
        "family": files.family,
        "families": [files.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": files.quantization,
    }


def _capabilities(model: Listing) -> list[str]:
    """Any chat model can be given tools, in its own format or else in Hermes'."""
    able = {
        "completion": can_generate(model),
        "vision": model.takes_images,
        "tools": can_chat(model),
        "insert": can_generate(model) and model.fills_middles,
        "embedding": can_embed(model),
        "thinking": can_chat(model) and Parsers().reasoning(model.chat_template or ""),
    }
    return [name for name, has in able.items() if has]
