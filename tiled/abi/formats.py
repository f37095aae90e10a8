"""Sizes, offsets and numbers from the standards, and how an address is held.

An address is its 16 bytes in network order, read as two native words. An IPv4 address is
`::ffff:a.b.c.d`, so its high word is 0 and its low word is `V4_MAPPED | load32(address) << 32`.
"""

import socket
import struct
from typing import Final

Words = tuple[int, int]  # an address, or two ports

ETHERNET: Final = 14
ETHERNET_TYPE: Final = 12
MIN_FRAME: Final = 60
VLAN_TAG: Final = 4
TYPE_IPV4: Final = 0x0800
TYPE_IPV6: Final = 0x86DD
TYPE_VLAN: Final = 0x8100

IPV4: Final = 20
IPV4_TOS: Final = 1
IPV4_LENGTH: Final = 2
IPV4_ID: Final = 4
IPV4_FRAGMENT: Final = 6
IPV4_TTL: Final = 8
IPV4_PROTOCOL: Final = 9
IPV4_CHECKSUM: Final = 10
IPV4_SOURCE: Final = 12
IPV4_DESTINATION: Final = 16
IPV4_PLAIN: Final = 0x45  # version 4, and no options
DONT_FRAGMENT: Final = 0x4000
IS_FRAGMENT: Final = 0x3FFF  # more fragments, or an offset

ECN: Final = 3  # the low bits of a TOS byte, and their values
NOT_ECT, ECT_1, ECT_0, CE = range(4)

IPV6: Final = 40
FLOW_LABEL: Final = 0xFFFFF
STATELESS_LABEL: Final = 0x80000
IPV6_LENGTH: Final = 4
IPV6_NEXT: Final = 6
IPV6_SOURCE: Final = 8
IPV6_DESTINATION: Final = 24

UDP: Final = 8
UDP_DESTINATION: Final = 2
UDP_LENGTH: Final = 4
UDP_CHECKSUM: Final = 6

GRE: Final = 4
GRE_HAS_KEY: Final = 0x2000

PROTOCOL_UDP: Final = 17
PROTOCOL_GRE: Final = 47

V4_MAPPED: Final = 0xFFFF0000
V6_LOOPBACK_LOW: Final = 1 << 56
V4_PREFIX: Final = bytes(10) + b"\xff\xff"


def pack_address(host: str) -> bytes:
    """Raises OSError unless `host` is a numeric address."""
    if ":" in host:
        return socket.inet_pton(socket.AF_INET6, host)
    return V4_PREFIX + socket.inet_pton(socket.AF_INET, host)


def address_words(host: str | None) -> tuple[int, int]:
    high, low = struct.unpack("=qq", pack_address(host or "::"))
    return high, low
