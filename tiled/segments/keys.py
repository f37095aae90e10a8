"""What an importer knows of the exporter's memory over RDMA. The card has the last word."""

import bisect
from typing import NamedTuple

import numpy as np

from tiled.segments import wire
from tiled.segments.ranges import Ranges


class Keyed(NamedTuple):
    """A part of the segment that has memory."""

    start: int
    end: int
    address: int
    key: int
    is_writable: int


class Keys:
    def __init__(self, rights: int, table: bytes) -> None:
        self._rights, self._parts = rights, list(map(Keyed._make, wire.KEYED.iter_unpack(table)))
        self._ends = [part.end for part in self._parts]

    def part_at(self, offset: int) -> Keyed:
        return self._parts[bisect.bisect_right(self._ends, offset)]

    def refusal(self, wanted: Ranges, rights: int) -> int:
        """The status that the exporter would refuse these ranges with, or 0."""
        if rights & ~self._rights:
            return wire.DENIED
        for offset, end in np.cumsum(wanted, axis=1).tolist():
            while offset < end:
                if not self._ends or offset >= self._ends[-1]:
                    return wire.UNBOUND
                part = self.part_at(offset)
                if part.start > offset:
                    return wire.UNBOUND
                if rights & wire.WRITE and not part.is_writable:
                    return wire.READ_ONLY
                is_atomic = rights == wire.READ | wire.WRITE
                if is_atomic and (part.end < end or (part.address + offset - part.start) % 8):
                    return wire.MISALIGNED
                offset = part.end
        return 0
