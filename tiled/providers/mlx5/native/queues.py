"""The compiled half: WQEs, completions and doorbells.

The barriers stand where libmlx5 has them, in its cq.c and qp.c, but once for a batch.
"""

from errno import EAGAIN
from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.jit.machine import syscall_number
from tiled.providers import base
from tiled.providers.base import Frame
from tiled.providers.clock import CLOCK_SHIFT, Clock
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.layout import (
    BLOCK,
    SEGMENT,
    CompletionQueue,
    Cqe,
    DataSegment,
    Queues,
    WqeHeader,
)

SYS_READ: Final = syscall_number("read")
OP_OWN: Final = offset_of(Cqe, "op_own")
WQE_INDEX: Final = offset_of(WqeHeader, "index_opcode") + 1
INLINE_START: Final = offset_of(WqeHeader, "inline_start")
OPCODE_AND_OWNER: Final = 0xF0 | mlx5.CQE_OWNER
CHECKSUMS_OK: Final = mlx5.CQE_L3_OK | mlx5.CQE_L4_OK
SYNDROMES: Final = tuple(mlx5.SYNDROMES)  # their counters come first, and then the unknown one's
UNEXPECTED_COMPLETION: Final = mlx5.EVENTS.index("unexpected_completion")
IMPLAUSIBLE_TIMESTAMP: Final = mlx5.EVENTS.index("implausible_timestamp")
event_buffer = raw.stack(8)


@inline
def next_cqe(queue: CompletionQueue) -> int:
    return queue.entries + (queue.consumed & queue.count - 1) * queue.entry_size


@inline
def owner_bit(queue: CompletionQueue) -> int:
    """What the card writes on this lap of the ring."""
    return 1 if queue.consumed & queue.count else 0


@inline
def has_cqe(queue: CompletionQueue) -> bool:
    op_own = raw.load8_once(next_cqe(queue) + OP_OWN)
    return op_own & mlx5.CQE_OWNER == owner_bit(queue) and op_own >> 4 != mlx5.CQE_INVALID


@inline
def release_cqes(queue: CompletionQueue) -> None:
    """The store releases, so the card overwrites no CQE that is still being read."""
    raw.store32_release(queue.record, raw.swap32(queue.consumed & mlx5.CQ_INDEX_MASK))


@inline
def count_event(queues: Queues, event: int) -> None:
    counter = queues.events + 8 * event
    raw.store64_once(counter, raw.load64(counter) + 1)


@routine
def fail(queues: Queues, kind: int, detail: int) -> None:
    if not queues.state.fault.load():  # the first cause is the one to report
        queues.state.fault.release(kind << mlx5.FAULT_SHIFT | detail)


@routine
def fail_unexpected(queues: Queues, kind: int, cqe: Cqe) -> None:
    count_event(queues, UNEXPECTED_COMPLETION)
    fail(queues, kind, cqe.op_own)


@routine
def count_syndrome(queues: Queues, cqe: Cqe) -> int:
    """Return the CQE's vendor code and syndrome."""
    event = 0
    for syndrome in SYNDROMES:
        if syndrome == cqe.timestamp & 0xFF:
            break
        event += 1
    count_event(queues, event)
    return cqe.timestamp & 0xFFFF


@routine
def receive_error(queues: Queues, frame: Frame) -> int:
    """The next CQE is ours, and is no frame."""
    raw.barrier_from_device()
    cqe = Cqe.at(next_cqe(queues.received))
    if cqe.op_own >> 4 != mlx5.CQE_RESP_ERR:
        fail_unexpected(queues, mlx5.RECEIVE_UNEXPECTED, cqe)
        return 0
    slot = queues.received.consumed & queues.received.count - 1
    frame.chunk = DataSegment.at(queues.receive_ring, slot).address
    codes = count_syndrome(queues, cqe)
    # If a long frame also broke the queue, the next CQE says that its WQE was flushed.
    if codes & 0xFF == mlx5.LOCAL_LENGTH_ERROR:
        frame.flags = base.FRAME_TOO_LONG
    else:
        frame.flags = base.FRAME_ERROR
        fail(queues, mlx5.RECEIVE_FAILED, codes)
    return 1


@routine
def forget_times(queues: Queues, frames: int, count: int) -> None:
    count_event(queues, IMPLAUSIBLE_TIMESTAMP)
    for index in range(count):
        Frame.at(frames, index).flags &= ~base.HARDWARE_TIME


@routine
def mark_unverified(queue: CompletionQueue, frames: int, count: int) -> None:
    for index in range(count):
        cqe = Cqe.at(next_cqe(queue) + index * queue.entry_size)
        if cqe.hds_ip_ext & CHECKSUMS_OK != CHECKSUMS_OK:
            Frame.at(frames, index).flags &= ~base.CHECKSUM_GOOD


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
    if raw.unlikely(not is_plausible) and flags & base.HARDWARE_TIME:
        forget_times(queues, frames, count)
    return count


@inline
def refill(address: int, frames: int, count: int) -> None:
    """The ring is always full, so each chunk goes where the one that came out was."""
    queues = Queues.at(address)
    queue = queues.received
    wqes = queues.receive_ring + SEGMENT * (queue.consumed & queue.count - 1)
    for index in range(count):
        DataSegment.at(wqes, index).address = Frame.at(frames, index).chunk
    queue.consumed += count
    release_cqes(queue)
    # The card must see the new addresses, and the room for their completions, before the index.
    raw.barrier_to_device()
    posted = queue.consumed + queue.count
    raw.store32_once(queues.rq_doorbell_record, raw.swap32(posted & mlx5.WQ_INDEX_MASK))


