"""The UDP flows that the kernel's NAT has changed. Reading them needs CAP_NET_ADMIN."""

import socket
import sys
from collections.abc import Iterator
from typing import Final, NamedTuple

from tiled.host import proc
from tiled.host.netfilter import NETLINK_NETFILTER, NFGENMSG, attributes_of
from tiled.host.netlink import Netlink, attribute, attributes

# From linux/netfilter/nfnetlink_conntrack.h, and net/netfilter/nf_internals.h for the filter.
CT_GET: Final = 1 << 8 | 1
NESTED: Final = 0x8000
TUPLE_ORIG, TUPLE_REPLY, STATUS, FILTER = 1, 2, 3, 25
TUPLE_IP, TUPLE_PROTO = 1, 2
SOURCE_IP: Final = {socket.AF_INET: 1, socket.AF_INET6: 3}
DESTINATION_IP: Final = {socket.AF_INET: 2, socket.AF_INET6: 4}
PROTO_NUM, SOURCE_PORT, DESTINATION_PORT = 1, 2, 3
FILTER_ORIG_FLAGS, BY_PROTOCOL = 1, 1 << 3
SOURCE_NAT, DESTINATION_NAT = 1 << 4, 1 << 5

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


def _flows_with(status: int) -> Iterator[tuple[socket.AddressFamily, dict[int, bytes]]]:
    with Netlink(NETLINK_NETFILTER) as kernel:
        for family in DESTINATION_IP:
            for flow in map(attributes_of, kernel.dump(CT_GET, NFGENMSG.pack(family) + _ONLY_UDP)):
                if int.from_bytes(flow[STATUS]) & status:
                    yield family, flow


def translated_flows() -> Iterator[Direction]:
    for family, flow in _flows_with(SOURCE_NAT | DESTINATION_NAT):
        for direction in attributes(flow[TUPLE_ORIG]), attributes(flow[TUPLE_REPLY]):
            ports = attributes(direction[TUPLE_PROTO])
            yield Direction(
                int.from_bytes(ports[SOURCE_PORT]),
                attributes(direction[TUPLE_IP])[DESTINATION_IP[family]],
                int.from_bytes(ports[DESTINATION_PORT]),
            )


def redirected_sources() -> Iterator[tuple[bytes, int]]:
    """The address and port that started each flow whose destination was replaced."""
    for family, flow in _flows_with(DESTINATION_NAT):
        first = attributes(flow[TUPLE_ORIG])
        port = int.from_bytes(attributes(first[TUPLE_PROTO])[SOURCE_PORT])
        yield attributes(first[TUPLE_IP])[SOURCE_IP[family]], port
