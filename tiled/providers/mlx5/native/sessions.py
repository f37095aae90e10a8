"""Receiving with compressed completions, striding queues, or both.

A *session* is a title CQE and arrays of mini entries, and takes as many slots as it has frames. The
card leaves the other slots as they were. So we mark each slot that it did write as invalid once we
have read it, and then none can look like an entry on a later lap.
"""

from typing import Final

from tiled.abi.frames import CHECKSUM_GOOD, Frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.layout import (
    CompletionQueue,
    Cqe,
    DataSegment,
    Queues,
)
from tiled.providers.mlx5.native.completions import (
    CHECKSUMS_OK,
    OP_OWN,
    fail_unexpected,
    has_cqe,
    next_cqe,
    note_progress,
    note_receive_error,
    release_cqes,
)

BYTE_COUNT: Final = offset_of(Cqe, "byte_count")
INVALID: Final = mlx5.CQE_INVALID << 4
LAST_MINI: Final = mlx5.MINIS_IN_A_SLOT - 1
STRIDES_MASK: Final = (1 << mlx5.STRIDES_SHIFT) - 1


@inline
def _slot(queue: CompletionQueue, ahead: int) -> int:
    return queue.entries + (queue.consumed + ahead & queue.count - 1) * queue.entry_size


@inline
def _strides_in(byte_count: int) -> int:
    return byte_count >> 16 & 0x3FFF


@inline
def _describe(queues: Queues, words: int, count: int, into: int, flags: int, strided: bool) -> int:
    """Of `count` byte counts, a mini entry apart. Returns the address of the next `Frame`."""
    position, mask = queues.position, queues.received.count - 1
    ring, strides, first = queues.receive_ring, queues.strides, into
    for index in range(count):
        word, frame = raw.load_be32(words + mlx5.MINI_SIZE * index), Frame.at(into)
        if strided:
            start = strides + ((position & mask) << mlx5.STRIDE_SHIFT)
            frame.chunk, position = 0, position + _strides_in(word)
            into += Frame.SIZE * (1 - (word >> 31))  # a filler holds no frame
            word &= 0xFFFF
        else:
            frame.chunk = start = DataSegment.at(ring, position & mask).address
            position, into = position + 1, into + Frame.SIZE
        raw.prefetch(start)
        frame.start, frame.length, frame.flags = start, word, flags
    queues.position = position
    queues.described += (into - first) // Frame.SIZE if strided else count
    return into


@inline
def _finish(queues: Queues, cqe: Cqe, slots: int) -> None:
    queues.received.consumed += slots
    note_progress(queues, queues.described)
    # Only now, or it would hide the entries after it from the next worker.
    raw.store32_release(address_of(cqe) + OP_OWN - 3, raw.swap32(INVALID))
    queues.session_done, queues.settled = 0, queues.position


@routine
def _take_error(queues: Queues, cqe: Cqe, frame: Frame) -> int:
    if not note_receive_error(queues, cqe, frame):
        return 0
    slot = queues.position & queues.received.count - 1
    frame.chunk = 0 if queues.has_strides else DataSegment.at(queues.receive_ring, slot).address
    queues.position += _strides_in(cqe.byte_count) if queues.has_strides else 1
    queues.described += 1
    _finish(queues, cqe, 1)
    return 1


@inline
def _take_session(
    queues: Queues, title: Cqe, into: int, room: int, flags: int, strided: bool
) -> int:
    total, done = title.byte_count, queues.session_done
    end = min(total, done + room)
    while done < end:
        minis, first = _slot(queues.received, max(done & ~LAST_MINI, 1)), done & LAST_MINI
        count = min(end - done, mlx5.MINIS_IN_A_SLOT - first)
        if count == mlx5.MINIS_IN_A_SLOT:
            into = _describe(queues, minis + 4, mlx5.MINIS_IN_A_SLOT, into, flags, strided)
        else:
            into = _describe(
                queues, minis + mlx5.MINI_SIZE * first + 4, count, into, flags, strided
            )
        done += count
        if done & LAST_MINI == 0 or done == total:
            raw.store8(minis + OP_OWN, INVALID)
    queues.session_done = done
    if done == total:
        _finish(queues, title, total)
        queues.sessions += 1
    return into


@inline
def _receive(queues: Queues, frames: int, limit: int, strided: bool) -> int:
    queue, into, end = queues.received, frames, frames + limit * Frame.SIZE
    while into != end and has_cqe(queue):
        raw.barrier_from_device()  # the title's last byte is written after all of its session
        cqe = Cqe.at(next_cqe(queue))
        if raw.unlikely(cqe.op_own >> 4 != mlx5.CQE_RESP_SEND):
            into += Frame.SIZE * _take_error(queues, cqe, Frame.at(into))
            break
        is_session = cqe.op_own & mlx5.CQE_COMPRESSED == mlx5.CQE_COMPRESSED
        wrong = cqe.wqe_counter ^ queues.settled & (STRIDES_MASK if strided else mlx5.WQ_INDEX_MASK)
        if strided and cqe.byte_count >> 31:  # DPDK and mlx5e read no filler's index either
            wrong = 0
        if raw.unlikely(wrong != 0 or (is_session and not 1 < cqe.byte_count <= queue.count)):
            fail_unexpected(queues, mlx5.RECEIVE_UNEXPECTED, cqe)
            break
        flags = queues.receive_flags
        if raw.unlikely(cqe.hds_ip_ext & CHECKSUMS_OK != CHECKSUMS_OK):
            flags &= ~CHECKSUM_GOOD
        if is_session:
            into = _take_session(queues, cqe, into, (end - into) // Frame.SIZE, flags, strided)
        else:
            into = _describe(queues, address_of(cqe) + BYTE_COUNT, 1, into, flags, strided)
            _finish(queues, cqe, 1)
    return (into - frames) // Frame.SIZE


@routine
def receive(queues: Queues, frames: int, limit: int) -> int:
    if queues.has_strides:
        return _receive(queues, frames, limit, True)
    return _receive(queues, frames, limit, False)


@routine
def refill(queues: Queues, frames: int, count: int) -> None:
    """What an unfinished session has used stays out, so the completion queue cannot overrun."""
    ring, mask, first = queues.receive_ring, queues.received.count - 1, queues.position - count
    posted = queues.settled + mask + 1
    if queues.has_strides:
        posted >>= mlx5.STRIDES_SHIFT
    else:
        for index in range(count):
            DataSegment.at(ring, first + index & mask).address = Frame.at(frames, index).chunk
    release_cqes(queues.received)
    raw.barrier_to_device()  # as in `receiving.refill`
    raw.store32_once(queues.rq_doorbell_record, raw.swap32(posted & mlx5.WQ_INDEX_MASK))
