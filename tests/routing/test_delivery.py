"""Multicast, broadcast and local delivery through a real daemon, on every provider."""

import socket
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.routing.mirrored import show
from tests.routing.traffic import ask, family_of, frame_with, received, tapped
from tests.support.daemon import PORT, running
from tests.support.providers import VARIANTS, rig_for
from tests.support.rig import HOST
from tests.support.waiting import wait_until
from tiled.errors import ConfigError

GROUPS = ("239.1.1.1", "ff05::1:1")


@pytest.fixture(scope="module", params=VARIANTS)
def shared(request):
    with rig_for(request.param, tiles=2) as rig, running(rig) as daemon:
        rig.peer.ip(
            f"route add 224.0.0.0/4 dev {rig.wire}",
            f"address add 192.0.2.7/24 dev {rig.wire}",
            f"address add 2001:db8::7/64 dev {rig.wire} nodad",
        )
        yield rig, daemon


def send(host, payload, to, port, source=None, device=None):
    """From a port of its own each time, so that the card spreads them over the tiles."""
    with host.socket(family_of(to)) as sender:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        if device:
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
        if source:
            sender.bind((source, 0))
        sender.sendto(payload, (to, port))


def expect_only(channel, payloads):
    assert Counter(received(channel, len(payloads))) == Counter(payloads)
    assert not channel.recv_batch(timeout=0.2)


@pytest.mark.parametrize("to", [*GROUPS, "192.0.2.255", "255.255.255.255"])
def test_each_datagram_arrives_once_however_many_tiles_there_are(shared, to):
    rig, daemon = shared
    payloads = [b"%d" % number for number in range(40)]
    path = rig.path if to in GROUPS else "kernel"  # a container may want a broadcast too
    with daemon.bind(9001, groups=[to] if to in GROUPS else []) as channel:
        before = daemon.settled_books()
        for payload in payloads:
            send(rig.peer, payload, to, 9001, device=rig.wire)
        expect_only(channel, payloads)
        assert daemon.settled_books().rx_packets - before.rx_packets == {path: len(payloads)}


@pytest.mark.parametrize("group", GROUPS)
def test_a_switch_sees_the_join_and_the_host_leaves_again(shared, group):
    rig, daemon = shared
    with tapped(rig.peer, rig.wire) as wire, daemon.bind(9001, groups=[group]):
        report = frame_with(wire, socket.inet_pton(family_of(group), group))
        assert report[:6].hex() in ("01005e000016", "333300000016")  # IGMPv3, MLDv2
    wait_until(lambda: group not in str(show(rig.host, "maddress")))


@pytest.mark.parametrize(
    ("group", "source", "other"),
    [("232.1.1.1", "192.0.2.7", "192.0.2.2"), ("ff35::1", "2001:db8::7", "2001:db8::2")],
)
def test_a_source_specific_group_takes_only_its_source(shared, group, source, other):
    rig, daemon = shared
    with daemon.bind(9001, groups=[{"group": group, "source": source}]) as channel:
        before = daemon.settled_books()
        send(rig.peer, b"stranger", group, 9001, other)
        send(rig.peer, b"wanted", group, 9001, source)
        expect_only(channel, [b"wanted"])
        assert daemon.settled_books().rx_packets - before.rx_packets == {rig.path: 1}


def test_two_channels_share_a_port_with_many_groups_each(shared):
    rig, daemon = shared
    groups = [[f"239.2.{side}.{number}" for number in range(50)] for side in range(2)]
    with ExitStack() as stack:
        channels = [stack.enter_context(daemon.bind(9001, groups=each)) for each in groups]
        before = daemon.settled_books()
        for group in (*groups[0], *groups[1], "239.130.0.0", "192.0.2.1"):  # one shares a MAC
            send(rig.peer, group.encode(), group, 9001)
        for channel, wanted in zip(channels, groups, strict=True):
            expect_only(channel, [group.encode() for group in wanted])
        assert daemon.settled_books().rx_packets - before.rx_packets == {rig.path: 100}


@pytest.mark.parametrize("to", [*GROUPS, "192.0.2.255"])
def test_what_is_sent_reaches_the_wire_and_any_local_member_once(shared, to):
    rig, daemon = shared
    is_group = to in GROUPS

    def send_one(payload):
        ask(daemon, to)
        before = daemon.settled_books()
        sender.sendto(payload, (to, 9001))
        frame = frame_with(wire, payload)
        return frame[:6].hex(), daemon.settled_books().tx_packets - before.tx_packets

    mac = {GROUPS[0]: "01005e010101", GROUPS[1]: "333300010001"}.get(to, "ff" * 6)
    with daemon.bind(interface=rig.interface) as sender, tapped(rig.peer, rig.wire) as wire:
        with daemon.bind(9001, groups=[to] if is_group else []) as member:
            assert send_one(b"heard here") == (mac, {"kernel": 1})
            expect_only(member, [b"heard here"])
        if is_group:
            wait_until(lambda: send_one(b"only there") == (mac, {rig.path: 1}))


def test_a_group_that_is_not_multicast_is_a_config_error(shared):
    with pytest.raises(ConfigError, match="multicast"):
        shared[1].bind(9001, groups=["192.0.2.3"])


def test_one_group_on_two_interfaces_goes_to_two_channels():
    with rig_for("xdp") as rig:
        rig.host.ip(
            f"link add eth1 up type veth peer name wire1 netns {rig.peer.path}",
            "address add 10.1.0.1/24 dev eth1",
        )
        rig.peer.ip("link set wire1 up", "address add 10.1.0.2/24 dev wire1")
        wait_until(lambda: "fe80" in rig.peer.ip("address show dev wire1"))
        names = "eth0", "eth1"
        interfaces = [{"name": name, "provider": "xdp"} for name in names]
        channels = [{"name": n, "ports": [PORT], "interface": n, "groups": GROUPS} for n in names]
        with running(rig, channels, interfaces=interfaces) as daemon, ExitStack() as stack:
            attached = [stack.enter_context(daemon.attach(name)) for name in names]
            for wire in ("wire0", "wire1"):
                for group in GROUPS:
                    send(rig.peer, wire.encode(), group, PORT, device=wire)
            expect_only(attached[0], [b"wire0"] * 2)
            expect_only(attached[1], [b"wire1"] * 2)
            assert daemon.settled_books().rx_packets == {"fast": 4}


@pytest.mark.parametrize("own", HOST.values())
def test_local_datagrams_go_ring_to_ring_or_by_the_kernel_with_their_source(shared, own):
    rig, daemon = shared
    assert ask(daemon, own)["path"] == "local"
    with ExitStack() as stack:
        channel, other = (stack.enter_context(daemon.bind(port)) for port in (9003, 9001))
        plain = stack.enter_context(rig.host.socket(family_of(own)))
        plain.bind(("", 9002))
        before = daemon.settled_books()
        channel.sendto(b"to a channel", (own, 9001))
        channel.sendto(b"to a socket", (own, 9002))
        assert other.recvfrom(timeout=20) == (b"to a channel", (own, 9003))
        payload, sender = plain.recvfrom(100)
        assert (payload, sender[:2]) == (b"to a socket", (own, 9003))
    assert daemon.settled_books().tx_packets - before.tx_packets == {"local": 1, "kernel": 1}
