"""truetoken: true logprobs, the same bits every time, and no work done twice."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from truetoken.errors import (
    GenerationError,
    InvalidRequestError,
    LoadError,
    TruetokenError,
    TruetokenWarning,
)

__version__ = "0.3.0"
__all__ = [
    "LLM",
    "Classification",
    "Comparison",
    "Completion",
    "GenerationError",
    "InvalidRequestError",
    "LoadError",
    "ModelFit",
    "Ranked",
    "Score",
    "Token",
    "ToolCall",
    "TopK",
    "TruetokenError",
    "TruetokenWarning",
    "Word",
    "WordScores",
]

# Imported on first use: the command line must set NumPy's environment before NumPy loads.
_LAZY = {
    "LLM": "llm",
    "Classification": "classification",
    "Ranked": "embeddings",
    "TopK": "llm",
    **dict.fromkeys(("Comparison", "ModelFit"), "comparison"),
    **dict.fromkeys(("Completion", "Score", "Token", "ToolCall"), "results"),
    **dict.fromkeys(("Word", "WordScores"), "words"),
}

if TYPE_CHECKING:
    from truetoken.library.classification import Classification
    from truetoken.library.comparison import Comparison, ModelFit
    from truetoken.library.embeddings import Ranked
    from truetoken.library.llm import LLM
    from truetoken.library.results import Completion, Score, Token, ToolCall
    from truetoken.library.words import Word, WordScores
    from truetoken.measure.arrays import TopK
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f"{__name__}.library.{_LAZY[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
