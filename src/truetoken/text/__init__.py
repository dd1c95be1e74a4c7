"""Tokens as text: tokenizers, chat templates, stop strings and transcripts."""
