"""Odd frames are treated as the kernel treats them, and what we send is sound to others."""

import random
import socket
import struct
import subprocess
from socket import AF_INET, AF_INET6

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether
from scapy.packet import Raw
from scapy.utils import checksum, wrpcap

from tests.daemon.test_echo import LARGEST, exchange, payloads, warm_up
from tests.support.daemon import PORT, running
from tests.support.needs import need_tool, size
from tests.support.programs import echoing
from tests.support.providers import rig_for
from tests.support.rig import HOST, PEER

KERNELS_PORT = PORT + 1
ETH_P_ALL = 3
CARDS = ("xdp", "mlx5", "mlx5-older", "mlx5-bare")


def ipv4_options(rng):
    pieces = [
        b"\x01",
        b"\x00",
        bytes([7, 7, rng.choice([3, 4, 5, 8]), 0, 0, 0, 0]),  # record route
        bytes([68, 8, rng.choice([4, 5, 6, 9]), rng.choice([0, 1, 3, 0xF0]), 0, 0, 0, 0]),
        bytes([148, rng.choice([2, 4]), 0, 0]),  # router alert
        bytes([131, 7, 8, 192, 0, 2, 2]),  # a source route
        bytes([158, rng.choice([0, 1, 2, 4, 60]), 1, 1]),  # unknown
    ]
    options = b"".join(rng.choices(pieces, k=rng.randint(1, 3)))
    return options + bytes(-len(options) % 4)


def ipv6_extensions(rng):
    """The first header's kind, and all their bytes."""
    bodies = [b"\1\4" + bytes(4), b"\1\4\0\0\0\1", b"\x1e\4abcd", b"\x5e\4abcd", b"\1\7" + bytes(4)]
    kind, packed = 17, b""
    for _ in range(rng.randint(1, 2)):
        before = rng.choice([0, 60, 60, 43])
        body = bytes([253, rng.randint(0, 1)]) + bytes(4) if before == 43 else rng.choice(bodies)
        kind, packed = before, bytes([kind, 0]) + body + packed
    return kind, packed


