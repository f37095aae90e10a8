"""Runs a user's `place` function over a batch. Only such a function makes us import numba."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core.errors import NumbaError
from numba.extending import overload

from tiled.abi import formats as f
from tiled.abi.layout import IPV6
from tiled.abi.session import Packet
from tiled.blocks import layout as b
from tiled.blocks.layout import Placement
from tiled.blocks.native.placing import address_key, begin, refuse, whole_row
from tiled.compiled.native.intrinsics import bytes_at
from tiled.compiled.peers import Peer
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.wire.addresses import destination_of, is_link_local, source_of


class PacketInfo(NamedTuple):
    """What `place` may know of a packet beside its payload."""

    source: Peer  # its `local_` half is where the packet came to
    timestamp: int


@inline
def _info(packet: Packet, payload: int) -> PacketInfo:
    ip, six = payload - packet.ip_back, packet.flags & IPV6 != 0
    (high, low), (to_high, to_low) = source_of(ip, six), destination_of(ip, six)
    ports = raw.load_be32(payload - f.UDP)
    scope = packet.interface if is_link_local(high) | is_link_local(to_high) else 0
    peer = Peer(high, low, to_high, to_low, ports >> 16, ports & 0xFFFF, scope)
    return PacketInfo(peer, packet.timestamp)


def _length(answer: Any) -> int:
    """The fourth of the numbers that `place` returned, or -1 if it gave three."""
    raise TypeError("this function exists only in compiled code")


@overload(_length, strict=False)  # type: ignore[untyped-decorator]
def _typed_length(answer: Any) -> Any:
    if not isinstance(answer, types.BaseTuple) or len(answer) not in (3, 4):
        return None
    if len(answer) == 3:
        return lambda answer: -1
    return lambda answer: max(numba.int64(answer[3] | 0), 0)


@inline
def _describe(into: Placement, rows: int, size: int, answer: tuple[int, int, int, int]) -> None:
    """A block that is negative here was an unsigned number above all that we count."""
    block, row, start, length = answer
    if not (raw.below(block, b.FURTHEST // rows) and raw.below(row, rows)):
        refuse(into, b.OUT_OF_RANGE, row)
    elif not raw.below(start, size) or length == 0 or length > size - start:
        refuse(into, b.TOO_SHORT, max(size - max(start, 0), 0))
    else:
        whole_row(into, block * rows + row, start, size - start if length < 0 else length)
        into.may_be_short = length > 0


def _with_three_arguments(place: Any, has_state: bool) -> Any:
    names = [*inspect.signature(place.py_func).parameters]
    takes_state = len(names) == 3 or names[1:] == ["state"]
    if takes_state != has_state:
        raise TypeError(
            f"{place.__name__} takes a state, so give assemble an array as state=."
            if takes_state
            else f"state= is given, and {place.__name__} takes none: place(payload, packet, state)."
        )
    if len(names) == 3:
        return place
    if takes_state:
        return numba.njit(lambda payload, packet, state: place(payload, state))
    if len(names) == 2:
        return numba.njit(lambda payload, packet, state: place(payload, packet))
    return numba.njit(lambda payload, packet, state: place(payload))


def wrap(function: Any, rows: int, state: Any) -> Any:
    place = _with_three_arguments(function, state is not None)

    def place_all(state: Any, packets: int, count: int, origin: int, placements: int) -> None:
        for index in range(count):
            packet, into = Packet.at(packets, index), Placement.at(placements, index)
            payload = origin + packet.offset
            answer = place(bytes_at(payload, packet.length), _info(packet, payload), state)
            begin(into, packet, payload)
            into.sender = address_key(packet, payload)
            block, row, start = answer[0] | 0, answer[1] | 0, answer[2] | 0  # no floats
            if block < 0:
                into.verdict = b.SKIPPED
            else:
                numbers = numba.int64(block), numba.int64(row), numba.int64(start), _length(answer)
                _describe(into, rows, packet.length, numbers)

    try:
        signature = types.none(numba.typeof(state), *[types.int64] * 4)
        return partial(numba.njit(signature, nogil=True)(place_all), state)
    except (NumbaError, ValueError) as error:
        raise TypeError(
            f"cannot compile {function.__name__} to place packets. It takes a read-only array of "
            "uint8, and returns three integers: the block, the row, and where the data starts. "
            "A fourth may give the data's length."
        ) from error
