"""Shows a batch to compiled code."""

import ctypes

from tiled.client.batch import Batch, place_of
from tiled.port.layout import Input


def packets_at(batch: Batch) -> tuple[int, int]:
    """The address of its `Packet`s, which last as long as it does, and their origin."""
    packets, origin = place_of(batch)
    return ctypes.cast(packets, ctypes.c_void_p).value or 0, origin  # type: ignore[arg-type]


def refill(given: Input, batch: Batch, *, has_more: bool) -> None:
    given.packet, given.origin = packets_at(batch)
    given.end, given.has_more = given.packet + len(place_of(batch)[0]), has_more
