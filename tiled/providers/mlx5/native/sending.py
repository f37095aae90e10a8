"""The send queue: buffers, doorbells and completions."""

from tiled.abi.frames import SEND_LENT, Frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.layout import (
    BLOCK,
    Cqe,
    Queues,
    WqeHeader,
)
from tiled.providers.mlx5.native import requests
from tiled.providers.mlx5.native.completions import (
    count_syndrome,
    fail,
    fail_unexpected,
    has_cqe,
    next_cqe,
    release_cqes,
)
from tiled.providers.mlx5.native.requests import blocks_of, free_blocks, wqe_at


@inline
def reserve(address: int, frames: int, limit: int) -> int:
    """A buffer is free once its batch has completed. Any frame can be sent in two blocks."""
    queues = Queues.at(address)
    index, mask, buffers, stride = (
        queues.state.submitted,
        queues.buffer_mask,
        queues.buffers,
        queues.stride,
    )
    count = min(limit, mask + 1 - (index - queues.state.finished))
    count = max(0, min(count, free_blocks(queues) >> 1))
    before_end = min(count, mask + 1 - (index & mask))
    for number in range(before_end):
        Frame.at(frames, number).start = buffers + ((index & mask) + number) * stride
    for number in range(count - before_end):
        Frame.at(frames, before_end + number).start = buffers + number * stride
    return count


@inline
def submit(address: int, frames: int, count: int) -> None:
    queues = Queues.at(address)
    queues.state.submitted += count
    # A small frame that opens a batch travels in its WQE, which spares the card a second trip
    # over the bus. Within a batch those trips overlap, and the copy would only cost us time.
    is_first = queues.posted == queues.flushed and not queues.multi_packet
    if is_first and Frame.at(frames).length <= mlx5.MAX_INLINE_FRAME:
        requests.post_inline(queues, Frame.at(frames))
        frames, count = frames + Frame.SIZE, count - 1
    while count:
        if Frame.at(frames).flags & SEND_LENT:
            done = requests.post_lent(queues, frames, count)
        elif queues.multi_packet:
            done = requests.post_multi_packet(queues, frames, count)
        else:
            done = requests.post_plain(queues, frames, count)
        frames, count = frames + done * Frame.SIZE, count - done


@routine
def copy_to_register(queues: Queues, blocks: int) -> None:
    """BlueFlame: the card need not fetch the WQE. The stores go by rising address, as rdma-core's
    `mmio_memcpy_x64` demands: a write-combining buffer may be flushed before it is full."""
    for block in range(blocks):
        source, target = wqe_at(queues, queues.last_wqe + block), queues.register + BLOCK * block
        for word in range(0, BLOCK, 8):
            raw.store64_once(target + word, raw.load64(source + word))


@inline
def flush(address: int) -> None:
    queues = Queues.at(address)
    blocks = queues.posted - queues.flushed
    if not blocks:
        return
    wqe, is_alone = wqe_at(queues, queues.last_wqe), queues.last_wqe == queues.flushed
    raw.store64(queues.marks + 8 * (queues.last_wqe & queues.send_mask), queues.state.submitted)
    queues.flushed = queues.posted
    WqeHeader.at(wqe).flags = mlx5.WQE_CTRL_CQ_UPDATE
    # The card may fetch WQEs as soon as the doorbell record names them.
    raw.barrier_to_device()
    raw.store32_once(queues.sq_doorbell_record, raw.swap32(queues.posted & mlx5.WQ_INDEX_MASK))
    # The BlueFlame register is write-combining: the first flush keeps its store behind the
    # doorbell record's, and the second sends it on its way.
    raw.flush_mmio()
    if raw.unlikely(is_alone and blocks <= queues.blueflame_blocks):
        copy_to_register(queues, blocks)
    else:
        raw.store64_once(queues.register, raw.load64(wqe))
    raw.flush_mmio()
    queues.register ^= queues.blueflame_half


@inline
def complete(address: int) -> int:
    """A CQE completes every WQE up to the one that it names."""
    queues = Queues.at(address)
    queue = queues.sent
    while has_cqe(queue):
        raw.barrier_from_device()  # as in `receiving.receive`
        cqe = Cqe.at(next_cqe(queue))
        ahead = cqe.wqe_counter - queues.completed & mlx5.WQ_INDEX_MASK
        if raw.unlikely(cqe.op_own >> 4 == mlx5.CQE_REQ_ERR):
            fail(queues, mlx5.SEND_FAILED, count_syndrome(queues, cqe))
        elif cqe.op_own >> 4 != mlx5.CQE_REQ or ahead >= queues.flushed - queues.completed:
            fail_unexpected(queues, mlx5.SEND_UNEXPECTED, cqe)
        else:
            wqe = wqe_at(queues, cqe.wqe_counter)
            queues.completed += ahead + blocks_of(WqeHeader.at(wqe).number_segments & 0xFF)
            mark = queues.marks + 8 * (cqe.wqe_counter & queues.send_mask)
            queues.state.finished = raw.load64(mark)
        queue.consumed += 1
        release_cqes(queue)
    queues.state.unsent = queues.state.submitted - queues.state.finished
    # A broken queue completes nothing more, and nobody should wait for it.
    return 0 if queues.state.fault.load() else queues.posted - queues.completed
