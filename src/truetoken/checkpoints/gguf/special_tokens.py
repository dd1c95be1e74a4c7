"""Which tokens of a GGUF file's vocabulary are control tokens, and which of them end a reply."""

import re
from enum import IntEnum
from functools import cached_property
from typing import Any

from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.text.infill import INFILL_TOKENS

GGUF_TOKEN_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "sep": "seperator",
}
# The file has one EOS id, where generation_config.json had several. These control tokens were
# the others, in the families that have them.
_USUAL_ENDS = {
    *("<|endoftext|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
}
_ENDS = _USUAL_ENDS | {
    *("<EOT>", "▁<EOT>", "[EOT]", "[EOS]", "<|flush|>", "<|calls|>"),
    *("<｜end▁of▁sentence｜>", "<end_of_utterance>", "</s>"),
}
# `</s>` is an HTML tag in Gemma's and Qwen's vocabularies, and llama.cpp's converter types
# `<|tool_response>` as user-defined on purpose.
_TURN_MARKERS = _ENDS - {"</s>", "<|tool_response>"}
_TURN_MARKERS |= {"<|im_start|>", "<start_of_turn>", "<|turn>", "<bos>", "[INST]", "[/INST]"}
_BARRED = re.compile(r"<[|｜]\S+[|｜]>|<\|\w+>|<\w+\|>")
_MARKER = re.compile(r"</?[A-Za-z_]{3,}>|\[/?[A-Z_]{3,}\]")
_OPENINGS = (b"<", b"[", "▁<".encode())


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class SpecialTokens:
    """Reads the types and the roles of a GGUF file's tokens.

    `keys` are those under tokenizer.ggml, and `templates` is the text of the chat templates.
    """

    def __init__(self, keys: Metadata, templates: str) -> None:
        self._keys, self._templates = keys, templates
        tokens = keys.values.get("tokens")
        self._tokens: list[bytes] | None = tokens if isinstance(tokens, list) else None

    def id_of(self, role: str) -> int | None:
        keys, key = self._keys, f"{GGUF_TOKEN_ROLES.get(role, role)}_token_id"
        count = 2**32 if self._tokens is None else len(self._tokens)
        if key in keys:
            if keys.show(key) in ("-1", str(2**32 - 1)):  # llama.cpp's "none"
                return None
            if keys.count(key) >= count:
                keys.invalid(key, f"below the number of tokens, {count}")
            return keys.count(key)
        if (role, keys.text("model", "")) == ("unk", "t5") and Kind.UNKNOWN in self._stored_kinds:
            return self._stored_kinds.index(Kind.UNKNOWN)  # XLM-RoBERTa moves it
        # SentencePiece's own numbering.
        defaults = {"llama": ("unk", "bos", "eos"), "t5": ("pad", "eos", "unk")}
        first = defaults.get(keys.text("model", ""), ())[:count]
        return first.index(role) if role in first else None

    @cached_property
    def kinds(self) -> list[int]:
        """Each token's type, as its publisher meant it."""
        kinds = self._stored_kinds.copy()
        for token_id, kind in self.retyped.items():
            kinds[token_id] = kind
        if self.lost_mask_id is not None:
            kinds[self.lost_mask_id] = Kind.CONTROL
        return kinds

    @cached_property
    def lost_mask_id(self) -> int | None:
        """XLM-RoBERTa's mask, for which the converter writes a filler: SentencePiece lacks it."""
        mask = self.id_of("mask") if self._tokens and self._keys.text("model", "") == "t5" else None
        return mask if mask is not None and self._stored_kinds[mask] == Kind.UNUSED else None

    @cached_property
    def retyped(self) -> dict[int, Kind]:
        """The markers that a converter typed as text, so that a prompt would spell them out."""
        kinds, named = self._stored_kinds, {self.id_of("bos"), self.id_of("eos")}
        in_templates = set(_MARKER.findall(self._templates)) - {"</s>"}
        listed = self._listed_ends() if kinds else []
        found = {i: Kind.CONTROL for i in listed if kinds[i] == Kind.NORMAL}
        for token_id, text in self._bracketed.items():
            if text in _TURN_MARKERS and kinds[token_id] != Kind.CONTROL:
                found[token_id] = Kind.CONTROL
            elif kinds[token_id] != Kind.NORMAL:
                continue
            elif text in INFILL_TOKENS or _BARRED.fullmatch(text):
                found[token_id] = Kind.CONTROL
            elif text in in_templates:  # tags such as <think> are part of a reply's text
                found[token_id] = Kind.USER_DEFINED if text[0] == "<" else Kind.CONTROL
        return {i: kind for i, kind in found.items() if i not in named}

    def generation_config(self, repairs: list[str]) -> dict[str, Any]:
        """The ids that generation_config.json has. Adds to `repairs` what changes replies."""
        config: dict[str, Any] = {
            f"{role}_token_id": token_id
            for role in ("bos", "pad")
            if (token_id := self.id_of(role)) is not None
        }
        markers = {i: text for i, text in self._bracketed.items() if text in _ENDS}
        if {"<|return|>", "<|calls|>"} & {*markers.values()}:
            # In Harmony, <|end|> closes one message of several.
            markers = {i: text for i, text in markers.items() if text != "<|end|>"}
        ends = [i for role in ("eos", "eot", "eom") if (i := self.id_of(role)) is not None]
        stored = self._stored_kinds
        ends += [i for i, t in markers.items() if t in _USUAL_ENDS and stored[i] != Kind.NORMAL]
        found = [*self._listed_ends(), *(i for i in markers if self.kinds[i] == Kind.CONTROL)]
        if more := [i for i in found if i not in ends]:
            repairs.append(f"the tokens {sorted(set(more))} end a reply too")
        config["eos_token_id"] = list(dict.fromkeys(ends + more))
        if suppressed := self._id_list("suppress_tokens"):
            config["suppress_tokens"] = suppressed
            repairs.append("tokenizer.ggml.suppress_tokens is a generation setting")
        return config

    def _listed_ends(self) -> list[int]:
        named = [i for role in ("eot", "eom") if (i := self.id_of(role)) is not None]
        return named + self._id_list("eos_token_ids")

    def _id_list(self, key: str) -> list[int]:
        """The token ids under `key`. As in llama.cpp, those outside the vocabulary are dropped."""
        if key not in self._keys:
            return []
        if (ids := self._keys.array(key)).dtype.kind not in "iu":
            self._keys.invalid(key, "a list of token ids")
        count = 2**32 if self._tokens is None else len(self._tokens)
        return [i for i in ids.tolist() if 0 <= i < count]

    @cached_property
    def _stored_kinds(self) -> list[int]:
        count = len(self._tokens or ())
        if "token_type" not in self._keys or self._tokens is None:
            return [Kind.NORMAL] * count
        kinds: list[int] = self._keys.array("token_type", count).tolist()
        return kinds

    @cached_property
    def _bracketed(self) -> dict[int, str]:
        """The few tokens that may be markers, by id."""
        return {
            token_id: token.decode(errors="replace")
            for token_id, token in enumerate(self._tokens or ())
            if token.startswith(_OPENINGS)
        }
