"""How tokens are written in replies."""

from collections.abc import Callable


class TokenTexts(dict[int, str]):
    """Token texts by id, each worked out when first asked for."""

    def __init__(self, text_of: Callable[[int], str]) -> None:
        super().__init__()
        self._text_of = text_of

    @classmethod
    def as_text(cls, token_bytes: Callable[[int], bytes], escape_prefix: str = "") -> "TokenTexts":
        return cls(lambda token_id: spell(token_bytes(token_id), escape_prefix))

    def __missing__(self, token_id: int) -> str:
        text = self[token_id] = self._text_of(token_id)
        return text


def spell(data: bytes, escape_prefix: str = "") -> str:
    """A token's real text or, where it is not valid UTF-8, an escape for each of its bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return escape_prefix + "".join(f"\\x{byte:02x}" for byte in data)


def spell_id(token_id: int) -> str:
    return f"token_id:{token_id}"
