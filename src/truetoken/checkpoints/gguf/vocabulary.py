"""A GGUF file's tokenizer, rebuilt so that it gives the ids of the one that it was made from."""

from collections.abc import Mapping
from enum import IntEnum
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NoReturn

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from truetoken.checkpoints.gguf.header import Header
from truetoken.checkpoints.gguf.metadata import Metadata
from truetoken.checkpoints.gguf.pre_tokenizers import SPLITTINGS
from truetoken.errors import LoadError, setting
from truetoken.text.files import set_to_encode_whole
from truetoken.text.tokenizer import Tokenizer
from truetoken.text.tokenizer_settings import sentencepiece_decoder

_SPACE = "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
# The file has one EOS id, where generation_config.json had several. These control tokens were
# the others, in the families that have them.
_TURN_ENDS = {
    *(b"<|endoftext|>", b"<|im_end|>", b"<|end|>", b"<|return|>", b"<|call|>"),
    *(b"<|end_of_text|>", b"<|eot_id|>", b"<|eom_id|>", b"<|eot|>"),
    *(b"<eos>", b"<end_of_turn>", b"<turn|>", b"<|tool_response>"),
}


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._keys = Metadata(header.path, header.metadata, "tokenizer.ggml.")
        self._outer = Metadata(header.path, header.metadata, "tokenizer.")
        self._is_phi3 = "phi3.block_count" in header.metadata

    def token_ids(self) -> dict[str, Any]:
        """`bos_token_id` and the like, as generation_config.json has them."""
        keys = self._keys
        ids: dict[str, Any] = {
            f"{role}_token_id": token_id
            for role in ("bos", "pad")
            if (token_id := self._id_of(role)) is not None
        }
        ends = [self._id_of("eos"), *(self._id_of(role) for role in ("eot", "eom"))]
        if isinstance(tokens := keys.values.get("tokens"), list):
            named = {token: i for i, token in enumerate(tokens) if token in _TURN_ENDS}
            if b"<|return|>" in named:  # in Harmony, <|end|> closes one message of several
                named.pop(b"<|end|>", None)
            ends += [i for i in named.values() if self._kinds[i] != _Kind.NORMAL]
        return ids | {"eos_token_id": list(dict.fromkeys(i for i in ends if i is not None))}

    def tokenizer(self, identity: str) -> Tokenizer:
        """Raises LoadError."""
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
            for role in _ROLES
            if (token_id := self._id_of(role)) is not None
            if (token := backend.id_to_token(token_id))
        }
        templates = self._chat_templates()
        config = {**roles, "chat_template": templates.get("default")}
        return Tokenizer(backend, config, roles, templates, identity)

    def _build(self) -> tokenizers.Tokenizer:
        if "huggingface.json" in self._outer:
            backend = tokenizers.Tokenizer.from_str(self._outer.text("huggingface.json"))
            return set_to_encode_whole(backend)
        keys = self._keys
        model, pre = keys.text("model"), keys.text("pre", "default")
        adds_bos = True
        if model in ("llama", "gemma4") or (model, pre) == ("gpt2", "gemma4"):
            backend = self._sentencepiece(ranked=model != "llama")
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
        self._frame(
            backend,
            bos=self._id_of("bos") if keys.flag("add_bos_token", adds_bos) else None,
            eos=self._id_of("eos") if keys.flag("add_eos_token", model == "t5") else None,
        )
        return backend

    def _byte_level(self, pre: str) -> tokenizers.Tokenizer:
        splitting = SPLITTINGS[pre]
        model = models.BPE(self._ids(), self._merges(), ignore_merges=splitting.whole_words)
        backend = tokenizers.Tokenizer(model)
        if splitting.nfc:
            backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = splitting.pre_tokenizer()
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self, *, ranked: bool) -> tokenizers.Tokenizer:
        """Without `ranked`, the file has scores in place of merges."""
        self._restore_space_marks()
        ids, unknown = self._ids(), self._id_of("unk")
        model = models.BPE(
            ids,
            self._merges() if ranked else self._merges_by_score(ids),
            unk_token=None if unknown is None else self._pieces[unknown],
            fuse_unk=True,
            byte_fallback=True,
        )
        backend = tokenizers.Tokenizer(model)
        dummy_space = self._keys.flag("add_space_prefix", not ranked)
        marks = normalizers.Replace(" ", _SPACE)
        if not dummy_space:
            backend.normalizer = marks
        elif self._is_phi3:  # a space opens each stretch between control tokens
            backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), marks])
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        backend.decoder = sentencepiece_decoder(dummy_space=dummy_space)
        return backend

    def _unigram(self) -> tokenizers.Tokenizer:
        keys = self._keys
        scored = list(zip(self._ids(), self._scores(), strict=False))
        backend = tokenizers.Tokenizer(models.Unigram(scored, self._id_of("unk"), False))
        if "precompiled_charsmap" in keys:
            table = keys.array("precompiled_charsmap").tobytes()
            if not 1024 <= int.from_bytes(table[:4], "little") < len(table) - 4:
                keys.invalid("precompiled_charsmap", "SentencePiece's table of replacements")
            backend.normalizer = normalizers.Precompiled(table)
        scheme = "always" if keys.flag("add_space_prefix", True) else "never"
        steps: list[Any] = [pre_tokenizers.Metaspace(_SPACE, scheme)]
        if keys.flag("remove_extra_whitespaces", True):
            steps.insert(0, pre_tokenizers.WhitespaceSplit())
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.Metaspace(_SPACE, scheme)
        return backend

    @cached_property
    def _pieces(self) -> list[str]:
        return self._keys.texts("tokens")

    @cached_property
    def _kinds(self) -> list[int]:
        count = len(self._keys.values["tokens"])
        if "token_type" not in self._keys:
            return [_Kind.NORMAL] * count
        kinds: list[int] = self._keys.array("token_type", count).tolist()
        return kinds

    def _scores(self) -> list[float]:
        scores: list[float] = self._keys.array("scores", len(self._pieces)).tolist()
        return scores

    def _ids(self) -> dict[str, int]:
        """Without the [PAD…] entries that fill the vocabulary out to the embedding's size."""
        count = len(self._pieces)
        while count and self._kinds[count - 1] == _Kind.UNUSED:
            count -= 1
        ids = dict(zip(self._pieces, range(count), strict=False))
        if len(ids) < count:
            twice = next(piece for i, piece in enumerate(self._pieces) if ids[piece] != i)
            self._refuse(f"its vocabulary has the token {twice!r:.80} twice")
        return ids

    def _merges(self) -> list[tuple[str, str]]:
        return [merge.partition(" ")[::2] for merge in self._keys.texts("merges")]

    def _restore_space_marks(self) -> None:
        """The converter writes a user-defined piece with real spaces."""
        pieces = self._pieces
        present = set(pieces)
        for i, kind in enumerate(self._kinds):
            if kind == _Kind.USER_DEFINED and pieces[i].isspace():
                marked = pieces[i].replace(" ", _SPACE)
                pieces[i] = pieces[i] if marked in present else marked

    def _merges_by_score(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """Every way to join two pieces into a third, best first, as transformers ranks them."""
        scores, normal = self._scores(), [k == _Kind.NORMAL for k in self._kinds]
        if len({score for score, is_normal in zip(scores, normal, strict=True) if is_normal}) < 2:
            # Made from tokenizer.json, which has no scores. SentencePiece numbers pieces best
            # first, but for runs of spaces, which come last.
            scores = [-i if piece.strip(_SPACE) else -1e9 for i, piece in enumerate(self._pieces)]
        joinable = []
        for piece, i in ids.items():
            if normal[i]:
                joinable.append((piece, scores[i]))
            elif self._kinds[i] == _Kind.USER_DEFINED and not piece.strip(_SPACE):
                joinable.append((piece, 0))  # the score that the converter overwrote
        merges: list[tuple[str, str]] = []
        joinable.sort(key=itemgetter(1), reverse=True)
        for _, equals in groupby(joinable, itemgetter(1)):
            cuts = [
                (left, right)
                for piece, _ in equals
                for cut in range(len(piece) - 1, 0, -1)
                if (right := piece[cut:]) in ids and (left := piece[:cut]) in ids
            ]
            merges += sorted(cuts, key=_longest_first) if len(cuts) > 1 else cuts
        return merges

    def _added_tokens(self) -> list[AddedToken]:
        """Those that match whole, before any splitting."""
        named = {self._id_of(role) for role in ("bos", "eos")}
        swallows = self._is_phi3 and self._keys.text("model") == "llama"
        return [
            AddedToken(
                piece := self._pieces[i],
                special=kind != _Kind.USER_DEFINED or i in named,
                normalized=False,
                # Phi-3's turn markers take in the line end after them.
                rstrip=swallows and piece not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for i, kind in enumerate(self._kinds)
            if _Kind.NORMAL < kind < _Kind.UNUSED or (i in named and kind == _Kind.NORMAL)
        ]

    def _frame(self, backend: tokenizers.Tokenizer, *, bos: int | None, eos: int | None) -> None:
        """Puts these round each text."""
        ends = {name: i for name, i in (("bos", bos), ("eos", eos)) if i is not None}
        if ends:
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=[name for name in ("bos", "$A", "eos") if name in (*ends, "$A")],
                special_tokens=[
                    {"id": name, "ids": [i], "tokens": [self._pieces[i]]}
                    for name, i in ends.items()
                ],
            )

    def _id_of(self, role: str) -> int | None:
        keys, key = self._keys, f"{_ROLES.get(role, role)}_token_id"
        tokens = keys.values.get("tokens")
        count = len(tokens) if isinstance(tokens, list) else 2**32
        if key in keys:
            if keys.show(key) in ("-1", str(2**32 - 1)):  # llama.cpp's "none"
                return None
            if keys.count(key) >= count:
                keys.invalid(key, f"below the number of tokens, {count}")
            return keys.count(key)
        # SentencePiece's own numbering.
        defaults = {"llama": ("unk", "bos", "eos"), "t5": ("pad", "eos", "unk")}
        first = defaults.get(keys.text("model", ""), ())[:count]
        return first.index(role) if role in first else None

    def _chat_templates(self) -> dict[str, str]:
        outer, named = self._outer, "chat_template."
        templates = {
            k.removeprefix(named): outer.text(k) for k in outer.values if k.startswith(named)
        }
        if default := outer.text("chat_template", ""):
            templates["default"] = default
        return templates

    def _refuse(self, reason: str) -> NoReturn:
        raise LoadError(
            f"{self._keys.path}: {reason}; "
            f"name the model that it was made from with {setting('tokenizer')}"
        ) from None


def _longest_first(merge: tuple[str, str]) -> tuple[int, int]:
    return -len(merge[0]), -len(merge[1])
