"""A quick hash of a few words, for tables of packets and senders."""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline

_ODD: Final = 0x2545F4914F6CDD1D


@inline
def mix(state: int, word: int) -> int:
    """One step of a 64-bit hash."""
    state = (state ^ word) * _ODD
    return state ^ raw.shift_right(state, 29)
