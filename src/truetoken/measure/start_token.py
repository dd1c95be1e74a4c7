"""The token that a scored text starts from."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from truetoken.errors import InvalidRequestError, option
from truetoken.service import Service, checks
from truetoken.text.truncation import framing_ids

# A token's text or id; True or "document" for the token that begins a document; False or "none"
# for no token; "bos" or "eos"; or "harness" for lm-evaluation-harness's rule.
StartToken = str | int | bool | None

# Matches <s>, <bos>, <|endoftext|> and <|begin_of_text|>, and no chat marker such as <|im_start|>.
_BETWEEN_DOCUMENTS = re.compile(
    r"\W*(s|[be]os|(begin|start|end).?of.?(text|sentence))\W*", re.IGNORECASE
)


class TextStart(NamedTuple):
    """What stands for an empty context. With no token, a text's first token is not scored."""

    token_id: int | None
    # The caller chose it, so it also opens a context, in place of what the tokenizer would add.
    is_chosen: bool = False


def text_start(service: Service, given: StartToken, add_special_tokens: bool | None) -> TextStart:
    """Reads the option `start_token`. Raises InvalidRequestError."""
    name, word = "start_token", given.lower() if isinstance(given, str) else None
    if word == "harness":
        return TextStart(_bos_or_eos(service))
    if given is None:
        return TextStart(None if add_special_tokens is False else _document_start(service))
    if service.card.is_encoder_decoder or not service.card.generates:
        raise InvalidRequestError(f"{name} needs a decoder-only model", name)
    if given is False or word == "none":
        return TextStart(None, is_chosen=True)
    if given is True or word == "document":
        return TextStart(_document_start(service), is_chosen=True)
    tokenizer = service.tokenizer
    ids: Sequence[Any] = [given]
    if word in ("bos", "eos"):
        ids = [tokenizer.bos_id if word == "bos" else tokenizer.eos_id]
        if ids == [None]:
            raise InvalidRequestError(f"{option(name)}: this model has no {word} token", name)
    elif isinstance(given, str):
        text = checks.Check(service.card, service.limits).text(name, given)
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) == 2 and tokenizer.has_dummy_space and tokenizer.decode(ids[1:]) == text:
            ids = ids[1:]
        if len(ids) != 1:
            message = (
                f"{option(name)} must be one token, or one of the words none, document, bos, eos "
                f"and harness; {text!r:.60} has {len(ids)} tokens"
            )
            raise InvalidRequestError(message, name)
    return TextStart(checks.token_ids(name, ids, service.card.vocab_size)[0], is_chosen=True)


def _document_start(service: Service) -> int | None:
    """The token before a document in pretraining. A chat model's BOS or EOS may mark turns."""
    tokenizer = service.tokenizer
    if tokenizer.adds_bos_to_scored_text or framing_ids(tokenizer)[0]:
        return _bos_or_eos(service)
    for token_id in (tokenizer.bos_id, tokenizer.eos_id, *sorted(tokenizer.special_ids)):
        if token_id is not None and token_id < service.card.vocab_size:
            text = tokenizer.token_bytes(token_id).decode(errors="replace")
            if _BETWEEN_DOCUMENTS.fullmatch(text):
                return token_id
    return _bos_or_eos(service)


def _bos_or_eos(service: Service) -> int | None:
    ids = (service.tokenizer.bos_id, service.tokenizer.eos_id, *service.card.eos_ids)
    return next((token_id for token_id in ids if token_id is not None), None)
