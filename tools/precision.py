"""Measures what the faster arithmetics cost: each token's logprob against float32's.

python tools/precision.py MODEL texts.txt    (one text to a line)
"""

import sys
from pathlib import Path

import numpy as np

from truetoken import LLM


def logprobs(llm: LLM, texts: list[str]) -> list[float]:
    with llm:
        return [token.logprob for score in llm.score("", texts) for token in score.tokens]


def main(model: str, path: str) -> None:
    texts = Path(path).read_text(encoding="utf-8").splitlines()
    exact = np.array(logprobs(LLM(model), texts))
    for choice in (
        {"dtype": "bfloat16"},
        {"dtype": "int8"},
        {"quantization": "int8"},
        {"dtype": "int8", "quantization": "int8"},
    ):
        errors = np.abs(logprobs(LLM(model, **choice), texts) - exact)
        print(
            f"{choice}: mean {errors.mean():.4f}, 99th percentile {np.percentile(errors, 99):.3f}, "
            f"max {errors.max():.3f} over {len(errors)} tokens"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
