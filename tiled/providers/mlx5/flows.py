"""From the daemon's rules to matches in the card's own format, struct mlx5_ifc_fte_match_param.

The flow specifications of plain verbs cannot say "no VLAN tag", "no GRE key" or "not a fragment".
"""

from collections.abc import Iterator
from typing import Final, NamedTuple

from tiled.abi.formats import GRE_HAS_KEY, PROTOCOL_GRE, PROTOCOL_UDP, TYPE_IPV4, TYPE_IPV6
from tiled.providers.base import Rule

PART: Final = 64
OUTER, MISC, INNER, MISC_2, SIZE = range(0, 5 * PART, PART)

# Where each field starts, in the outer or the inner headers. An address ends at its place.
SOURCE_MAC, ETHER_TYPE, DESTINATION_MAC, VLAN_ID, PROTOCOL, FLAGS = 0, 6, 8, 14, 16, 18
UDP_PORT, SOURCE_END, DESTINATION_END = 30, 48, 64
HAS_TAG, IS_FRAGMENT, IP_VERSION, IP_VERSION_SHIFT = 0x8000, 0x2000, 0x1E00, 9
GRE_FLAGS, SOURCE_VPORT, SECOND_TAG, GRE_PROTOCOL, GRE_KEY = (
    MISC + at for at in (0, 6, 12, 14, 16)
)
GRE_OPTIONS: Final = 0xB000  # checksum, key and sequence number
SOURCE_METADATA: Final = MISC_2 + 44

ETHER_TYPES: Final = {4: TYPE_IPV4, 16: TYPE_IPV6}  # by the length of an address
VLAN_ID_MASK: Final = 0x0FFF


class Source(NamedTuple):
    """A port of an e-switch. Its frames carry the metadata, or with no mask its number."""

    vport: int
    metadata: int
    metadata_mask: int


class Flow(NamedTuple):
    mask: bytes
    value: bytes
    ipv6: bool  # these two say which headers to hash
    inner: bool
    to_kernel: bool = False


class _Match(NamedTuple):
    """Both as numbers of SIZE bytes."""

    mask: int = 0
    value: int = 0

    def with_number(self, place: int, size: int, value: int, mask: int = -1) -> "_Match":
        shift = 8 * (SIZE - place - size)
        return _Match(
            self.mask | (mask & (1 << 8 * size) - 1) << shift, self.value | value << shift
        )

    def with_bytes(self, place: int, value: bytes) -> "_Match":
        return self.with_number(place, len(value), int.from_bytes(value))

    def with_ip(self, part: int, destination: bytes, source: bytes, protocol: int) -> "_Match":
        """A whole packet. The kernel puts fragments together, so it must get them all."""
        match = self.with_number(part + FLAGS, 2, 0, IS_FRAGMENT)
        match = match.with_number(part + PROTOCOL, 1, protocol)
        match = match.with_bytes(part + DESTINATION_END - len(destination), destination)
        match = match.with_bytes(part + SOURCE_END - len(source), source)
        if part == OUTER:
            return match.with_number(ETHER_TYPE, 2, ETHER_TYPES[len(destination)])
        version = 4 if len(destination) == 4 else 6
        return match.with_number(part + FLAGS, 2, version << IP_VERSION_SHIFT, IP_VERSION)

    def with_vlan(self, vlan: int) -> "_Match":
        if vlan < 0:
            return self.with_number(FLAGS, 2, 0, HAS_TAG)
        match = self.with_number(FLAGS, 2, HAS_TAG, HAS_TAG).with_number(SECOND_TAG, 2, 0, HAS_TAG)
        return match.with_number(VLAN_ID, 2, vlan, VLAN_ID_MASK)

    def with_tunnel(self, rule: Rule) -> "_Match":
        has_key = rule.tunnel_key >= 0
        match = self.with_ip(OUTER, rule.tunnel_local, rule.tunnel_remote, PROTOCOL_GRE)
        match = match.with_number(GRE_FLAGS, 2, GRE_HAS_KEY * has_key, GRE_OPTIONS)
        match = match.with_number(GRE_PROTOCOL, 2, ETHER_TYPES[len(rule.address)])
        return match.with_number(GRE_KEY, 4, rule.tunnel_key) if has_key else match

    def with_source(self, source: Source) -> "_Match":
        if source.metadata_mask:
            return self.with_number(SOURCE_METADATA, 4, source.metadata, source.metadata_mask)
        return self.with_number(SOURCE_VPORT, 2, source.vport)

    def packed(self) -> tuple[bytes, bytes]:
        return self.mask.to_bytes(SIZE), self.value.to_bytes(SIZE)


def parts_in(mask: bytes) -> int:
    """A bit for each part that the card must look at."""
    return sum(any(mask[at : at + PART]) << at // PART for at in range(0, SIZE, PART))


def flows_for(rule: Rule, own_mac: bytes, source: Source | None) -> Iterator[Flow]:
    """In the order in which to add them."""
    part = INNER if rule.tunnel_local else OUTER
    match = _Match().with_vlan(rule.vlan).with_ip(part, rule.address, rule.source, PROTOCOL_UDP)
    match = match.with_tunnel(rule) if rule.tunnel_local else match
    match = match.with_source(source) if source else match
    hashed = len(rule.address) == 16, part == INNER
    # A table has room for few masks, so a range is a rule for each port.
    for port in range(rule.first_port, rule.last_port + 1):
        of_port = match.with_number(part + UDP_PORT, 2, port)
        if rule.mac[0] & 1:
            # The card turns this host's multicast round, though the kernel has delivered it. Its
            # driver knows its own frames. A rule with no multicast MAC is in an earlier table.
            own = of_port.with_bytes(SOURCE_MAC, rule.own_mac or own_mac)
            yield Flow(*own.packed(), *hashed, to_kernel=True)
        yield Flow(*of_port.with_bytes(DESTINATION_MAC, rule.mac).packed(), *hashed)
