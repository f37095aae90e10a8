"""From the daemon's rules to the flow specifications of infiniband/verbs.h."""

import struct
from collections.abc import Iterator
from typing import Final, NamedTuple

from tiled.providers.base import Rule

SPEC_ETH: Final = 0x20
SPEC_IPV4_EXT: Final = 0x32
SPEC_IPV6: Final = 0x31
SPEC_UDP: Final = 0x41
SPEC_GRE: Final = 0x51
SPEC_INNER: Final = 0x100
SPEC_ACTION_DROP: Final = 0x1001

ETHER_TYPES: Final = {4: 0x0800, 16: 0x86DD}  # by the length of an address
VLAN_ID_MASK: Final = 0x0FFF
ALL: Final = b"\xff"


class Flow(NamedTuple):
    specs: tuple[bytes, ...]
    ipv6: bool  # these two say which headers to hash
    inner: bool


def _spec(kind: int, value: bytes, mask: bytes, alignment: int) -> bytes:
    body = bytes(-6 % alignment) + value + mask
    body += bytes(-(6 + len(body)) % 4)
    return struct.pack("=IH", kind, 6 + len(body)) + body


def _exactly(value: bytes) -> bytes:
    return ALL * len(value)


def ethernet(destination: bytes, source: bytes, vlan: int) -> bytes:
    form = struct.Struct("!6s6s2xH")
    value = form.pack(destination, source, max(vlan, 0))
    mask = form.pack(_exactly(destination), _exactly(source), VLAN_ID_MASK if vlan >= 0 else 0)
    return _spec(SPEC_ETH, value, mask, 2)


def ip(destination: bytes, source: bytes, inner: int = 0) -> bytes:
    kind, form = (
        (SPEC_IPV4_EXT, "4s4s4x") if len(destination or source) == 4 else (SPEC_IPV6, "16s16s8x")
    )
    mask = struct.pack(form, _exactly(source), _exactly(destination))
    return _spec(kind | inner, struct.pack(form, source, destination), mask, 4)


def _gre(protocol: int, key: int) -> bytes:
    form = struct.Struct("!2xHI")  # the kernel refuses a match on the flags
    mask = form.pack(0xFFFF, 0xFFFFFFFF if key >= 0 else 0)
    return _spec(SPEC_GRE, form.pack(protocol, max(key, 0)), mask, 4)


def _udp(port: int, inner: int) -> bytes:
    return _spec(SPEC_UDP | inner, struct.pack("!H2x", port), struct.pack("!H2x", 0xFFFF), 2)


def flows_for(rule: Rule, own_mac: bytes) -> Iterator[Flow]:
    """In the order in which to add them."""
    inner = SPEC_INNER if rule.tunnel_local else 0
    headers = [ip(rule.address, rule.source, inner)]
    if inner:
        gre = _gre(ETHER_TYPES[len(rule.address)], rule.tunnel_key)
        headers[:0] = ip(rule.tunnel_local, rule.tunnel_remote), gre
    hashed = len(rule.address) == 16, bool(inner)
    # A table has room for few masks, so a range is a rule for each port.
    for port in range(rule.first_port, rule.last_port + 1):
        rest = *headers, _udp(port, inner)
        if rule.mac[0] & 1:
            # The card turns this host's multicast round, and the kernel has delivered it already.
            # A rule that names no multicast MAC goes in an earlier table, and so wins.
            drop = _spec(SPEC_ACTION_DROP, b"", b"", 2)
            yield Flow((ethernet(b"", own_mac, rule.vlan), *rest, drop), *hashed)
        yield Flow((ethernet(rule.mac, b"", rule.vlan), *rest), *hashed)
