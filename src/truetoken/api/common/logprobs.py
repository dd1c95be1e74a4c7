"""The three shapes of logprobs. These loops run for every token, so they stay plain."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from truetoken.service import Choice
from truetoken.text.token_texts import spell_id
from truetoken.types import Alternative, OutputToken, TokenScore

FLOOR = -9999.0  # JSON has no minus infinity


def completion_logprobs(
    tokens: Sequence[OutputToken], k: int, token_texts: Mapping[int, str]
) -> dict[str, Any]:
    """Four parallel arrays. Each map holds the k best, the listed ids and the token itself."""
    texts = [token_texts[token.id] for token in tokens]
    values: list[float | None] = []
    rows: list[dict[str, float] | None] = []
    for (token_id, _, _, score), text in zip(tokens, texts, strict=True):
        if score is None:
            values.append(None)
            rows.append(None)
            continue
        row = _named(_alternatives(score, k), token_id, token_texts)
        row[text] = logprob = score.logprob if score.logprob > FLOOR else FLOOR
        values.append(logprob)
        rows.append(row)
    return {
        "tokens": texts,
        "token_logprobs": values,
        "top_logprobs": rows,
        "text_offset": [token.offset for token in tokens],
    }


def chat_logprobs(
    tokens: Sequence[OutputToken],
    k: int,
    token_texts: Mapping[int, str],
    token_bytes: Callable[[int], bytes],
) -> dict[str, Any]:
    """An entry for each token, with the k best and the listed ids."""
    content = []
    for token_id, data, _, score in tokens:
        assert score is not None
        alternatives = _alternatives(score, k)
        named = _named(alternatives, token_id, token_texts).items()
        content.append(
            {
                "token": token_texts[token_id],
                "logprob": max(score.logprob, FLOOR),
                "bytes": list(data),
                "top_logprobs": [
                    {"token": text, "logprob": logprob, "bytes": list(token_bytes(other.id))}
                    for other, (text, logprob) in zip(alternatives, named, strict=True)
                ],
            }
        )
    return {"content": content, "refusal": None}


def prompt_logprobs(
    choice: Choice, k: int, token_texts: Mapping[int, str]
) -> list[dict[str, Any] | None]:
    """vLLM's shape: for each prompt token, itself, then the k best and the listed ids."""
    return [
        score
        and {
            str(i): {"logprob": max(logprob, FLOOR), "rank": rank, "decoded_token": token_texts[i]}
            for i, logprob, rank in (
                (token_id, score.logprob, score.rank),
                *_alternatives(score, k),
            )
        }
        for token_id, _, _, score in choice.prompt_tokens()
    ]


def _alternatives(score: TokenScore, k: int) -> Sequence[Alternative]:
    """The `k` best tokens and the listed ones, best first, each id once."""
    if not score.listed:
        return score.top[:k]
    by_id = {other.id: other for other in (*score.listed, *score.top[:k])}
    return sorted(by_id.values(), key=attrgetter("rank"))


def _named(
    alternatives: Sequence[Alternative], chosen_id: int, token_texts: Mapping[int, str]
) -> dict[str, float]:
    """The logprobs by token text. Of two with one text, the chosen or likelier token keeps it."""
    chosen_text = token_texts[chosen_id]
    row: dict[str, float] = {}
    for token_id, logprob, _ in alternatives:
        text = token_texts[token_id]
        if token_id != chosen_id and (text == chosen_text or text in row):
            text = spell_id(token_id)
        row[text] = logprob if logprob > FLOOR else FLOOR
    return row
