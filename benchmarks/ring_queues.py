"""The in-memory provider, with each frame written anew, as a card or testpmd would write it."""

from benchmarks.loop_layout import MemoryQueue
from benchmarks.loop_queues import arm, complete, disarm, flush, refill, reserve, submit
from tiled.abi.frames import Frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline

__all__ = ["arm", "complete", "disarm", "flush", "receive", "refill", "reserve", "submit"]

PAYLOAD = 42


@inline
def receive(queues: int, frames: int, limit: int) -> int:
    queue = MemoryQueue.at(queues)
    chunks, mask, position = queue.chunks, queue.mask, queue.position
    for index in range(limit):
        frame, start = Frame.at(frames, index), raw.load64(chunks + 8 * ((position + index) & mask))
        frame.chunk, frame.start, frame.length, frame.flags = (
            start,
            start,
            queue.length,
            queue.flags,
        )
        raw.prefetch_for_write(start)  # the consumer's core had it last
    for index in range(limit):
        start = Frame.at(frames, index).start
        raw.copy(start, queue.template, 64)
        raw.store64(start + PAYLOAD, position + index)
    return limit
