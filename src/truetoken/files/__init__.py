"""Reads and writes the files of `score`, `classify`, `compare` and `run-batch`, a row at a time."""
