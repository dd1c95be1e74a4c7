"""Paths as people type them."""

import os
from pathlib import Path


def expand_user(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on an unknown user)
