"""Runs a user's `place` function over a batch. Only such a function makes us import numba."""

from typing import Any

import numba
from numba import types
from numba.core.errors import NumbaError

import tiled.jit.lowering  # noqa: F401  (registers the layouts with numba)
from tiled.abi.session import Packet
from tiled.client.native.numba_intrinsics import bytes_at
from tiled.streams.layout.blocks import MISPLACE, SKIP, Placement


def wrap(place: Any, payload: int) -> Any:
    def place_all(packets: int, count: int, origin: int, placements: int) -> None:
        for index in range(count):
            packet, into = Packet.at(packets, index), Placement.at(placements, index)
            block, row, start = place(bytes_at(origin + packet.offset, packet.length))
            into.block, into.row = block | 0, row | 0  # refuses a float, when it is compiled
            if block < 0 or not 0 <= start <= packet.length - payload:
                into.block = SKIP if block < 0 else MISPLACE
            elif into.block < 0:  # an unsigned number above all that we count
                into.block = MISPLACE
            into.data = origin + packet.offset + numba.int64(start | 0)
            into.offset, into.length, into.timestamp = 0, payload, packet.timestamp

    try:
        return numba.njit(types.none(*[types.int64] * 4), nogil=True)(place_all)
    except NumbaError as error:
        raise TypeError(
            f"cannot compile {place.__name__} to place packets. It takes a read-only array of "
            "uint8, and returns three integers: the block, the row, and where the data starts."
        ) from error
