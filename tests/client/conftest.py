import socket

import pytest

from tests.client.talk import Talk
from tests.support.daemon import running
from tests.support.netns import Namespace


@pytest.fixture(scope="package")
def shared():
    """One daemon on kernel sockets, for the tests that do it no harm."""
    with Namespace() as host, running(host, ports=[9000, 9001], depth=2048) as daemon:
        yield daemon


@pytest.fixture
def channel(shared):
    with shared.attach() as attached:
        yield attached


@pytest.fixture
def talk(shared):
    with Talk(shared) as made:
        yield made


@pytest.fixture
def talk6(shared):
    with Talk(shared, socket.AF_INET6) as made:
        yield made
