"""The framing of netfilter's netlink messages, from linux/netfilter/nfnetlink.h."""

import struct
from typing import Final

from tiled.host.netlink import HEADER, attributes

NETLINK_NETFILTER: Final = 12
NFGENMSG: Final = struct.Struct("B3x")  # the family


def attributes_of(message: bytes) -> dict[int, bytes]:
    return attributes(message, HEADER.size + NFGENMSG.size)
