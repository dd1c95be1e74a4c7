import pytest
from support import random_models

from truetoken import LLM


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A byte-level model whose context is so long that a sequence ends only if it is stopped."""
    return random_models.build(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2**17)


@pytest.fixture
def tiny(tiny_folder):
    with LLM(tiny_folder, threads=1, max_model_len=2**17) as llm:
        yield llm
