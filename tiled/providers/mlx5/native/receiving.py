"""Receiving with a completion and a chunk for each frame, and sleeping until one comes."""

from errno import EAGAIN
from typing import Final

from tiled.abi.frames import CHECKSUM_GOOD, HARDWARE_TIME, Frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.machine import syscall_number
from tiled.providers.clock import CLOCK_SHIFT, Clock
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.layout import (
    SEGMENT,
    CompletionQueue,
    Cqe,
    DataSegment,
    Queues,
)
from tiled.providers.mlx5.native import sessions
from tiled.providers.mlx5.native.completions import (
    CHECKSUMS_OK,
    OP_OWN,
    count_event,
    fail,
    fail_unexpected,
    has_cqe,
    next_cqe,
    note_progress,
    note_receive_error,
    owner_bit,
    release_cqes,
)

SYS_READ: Final = syscall_number("read")
OPCODE_AND_OWNER: Final = 0xF0 | mlx5.CQE_OWNER
IMPLAUSIBLE_TIMESTAMP: Final = mlx5.EVENTS.index("implausible_timestamp")
event_buffer = raw.stack(8)


@routine
def receive_error(queues: Queues, frame: Frame) -> int:
    """The next CQE is ours, and is no frame."""
    raw.barrier_from_device()
    slot = queues.received.consumed & queues.received.count - 1
    frame.chunk = DataSegment.at(queues.receive_ring, slot).address
    return int(note_receive_error(queues, Cqe.at(next_cqe(queues.received)), frame))


@routine
def forget_times(queues: Queues, frames: int, count: int) -> None:
    count_event(queues, IMPLAUSIBLE_TIMESTAMP)
    for index in range(count):
        Frame.at(frames, index).flags &= ~HARDWARE_TIME


@routine
def mark_unverified(queue: CompletionQueue, frames: int, count: int) -> None:
    for index in range(count):
        cqe = Cqe.at(next_cqe(queue) + index * queue.entry_size)
        if cqe.hds_ip_ext & CHECKSUMS_OK != CHECKSUMS_OK:
            Frame.at(frames, index).flags &= ~CHECKSUM_GOOD


@inline
def count_frames(queue: CompletionQueue, limit: int) -> int:
    """How many good CQEs stand in a row, up to the ring's end."""
    limit = min(limit, queue.count - (queue.consumed & queue.count - 1))
    wanted = mlx5.CQE_RESP_SEND << 4 | owner_bit(queue)
    op_own, step, count = next_cqe(queue) + OP_OWN, queue.entry_size, 0
    while count + 4 <= limit:
        differs = raw.load8_once(op_own) ^ wanted | raw.load8_once(op_own + step) ^ wanted
        differs |= raw.load8_once(op_own + 2 * step) ^ wanted
        differs |= raw.load8_once(op_own + 3 * step) ^ wanted
        if differs & OPCODE_AND_OWNER:
            break
        op_own += 4 * step
        count += 4
    while count < limit and raw.load8_once(op_own) & OPCODE_AND_OWNER == wanted:
        op_own += step
        count += 1
    return count


@inline
def receive(address: int, frames: int, limit: int) -> int:
    queues = Queues.at(address)
    queue = queues.received
    if not has_cqe(queue):
        return 0
    if queues.has_sessions:
        return sessions.receive(queues, frames, limit)
    count = count_frames(queue, limit)
    if raw.unlikely(count == 0):
        return receive_error(queues, Frame.at(frames)) if limit else 0
    # The card writes a CQE's last byte last. Nothing else in it, or in its frame, may be read
    # ahead of that byte.
    raw.barrier_from_device()

    first, step = next_cqe(queue), queue.entry_size
    last = Cqe.at(first + (count - 1) * step)
    if raw.unlikely(last.wqe_counter != queue.consumed + count - 1 & mlx5.WQ_INDEX_MASK):
        fail_unexpected(queues, mlx5.RECEIVE_UNEXPECTED, last)
        return 0
    wqes = queues.receive_ring + SEGMENT * (queue.consumed & queue.count - 1)
    clock = Clock.at(queues.clock.acquire())
    cycles, nanoseconds, scale = clock.cycles, clock.nanoseconds, clock.scale
    flags, checked = queues.receive_flags, CHECKSUMS_OK
    for index in range(count):
        cqe, frame = Cqe.at(first + index * step), Frame.at(frames, index)
        frame.chunk = frame.start = DataSegment.at(wqes, index).address
        raw.prefetch(frame.start)
        checked &= cqe.hds_ip_ext
        frame.length, frame.flags = cqe.byte_count, flags
        frame.timestamp = nanoseconds + ((cqe.timestamp - cycles) * scale >> CLOCK_SHIFT)
    if raw.unlikely(checked != CHECKSUMS_OK):
        mark_unverified(queue, frames, count)
    is_plausible = raw.below(last.timestamp - cycles + clock.reach, 2 * clock.reach)
    if raw.unlikely(not is_plausible) and flags & HARDWARE_TIME:
        forget_times(queues, frames, count)
    return count


@inline
def refill(address: int, frames: int, count: int) -> None:
    """The ring is always full, so each chunk goes where the one that came out was."""
    queues = Queues.at(address)
    if queues.has_sessions:
        sessions.refill(queues, frames, count)
        return
    queue = queues.received
    wqes = queues.receive_ring + SEGMENT * (queue.consumed & queue.count - 1)
    for index in range(count):
        DataSegment.at(wqes, index).address = Frame.at(frames, index).chunk
    queue.consumed += count
    note_progress(queues, queue.consumed)
    release_cqes(queue)
    # The card must see the new addresses, and the room for their completions, before the index.
    raw.barrier_to_device()
    posted = queue.consumed + queue.count
    raw.store32_once(queues.rq_doorbell_record, raw.swap32(posted & mlx5.WQ_INDEX_MASK))


@routine
def arm(address: int) -> bool:
    queues = Queues.at(address)
    queue = queues.received
    wqe = (queues.wake_ups & 3) << 28 | queue.consumed & mlx5.CQ_INDEX_MASK
    raw.store32_once(queue.record + mlx5.CQ_ARM_DB, raw.swap32(wqe))
    raw.flush_mmio()  # as in `sending.flush`
    raw.store64_once(queues.arm_register, raw.swap64(wqe << 32 | queues.completion_number))
    raw.flush_mmio()
    return not has_cqe(queue)


@routine
def disarm(address: int) -> None:
    queues = Queues.at(address)
    result = raw.syscall(SYS_READ, queues.wake_fd, event_buffer(), 8)
    if result > 0:
        queues.wake_ups += 1
    elif result != -EAGAIN:
        fail(queues, mlx5.CHANNEL_CLOSED, 0)
