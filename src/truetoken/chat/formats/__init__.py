"""Formats of tool calls and of reasoning. Each file lists its own in `FORMATS`."""
