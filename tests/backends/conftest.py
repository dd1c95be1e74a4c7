import pytest


@pytest.fixture(autouse=True)
def _keep_torch_threads():
    """The backend sets them for the whole process."""
    import torch  # not at the top, since the quick tests load this file too

    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
