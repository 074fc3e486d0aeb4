import pytest


@pytest.fixture(params=["auto", "loop", "tiled"])
def way(request):
    """The native executor, and the general path without and with vmap."""
    return request.param
