import math

from truetoken.api.common.logprobs import chat_logprobs, completion_logprobs
from truetoken.text.token_texts import TokenTexts
from truetoken.types import Alternative, OutputToken, TokenScore

BYTES = [b"a", b"a", b"b", b"b", b"\xe2\x80"]
TOP = tuple(Alternative(i, v, i + 1) for i, v in enumerate([-1.0, -2.0, -3.0, -4.0, -math.inf]))
CHOSEN = OutputToken(1, b"a", 0, TokenScore(-2.0, 2, TOP))


def test_alternatives_with_one_text_never_overwrite_each_other():
    token_texts = TokenTexts.as_text(BYTES.__getitem__, "bytes:")
    assert completion_logprobs([CHOSEN], 5, token_texts)["top_logprobs"] == [
        {"token_id:0": -1.0, "a": -2.0, "b": -3.0, "token_id:3": -4.0, "bytes:\\xe2\\x80": -9999.0}
    ]


def test_chat_alternatives_keep_their_own_bytes():
    token_texts = TokenTexts.as_text(BYTES.__getitem__)
    top = chat_logprobs([CHOSEN], 5, token_texts, BYTES.__getitem__)["content"][0]["top_logprobs"]
    assert [entry["token"] for entry in top] == ["token_id:0", "a", "b", "token_id:3", "\\xe2\\x80"]
    assert [bytes(entry["bytes"]) for entry in top] == BYTES
