"""Fill in the middle: the prompt that asks a code model for the text between two texts."""

from typing import NamedTuple

from truetoken.text.tokenizer import Tokenizer

# The tokens that go before the prefix, before the suffix and before the middle.
_STYLES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Mistral, whose suffix comes first
)
INFILL_TOKENS = frozenset(token for style in _STYLES for token in style)
# A model tuned for chat may not list among its EOS tokens those that end a middle.
_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "▁<EOT>",
)


class Infill(NamedTuple):
    tokens: tuple[str, str, str]
    end_ids: tuple[int, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Infill | None":
        """The tokenizer's fill-in-the-middle tokens, or None if it has none."""
        ids = {token.content: token_id for token_id, token in tokenizer.added_tokens.items()}
        for tokens in _STYLES:
            if all(token in ids for token in tokens):
                return cls(tokens, tuple(ids[end] for end in (*tokens, *_ENDS) if end in ids))
        return None

    def prompt(self, prefix: str, suffix: str) -> str:
        before_prefix, before_suffix, before_middle = self.tokens
        if before_prefix == "[PREFIX]":
            return f"{before_suffix}{suffix}{before_prefix}{prefix}"
        return f"{before_prefix}{prefix}{before_suffix}{suffix}{before_middle}"
