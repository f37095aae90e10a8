"""IP fragments, beside what the kernel makes of the same frames."""

import random
import socket
import struct
from contextlib import suppress

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment
from scapy.layers.l2 import Ether

from tests.captures.files import by_tiled, udp_frame, write_frames
from tests.support.needs import size
from tests.support.rig import HOST, PEER, veth_rig


def pieces(payload, identity, cuts, sender=0):
    """With no checksums. Each cut is a start and an end."""
    frame = udp_frame(payload, sender=sender)
    udp = frame[34:]
    return [
        frame[:16]
        + struct.pack(
            ">3H", 20 + len(udp[start:end]), identity, (end < len(udp)) << 13 | start // 8
        )
        + frame[22:34]
        + udp[start:end]
        for start, end in cuts
    ]


def halves(number, identity, **keys):
    return pieces(number.to_bytes(8) * 2, identity, [(0, 16), (16, 24)], **keys)


def joined(path, frames):
    found = [row[3] for row in by_tiled(write_frames(path, enumerate(frames)))]
    assert all(data[:8] == data[8:] for data in found)
    return [int.from_bytes(data[:8]) for data in found]


@pytest.mark.parametrize(("lost", "ids"), [(0, 34), (1, 34), (1, 1)])
def test_an_id_that_comes_round_splices_nothing(tmp_path, lost, ids):
    frames = [half for n in range(200) for half in halves(n, n % ids)]
    del frames[10 + lost]
    assert joined(tmp_path / "f", frames) == [*range(5), *range(6, 200)]


def test_the_fragments_of_many_senders_may_be_interleaved(tmp_path):
    frames = [halves(n, 1, sender=1 + n)[half] for half in (1, 0) for n in range(1000)]
    assert joined(tmp_path / "f", frames) == [*range(1000)]


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
def test_lost_repeated_overlapping_and_distant_fragments_give_what_the_kernel_gives(
    family, tmp_path
):
    chance, ends = random.Random(1), {"src": PEER[family], "dst": HOST[family]}
    plain = IP(**ends) if family == socket.AF_INET else IPv6(**ends)
    timed = []
    for number in range(size(120, 1000)):
        udp = bytes(plain / UDP(sport=1, dport=9000) / chance.randbytes(56))[-64:]
        udp = udp[:-1] + bytes([udp[-1] ^ (chance.random() < 0.05)])  # its checksum is then wrong
        cuts = [cut for cut in [(0, 16), (16, 40), (40, 64)] if chance.random() > 0.05]
        cuts += chance.choice([[]] * 4 + [[(16, 40)], [(8, 24)], [(32, 48)]])
        for start, end in cuts:
            if family == socket.AF_INET:
                head = IP(**ends, id=number, proto=17, flags=int(end < 64), frag=start // 8)
            else:
                head = plain / IPv6ExtHdrFragment(nh=17, id=number, m=end < 64, offset=start // 8)
            when = number + chance.random() * chance.choice([1, 1, 1, 40])
            timed.append(
                (
                    when,
                    bytes(
                        Ether(dst="02:00:00:00:00:01", src="02:00:00:00:00:02")
                        / head
                        / udp[start:end]
                    ),
                )
            )
    frames = [frame for _, frame in sorted(timed)]
    with veth_rig("socket") as rig, rig.host.socket(family) as listener:
        rig.host.ip("link set eth0 address 02:00:00:00:00:01")
        listener.bind((HOST[family], 9000))
        listener.setblocking(False)
        theirs = []
        with rig.peer.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
            last = bytes(Ether(frames[0][:14]) / plain / UDP(sport=1, dport=9000) / b"last")
            for frame in *frames, last:
                wire.sendto(frame, (rig.wire, 0))
                with suppress(BlockingIOError):
                    theirs.append(listener.recv(99))
        listener.settimeout(10)
        while b"last" not in theirs:
            theirs.append(listener.recv(99))
    ours = [row[3] for row in by_tiled(write_frames(tmp_path / "f", enumerate([*frames, last])))]
    assert sorted(ours) == sorted(theirs) and 30 < len(ours) < size(110, 900)
