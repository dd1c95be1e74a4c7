import pytest
from support.serving import start_server


def pytest_configure(config):
    # The openai SDK marks its completions call with this one word.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="session")
def server():
    """One server process on the small model, with default settings, for the whole run."""
    with start_server() as running:
        yield running
        assert "Traceback" not in running.log(), running.log()
