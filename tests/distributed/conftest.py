import pytest

from tests.distributed.world import World, slow


def _world(size, factory):
    world = World(size, factory.mktemp("world"))
    yield world
    world.close()


@pytest.fixture(scope="package")
def two(tmp_path_factory):
    yield from _world(2, tmp_path_factory)


@pytest.fixture(scope="package")
def three(tmp_path_factory):
    yield from _world(3, tmp_path_factory)


@pytest.fixture(params=[slow("two"), "three"])
def world(request):
    return request.getfixturevalue(request.param)
