"""A virtual NIC, with raw access to the far end of its cable."""

import os
import socket
from contextlib import contextmanager

from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1Q, Ether

from tests.mlx5.remote import remote
from tests.support.rig import HOST, PEER
from tests.support.rig_mlx5 import mlx5_rig
from tests.support.waiting import wait_until
from tiled.providers.base import Rule
from tiled.providers.mlx5.probe import link_named
from tiled.providers.mlx5.selftest.frames import packed
from tiled.providers.mlx5.selftest.ours import open_ours

V4, V6 = socket.AF_INET, socket.AF_INET6
PORT = 9000
ETH_P_ALL, PACKET_IGNORE_OUTGOING, SOL_PACKET = 3, 23, 263
MARK = bytes.fromhex("02abcdef0001")  # the destination MAC of what tests send to the wire
PATIENCE = float(os.environ.get("TILED_TEST_PATIENCE", "20"))  # shorter where failure is expected


class Bench:
    def __init__(self, rig):
        self.rig, self.nic = rig, rig.nic
        with rig.host.entered():
            self.link = link_named(rig.interface)
        self.mac = self.link.mac.hex(":")
        self.cable = rig.peer.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
        self.cable.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
        self.cable.bind((rig.wire, ETH_P_ALL))
        self.cable.settimeout(PATIENCE)

    def rule(self, first=PORT, last=PORT, family=V4, **fields):
        fields = {"address": packed(HOST[family]), "mac": self.link.mac, **fields}
        return Rule(first_port=first, last_port=last, **fields)

    @contextmanager
    def ours(self, *rules, **options):
        """The provider, catching `PORT` unless other rules are given."""
        with remote(self.rig, open_ours, self.link, **options) as ours:
            ours.steer(rules or [self.rule()])
            yield ours

    def ether(self, vlan=None):
        head = Ether(dst=self.mac, src="02:00:00:00:00:02")
        return head if vlan is None else head / Dot1Q(vlan=vlan)

    def datagram(self, payload=bytes(32), port=PORT, family=V4, source_port=7):
        ip = (IP if family == V4 else IPv6)(src=PEER[family], dst=HOST[family])
        return bytes(self.ether() / ip / UDP(sport=source_port, dport=port) / payload)

    def numbered(self, count):
        """Quick to make. The number stands after the datagram, as padding."""
        frame = self.datagram()
        return [frame + number.to_bytes(4) for number in range(count)]

    def outgoing(self, number, size=300):
        return (
            MARK
            + self.link.mac
            + b"\x88\xb5"
            + number.to_bytes(4)
            + bytes([size % 251]) * (size - 18)
        )

    def put_on_wire(self, frames):
        for frame in frames:
            self.cable.send(bytes(frame))

    def take_from_wire(self, count):
        frames = []
        while len(frames) < count:
            if (frame := self.cable.recv(1 << 14)).startswith(MARK):
                frames.append(frame)
        return frames

    def counted(self, name, at_least):
        return wait_until(lambda: self.nic.counters()[name] >= at_least, PATIENCE, name)

    def socket(self, port=PORT, family=V4):
        """Where the frames that no rule takes end up."""
        made = self.rig.host.socket(family)
        if family == V6:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        made.bind(("", port))
        return made


@contextmanager
def open_bench(profile, **options):
    with mlx5_rig(profile=profile, **options) as rig:
        bench = Bench(rig)
        with bench.cable:
            yield bench
