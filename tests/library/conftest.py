import pytest
from support.tiny_model import tiny_model

from truetoken import LLM


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A byte-level model whose context is so long that a sequence ends only if it is stopped."""
    from support import random_models  # it imports torch, which the quick tests do without

    return random_models.build(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2**17)


@pytest.fixture
def tiny(tiny_folder):
    with LLM(tiny_folder, threads=1, max_model_len=2**17) as llm:
        yield llm


@pytest.fixture(scope="session")
def small():
    """A byte-level model that is made without torch. Its one special token is `</s>`."""
    with LLM(tiny_model(), threads=1, max_model_len=512) as llm:
        yield llm
