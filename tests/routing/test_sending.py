"""A real daemon sends as the kernel would: on xdp, and on mlx5 with the virtual NIC."""

import json
import os
import socket
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from scapy.layers.inet import GRE, IP, UDP
from scapy.layers.l2 import Ether

from tests.routing.traffic import (
    FAR,
    ask,
    change_ways_under_traffic,
    exchange_fast,
    family_of,
    frame_with,
    mac_of,
    reach_fast_path,
    tapped,
)
from tests.support.daemon import PORT, running
from tests.support.needs import size
from tests.support.providers import FAST, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until
from tiled.jit.layout import offset_of
from tiled.routing.layout import Header


@pytest.fixture(scope="module", params=[*FAST, "mlx5-older"])
def shared(request):
    """Starting is what takes time, so tests that leave no trace share a daemon."""
    with rig_for(request.param) as rig, running(rig, metrics=True) as daemon:
        yield rig, daemon


@pytest.fixture
def channel(shared):
    with shared[1].attach() as attached:
        yield attached


@pytest.mark.parametrize("family", PEER)
def test_the_first_datagrams_to_an_unknown_neighbour_all_arrive(shared, channel, family):
    rig, daemon = shared
    rig.host.ip(f"neigh flush dev {rig.interface}")
    assert ask(daemon, PEER[family])["reason"] == "no_neighbour"
    payloads, before = [b"%d" % number for number in range(100)], daemon.books()
    with rig.peer.socket(family) as server:
        server.bind(("", 7000))
        channel.send_batch(payloads, (PEER[family], 7000))
        assert sorted(server.recv(100) for _ in payloads) == sorted(payloads)
    assert (daemon.settled_books().kernel_path_reasons - before.kernel_path_reasons)["no_neighbour"]
    assert ask(daemon, PEER[family])["path"] == "fast"


@pytest.mark.parametrize(
    ("address", "device"), [("192.0.2.9/24", None), ("2001:db8::9/64", None), ("10.9.9.9/32", "lo")]
)
def test_a_reply_leaves_from_the_address_that_the_request_came_to(shared, channel, address, device):
    rig, daemon = shared
    second, family = address.partition("/")[0], family_of(address)
    rig.host.ip(f"address add {address} dev {device or rig.interface}")
    rig.peer.ip(f"route replace {second} dev {rig.wire}")
    with rig.peer.socket(family) as client:
        for local in (second, HOST[family]):
            exchange_fast(daemon, client, (local, PORT), channel, count=3)
    rig.host.ip(f"address del {address} dev {device or rig.interface}")


def test_a_link_local_peer_is_answered_on_the_fast_path(shared, channel):
    rig, daemon = shared
    own = ask(daemon, f"fe80::2%{rig.interface}")["source"]
    with rig.peer.socket(socket.AF_INET6) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, rig.wire.encode())
        exchange_fast(daemon, client, (own, PORT), channel, count=3)


def test_no_route_is_a_counted_drop_that_the_sender_sees(shared, channel):
    rig, daemon = shared
    rig.host.ip("route add blackhole 203.0.113.1", "route add prohibit 203.0.113.2")
    destinations = ["203.0.113.1", "203.0.113.2", "203.0.113.3", "2001:db8:f::1"]
    reasons = [ask(daemon, destination)["reason"] for destination in destinations]
    assert reasons == ["blackhole", "prohibit", "no_route", "no_route"]
    before = daemon.settled_books()
    for destination in destinations:
        channel.sendto(b"lost", (destination, PORT))
    channel.flush(20)
    assert channel.send_drops["no_route"] == 4
    assert daemon.settled_books().tx_dropped - before.tx_dropped == {"no_route": 4}


def test_above_the_routes_mtu_the_kernel_fragments(shared, channel):
    rig, daemon = shared
    peer = PEER[socket.AF_INET]
    rig.host.ip(f"route add {peer} dev {rig.interface} mtu 1000")
    with rig.peer.socket() as client:
        reach_fast_path(daemon, client, (HOST[socket.AF_INET], PORT), channel)
        wait_until(lambda: ask(daemon, peer)["mtu"] == 1000)
        before = daemon.settled_books()
        for length in (972, 973):
            channel.sendto(bytes(length), (peer, client.getsockname()[1]))
            assert len(client.recv(2000)) == length
    after = daemon.settled_books()
    assert after.tx_packets - before.tx_packets == {"fast": 1, "kernel": 1}
    assert after.kernel_path_reasons - before.kernel_path_reasons == {"above_mtu": 1}
    rig.host.ip(f"route del {peer}")


@contextmanager
def half_written(daemon):
    """The mirror looks as it does when its thread has lost its core in the middle of a change."""
    files = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
    tables = next(each for each in files if "tiled-routes" in os.path.realpath(each))
    generation = np.memmap(tables, np.int64, "r+", offset_of(Header, "generation"), 1)
    generation += 1
    try:
        yield
    finally:
        generation += 1


def test_a_flow_keeps_its_path_and_so_its_order_while_the_mirror_is_written(shared, channel):
    """As it is twice a minute on a quiet network, when a neighbour goes stale and is confirmed."""
    rig, daemon = shared
    with rig.peer.socket() as client:
        reach_fast_path(daemon, client, (HOST[socket.AF_INET], PORT), channel)

        def is_fast():
            before = daemon.books()  # an audit would make the tile forget its flows
            channel.sendto(b"next", (PEER[socket.AF_INET], client.getsockname()[1]))
            assert client.recv(10) == b"next"
            return "fast" in wait_until(lambda: daemon.books().tx_packets - before.tx_packets)

        def stays_fast():
            """A tile's answer may reach its second's end just then."""
            daemon.settled_books()
            wait_until(is_fast)
            with half_written(daemon):
                return is_fast()

        wait_until(stays_fast, timeout=10)