def odd_frame(seed, macs, port):
    """One seed gives the same frame for every port. Its payload starts with the seed."""
    rng = random.Random(seed)

    def sometimes(usual, *odd):
        return rng.choice(odd) if rng.random() < 0.12 else usual

    payload = struct.pack(">I", seed) + rng.randbytes(rng.choice([4, 9, 30, 200, 1000]))
    udp = UDP(sport=4000, dport=port, chksum=sometimes(None, 0, 0x1234))
    udp.len = sometimes(None, 0, 7, 12, len(payload) + 9, 0xFFFF)
    if udp.len == 12:  # a shorter datagram, with a right checksum, and more bytes behind it
        udp, payload = udp / Raw(payload[:4]), payload[4:]
    else:
        udp, payload = udp / Raw(payload), b""
    if rng.random() < 0.6:
        source = sometimes(
            PEER[AF_INET], "224.0.0.9", "127.0.0.1", "0.0.0.0", HOST[AF_INET], "240.0.0.1"
        )
        ip = IP(
            src=source,
            dst=HOST[AF_INET],
            proto=17,
            version=sometimes(4, 5),
            chksum=sometimes(None, 1),
        )
        segment = bytes(ip / udp)[20:] + payload
        options = ipv4_options(rng) if rng.random() < 0.3 else b""
        ip.ihl = sometimes(5 + len(options) // 4, 4)
        ip.len = sometimes(20 + len(options) + len(segment), 19, 27, 30, 2000)
        packet = bytearray(bytes(ip) + options + segment)
        if ip.chksum is None:
            packet[10:12] = bytes(2)
            packet[10:12] = checksum(bytes(packet[: 20 + len(options)])).to_bytes(2)
        frame = bytes(Ether(**macs, type=0x0800)) + packet
    else:
        ip = IPv6(
            src=sometimes(PEER[AF_INET6], "ff02::1", "::1"),
            dst=HOST[AF_INET6],
            version=sometimes(6, 4),
        )
        segment = bytes(ip / udp)[40:] + payload
        ip.nh, extensions = ipv6_extensions(rng) if rng.random() < 0.3 else (17, b"")
        ip.plen = sometimes(len(extensions) + len(segment), 7, 10, 2000)
        frame = bytes(Ether(**macs, type=0x86DD) / ip) + extensions + segment
    return sometimes(frame, frame[:-1], frame[:40], frame + bytes(18), frame + b"\xff" * 3)


def is_like_a_jumbogram(frame):
    """IPv6 with a UDP length of 0. Linux 6.1 takes the rest of the packet, and 7.3 refuses it."""
    return frame[12:14] == b"\x86\xdd" and struct.pack(">3H", 4000, PORT, 0) in frame


def until_marker(receive):
    found = set()
    while (payload := receive()) != b"end":
        found.add(payload)
    return found


@pytest.mark.parametrize("provider", CARDS)
def test_odd_frames_are_delivered_exactly_when_the_kernel_delivers_them(provider):
    with rig_for(provider) as rig, running(rig) as daemon, daemon.attach() as channel:
        wire = rig.peer.socket(socket.AF_PACKET, socket.SOCK_RAW)
        kernel = rig.host.socket(AF_INET6)
        with wire, kernel:
            wire.bind((rig.wire, 0))
            kernel.bind(("::", KERNELS_PORT))
            mac = rig.host.ip(f"link show {rig.interface}").split("link/ether ")[1].split()[0]
            macs = {"dst": mac, "src": "02:00:00:00:00:02"}
            rig.host.ip(f"route add default dev {rig.interface}")
            count, theirs, ours = size(1000, 10_000), set(), set()
            for start in range(0, count, 200):
                for port in PORT, KERNELS_PORT:
                    for seed in range(start, start + 200):
                        wire.send(odd_frame(seed, macs, port))
                    ip = IP(src=PEER[AF_INET], dst=HOST[AF_INET])
                    wire.send(bytes(Ether(**macs) / ip / UDP(dport=port) / b"end"))
                theirs |= until_marker(lambda: kernel.recv(2000))
                ours |= until_marker(lambda: channel.recvfrom(timeout=20)[0])
            while len(ours) < len(theirs) and (late := channel.recv_batch(timeout=2).payloads()):
                ours.update(late)  # by the kernel path
        books = daemon.settled_books()
    assert sorted(int.from_bytes(payload[:4]) for payload in ours - theirs) == []
    refused = sorted(int.from_bytes(payload[:4]) for payload in theirs - ours)
    assert [seed for seed in refused if not is_like_a_jumbogram(odd_frame(seed, macs, PORT))] == []
    assert count // 4 < len(ours) < 3 * count // 4
    assert {"malformed", "checksum", "bad_source"} <= books.rx_dropped.keys()


@pytest.mark.parametrize("provider", CARDS)
def test_tshark_finds_nothing_wrong_with_what_we_send(provider, tmp_path):
    tshark, count = need_tool("tshark"), 150
    with rig_for(provider) as rig, running(rig, ttl=9, dscp=46) as daemon, echoing(daemon):
        if provider == "xdp":  # or the veth would leave the sum to a card that never comes
            rig.host.run("ethtool", "-K", rig.interface, "tx", "off")
        frames = []
        for family in AF_INET, AF_INET6:
            with rig.peer.socket(family) as client:
                warm_up(rig, daemon, client, family)
                with rig.peer.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
                    wire.bind((rig.wire, ETH_P_ALL))
                    exchange(client, (HOST[family], PORT), payloads(count, LARGEST[family]), 16)
                    wanted = len(frames) + count
                    while len(frames) < wanted:
                        frame = Ether(wire.recv(2000))
                        frames += [frame] * (UDP in frame and frame[UDP].sport == PORT)
    wrpcap(str(tmp_path / "sent.pcap"), frames)
    checks = (
        "-o",
        "ip.check_checksum:TRUE",
        "-o",
        "udp.check_checksum:TRUE",
        "-d",
        f"udp.port=={PORT},data",
    )
    sound = (
        "udp.checksum.status == 1 && !(_ws.expert.severity >= warning) && frame.len >= 60 && "
        "((ip.checksum.status == 1 && ip.ttl == 9 && ip.dsfield.dscp == 46) || "
        "(ipv6.hlim == 9 && ipv6.tclass.dscp == 46))"
    )
    command = tshark, "-r", tmp_path / "sent.pcap", *checks, "-Y", sound
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert len(shown.splitlines()) == 2 * count


@pytest.mark.parametrize("provider", ["socket", "xdp", "mlx5"])
@pytest.mark.parametrize("family", [AF_INET, AF_INET6])
def test_consumers_see_a_frame_from_every_provider(provider, family):
    with rig_for(provider) as rig, running(rig) as daemon, daemon.attach() as channel:
        with rig.peer.socket(family) as client:
            client.sendto(b"hello", (HOST[family], PORT))
            frame = Ether(bytes(channel.recv_batch(timeout=10).frame(0)))
            ends = PEER[family], client.getsockname()[1], HOST[family], PORT
    ip, udp = frame.payload, frame[UDP]
    assert (ip.src, udp.sport, ip.dst, udp.dport) == ends
    assert (udp.len, bytes(udp.payload)) == (13, b"hello")
    assert family == AF_INET6 or checksum(bytes(ip)[:20]) == 0
