import pytest
import torch


@pytest.fixture(autouse=True)
def _keep_torch_threads():
    """The backend sets them for the whole process."""
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
