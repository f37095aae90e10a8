"""Where the tests of calls and of segments run."""

import socket
from contextlib import contextmanager

import pytest

from tests.rpc.relay import relay
from tests.support.daemon import PORT, running
from tests.support.netns import Namespace
from tests.support.providers import rig_for
from tests.support.rig import HOST, PEER


def address_of(channel, host="127.0.0.1"):
    return host, channel.ports[0]


@pytest.fixture(scope="module")
def daemon():
    """One on a host with only loopback."""
    with Namespace() as host, running(host) as started:
        yield started


@pytest.fixture
def near(daemon):
    with daemon.bind(depth=4096) as channel:
        yield channel


@pytest.fixture
def far(daemon):
    with daemon.bind(depth=4096) as channel:
        yield channel


@contextmanager
def across_a_bad_network(provider, seed):
    """Two hosts with a daemon each. Yields the server's, the client's, and the address to call."""
    with (
        rig_for(provider) as rig,
        running(rig) as serving,
        running(rig.peer) as calling,
        relay(rig.peer, PEER[socket.AF_INET], (HOST[socket.AF_INET], PORT), seed=seed) as address,
    ):
        yield serving, calling, address
        books = serving.books()
        assert books.rx_packets[rig.path] > 0.9 * books.received
        assert books.tx_packets[rig.path] > 0.9 * books.sent
