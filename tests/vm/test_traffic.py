"""The kernel's GRE, VLAN and bond devices exchange traffic with a consumer, on the fast path."""

import itertools
import socket

import pytest
from scapy.layers.inet import GRE, IP, UDP
from scapy.layers.l2 import Ether

from tests.routing.mirrored import show
from tests.routing.traffic import (
    ask,
    echo_once,
    exchange_fast,
    family_of,
    frame_with,
    mac_of,
    tapped,
)
from tests.support.daemon import PORT, running
from tests.support.netns import Namespace
from tests.support.providers import FAST, rig_for
from tests.support.rig import Rig
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.vm, pytest.mark.timeout(600)]
PATIENCE = 90  # seconds, on an emulated CPU
OWN, REMOTE = "192.0.2.1", "192.0.2.2"


@pytest.fixture(scope="module", params=FAST)
def shared(request):
    with rig_for(request.param, wait="sleep") as rig:
        # Else veth hands the tag over beside the frame, where XDP cannot see it.
        rig.peer.run("ethtool", "-K", rig.wire, "txvlan", "off")
        with running(rig) as daemon:
            yield rig, daemon


@pytest.fixture
def channel(shared):
    with shared[1].attach() as attached:
        yield attached


def join(rig, name, number, on_host, on_peer):
    """Add a device to both hosts, with 10.NUMBER.0.x and fd00:NUMBER::x. Return the host's."""
    for end, (host, kind) in enumerate(((rig.host, on_host), (rig.peer, on_peer)), 1):
        host.ip(
            f"link add {name} up {kind}",
            f"address add 10.{number}.0.{end}/24 dev {name}",
            f"address add fd00:{number}::{end}/64 dev {name} nodad",
        )
    return f"10.{number}.0.1", f"fd00:{number}::1"


def add_tunnel(rig, name, number, options="", ends=(OWN, REMOTE)):
    kinds = (f"type gre local {a} remote {b} {options}" for a, b in (ends, ends[::-1]))
    return join(rig, name, number, *kinds)


def add_vlan(rig, number):
    kinds = (f"link {under} type vlan id {number}" for under in (rig.interface, rig.wire))
    return join(rig, f"v{number}", number, *kinds)


def exchange(rig, daemon, channel, addresses):
    for address in addresses:
        with rig.peer.socket(family_of(address)) as client:
            exchange_fast(daemon, client, (address, PORT), channel, count=20, timeout=PATIENCE)


def tunnelled(daemon):
    return [
        sum(tile["tunnelled"][way] for tile in daemon.status()["tiles"]) for way in ("rx", "tx")
    ]


@pytest.mark.parametrize("options", ["", "key 77 ttl 9"])
def test_a_gre_peer_comes_and_goes(shared, channel, options):
    rig, daemon = shared
    rules, before = daemon.status()["interfaces"][0]["rules"], tunnelled(daemon)
    addresses = add_tunnel(rig, "t1", 1, options)
    exchange(rig, daemon, channel, addresses)
    assert all(now >= then + 40 for now, then in zip(tunnelled(daemon), before, strict=True))
    assert ask(daemon, "10.1.0.2")["mtu"] == (1472 if options else 1476)

    with tapped(rig.peer, rig.wire) as wire:
        channel.sendto(b"wrapped", ("10.1.0.2", 7000))
        outer = Ether(frame_with(wire, b"wrapped"))[IP]
    assert (outer.src, outer.dst, outer.ttl) == (OWN, REMOTE, 9 if options else 64)
    assert outer[GRE].key == (77 if options else None)

    for host in (rig.host, rig.peer):
        host.ip("link del t1")
    wait_until(lambda: daemon.status()["interfaces"][0]["rules"] == rules, PATIENCE)
    assert ask(daemon, "10.1.0.2")["path"] == "drop"


