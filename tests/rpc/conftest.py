import pytest

import tiled
from tests.rpc.places import address_of, daemon, far, near

__all__ = ["daemon", "far", "near"]


@pytest.fixture
def runs():
    """The requests that the echo handler was given."""
    return []


@pytest.fixture
def server(far, runs):
    """Type 1 echoes."""
    with tiled.rpc.Server(far) as made:
        made.handler(1)(lambda request: runs.append(request) or request)
        yield made.start()


@pytest.fixture
def client(near, far, server):
    with tiled.rpc.Client(near, address_of(far)) as made:
        yield made
