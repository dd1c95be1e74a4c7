"""Runs transformers' own models. Nothing outside this package imports torch or transformers."""
