"""The ways to name a model on the Hugging Face Hub: OWNER/REPO:TAG, or one of its URLs."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from truetoken.errors import LoadError, setting

_REPOSITORY = r"(?:\w[\w.-]*/)?\w[\w.-]*"
_NAME = re.compile(rf"({_REPOSITORY})(?::(?!//)(.+))?", re.ASCII)
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://", re.IGNORECASE)
_FILE = re.compile(
    rf"({_REPOSITORY})/(?:tree|blob|resolve|raw)/(refs/pr/\d+|[^/]+)/?(.*)", re.ASCII
)


class HubName(NamedTuple):
    repository: str
    revision: str | None
    tag: str | None  # chooses a GGUF file


def parse_hub_name(model: str, revision: str | None) -> HubName | None:
    """Parses a Hub name or URL. Returns None if `model` is neither."""
    if not (host := _HOST.match(model)):
        name = _NAME.fullmatch(model)
        return HubName(name[1], revision, name[2]) if name else None
    path, _, query = model[host.end() :].partition("#")[0].partition("?")
    path = unquote(path).rstrip("/")
    shown = next(iter(parse_qs(query).get("show_file_info", ())), None)
    if file := _FILE.fullmatch(path):
        repository, own, inner = file.groups()
        if own != "main" and revision not in (None, own):
            raise LoadError(f"{model} names another revision than {setting('revision')} does")
        # The address of one of a checkpoint's top-level files stands for the whole checkpoint.
        is_own_file = re.fullmatch(r"[^/]*\.(json|safetensors|bin|md)", inner)
        tag = shown or (None if is_own_file else inner or None)
        return HubName(repository, revision if own == "main" else own, tag)
    name = _NAME.fullmatch(path)
    if name is None:
        return None
    # Ollama shows a name that has no tag with `:latest`.
    return HubName(name[1], revision, shown or (None if name[2] == "latest" else name[2]))
