"""Reading a completion queue, and the faults that it may tell of."""

from typing import Final

from tiled.abi.frames import FRAME_ERROR, FRAME_TOO_LONG, Frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import offset_of
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.layout import (
    CompletionQueue,
    Cqe,
    Queues,
)

OP_OWN: Final = offset_of(Cqe, "op_own")
CHECKSUMS_OK: Final = mlx5.CQE_L3_OK | mlx5.CQE_L4_OK
SYNDROMES: Final = tuple(mlx5.SYNDROMES)  # their counters come first, and then the unknown one's
UNEXPECTED_COMPLETION: Final = mlx5.EVENTS.index("unexpected_completion")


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
def note_progress(queues: Queues, frames: int) -> None:
    """For `backlog.abandoned_frames`, should this worker be killed."""
    index = queues.received.consumed & mlx5.CQ_INDEX_MASK
    raw.store64_once(queues.progress, frames << mlx5.PROGRESS_SHIFT | index)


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
def note_receive_error(queues: Queues, cqe: Cqe, frame: Frame) -> bool:
    """Of a CQE that is no frame. Returns whether it stands for one that was lost."""
    if cqe.op_own >> 4 != mlx5.CQE_RESP_ERR:
        fail_unexpected(queues, mlx5.RECEIVE_UNEXPECTED, cqe)
        return False
    codes = count_syndrome(queues, cqe)
    is_too_long = codes & 0xFF == mlx5.LOCAL_LENGTH_ERROR
    frame.flags = FRAME_TOO_LONG if is_too_long else FRAME_ERROR
    # If another error also broke the queue, the next CQE says that its WQE was flushed.
    if codes & 0xFF in mlx5.BREAKS_THE_QUEUE:
        fail(queues, mlx5.RECEIVE_FAILED, codes)
    return True
