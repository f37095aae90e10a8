"""The firewall's verdicts, as the tables that a tile looks peers up in.

A table has sorted entries. Each is for one question, link, local address and span of local ports,
and lists some boxes. A peer is in a box if the box's two sets hold its address and its port.

A set is a sorted array of boundaries between a lowest and a highest one. It holds the values that
have an odd number of the others at or below them. Ports and IPv4 addresses take a word each, and
an index by their top bits says where to search. IPv6 addresses take two, with the top bits flipped.
"""

import itertools
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from tiled.abi.formats import V4_PREFIX
from tiled.jit.layout import I64, Layout

# The questions. An address of zeros stands for any of its IP version.
DENIED: Final = 0  # is a frame from this peer dropped? With no entry, it is not.
SLOW_OUT: Final = 1  # must a datagram to it leave by the kernel? With no entry, it must.
SLOW_IN: Final = 2  # the same, for one from it on the local path
REDIRECTED: Final = 3  # may NAT send it elsewhere? With no entry, it does not. The link is 0.

SIGN: Final = -1 << 63
Boundaries = list[int]


class PeerTable(Layout):
    """Entries follow it, and then what they point to. Offsets are from its start."""

    count: I64


class Entry(Layout, size=64):
    key: I64  # the question above the link's 32 bits
    high: I64
    low: I64
    end_port: I64
    first_port: I64
    boxes: I64
    box_count: I64


class Box(Layout):
    ports: I64
    addresses: I64


class PeerSet(Layout):
    """Its boundaries follow it."""

    count: I64  # without the lowest and the highest
    index: I64  # from the set's start. For each value of the top bits, how many lie before it.
    shift: I64


class Listing(NamedTuple):
    question: int
    link: int
    address: bytes
    first_port: int
    end_port: int
    boxes: Sequence[tuple[Boundaries, Boundaries]]  # the peers' ports and addresses


def _narrow_set(bounds: Boundaries, bits: int) -> bytes:
    shift = bits - min(16, max(0, len(bounds).bit_length() - 3))
    index = array(
        "I", (bisect_right(bounds, start - 1) for start in range(0, (1 << bits) + 1, 1 << shift))
    )
    words = array("q", itertools.chain([0], bounds, [1 << bits]))
    head = PeerSet(len(bounds), PeerSet.SIZE + 8 * len(words), shift)
    return bytes(head) + words.tobytes() + index.tobytes() + bytes(4 * (len(index) % 2))


def _wide_set(bounds: Boundaries) -> bytes:
    top, word = (1 << 128) - 1, (1 << 64) - 1
    inside = [0, *(each for each in bounds if each <= top), top]
    halves = (half + SIGN for each in inside for half in (each >> 64, each & word))
    return bytes(PeerSet(len(inside) - 2)) + array("q", halves).tobytes()


class TableBuilder:
    """It keeps the sets that it has encoded, so a list that it was given must not change."""

    def __init__(self) -> None:
        self._encoded: dict[tuple[int, int], tuple[Boundaries, bytes]] = {}

    def _encode(self, bounds: Boundaries, size: int) -> bytes:
        if (key := (id(bounds), size)) not in self._encoded:
            self._encoded[key] = (
                bounds,
                _wide_set(bounds) if size == 16 else _narrow_set(bounds, 8 * size),
            )
        return self._encoded[key][1]

    def table_of(self, listings: Iterable[Listing]) -> bytes:
        keyed = []
        for each in listings:
            high, low = struct.unpack("=qq", V4_PREFIX * (len(each.address) == 4) + each.address)
            keyed.append(((each.question << 32 | each.link, high, low, each.end_port), each))
        entries, rest = bytearray(bytes(PeerTable(len(keyed)))), bytearray()
        start = PeerTable.SIZE + len(keyed) * Entry.SIZE
        offsets: dict[bytes, int] = {}

        def place(content: bytes) -> int:
            if content not in offsets:
                offsets[content] = start + len(rest)
                rest.extend(content)
            return offsets[content]

        for key, each in sorted(keyed, key=lambda pair: pair[0]):
            boxes = b"".join(
                bytes(
                    Box(
                        place(self._encode(ports, 2)),
                        place(self._encode(addresses, len(each.address))),
                    )
                )
                for ports, addresses in each.boxes
            )
            entries += bytes(Entry(*key, each.first_port, place(boxes), len(each.boxes)))
        return bytes(entries + rest)
