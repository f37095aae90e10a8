"""Pinning a large message for RDMA. Its region goes before its memory does."""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.rpc.layout import Link, Reader, Slot

LARGEST_PAGE: Final = 1 << 16
CALL_SHIFT, CALLS_MASK = 31, (1 << 32) - 1


@inline
def place_in_page(address: int) -> int:
    """What a region is addressed by. The rest of the address is none of the peer's business."""
    return address & (LARGEST_PAGE - 1)


@inline
def range_of(link: Link, slot: Slot) -> int:
    """Where a call's regions start. mlx5_ib gives a withdrawn key out again at once, so only the
    address makes a late read for one call miss the memory of the next."""
    return (slot.index & CALLS_MASK) << CALL_SHIFT if Reader.at(link.reader).numbers_regions else 0


@routine
def pin(link: Link, slot: Slot, start: int, length: int, access: int) -> bool:
    reader = Reader.at(link.reader)
    slot.region = raw.call_pointer(
        reader.register,
        reader.domain,
        start,
        length,
        range_of(link, slot) + place_in_page(start),
        access,
    )
    return slot.region != 0


@inline
def unpin(link: Link, slot: Slot) -> None:
    if raw.unlikely(slot.region != 0):
        raw.call_pointer(Reader.at(link.reader).deregister, slot.region)
        slot.region = 0
