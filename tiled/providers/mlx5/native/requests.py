"""Writing send requests. Copies are rounded up, into blocks that `sending.reserve` keeps free."""

from typing import Final

from tiled.abi.frames import SEND_CHECKSUM, SEND_HEADERS_SHIFT, SEND_LENT, Frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.layout import (
    BLOCK,
    SEGMENT,
    DataSegment,
    Queues,
    WqeHeader,
)

WQE_INDEX: Final = offset_of(WqeHeader, "index_opcode") + 1
OPCODE: Final = WQE_INDEX + 2
SEGMENT_COUNT: Final = offset_of(WqeHeader, "number_segments") + 3
INLINE_START: Final = offset_of(WqeHeader, "inline_start")
SPARE_BLOCKS: Final = 8
LONGEST_HEADERS: Final = 80  # of a lent payload, rounded up
SHORT_ITEM, LONG_ITEM = 128, 256  # of a multi-packet WQE, with the byte count
MULTI_PACKET_BLOCKS: Final = (mlx5.MAX_SEGMENTS * SEGMENT + SHORT_ITEM) // BLOCK
SAME_REQUEST: Final = SEND_CHECKSUM | SEND_LENT


@inline
def blocks_of(segments: int) -> int:
    return (segments * SEGMENT + BLOCK - 1) // BLOCK


@inline
def wqe_at(queues: Queues, index: int) -> int:
    return queues.send_ring + BLOCK * (index & queues.send_mask)


@inline
def free_blocks(queues: Queues) -> int:
    return queues.send_mask + 1 - SPARE_BLOCKS - (queues.posted - queues.completed)


@inline
def _write_head(queues: Queues, wqe: int, index: int, flags: int) -> None:
    raw.copy(wqe, address_of(queues.heads[flags & SEND_CHECKSUM]), WqeHeader.SIZE)
    raw.store_be16(wqe + WQE_INDEX, index)


@inline
def _write_pointer(segment: int, start: int, length: int, key: int) -> None:
    raw.store_be64(segment, length << 32 | key)
    DataSegment.at(segment).address = start


@inline
def _open(queues: Queues, most_blocks: int, flags: int) -> int:
    """Where to write a WQE in one piece."""
    index = queues.posted
    fits = (index & queues.send_mask) + most_blocks <= queues.send_mask + 1
    wqe = wqe_at(queues, index) if raw.likely(fits) else address_of(queues.scratch)
    _write_head(queues, wqe, index, flags)
    return wqe


@routine
def _copy_round_the_end(queues: Queues, blocks: int) -> None:
    for block in range(blocks):
        source = address_of(queues.scratch) + BLOCK * block
        raw.copy(wqe_at(queues, queues.posted + block), source, BLOCK)


@inline
def _close(queues: Queues, wqe: int, end: int) -> None:
    segments = (end - wqe + SEGMENT - 1) >> 4
    raw.store8(wqe + SEGMENT_COUNT, segments)
    if raw.unlikely(wqe == address_of(queues.scratch)):
        _copy_round_the_end(queues, blocks_of(segments))
    queues.last_wqe = queues.posted
    queues.posted += blocks_of(segments)


@routine
def post_inline(queues: Queues, frame: Frame) -> None:
    """The whole frame in its WQE."""
    wqe, header = _open(queues, mlx5.MAX_INLINE_BLOCKS, frame.flags), queues.inline_header
    data, rest = wqe + WqeHeader.SIZE + (SEGMENT if header else 0), frame.length - header
    raw.copy(wqe + INLINE_START, frame.start, header)
    raw.store_be32(data, mlx5.INLINE_SEG | rest)
    raw.copy(data + 4, frame.start + header, rest)
    _close(queues, wqe, data + 4 + rest)


@routine
def post_lent(queues: Queues, frames: int, count: int) -> int:
    """The headers in the WQE, where no consumer can touch them. Returns how many were lent."""
    for number in range(count):
        frame = Frame.at(frames, number)
        if not frame.flags & SEND_LENT:
            return number
        wqe, headers = _open(queues, 2, frame.flags), frame.flags >> SEND_HEADERS_SHIFT & 0xFF
        WqeHeader.at(wqe).inline_length = headers
        raw.copy(wqe + INLINE_START, frame.start, LONGEST_HEADERS)
        data = wqe + (INLINE_START + headers + SEGMENT - 1 & -SEGMENT)
        _write_pointer(data, frame.chunk, frame.length - headers, frame.timestamp & 0xFFFFFFFF)
        _close(queues, wqe, data + SEGMENT)
    return count


@inline
def _post_plain(queues: Queues, frames: int, count: int, header: int) -> int:
    ring, mask, lkey, first = queues.send_ring, queues.send_mask, queues.lkey, queues.posted
    number = 0
    while number < count and not Frame.at(frames, number).flags & SEND_LENT:
        frame, index = Frame.at(frames, number), first + number
        wqe, start, length = ring + BLOCK * (index & mask), frame.start, frame.length
        _write_head(queues, wqe, index, frame.flags)
        data = wqe + WqeHeader.SIZE
        if header:
            raw.copy(wqe + INLINE_START, start, header)
            data += SEGMENT
        _write_pointer(data, start + header, length - header, lkey)
        number += 1
    queues.posted, queues.last_wqe = first + number, first + number - 1
    return number


@routine
def post_plain(queues: Queues, frames: int, count: int) -> int:
    """One block each, up to the first that is lent. Returns how many."""
    if queues.inline_header:
        return _post_plain(queues, frames, count, mlx5.L2_INLINE_HEADER)
    return _post_plain(queues, frames, count, 0)


@routine
def post_multi_packet(queues: Queues, frames: int, count: int) -> int:
    """One WQE for as many as fit and are alike, with the small ones inline. Returns how many."""
    has_room = free_blocks(queues) >= 2 * count + MULTI_PACKET_BLOCKS
    flags, lkey, number = Frame.at(frames).flags & SAME_REQUEST, queues.lkey, 0
    wqe = _open(queues, MULTI_PACKET_BLOCKS, flags)
    raw.store8(wqe + OPCODE, mlx5.OPCODE_MULTI_PACKET)
    item, end = wqe + WqeHeader.SIZE, wqe + mlx5.MAX_SEGMENTS * SEGMENT
    longest = LONG_ITEM - 4 if has_room else 0
    while number < count and Frame.at(frames, number).flags & SAME_REQUEST == flags:
        start, length = Frame.at(frames, number).start, Frame.at(frames, number).length
        after = item + (4 + length + SEGMENT - 1 & -SEGMENT if length <= longest else SEGMENT)
        if after > end:
            break
        if length <= longest:
            raw.copy(item, start - 4, SHORT_ITEM)
            if length > SHORT_ITEM - 4:
                raw.copy(item + SHORT_ITEM, start + SHORT_ITEM - 4, LONG_ITEM - SHORT_ITEM)
            raw.store_be32(item, mlx5.INLINE_SEG | length)
        else:
            _write_pointer(item, start, length, lkey)
        item, number = after, number + 1
    _close(queues, wqe, item)
    return number