def test_ecn_passes_through_a_tunnel_as_it_does_for_a_socket(shared, channel):
    rig, daemon = shared
    address = add_tunnel(rig, "t9", 9)[0]
    exchange(rig, daemon, channel, [address])
    ethernet = Ether(src=mac_of(rig.peer, rig.wire), dst=mac_of(rig.host, rig.interface))
    with rig.host.socket() as plain, tapped(rig.peer, rig.wire) as wire:
        plain.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
        plain.bind(("", 7000))
        for outer, inner, port in itertools.product(range(4), range(4), (PORT, 7000)):
            headers = (
                IP(src=REMOTE, dst=OWN, tos=outer)
                / GRE()
                / IP(src="10.9.0.2", dst=address, tos=inner)
            )
            wire.send(bytes(ethernet / headers / UDP(sport=1, dport=port) / b"marked"))
        ours = [channel.recv_batch(1, PATIENCE).tos[0] for _ in range(15)]  # one pair is dropped
        assert ours == [plain.recvmsg(10, 64)[1][0][2][0] for _ in range(15)]
        for tos in range(4):
            plain.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos)
            channel.sendto(b"ours", ("10.9.0.2", 7000), tos=tos)
            frames = [frame_with(wire, b"ours")]
            plain.sendto(b"kernel's", ("10.9.0.2", 7000))
            frames.append(frame_with(wire, b"kernel's"))
            outers = [Ether(frame)[IP] for frame in frames]
            assert len({(each.tos, int(each.flags), each[GRE][IP].tos) for each in outers}) == 1
    for host in (rig.host, rig.peer):
        host.ip("link del t9")


def test_malformed_and_foreign_gre_is_never_delivered(shared, channel):
    rig, daemon = shared
    address = add_tunnel(rig, "t2", 2, "key 5")[0]
    exchange(rig, daemon, channel, [address])
    ethernet = Ether(src=mac_of(rig.peer, rig.wire), dst=mac_of(rig.host, rig.interface))

    def frame(payload=b"bad", source=REMOTE, inner=(), udp=(), **gre):
        outer = IP(src=source, dst=OWN) / GRE(**{"key_present": 1, "key": 5, **gre})
        datagram = IP(**{"src": "10.2.0.2", "dst": address, **dict(inner)})
        return bytes(ethernet / outer / datagram / UDP(sport=1, dport=PORT, **dict(udp)) / payload)

    bad = [
        *(frame(source="192.0.2.3"), frame(key=6), frame(key_present=0), frame(version=1)),
        *(frame(routing_present=1), frame(proto=0x86DD), frame(bytes(100))[:-20]),
        *(frame(inner={"len": 900}), frame(inner={"chksum": 1}), frame(udp={"len": 900})),
        *(frame(udp={"chksum": 1}), frame(inner={"dst": "127.0.0.1"})),
    ]
    with tapped(rig.peer, rig.wire) as wire:
        for each in (*bad, frame(b"good")):
            wire.send(each)
    assert channel.recvfrom(timeout=PATIENCE)[0] == b"good"
    assert not channel.recv_batch(timeout=1.0)


def test_a_nested_tunnel_goes_by_the_kernel(shared, channel):
    rig, daemon = shared
    add_tunnel(rig, "t3", 3, "key 3")
    address = add_tunnel(rig, "t4", 4, "key 4", ends=("10.3.0.1", "10.3.0.2"))[0]
    assert ask(daemon, "10.4.0.2")["reason"] == "nested_tunnel"
    with rig.peer.socket() as client:
        assert echo_once(client, (address, PORT), channel, timeout=PATIENCE) == address
    assert daemon.settled_books().kernel_path_reasons["nested_tunnel"]


def test_a_vlan_peer_and_a_tunnel_over_it(shared, channel):
    rig, daemon = shared
    exchange(rig, daemon, channel, add_vlan(rig, 7))
    exchange(rig, daemon, channel, add_tunnel(rig, "t8", 8, ends=("10.7.0.1", "10.7.0.2"))[:1])


