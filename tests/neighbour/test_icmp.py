"""ICMP errors narrow a path at once, and reach whoever sent the datagram."""

import asyncio
import errno
import itertools
from socket import AF_INET

import pytest

import tiled.aio
from tests.neighbour.network import FAR, behind_a_narrow_hop, drain, expect
from tests.routing.traffic import reach_fast_path
from tests.support.daemon import PORT, running
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.traffic import LOOPBACK
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", params=PROVIDERS)
def shared(request):
    with rig_for(request.param, tiles=2) as rig, behind_a_narrow_hop(rig) as far:
        for name in "ipv4/icmp_ratelimit", "ipv6/icmp/ratelimit":
            rig.peer.sysctl(f"net/{name}", 0)
        with running(rig, metrics=True) as daemon:
            for family in HOST:
                with daemon.attach() as channel, rig.peer.socket(family) as client:
                    if rig.path == "fast":
                        reach_fast_path(daemon, client, (HOST[family], PORT), channel)
            yield rig, far, daemon


@pytest.mark.parametrize("family", FAR)
def test_a_narrow_hop_costs_one_datagram_as_it_does_a_socket(shared, family):
    rig, far, daemon = shared
    with far.socket(family) as server, daemon.attach() as channel:
        server.bind(("", 7000))
        wait_until(lambda: channel.sendto(b"", (FAR[family], 7000)) or drain(server, 0.1))
        before = daemon.settled_books()
        channel.sendto(bytes(1400), (FAR[family], 7000))
        wait_until(lambda: channel.send_drops == {"path_mtu": 1})
        channel.send_batch([bytes(1400)] * 100, (FAR[family], 7000))
        server.settimeout(20)
        lengths = (len(server.recv(2000)) for _ in itertools.count())
        assert list(itertools.islice(filter(None, lengths), 100)) == [1400] * 100
        channel.sendto(bytes(1200), (FAR[family], 7000))
        assert len(server.recv(2000)) == 1200 and channel.send_drops == {"path_mtu": 1}
    sent = daemon.settled_books().tx_packets - before.tx_packets
    assert sent == ({"fast": 2, "kernel": 100} if rig.path == "fast" else {"kernel": 102})


@pytest.mark.parametrize("family", PEER)
def test_a_refused_port_is_charged_to_its_sender_alone_whichever_tile_hears(shared, family):
    rig, _, daemon = shared
    with daemon.attach() as unlucky, daemon.attach() as other, rig.peer.socket(family) as server:
        server.bind(("", 7000))
        for port in range(7001, 7021):
            unlucky.sendto(b"refused", (PEER[family], port))
            other.sendto(b"taken", (PEER[family], 7000))
            assert server.recv(100) == b"taken"
        wait_until(lambda: unlucky.send_drops == {"port_unreachable": 20})
        assert other.send_drops == {}
    assert 'tiled_icmp_errors_total{interface="' in daemon.scrape()[1]
    assert not daemon.settled_books().tx_dropped


def test_asyncio_hears_of_a_refused_port_and_of_a_host_that_is_found_missing_late(shared):
    rig, _, daemon = shared

    async def main():
        errors = asyncio.Queue()
        protocol = type("P", (asyncio.DatagramProtocol,), {"error_received": errors.put_nowait})
        transport, _ = await tiled.aio.create_datagram_endpoint(protocol, daemon.attach())
        transport.sendto(b"refused", (PEER[AF_INET], 7001))
        assert isinstance(await errors.get(), ConnectionRefusedError)
        transport.sendto(b"to nobody", ("192.0.2.77", 7001))
        assert (await errors.get()).errno == errno.EHOSTUNREACH
        transport.close()

    rig.host.sysctl(f"net/ipv4/neigh/{rig.interface}/retrans_time_ms", 300)
    asyncio.run(asyncio.wait_for(main(), 20))


def test_a_storm_of_errors_loses_nothing_else_in_either_direction(host):
    with running(host) as daemon, daemon.attach() as channel, host.socket() as server:
        server.bind((LOOPBACK, 7000))
        addresses = [(LOOPBACK, 7000 + number % 4) for number in range(4000)]
        channel.send_batch([b"%d" % number for number in range(4000)], addresses)
        for _ in range(1000):
            server.sendto(*server.recvfrom(100))
        assert len(expect(channel, 1000)) == 1000
        wait_until(lambda: sum(channel.send_drops.values()) >= 3000)
        channel.sendto(b"fence", (LOOPBACK, 7000))
        assert server.recv(100) == b"fence"
        assert channel.send_drops == {"port_unreachable": 3000}
