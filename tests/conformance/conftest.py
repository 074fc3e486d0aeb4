import pytest
from torch.distributions import Distribution


@pytest.fixture(autouse=True)
def distributions_check_their_arguments(monkeypatch):
    """Any earlier `torch.compile` in this process has turned that off."""
    monkeypatch.setattr(Distribution, "_validate_args", True)
