"""A provider with no card behind it. loop_peer.c has the same one."""

from benchmarks.loop_layout import MemoryQueue
from tiled.abi.frames import Frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.providers.socket.native.queues import arm, complete, disarm, flush, reserve, submit

__all__ = ["arm", "complete", "disarm", "flush", "receive", "refill", "reserve", "submit"]


@inline
def receive(queues: int, frames: int, limit: int) -> int:
    queue = MemoryQueue.at(queues)
    chunks, mask, position = queue.chunks, queue.mask, queue.position
    length, flags = queue.length, queue.flags
    for index in range(limit):
        frame = Frame.at(frames, index)
        frame.chunk = frame.start = raw.load64(chunks + 8 * ((position + index) & mask))
        raw.prefetch(frame.start)
        frame.length, frame.flags = length, flags
    return limit


@inline
def refill(queues: int, frames: int, count: int) -> None:
    queue = MemoryQueue.at(queues)
    chunks, mask, position = queue.chunks, queue.mask, queue.position
    for index in range(count):
        raw.store64(chunks + 8 * ((position + index) & mask), Frame.at(frames, index).chunk)
    queue.position = position + count
