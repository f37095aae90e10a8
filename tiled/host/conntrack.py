"""The UDP flows that the kernel's NAT has changed. Reading them needs CAP_NET_ADMIN."""

import socket
import sys
from collections.abc import Iterator
from typing import Final, NamedTuple

from tiled.host import proc
from tiled.host.firewall import NETLINK_NETFILTER, NFGENMSG, attributes_of
from tiled.host.netlink import Netlink, attribute, attributes

# From linux/netfilter/nfnetlink_conntrack.h, and net/netfilter/nf_internals.h for the filter.
CT_GET: Final = 1 << 8 | 1
NESTED: Final = 0x8000
TUPLE_ORIG, TUPLE_REPLY, STATUS, FILTER = 1, 2, 3, 25
TUPLE_IP, TUPLE_PROTO = 1, 2
DESTINATION_IP: Final = {socket.AF_INET: 2, socket.AF_INET6: 4}
PROTO_NUM, SOURCE_PORT, DESTINATION_PORT = 1, 2, 3
FILTER_ORIG_FLAGS, BY_PROTOCOL = 1, 1 << 3
IS_TRANSLATED: Final = 1 << 4 | 1 << 5  # IPS_SRC_NAT and IPS_DST_NAT

_ONLY_UDP: Final = attribute(
    NESTED | TUPLE_ORIG,
    attribute(NESTED | TUPLE_PROTO, attribute(PROTO_NUM, bytes([socket.IPPROTO_UDP]))),
) + attribute(NESTED | FILTER, attribute(FILTER_ORIG_FLAGS, BY_PROTOCOL.to_bytes(4, sys.byteorder)))


class Direction(NamedTuple):
    """Of a flow, as its sender addresses it."""

    source_port: int
    destination: bytes
    destination_port: int


def is_tracking() -> bool:
    return proc.sysctl("netfilter/nf_conntrack_count", 0) > 0


def translated_flows() -> Iterator[Direction]:
    with Netlink(NETLINK_NETFILTER) as kernel:
        for family, destination in DESTINATION_IP.items():
            for flow in map(attributes_of, kernel.dump(CT_GET, NFGENMSG.pack(family) + _ONLY_UDP)):
                if int.from_bytes(flow[STATUS]) & IS_TRANSLATED:
                    for direction in attributes(flow[TUPLE_ORIG]), attributes(flow[TUPLE_REPLY]):
                        ports = attributes(direction[TUPLE_PROTO])
                        yield Direction(
                            int.from_bytes(ports[SOURCE_PORT]),
                            attributes(direction[TUPLE_IP])[destination],
                            int.from_bytes(ports[DESTINATION_PORT]),
                        )
