import logging
import os
import re

import pytest
from support.serving import start_server

WHOLLY_SLOW = re.compile(rb"^pytestmark = .*pytest\.mark\.slow", re.MULTILINE)


def pytest_configure(config):
    os.environ["OLLAMA_MODELS"] = os.devnull  # a developer's own models must not be found
    # The openai SDK marks its completions call with this one word.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


def pytest_ignore_collect(collection_path, config):
    """The quick tests do not import modules that are wholly slow, since those import torch."""
    is_module = collection_path.match("test_*.py") and config.option.markexpr == "not slow"
    return (is_module and bool(WHOLLY_SLOW.search(collection_path.read_bytes()))) or None


@pytest.fixture(autouse=True)
def unset_log_level():
    """A command that ran in this process has set one."""
    logging.getLogger("truetoken").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def server():
    """One server process on the small model, with default settings, for the whole run."""
    with start_server() as running:
        yield running
        assert "Traceback" not in running.log(), running.log()