@inline
def reserve(address: int, frames: int, limit: int) -> int:
    """Each block of the ring has a buffer, which is free once the block's batch has completed."""
    queues = Queues.at(address)
    index, mask, buffers, stride = queues.posted, queues.send_mask, queues.buffers, queues.stride
    count = min(limit, mask + 1 - (index - queues.completed))
    before_end = min(count, mask + 1 - (index & mask))
    for number in range(before_end):
        Frame.at(frames, number).start = buffers + ((index & mask) + number) * stride
    for number in range(count - before_end):
        Frame.at(frames, before_end + number).start = buffers + number * stride
    return count


@inline
def blocks_of(segments: int) -> int:
    return (segments * SEGMENT + BLOCK - 1) // BLOCK


@inline
def wqe_at(queues: Queues, index: int) -> int:
    return queues.send_ring + BLOCK * (index & queues.send_mask)


@routine
def move_inline(queues: Queues, following: int) -> None:
    """Put the last WQE's frame in the WQE itself, if that leaves room for those to come."""
    index = queues.posted - 1
    wqe = wqe_at(queues, index)
    head = WqeHeader.at(wqe)
    rest = wqe + SEGMENT * ((head.number_segments & 0xFF) - 1)
    frame, length = DataSegment.at(rest).address, DataSegment.at(rest).byte_count
    used = max(index + following - queues.completed, index & queues.send_mask)  # in one piece
    if used + mlx5.MAX_INLINE_BLOCKS > queues.send_mask + 1:
        return
    raw.store_be32(rest, mlx5.INLINE_SEG | length)
    raw.copy(rest + 4, frame, length)
    head.number_segments += (4 + length - 1) // SEGMENT
    queues.inline_end = queues.posted = index + blocks_of(head.number_segments & 0xFF)


@inline
def write_wqes(queues: Queues, frames: int, count: int, header: int) -> None:
    ring, mask, lkey, first = queues.send_ring, queues.send_mask, queues.lkey, queues.posted
    for number in range(count):
        frame, index = Frame.at(frames, number), first + number
        wqe, start, length = ring + BLOCK * (index & mask), frame.start, frame.length
        raw.copy(wqe, address_of(queues.heads[frame.flags & base.SEND_CHECKSUM]), WqeHeader.SIZE)
        raw.store_be16(wqe + WQE_INDEX, index)
        data = wqe + WqeHeader.SIZE
        if header:
            raw.copy(wqe + INLINE_START, start, header)
            data += SEGMENT
        raw.store_be64(data, length - header << 32 | lkey)
        DataSegment.at(data).address = start + header
    queues.posted = first + count


@routine
def post(queues: Queues, frames: int, count: int) -> None:
    if queues.inline_header:
        write_wqes(queues, frames, count, mlx5.L2_INLINE_HEADER)
    else:
        write_wqes(queues, frames, count, 0)


@inline
def submit(address: int, frames: int, count: int) -> None:
    queues = Queues.at(address)
    # A small frame that opens a batch travels in its WQE, which spares the card a second trip
    # over the bus. Within a batch those trips overlap, and the copy would only cost us time.
    if queues.posted == queues.flushed and Frame.at(frames).length <= mlx5.MAX_INLINE_FRAME:
        post(queues, frames, 1)
        frames, count = frames + Frame.SIZE, count - 1
        move_inline(queues, count)
    post(queues, frames, count)


@inline
def flush(address: int) -> None:
    queues = Queues.at(address)
    if queues.posted == queues.flushed:
        return
    is_alone = queues.posted == queues.inline_end  # every other WQE takes one block
    queues.last_wqe = wqe_at(queues, queues.flushed if is_alone else queues.posted - 1)
    queues.flushed = queues.posted
    WqeHeader.at(queues.last_wqe).flags = mlx5.WQE_CTRL_CQ_UPDATE
    # The card may fetch WQEs as soon as the doorbell record names them.
    raw.barrier_to_device()
    raw.store32_once(queues.sq_doorbell_record, raw.swap32(queues.posted & mlx5.WQ_INDEX_MASK))
    # The BlueFlame register is write-combining: the first flush keeps its store behind the
    # doorbell record's, and the second sends it on its way.
    raw.flush_mmio()
    raw.store64_once(queues.register, raw.load64(queues.last_wqe))
    raw.flush_mmio()
    queues.register ^= queues.blueflame_half


@inline
def complete(address: int) -> int:
    """A CQE completes every WQE up to the one that it names."""
    queues = Queues.at(address)
    queue = queues.sent
    while has_cqe(queue):
        raw.barrier_from_device()  # as in `receive`
        cqe = Cqe.at(next_cqe(queue))
        ahead = cqe.wqe_counter - queues.completed & mlx5.WQ_INDEX_MASK
        if raw.unlikely(cqe.op_own >> 4 == mlx5.CQE_REQ_ERR):
            fail(queues, mlx5.SEND_FAILED, count_syndrome(queues, cqe))
        elif cqe.op_own >> 4 != mlx5.CQE_REQ or ahead >= queues.flushed - queues.completed:
            fail_unexpected(queues, mlx5.SEND_UNEXPECTED, cqe)
        else:
            wqe = wqe_at(queues, cqe.wqe_counter)
            queues.completed += ahead + blocks_of(WqeHeader.at(wqe).number_segments & 0xFF)
        queue.consumed += 1
        release_cqes(queue)
    # A broken queue completes nothing more, and nobody should wait for it.
    return 0 if queues.state.fault.load() else queues.posted - queues.completed


@routine
def arm(address: int) -> bool:
    queues = Queues.at(address)
    queue = queues.received
    wqe = (queues.wake_ups & 3) << 28 | queue.consumed & mlx5.CQ_INDEX_MASK
    raw.store32_once(queue.record + mlx5.CQ_ARM_DB, raw.swap32(wqe))
    raw.flush_mmio()  # as in `flush`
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
