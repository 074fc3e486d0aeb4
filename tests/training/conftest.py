import pytest


@pytest.fixture(params=["auto", "tiled", pytest.param("loop", marks=pytest.mark.slow)])
def way(request):
    """The native executor, and the general path with and without vmap."""
    return request.param
