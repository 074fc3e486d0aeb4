import pytest
import torch

from tests.helpers import WAYS, make_target


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=WAYS)
def way(request):
    """Each way in which the engine can run."""
    return request.param


@pytest.fixture
def target_of(way):
    return lambda *args, **kwargs: make_target(way, *args, **kwargs)
