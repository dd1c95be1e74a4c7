"""Text to ids as tokenizer.json says, and ids to text through each token's own bytes."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from truetoken.errors import InvalidRequestError
from truetoken.text import files
from truetoken.text.detokenizer import Detokenizer
from truetoken.text.pieces import PieceDecoder, describe_steps, steps_of


class Tokenizer:
    """A checkpoint's tokenizer. Any thread may use it."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        config: Mapping[str, Any],
        special_tokens: Mapping[str, str],
        chat_templates: Mapping[str, str],
        identity: str = "",
        *,
        aliases: Mapping[int, int] | None = None,
    ) -> None:
        """`aliases` maps ids that no text encodes to, to the ids whose text they share."""
        self.identity = identity  # a hash of what it was built from
        self.backend = backend
        self.adds_bos_to_chats = False  # a chat opens with BOS even if its template writes none
        self.adds_bos_to_scored_text = False  # a scored context opens with BOS, unlike a prompt
        self._aliases = aliases or {}
        self.config = config
        self.special_tokens = dict(special_tokens)
        self.chat_templates = dict(chat_templates)
        self.chat_template = self.chat_templates.get("default")
        self.added_tokens: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(
            token_id
            for token_id, token in self.added_tokens.items()
            if token.special or token.content in self.special_tokens.values()
        )
        self.eos_id = self._id_of_role("eos_token")
        self.bos_id = self._id_of_role("bos_token")
        self.vocab_size: int = max(
            backend.get_vocab_size(with_added_tokens=False), max(self.added_tokens, default=-1) + 1
        )
        self._pieces = PieceDecoder.from_decoder(_describe_decoder(backend))
        self._bytes: dict[int, bytes] = {}  # filled on use: a whole table would slow the start

    @classmethod
    def from_folder(cls, folder: Path, model_config: Mapping[str, Any]) -> "Tokenizer":
        """Reads a checkpoint's tokenizer. Raises LoadError if a file is missing or broken."""
        config = files.read_config(folder)
        backend = files.read_backend(folder, config, model_config.get("model_type"))
        special_tokens = files.name_special_tokens(config, model_config, backend.id_to_token)
        templates = files.read_chat_templates(folder, config)
        added = {id_: token.content for id_, token in backend.get_added_tokens_decoder().items()}
        identity = files.digest(folder, config, templates, added)
        tokenizer = cls(backend, config, special_tokens, templates, identity)
        # Gemma's logprobs are meaningless without BOS, which some of its tokenizers do not add.
        if str(model_config.get("model_type")).startswith("gemma") and tokenizer._omits_bos():
            tokenizer.adds_bos_to_scored_text = True
            tokenizer.identity += "-bos"
        return tokenizer

    def with_chat_templates(self, templates: Mapping[str, str]) -> "Tokenizer":
        """A tokenizer with other chat templates, which shares this one's vocabulary."""
        other = copy.copy(self)
        other.chat_templates, other.chat_template = dict(templates), templates.get("default")
        return other

    def with_settings_of(self, folder: Path) -> "Tokenizer":
        """Applies the templates and tokens of a folder that has no vocabulary of its own.

        The result shares and changes this tokenizer's backend, so do not use this one afterwards.
        """
        config = files.read_config(folder)
        templates = files.read_chat_templates(folder, config) or self.chat_templates
        special_tokens = self.special_tokens | files.name_special_tokens(config, {}, str)
        files.add_tokens_of(folder, config, self.backend)
        added, before = (
            {token_id: repr(token) for token_id, token in tokens.items()}
            for tokens in (self.backend.get_added_tokens_decoder(), self.added_tokens)
        )
        if (templates, special_tokens, added) == (self.chat_templates, self.special_tokens, before):
            return self
        identity = files.digest(folder, self.identity, templates, special_tokens, added)
        merged = {**self.config, **config}
        changed = Tokenizer(
            self.backend, merged, special_tokens, templates, identity, aliases=self._aliases
        )
        changed.adds_bos_to_chats = self.adds_bos_to_chats
        changed.adds_bos_to_scored_text = self.adds_bos_to_scored_text
        return changed

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The text's ids. The text of a control token becomes that token."""
        require_unicode(text, "prompt")
        # Only the batch calls release the GIL.
        batch = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = batch[0].ids
        return ids

    def encode_with_offsets(
        self, text: str, *, add_special_tokens: bool = True
    ) -> tuple[list[int], list[int]]:
        """The ids, and the character of `text` at which each starts. Offsets never decrease."""
        require_unicode(text, "prompt")
        encoding = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        ids: list[int] = encoding.ids
        offsets: list[int] = []
        offset, covered, in_text = 0, 0, False
        for token_id, (start, end), is_added in zip(
            ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            if is_added:
                start = len(text) if in_text else 0
            elif token_id in self.added_tokens:  # its span may take in the spaces around it
                start = max(start, text.find(self.added_tokens[token_id].content, start, end))
            elif start > covered and text[start - 1] == " ":
                # A space that the pre-tokenizer cut out belongs to the token that starts with one.
                start -= self.token_bytes(token_id).startswith(b" ") and text[start] != " "
            in_text = in_text or not is_added
            offset, covered = max(offset, start), max(covered, end)
            offsets.append(offset)
        return ids, offsets

    def decode(
        self, ids: Iterable[int], *, skip_special_tokens: bool = False, starts_text: bool = True
    ) -> str:
        return self.decode_with_offsets(
            ids, skip_special_tokens=skip_special_tokens, starts_text=starts_text
        )[0]

    def decode_with_offsets(
        self, ids: Iterable[int], *, skip_special_tokens: bool = False, starts_text: bool = True
    ) -> tuple[str, list[int]]:
        """The text, and the character at which each token starts."""
        detokenizer = self.detokenizer(starts_text=starts_text)
        hidden = self.special_ids if skip_special_tokens else frozenset()
        pieces = [detokenizer.push(b"" if i in hidden else self.token_bytes(i)) for i in ids]
        text = "".join(piece for piece, _ in pieces) + detokenizer.flush()
        return text, [offset for _, offset in pieces]

    def detokenizer(self, *, starts_text: bool) -> Detokenizer:
        """A decoder for one run of tokens, which opens a text or continues one."""
        return Detokenizer(drop_first_space=starts_text and self._pieces.dummy_space)

    @property
    def has_dummy_space(self) -> bool:
        """Whether a space in front of a text's first token is left out of the text."""
        return self._pieces.dummy_space

    def token_bytes(self, token_id: int) -> bytes:
        """The token's bytes: a special token's text, and nothing for an id past the vocabulary."""
        data = self._bytes.get(token_id)
        if data is None:
            data = self._decode_token(self._aliases.get(token_id, token_id))
            if data:
                self._bytes[token_id] = data
        return data

    def is_special(self, token_id: int) -> bool:
        return token_id in self.special_ids

    def has_unknown(self, text: str, ids: Sequence[int]) -> bool:
        """Whether the ids hold the token that stands for any text that the vocabulary lacks."""
        unknown = self._unknown_token
        return unknown is not None and unknown[1] in ids and unknown[0] not in text

    @cached_property
    def _unknown_token(self) -> tuple[str, int] | None:
        """Its text and its id."""
        token = getattr(self.backend.model, "unk_token", None)
        token = token or self.special_tokens.get("unk_token")
        token_id = self.backend.token_to_id(token) if token else None
        return None if token_id is None else (str(token), token_id)

    @property
    def mask_token(self) -> str | None:
        return None if self.mask_id is None else self.backend.id_to_token(self.mask_id)

    @property
    def mask_id(self) -> int | None:
        """The mask token's id. BERT's and RoBERTa's configs leave the token to a class default."""
        if "mask_token" in self.config:
            return self._id_of_role("mask_token")
        added = self.added_tokens.items()
        return next((i for i, token in added if token.content in ("[MASK]", "<mask>")), None)

    @cached_property
    def max_token_chars(self) -> int:
        """The length of the longest piece.

        One token stands for more text only where the tokenizer drops or merges characters: runs
        of spaces or of unknown characters, and combining marks.
        """
        return max(map(len, self.backend.get_vocab()), default=1)

    def to_json(self) -> str:
        """The tokenizer in the format of tokenizer.json."""
        text: str = self.backend.to_str()
        return text

    def _decode_token(self, token_id: int) -> bytes:
        if (added := self.added_tokens.get(token_id)) is not None:
            text: str = added.content
            return text.encode() if self.is_special(token_id) else self._pieces.text_bytes(text)
        piece = self.backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        return b"" if piece is None else self._pieces.piece_bytes(piece)

    def _omits_bos(self) -> bool:
        return self.bos_id is not None and self.encode("a")[0] != self.bos_id

    def _id_of_role(self, role: str) -> int | None:
        token = self.special_tokens.get(role)
        return None if token is None else self.backend.token_to_id(token)


def require_unicode(text: str, param: str) -> None:
    """Refuses a lone surrogate, which JSON can carry and UTF-8 cannot."""
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        message = f"{param} is not valid Unicode: it holds the lone surrogate U+{code:04X}."
        raise InvalidRequestError(message, param) from None


def _describe_decoder(backend: tokenizers.Tokenizer) -> Mapping[str, Any]:
    """The decoder's settings; without one, those that undo the pre-tokenizer."""
    steps = describe_steps(backend)
    splitting = steps_of(steps["pre_tokenizer"])
    reversible = (step for step in splitting if step["type"] in ("ByteLevel", "Metaspace"))
    return steps["decoder"] or next(reversible, {"type": "WordPiece", "prefix": "##"})
