"""The tags with which models mark their thinking and their tool calls."""

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call; it carries no meaning

# These are read in the text, so they count as text even where a tokenizer calls them special.
MARKERS = frozenset({THINK, END_THINK, CALL, END_CALL})


def unfinished_length(text: str, tag: str) -> int:
    """How much of the end of `text` may yet grow into `tag`, whose only `<` is its first."""
    start = text.rfind("<", -len(tag))
    return len(text) - start if start >= 0 and tag.startswith(text[start:]) else 0
