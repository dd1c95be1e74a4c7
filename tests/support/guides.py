"""Runs the Python examples of a docs page against a test server."""

import contextlib
import io
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

from support.serving import MODEL

from truetoken.config import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
DEFAULT_URL = "http://127.0.0.1:8000"


def blocks(path, server, language="python"):
    """Each fenced block as (first line number, text), aimed at `server` and the small model."""
    page = (ROOT / path).read_text(encoding="utf-8")
    page = page.replace(DEFAULT_URL, server.url).replace(DEFAULT_MODEL, MODEL)
    fences = re.finditer(rf"^```{language}\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    return [(page.count("\n", 0, fence.start(1)) + 1, fence[1]) for fence in fences]


def run_examples(path, server):
    """Executes the page's ```python blocks in order, in one namespace, and returns that namespace.

    `path` is absolute, or relative to the repository. What the examples printed is under
    `"__stdout__"`. Clients and models that they leave open are closed.
    """
    examples = blocks(path, server)
    assert examples, f"{path} has no Python example"
    # A real module, so that dataclasses and Pydantic can resolve the examples' names.
    module, printed = types.ModuleType("docs_example"), io.StringIO()
    namespace = vars(module)
    try:
        with (
            mock.patch.dict(os.environ, no_proxy="127.0.0.1", NO_PROXY="127.0.0.1"),
            contextlib.redirect_stdout(printed),
        ):
            sys.modules[module.__name__] = module
            for line, source in examples:
                # The padding makes a traceback point at the page's own line.
                exec(compile("\n" * (line - 1) + source, str(ROOT / path), "exec"), namespace)
    finally:
        del sys.modules[module.__name__]
        for value in list(namespace.values()):
            if type(value).__name__ in ("LLM", "OpenAI", "Client"):
                value.close()
    return {**namespace, "__stdout__": printed.getvalue()}
