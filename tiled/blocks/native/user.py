"""Runs a user's `place` function over a batch. Only such a function makes us import numba."""

from typing import Any

import numba
from numba import types
from numba.core.errors import NumbaError

from tiled.abi.session import Packet
from tiled.blocks.layout import MISPLACE, SKIP, Placement
from tiled.compiled.native.intrinsics import bytes_at
from tiled.jit.compiled import inline


@inline
def _check(into: Placement, is_skipped: bool, start: int, last_start: int) -> None:
    """A block that is negative and not skipped was an unsigned number above all that we count."""
    if is_skipped or into.block < 0 or not 0 <= start <= last_start:
        into.block = SKIP if is_skipped else MISPLACE


def wrap(place: Any, payload: int) -> Any:
    def place_all(packets: int, count: int, origin: int, placements: int) -> None:
        for index in range(count):
            packet, into = Packet.at(packets, index), Placement.at(placements, index)
            block, row, given = place(bytes_at(origin + packet.offset, packet.length))
            into.block, into.row, start = block | 0, row | 0, numba.int64(given | 0)  # no floats
            _check(into, block < 0, start, packet.length - payload)
            into.data, into.offset = origin + packet.offset + start, 0
            into.length, into.timestamp = payload, packet.timestamp

    try:
        return numba.njit(types.none(*[types.int64] * 4), nogil=True)(place_all)
    except NumbaError as error:
        raise TypeError(
            f"cannot compile {place.__name__} to place packets. It takes a read-only array of "
            "uint8, and returns three integers: the block, the row, and where the data starts."
        ) from error