def test_what_an_ipsec_policy_selects_never_leaves_in_clear(shared, channel):
    rig, daemon = shared
    peer, own = PEER[socket.AF_INET], HOST[socket.AF_INET]
    with rig.peer.socket() as client, tapped(rig.peer, rig.wire) as wire:
        reach_fast_path(daemon, client, (own, PORT), channel)
        rig.host.ip(
            f"xfrm policy add src {own} dst {peer} proto udp dport 7001 dir out tmpl proto esp"
        )
        assert ask(daemon, peer)["reason"] == "ipsec"
        channel.sendto(b"word: secret", (peer, 7001))
        channel.sendto(b"word: public", (peer, 7002))
        assert b"public" in frame_with(wire, b"word: ")
    rig.host.ip("xfrm policy flush")


@pytest.mark.parametrize(
    ("to", "ttl", "expected"),
    [("192.0.2.2", None, 64), ("192.0.2.2", 7, 7), ("2001:db8::2", 7, 7), ("239.9.9.9", None, 1)],
)
def test_ttl_and_dscp_are_the_channels_on_both_paths(shared, to, ttl, expected):
    rig, daemon = shared
    rig.host.ip(f"neigh flush dev {rig.interface}")
    marked = daemon.bind(ttl=ttl, dscp=46, interface=rig.interface)
    with marked, tapped(rig.peer, rig.wire) as wire:

        def marks_hold_on_the_fast_path():
            before = daemon.books().tx_packets["fast"]
            marked.sendto(b"marked", (to, 7000))
            ip = Ether(frame_with(wire, b"marked")).payload
            assert ((ip.ttl, ip.tos) if IP in ip else (ip.hlim, ip.tc)) == (expected, 46 << 2)
            return daemon.settled_books().tx_packets["fast"] > before

        wait_until(marks_hold_on_the_fast_path)


def test_gre_from_no_configured_tunnel_is_never_delivered(shared, channel):
    rig, _ = shared
    ends = {"src": PEER[socket.AF_INET], "dst": HOST[socket.AF_INET]}
    ethernet = Ether(src=mac_of(rig.peer, rig.wire), dst=mac_of(rig.host, rig.interface))
    inner = IP(**ends) / UDP(sport=1, dport=PORT)
    with tapped(rig.peer, rig.wire) as wire:
        for gre in (GRE(), GRE(key_present=1, key=5)):
            wire.send(bytes(ethernet / IP(**ends) / gre / inner / b"smuggled"))
        wire.send(bytes(ethernet / inner / b"plain"))
    assert channel.recvfrom(timeout=20)[0] == b"plain"
    assert not channel.recv_batch(timeout=0.2)


def test_no_datagram_leaves_by_a_way_that_was_never_right(shared, channel):
    rig, daemon = shared
    before = daemon.books()
    changes = change_ways_under_traffic(rig, daemon, channel, size(20_000, 100_000))
    assert changes.strays() == []
    assert len(changes.frames) == changes.sent
    assert (daemon.settled_books().tx_packets - before.tx_packets)["fast"]
    rig.host.ip("route del default")


def test_tiled_route_and_the_metrics_tell_the_way(shared):
    rig, daemon = shared
    rig.host.ip(
        f"neigh replace 192.0.2.10 lladdr 02:00:00:00:00:10 dev {rig.interface}",
        f"route add {FAR} via 192.0.2.10 mtu 1400",
        "link add side up type veth",
        "link set veth0 up",
        "address add 10.8.0.1/24 dev side",
        "neigh add 10.8.0.2 lladdr 02:00:00:00:00:08 dev side",
    )
    wait_until(lambda: ask(daemon, "10.8.0.2")["reason"] == "other_interface")
    assert json.loads(daemon.command("route", FAR, "--source", "10.8.0.1", "--json").stdout) == {
        "path": "fast",
        "interface": rig.interface,
        "gateway": "192.0.2.10",
        "source": "10.8.0.1",
        "mac": "02:00:00:00:00:10",
        "mtu": 1400,
        "reason": None,
    }
    assert daemon.command("route", "203.0.113.9").stdout.split() == [
        "path",
        "drop",
        "reason",
        "no_route",
    ]
    refused = daemon.command("route", "example.org", check=False)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "not an IP address" in refused.stderr

    routes = rig.host.run("ip", "-4", "route", "show", "table", "all").stdout.count("\n")
    metrics = daemon.scrape()[1]
    assert f'"ipv4_routes"}} {routes}.0' in metrics
    assert 'tiled_route_rebuilds_total{cause="start"} 2.0' in metrics
    rig.host.ip(f"route del {FAR}", "link del side")


def test_datagrams_flow_by_the_kernel_while_the_mirror_rebuilds(shared, channel):
    rig, daemon = shared
    routes = [f"10.{number >> 8}.{number & 255}.0/24" for number in range(10_000)]
    rig.host.ip(*(f"route add {route} dev {rig.interface} table 7" for route in routes))
    before = daemon.settled_books().kernel_path_reasons["mirror_behind"]

    def some_met_a_rebuild():
        rig.host.ip("address add 10.255.0.1/32 dev lo", "address del 10.255.0.1/32 dev lo")
        for number in range(20):
            channel.sendto(b"%d" % number, (PEER[socket.AF_INET], 7000))
            assert server.recv(100) == b"%d" % number
        return daemon.books().kernel_path_reasons["mirror_behind"] > before

    with rig.peer.socket() as server:
        server.bind(("", 7000))
        wait_until(some_met_a_rebuild)
    rig.host.ip("route flush table 7")
