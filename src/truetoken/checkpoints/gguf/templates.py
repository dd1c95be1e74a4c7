"""A GGUF file's chat templates."""

import json
import re

from truetoken.checkpoints.gguf.metadata import Metadata

_SLOT = re.compile(r"\{(query|document)\}")


def stored_chat_templates(keys: Metadata) -> dict[str, str]:
    """The templates by name. `keys` are those under `tokenizer.`."""
    named = "chat_template."
    templates = {k.removeprefix(named): keys.text(k) for k in keys.values if k.startswith(named)}
    if default := keys.text("chat_template", ""):
        templates["default"] = default
    if _SLOT.search(templates.get("rerank", "")):
        templates["default"] = _as_jinja(templates.pop("rerank"))
    return templates


def _as_jinja(prompt: str) -> str:
    """llama.cpp's prompt for a reranker, as a template for messages of its slots' roles."""
    parts = [json.dumps(part, ensure_ascii=False) for part in _SLOT.split(prompt)]
    parts[1::2] = [
        f'(messages | selectattr("role", "eq", {role}) | first).content' for role in parts[1::2]
    ]
    return "".join(f"{{{{ {part} }}}}" for part in parts)
