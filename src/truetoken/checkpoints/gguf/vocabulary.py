"""A GGUF file's tokenizer, rebuilt so that it gives the ids of the one that it was made from."""

import base64
import re
from functools import cached_property
from typing import Any, NoReturn

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from truetoken.checkpoints.files import short_digest
from truetoken.checkpoints.gguf.duplicates import rename_duplicates
from truetoken.checkpoints.gguf.framing import PairStyle, frame
from truetoken.checkpoints.gguf.header import Header
from truetoken.checkpoints.gguf.merges import merges_by_score
from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.checkpoints.gguf.pre_tokenizers import SPLITTINGS
from truetoken.checkpoints.gguf.special_tokens import GGUF_TOKEN_ROLES, Kind, SpecialTokens
from truetoken.checkpoints.gguf.templates import stored_chat_templates
from truetoken.checkpoints.gguf.wordpiece import build_wordpiece, wordpiece_spellings
from truetoken.errors import LoadError, setting
from truetoken.text.files import set_to_encode_whole
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.tokenizer_settings import sentencepiece_decoder
from truetoken.text.truncation import framing_ids

_SPACE = "▁"
# The keys under tokenizer.ggml that are read where they apply, or that change no id.
_KNOWN_KEY = re.compile(
    r"\w+_token_ids?|add_\w+_token|model|pre|tokens|token_type(_count)?|scores|merges|added_tokens"
    r"|add_space_prefix|remove_extra_whitespaces|precompiled_charsmap|clean_spaces|suppress_tokens"
    r"|normalizer\.nfc|metaspace\.prepend_scheme"
)
_WORDPIECE_KEYS = ("normalizer.lowercase", "normalizer.strip_accents")
_QWEN3_EMBEDDING = re.compile("qwen3.embedding", re.IGNORECASE)
_ENCODERS = ("bert", "nomic-bert", "modern-bert")


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._keys = Metadata(header.path, header.metadata, "tokenizer.ggml.")
        self._outer = Metadata(header.path, header.metadata, "tokenizer.")
        general = Metadata(header.path, header.metadata, "general.")
        self._architecture, self._name = general.text("architecture", ""), general.text("name", "")
        self.is_encoder = self._architecture in _ENCODERS
        self._templates = stored_chat_templates(self._outer)
        self.special = SpecialTokens(self._keys, "".join(self._templates.values()))
        self._repairs: set[str] = set()  # which change a text's ids, and so the identity
        self._aliases: dict[int, int] = {}

    def tokenizer(self, file_identity: str) -> Tokenizer:
        """Builds the tokenizer. Raises LoadError."""
        if "tokens" not in self._keys and "huggingface.json" not in self._outer:
            self._refuse("it has no tokenizer")
        try:
            backend = self._build()
        except LoadError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            self._refuse(f"its tokenizer is damaged ({' '.join(str(error).split()):.200})")
        roles = {
            f"{role}_token": token
            for role in GGUF_TOKEN_ROLES
            if (token_id := self.special.id_of(role)) is not None
            if (token := backend.id_to_token(token_id))
        }
        config = {**roles, "chat_template": self._templates.get("default")}
        tokenizer = Tokenizer(backend, config, roles, self._templates, aliases=self._aliases)
        # llama.cpp opens every prompt with BOS, so an export may take it out of the template.
        if framing_ids(tokenizer)[0] == [tokenizer.bos_id]:
            tokenizer.adds_bos_to_chats = True
            written = re.compile(f"bos_token|{re.escape(roles['bos_token'])}")
            if not all(map(written.search, self._templates.values())):
                self._repairs.add("BOS opens a chat")
        repairs = sorted(self._repairs)
        tokenizer.identity = short_digest(file_identity, repairs) if repairs else file_identity
        return tokenizer

    def _build(self) -> tokenizers.Tokenizer:
        if "huggingface.json" in self._outer:
            backend = tokenizers.Tokenizer.from_str(self._outer.text("huggingface.json"))
            return set_to_encode_whole(backend)
        keys = self._keys
        model, pre = keys.text("model"), keys.text("pre", "") or "default"
        for key in sorted(keys.values.keys() - (_WORDPIECE_KEYS if model == "bert" else ())):
            if not _KNOWN_KEY.fullmatch(key) and not keys.equals(key, 0):
                self._refuse(f"truetoken does not apply {keys.prefix}{key} = {keys.show(key)}")
        if model == "bert":
            return self._wordpiece()
        is_gemma4 = model == "gemma4" or (model, pre) == ("gpt2", "gemma4")
        adds_bos = True
        if model == "llama" or is_gemma4:
            backend = self._sentencepiece(ranked=is_gemma4)
        elif model == "t5":
            backend, adds_bos = self._unigram(), False
        elif model != "gpt2":
            self._refuse(f"its tokenizer is of the unknown kind {keys.show('model')}")
        elif pre in SPLITTINGS:
            backend, adds_bos = self._byte_level(pre), SPLITTINGS[pre].adds_bos
        elif pre == "default":
            self._refuse("it does not name its pre-tokenizer, as files from before May 2024 do not")
        else:
            self._refuse(f"it names the unknown pre-tokenizer {keys.show('pre')}")
        backend.add_tokens(self._added_tokens())
        if self.special.retyped:
            self._repairs.add("markers match whole")
        adds_bos = keys.flag("add_bos_token", adds_bos or self.is_encoder)
        if not adds_bos and (is_gemma4 or self._architecture == "gemma4"):
            adds_bos = True  # the first files said false, and the model needs it
            self._repairs.add("BOS opens a text")
        style: PairStyle | None = None
        if self.is_encoder:
            style = "modernbert" if self._architecture == "modern-bert" else "roberta"
        bos = self._end_id("bos", "<s>", "cls") if adds_bos else None
        if processor := frame(self._pieces, bos, self._closing_id(backend), style):
            backend.post_processor = processor
        return backend

    def _end_id(self, role: str, *fallbacks: str) -> int | None:
        return self._needed_id(role, *fallbacks) if self.is_encoder else self.special.id_of(role)

    def _closing_id(self, backend: tokenizers.Tokenizer) -> int | None:
        """The token that ends each text, if one does."""
        if self._keys.flag("add_eos_token", self.is_encoder or self._keys.text("model") == "t5"):
            return self._end_id("eos", "</s>", "sep")
        if _QWEN3_EMBEDDING.search(self._name):  # the first files left out the token that is pooled
            self._repairs.add("<|endoftext|> ends a text")
            return backend.token_to_id("<|endoftext|>")
        return None

    def _wordpiece(self) -> tokenizers.Tokenizer:
        ids = self._ids()
        if any(piece.startswith(_SPACE) and piece.strip(_SPACE) for piece in ids):
            self._refuse("it holds a SentencePiece vocabulary as if that were WordPiece")
        unknown = self._pieces[self._needed_id("unk", "[UNK]", "unk")]
        backend = build_wordpiece(ids, unknown, self._keys)
        backend.add_tokens(self._added_tokens())
        # BOS and EOS come last, since some converters take them from config.json's unused defaults.
        ends = self._needed_id("cls", "[CLS]", "bos"), self._needed_id("sep", "[SEP]", "eos")
        backend.post_processor = frame(self._pieces, *ends, "bert")
        return backend

    def _needed_id(self, role: str, usual_piece: str, other_role: str) -> int:
        """A token without which an encoder cannot run. Converters differ in the roles they name."""
        if (named := self.special.id_of(role)) is not None:
            return named
        if usual_piece in self._pieces:
            return self._pieces.index(usual_piece)
        if (named := self.special.id_of(other_role)) is None:
            self._refuse(f"its tokenizer has no {usual_piece}")
        return named

    def _byte_level(self, pre: str) -> tokenizers.Tokenizer:
        splitting = SPLITTINGS[pre]
        model = models.BPE(self._ids(), self._merges(), ignore_merges=splitting.whole_words)
        backend = tokenizers.Tokenizer(model)
        nfc = self._keys.flag("normalizer.nfc", splitting.nfc)
        if nfc != splitting.nfc:
            self._repairs.add(f"NFC: {nfc}")
        if nfc:
            backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = splitting.pre_tokenizer()
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self, *, ranked: bool) -> tokenizers.Tokenizer:
        """Builds a SentencePiece BPE. Without `ranked`, the file has scores in place of merges."""
        self._restore_space_marks()
        ids, unknown = self._ids(), self.special.id_of("unk")
        model = models.BPE(
            ids,
            self._merges() if ranked else merges_by_score(ids, self._scores(), self.special.kinds),
            unk_token=None if unknown is None else self._pieces[unknown],
            fuse_unk=True,
            byte_fallback=True,
        )
        backend = tokenizers.Tokenizer(model)
        marks, scheme = normalizers.Replace(" ", _SPACE), self._prepend_scheme(ranked=ranked)
        if scheme == "never":
            backend.normalizer = marks
        elif scheme == "legacy":
            backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), marks])
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        backend.decoder = sentencepiece_decoder(dummy_space=scheme != "never")
        return backend

    def _prepend_scheme(self, *, ranked: bool) -> str:
        """Where a text gains a space: one of Metaspace's schemes, or "legacy".

        With "legacy", a space opens each stretch between control tokens, even one that starts
        with a space. SentencePiece does that, and so does llama.cpp.
        """
        keys, key = self._keys, "metaspace.prepend_scheme"
        if not keys.flag("add_space_prefix", not ranked):
            return "never"
        if self._architecture == "phi3":
            return "legacy"
        scheme = "legacy"
        if self._architecture.startswith("gemma") and "add_space_prefix" not in keys:
            scheme = "never"
        elif key in keys:
            if (scheme := keys.text(key)) not in ("never", "first", "always"):
                keys.unsupported(key)
        elif "[INST]" in self._pieces:
            scheme = "first"  # Mistral's later templates write the space after a marker themselves
        if scheme != "first":
            self._repairs.add(f"spaces are prepended: {scheme}")
        return scheme

    def _unigram(self) -> tokenizers.Tokenizer:
        keys = self._keys
        scored = list(zip(self._ids(), self._scores(), strict=False))
        backend = tokenizers.Tokenizer(models.Unigram(scored, self.special.id_of("unk"), False))
        if "precompiled_charsmap" in keys:
            if isinstance(letters := keys.values["precompiled_charsmap"], list):  # Ollama's form
                table = base64.b64decode(b"".join(letters))
            else:
                table = keys.array("precompiled_charsmap").tobytes()
            if not 1024 <= int.from_bytes(table[:4], "little") < len(table) - 4:
                keys.invalid("precompiled_charsmap", "SentencePiece's table of replacements")
            backend.normalizer = normalizers.Precompiled(table)
        scheme = "always" if keys.flag("add_space_prefix", True) else "never"
        steps: list[Any] = [pre_tokenizers.Metaspace(_SPACE, scheme)]
        # For an encoder, the converter may take this flag from a setting that is about decoding.
        if keys.flag("remove_extra_whitespaces", True) or self.is_encoder:
            steps.insert(0, pre_tokenizers.WhitespaceSplit())
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.Metaspace(_SPACE, scheme)
        return backend

    @cached_property
    def _pieces(self) -> list[str]:
        """Each id's piece. No two are the same."""
        pieces, model = self._keys.texts("tokens"), self._keys.text("model")
        if model == "bert":
            pieces = wordpiece_spellings(pieces, self.special.kinds)
        elif (mask := self.special.lost_mask_id) is not None:
            pieces[mask] = "<mask>"
        if len(set(pieces)) < len(pieces):
            self._aliases = rename_duplicates(pieces, self.special.kinds, self._keys)
        return pieces

    def _scores(self) -> list[float]:
        scores: list[float] = self._keys.array("scores", len(self._pieces)).tolist()
        return scores

    def _ids(self) -> dict[str, int]:
        """Each piece's id, without the [PAD…] entries that fill out the embedding."""
        count = len(self._pieces)
        while count and self.special.kinds[count - 1] == Kind.UNUSED:
            count -= 1
        return dict(zip(self._pieces, range(count), strict=False))

    def _merges(self) -> list[tuple[str, str]]:
        pieces = self._pieces  # which also finds the aliases
        merges = [merge.partition(" ")[::2] for merge in self._keys.texts("merges")]
        if self._aliases:  # some merges may lead to the piece that an alias lost
            known = set(pieces)
            merges = [pair for pair in merges if known.issuperset((*pair, "".join(pair)))]
        return merges

    def _restore_space_marks(self) -> None:
        """Puts `▁` back in user-defined pieces of whitespace, where the converter wrote spaces."""
        pieces = self._pieces
        present = set(pieces)
        for i, kind in enumerate(self.special.kinds):
            if kind == Kind.USER_DEFINED and pieces[i].isspace():
                marked = pieces[i].replace(" ", _SPACE)
                pieces[i] = pieces[i] if marked in present else marked

    def _added_tokens(self) -> list[AddedToken]:
        """The tokens that are matched whole, before any splitting."""
        named = {self.special.id_of(role) for role in ("bos", "eos")}
        swallows = self._architecture == "phi3" and self._keys.text("model") == "llama"
        return [
            AddedToken(
                piece := self._pieces[i],
                special=kind != Kind.USER_DEFINED or i in named,
                normalized=self.is_encoder and kind == Kind.USER_DEFINED,
                # RoBERTa's and ModernBERT's mask takes in the space before it.
                lstrip=self.is_encoder and piece in ("<mask>", "[MASK]"),
                # Phi-3's turn markers take in the line end after them.
                rstrip=swallows and piece not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for i, kind in enumerate(self.special.kinds)
            if Kind.NORMAL < kind < Kind.UNUSED or (i in named and kind == Kind.NORMAL)
        ]

    def _refuse(self, reason: str) -> NoReturn:
        raise LoadError(
            f"{self._keys.path}: {reason}; "
            f"name the model that it was made from with {setting('tokenizer')}"
        ) from None
