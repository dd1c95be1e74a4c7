"""Weights that are kept on disk in their packed layout, so that a load only maps them."""
