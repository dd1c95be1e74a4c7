import shutil

import pytest

from truetoken import LoadError
from truetoken.cli.models import ModelsFlags, models
from truetoken.config import EngineConfig

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_model_with_a_damaged_file_would_not_run(model, tmp_path, file):
    path = shutil.copytree(model, tmp_path / "model") / file
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(LoadError, match=file):
        models(ModelsFlags(str(path.parent)), EngineConfig())
