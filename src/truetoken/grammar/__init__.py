"""Structured output: from a schema or a grammar to a mask of tokens."""
