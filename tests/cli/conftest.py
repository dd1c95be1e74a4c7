import pytest

from truetoken import LLM


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from support import random_models

    folder = random_models.build(tmp_path_factory.mktemp("m"), max_position_embeddings=2**16)
    (folder / "generation_config.json").write_text('{"ignore_eos": true}')
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, threads=1) as loaded:
        yield loaded
