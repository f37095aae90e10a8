"""Test frames, built in plain Python so that they owe nothing to the loop."""

import ipaddress
import struct
from dataclasses import dataclass
from typing import Final

UDP: Final = 17
GRE: Final = 47
GRE_WITH_KEY: Final = 0x2000
MORE_FRAGMENTS: Final = 0x2000


def packed(address: str) -> bytes:
    return ipaddress.ip_address(address).packed


def _checksum(data: bytes) -> bytes:
    total = int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF
    return (0xFFFF - total).to_bytes(2)


def _ipv4(ends: bytes, protocol: int, body: bytes, fragment: int, checksums: bool) -> bytes:
    head = struct.pack("!BxHHHBB", 0x45, 20 + len(body), 1, fragment, 1, protocol)
    return head + (_checksum(head + ends) if checksums else bytes(2)) + ends + body


@dataclass(frozen=True)
class Datagram:
    """From a port's own MAC to the same, so that it turns round inside the card."""

    mac: bytes
    source: str
    destination: str
    port: int
    source_port: int = 1024
    payload: bytes = bytes(range(64))
    vlan: int = -1
    gre_key: int = -1  # the tunnel has the same addresses as the datagram
    fragment: int = 0
    checksums: bool = True

    def __bytes__(self) -> bytes:
        ends, length = packed(self.source) + packed(self.destination), 8 + len(self.payload)
        head = struct.pack("!HHH", self.source_port, self.port, length)
        pseudo = ends + struct.pack("!HH", UDP, length)
        checksum = _checksum(pseudo + head + self.payload) if self.checksums else bytes(2)
        udp = head + checksum + self.payload
        if len(ends) == 8:
            kind, packet = 0x0800, _ipv4(ends, UDP, udp, self.fragment, self.checksums)
        else:
            kind, packet = 0x86DD, struct.pack("!IHBB", 6 << 28, length, UDP, 1) + ends + udp
        if self.gre_key >= 0:
            gre = struct.pack("!HHI", GRE_WITH_KEY, kind, self.gre_key)
            packet = _ipv4(ends, GRE, gre + packet, 0, True)
        tag = struct.pack("!HH", 0x8100, self.vlan) if self.vlan >= 0 else b""
        return 2 * self.mac + tag + kind.to_bytes(2) + packet
