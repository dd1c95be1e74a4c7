"""Builds a tokenizer from Mistral's tekken.json, which ranks byte strings as tiktoken does."""

import base64
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from truetoken.text.pieces import byte_alphabet

TEKKEN_SPECIAL_TOKENS = {
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "pad_token": "<pad>",
}
# Files up to version 7 need not list their special tokens, which are then these.
_FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def build_tekken(spec: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Builds the tokenizer. Special tokens take the first ids, and the ranked pieces follow."""
    config = spec["config"]
    listed = {token["rank"]: token["token_str"] for token in spec.get("special_tokens") or ()}
    named = listed or dict(enumerate(_FIRST_SPECIAL_TOKENS))
    special = [named.get(i, f"<SPECIAL_{i}>") for i in range(config["default_num_special_tokens"])]
    spelling = {byte: char for char, byte in byte_alphabet().items()}
    pieces = [
        base64.b64decode(token["token_bytes"]).decode("latin-1").translate(spelling)
        for token in spec["vocab"][: config["default_vocab_size"] - len(special)]
    ]
    ids = {piece: token_id for token_id, piece in enumerate(pieces, len(special))}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    ids |= {token: token_id for token_id, token in enumerate(special)}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(config["pattern"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    bos = TEKKEN_SPECIAL_TOKENS["bos_token"]
    backend.post_processor = processors.TemplateProcessing(
        single=[bos, "$A"], special_tokens=[(bos, ids[bos])]
    )
    return backend
