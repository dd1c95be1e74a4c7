"""Keeps control-token text that a caller wrote from becoming the token.

Before a template runs, each place in the caller's data where a control token may begin is
marked. Afterwards the marks tell the template's control tokens from the caller's, and the
caller's are encoded like any other text, together with the text around them.
"""

import re
import secrets
import unicodedata
from collections.abc import Callable, Collection
from functools import cached_property
from itertools import accumulate, groupby

import tokenizers

from truetoken.text.tokenizer import Tokenizer


def secret_word() -> str:
    """A word that no caller's text holds. Digits pass unchanged through JSON, repr and case."""
    return str(10**30 + secrets.randbelow(10**30))


class ControlTokens:
    """The tokens of one tokenizer that give a chat its structure."""

    def __init__(self, tokenizer: Tokenizer, token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._texts: dict[int, str] = {i: tokenizer.added_tokens[i].content for i in token_ids}
        self._mark = secret_word()
        self._alias_word = secret_word()

    def marking(self, tokens: Collection[str]) -> Callable[[str], str]:
        """A function that puts a mark after the first character of each of `tokens` in a text.

        An unfinished one at the end counts too: a template may trim the text and join it to more.
        """
        first_char = re.compile(f"(?={_any_of(sorted(tokens))})." if tokens else "(?!)", re.DOTALL)
        first_chars = {token[0] for token in tokens}
        prefixes = {token[:end] for token in tokens for end in range(1, len(token))}
        max_prefix_chars = max(map(len, prefixes), default=0)

        def mark(text: str) -> str:
            if not any(char in text for char in first_chars):
                return text
            cuts = {match.end() for match in first_char.finditer(text)}
            end = len(text.rstrip())
            starts = range(max(end - max_prefix_chars, 0), end)
            cuts.update(start + 1 for start in starts if text[start:end] in prefixes)
            bounds = sorted(cuts)
            spans = zip([0, *bounds], [*bounds, len(text)], strict=True)
            return self._mark.join(text[start:stop] for start, stop in spans)

        return mark

    def unmark(self, marked: str) -> tuple[str, frozenset[int]]:
        """The text without its marks, and the positions of the characters that had one."""
        pieces = marked.split(self._mark)
        return "".join(pieces), frozenset(end - 1 for end in accumulate(map(len, pieces[:-1])))

    def encode(self, text: str, marked_at: Collection[int]) -> list[int]:
        """The tokenizer's ids, but a control token that begins at a marked position stays text."""
        if not marked_at and self._tokenizer.backend.normalizer is None:
            return self._tokenizer.encode(text, add_special_tokens=False)  # it needs no offsets
        encoding = self._tokenizer.backend.encode_batch([text], add_special_tokens=False)[0]
        ids: list[int] = encoding.ids
        # -1 where only the normalizer made it one, as from full-width brackets.
        found = [
            (text.find(self._texts[token_id], start, end), token_id)
            for token_id, (start, end) in zip(ids, encoding.offsets, strict=True)
            if token_id in self._texts
        ]
        genuine = [(at, token_id) for at, token_id in found if at >= 0 and at not in marked_at]
        if len(genuine) == len(found):
            return ids
        pieces, done = [], 0
        for at, token_id in genuine:
            pieces += [text[done:at], self._alias(token_id)]
            done = at + len(self._texts[token_id])
        return self._encode_aliased("".join(pieces) + text[done:])

    def _encode_aliased(self, text: str) -> list[int]:
        twin, real_ids = self._twin
        encoding = twin.encode_batch([text], add_special_tokens=False)[0]
        ids: list[int] = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            control = None if token_id in real_ids else self._texts.get(token_id)
            if control and control in unicodedata.normalize("NFKC", text[start:end]):
                # A Unigram vocabulary has its control tokens as ordinary pieces too.
                ids += [piece.id for char in control for piece in twin.model.tokenize(char)]
            else:
                ids.append(real_ids.get(token_id, token_id))
        return ids

    def _alias(self, token_id: int) -> str:
        return f"<{self._alias_word}:{token_id}>"

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by alias, and its added tokens' real ids.

        It shares the vocabulary. Encoding the stretches between control tokens one by one would
        be simpler, but would change dummy spaces and the spaces that tokens absorb.
        """
        backend = self._tokenizer.backend
        twin = tokenizers.Tokenizer(backend.model)
        if backend.normalizer is not None:
            twin.normalizer = backend.normalizer
        if backend.pre_tokenizer is not None:
            twin.pre_tokenizer = backend.pre_tokenizer
        added = {
            token_id: tokenizers.AddedToken(
                self._alias(token_id) if token_id in self._texts else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self._tokenizer.added_tokens.items()
        }
        twin.add_tokens(list(added.values()))
        real_ids = {token.content: token_id for token_id, token in added.items()}
        return twin, {i: real_ids[t.content] for i, t in twin.get_added_tokens_decoder().items()}


def _any_of(texts: list[str]) -> str:
    """A pattern for the sorted `texts`, nested as a tree so that a thousand stay cheap."""
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    branches = (
        re.escape(char) + _any_of([text[1:] for text in group])
        for char, group in groupby(texts, key=lambda text: text[0])
    )
    return f"(?:{'|'.join(branches)})"
