import pytest
from compat.caikit_callers import CAIKIT_NAME, SHORT_CONTEXT, T5, Caller
from support.serving import MODEL, start_server

from truetoken.checkpoints.opening import open_checkpoint

FLAGS = ("--grpc-port", "0", "--max-model-len", str(SHORT_CONTEXT))
CONFIG_YML = """\
module_class: caikit_nlp.modules.text_generation.text_generation_local.TextGeneration
name: Text Generation
version: 0.1.0
artifact_path: artifacts
"""


@pytest.fixture(scope="package")
def t5_server(tmp_path_factory):
    """An encoder-decoder model in a folder as caikit saves it, with gRPC and a short context."""
    folder = tmp_path_factory.mktemp("models") / CAIKIT_NAME
    folder.mkdir()
    (folder / "config.yml").write_text(CONFIG_YML)
    checkpoint = open_checkpoint(T5)
    checkpoint.fetch_weights()
    (folder / "artifacts").symlink_to(checkpoint.folder)
    with start_server(folder, *FLAGS) as running:
        yield running
        assert "Traceback" not in running.log(), running.log()


@pytest.fixture(scope="package")
def short_server():
    """A decoder-only model, with gRPC and a short context."""
    with start_server(MODEL, *FLAGS) as running:
        yield running
        assert "Traceback" not in running.log(), running.log()


@pytest.fixture(params=["grpc", "http"])
def t5(request, t5_server):
    return Caller(t5_server, request.param)


@pytest.fixture(params=["grpc", "http"])
def decoder(request, short_server):
    return Caller(short_server, request.param)
