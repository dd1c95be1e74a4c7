"""Turns tokens' bytes into text as they arrive."""

from codecs import utf_8_decode


class Detokenizer:
    """An incremental UTF-8 decoder that knows where each token starts.

    Bytes that form no character become U+FFFD, as in `bytes.decode(errors="replace")`.
    """

    __slots__ = ("_drop_space", "_unfinished", "num_chars")

    def __init__(self, *, drop_first_space: bool) -> None:
        self._drop_space = drop_first_space
        self._unfinished = b""
        self.num_chars = 0  # given out so far

    def push(self, data: bytes) -> tuple[str, int]:
        """The characters that `data` completes, and the index of the one with its first byte."""
        offset = self.num_chars
        if self._drop_space and data:
            self._drop_space = False
            data = data.removeprefix(b" ")
        if self._unfinished:
            # The first byte either continues the open character or follows its replacement.
            offset += len((self._unfinished + data[:1]).decode(errors="replace")) - 1
            data = self._unfinished + data
        text, num_used = utf_8_decode(data, "replace", False)
        self._unfinished = data[num_used:]
        self.num_chars += len(text)
        return text, offset

    def flush(self) -> str:
        """Gives up on an unfinished character, and returns its replacement."""
        text = self._unfinished.decode(errors="replace")
        self._unfinished = b""
        self.num_chars += len(text)
        return text
