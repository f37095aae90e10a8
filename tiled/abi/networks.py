"""A set of networks, as a path-compressed trie that takes a byte of an address in each step.

A node is 256 entries of 32 bits. An entry has the offset of a node or a leaf, the position of the
byte to look at there, and a mask for that byte. A leaf's mask is 0 and its first word is its own
entry, so every look-up may take as many steps as the deepest one needs.

For IPv4 there is a short cut, of one step: for each value of an address's top bits, the widest
range there that is in the set. Only an address outside that range goes on to the trie.
"""

import ipaddress
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Final

from tiled.jit.layout import I64, U32, Array, Layout, array

POSITION_MASK, OFFSET_MASK, MASK_SHIFT = 0xF, 0xFFFFF0, 24
_NODE: Final = struct.Struct("=256I")


class Root(Layout):
    entry: I64
    depth: I64


class NetworkTable(Layout):
    """Nodes and leaves follow it."""

    roots: Array[Root] = array(Root, 2)  # IPv4, IPv6
    ranges: I64  # their offset
    range_shift: I64


class Range(Layout):
    first: U32
    count: U32


class Leaf(Layout, size=48):
    entry: U32
    value: Array[int] = array(I64, 2)
    mask: Array[int] = array(I64, 2)


class _Builder:
    def __init__(self) -> None:
        self.content = bytearray(NetworkTable.SIZE)
        self._nowhere = self._leaf(b"\1", b"")

    def _leaf(self, value: bytes, mask: bytes) -> int:
        entry = len(self.content)
        self.content += struct.pack("=I4x16s16s8x", entry, value, mask)
        return entry

    def add(self, networks: Sequence[Any]) -> Root:
        """They are sorted, and none overlaps another."""
        if not networks:
            return Root(self._nowhere, 0)
        first, last = (each.network_address.packed for each in (networks[0], networks[-1]))
        if len(networks) == 1:
            return Root(self._leaf(first, networks[0].netmask.packed), 0)
        position = next(at for at in range(len(first)) if first[at] != last[at])
        by_digit = defaultdict(list)
        for each in networks:
            by_digit[each.network_address.packed[position]].append(each)
        entries, depth = [self._nowhere] * 256, 0
        for digit, some in by_digit.items():
            below, span = self.add(some), 256 - some[0].netmask.packed[position]
            entries[digit : digit + span] = [below.entry] * span
            depth = max(depth, below.depth)
        entry = 0xFF << MASK_SHIFT | len(self.content) | position
        self.content += _NODE.pack(*entries)
        return Root(entry, depth + 1)


def _ranges(networks: Sequence[ipaddress.IPv4Network], shift: int) -> bytes:
    ranges = (Range * (1 << 32 - shift))()
    for network in networks:
        first, count = int(network.network_address), min(network.num_addresses, 1 << shift)
        for start in range(first, first + network.num_addresses, count):
            if count > ranges[start >> shift].count:
                ranges[start >> shift] = Range(start, count)
    return bytes(ranges)


def table_of(texts: Iterable[str]) -> bytes:
    builder, table = _Builder(), NetworkTable()
    networks: list[Any] = [ipaddress.ip_network(text) for text in texts]
    four, six = (
        sorted(ipaddress.collapse_addresses(each for each in networks if each.version == version))
        for version in (4, 6)
    )
    table.roots[0], table.roots[1] = builder.add(four), builder.add(six)
    table.ranges, table.range_shift = len(builder.content), max(16, 26 - len(four).bit_length())
    return bytes(table) + builder.content[NetworkTable.SIZE :] + _ranges(four, table.range_shift)
