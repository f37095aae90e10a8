"""A set of networks, as a path-compressed trie that takes a byte of an address in each step.

A node is 256 entries of 32 bits. An entry has the offset of a node or a leaf, the position of the
byte to look at there, and a mask for that byte. A leaf's mask is 0 and its first word is its own
entry, so every look-up may take as many steps as the deepest one needs.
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


def table_of(texts: Iterable[str]) -> bytes:
    builder, table = _Builder(), NetworkTable()
    networks: list[Any] = [ipaddress.ip_network(text) for text in texts]
    for index, version in enumerate((4, 6)):
        some = ipaddress.collapse_addresses(each for each in networks if each.version == version)
        table.roots[index] = builder.add(sorted(some))
    return bytes(table) + builder.content[NetworkTable.SIZE :]