def test_a_channel_on_a_vlan_hears_only_that_vlan(shared):
    rig, daemon = shared
    add_vlan(rig, 9)
    ask(daemon, "10.9.0.2")
    with daemon.bind(9001, interface="v9", groups=["239.1.1.1"]) as channel:
        before = daemon.settled_books()
        for device in (rig.wire, "v9"):
            with rig.peer.socket() as sender:
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
                sender.sendto(device.encode(), ("239.1.1.1", 9001))
        assert channel.recvfrom(timeout=PATIENCE)[0] == b"v9"
        assert not channel.recv_batch(timeout=1.0)
        assert daemon.settled_books().rx_packets - before.rx_packets == {"fast": 1}


def test_a_new_member_hears_the_very_next_datagram_that_a_tile_sends(shared):
    """Older kernels do not announce that a group was joined."""
    rig, daemon = shared
    with daemon.bind(interface=rig.interface) as sender:
        for group in ("239.2.0.1", "239.2.0.2", "239.2.0.3"):
            with daemon.bind(9002, groups=[group]) as member:
                sender.sendto(b"at once", (group, 9002))
                assert member.recvfrom(timeout=PATIENCE)[0] == b"at once"


@pytest.mark.parametrize("kind", ["bond mode active-backup", "bond mode balance-xor", "macvlan"])
def test_a_group_on_an_upper_device_is_fast_until_another_listens(kind):
    with Namespace() as host, Namespace() as peer:
        for name in ("m0", "m1"):
            host.ip(f"link add {name} type veth peer name {name} netns {peer.path}")
        for each in (host, peer):
            if kind == "macvlan":
                each.ip("link set m0 up", "link add top link m0 type macvlan")
            else:
                each.ip(f"link add top type {kind}", *(f"link set m{n} master top" for n in (0, 1)))
        rig = Rig(host, peer, "top", "top", {"provider": "xdp", "wait": "sleep"}).bring_up()
        peer.run("ethtool", "-K", "m0", "tx", "off")  # unfinished checksums go to the kernel
        with running(rig, groups=["239.1.1.1"]) as daemon, daemon.attach() as channel:
            with peer.socket() as sender:
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"top")
                sender.sendto(b"x", ("239.1.1.1", PORT))
            assert channel.recv(timeout=PATIENCE) == b"x"
            assert daemon.settled_books().rx_packets == {"fast": 1}
            host.ip("maddress add 01:00:5e:01:01:01 dev top")
            wait_until(lambda: "listens to its MAC address" in daemon.log, PATIENCE)


@pytest.mark.parametrize("mode", ["active-backup", "802.3ad lacp_rate fast"])
def test_a_bond_fails_over_and_back_on_xdp(mode):
    with Namespace() as host, Namespace() as peer:
        for name in ("m0", "m1"):
            host.ip(f"link add {name} type veth peer name {name} netns {peer.path}")
        for each in (host, peer):
            each.ip(
                f"link add bond0 type bond miimon 50 mode {mode}",
                *(f"link set {name} master bond0" for name in ("m0", "m1")),
            )
        rig = Rig(host, peer, "bond0", "bond0", {"provider": "xdp", "wait": "sleep"}).bring_up()

        def frames_on(member):
            return show(peer, "-s", "link", "show", member)[0]["stats64"]["rx"]["packets"]

        with running(rig) as daemon, daemon.attach() as channel:
            worker = daemon.worker_pid()
            exchange(rig, daemon, channel, [OWN])
            for failed, other in (("m0", "m1"), ("m1", "m0")):
                peer.ip(f"link set {other} up", f"link set {failed} down")
                before = frames_on(other)
                exchange(rig, daemon, channel, [OWN, "2001:db8::1"])
                assert frames_on(other) >= before + 40
            assert daemon.worker_pid() == worker


def test_a_bond_over_one_rdma_device_on_the_virtual_nic():
    with rig_for("mlx5", wait="sleep") as rig:
        rig.host.ip(
            "link add bond0 type bond mode active-backup miimon 50",
            f"link set {rig.interface} down",
            f"address flush {rig.interface}",
            f"link set {rig.interface} master bond0",
            "link set bond0 up",
            f"address add {OWN}/24 dev bond0",
        )
        rig.interface = "bond0"
        with running(rig) as daemon, daemon.attach() as channel:
            exchange(rig, daemon, channel, [OWN])
