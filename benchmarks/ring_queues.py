"""The in-memory provider, with each frame written anew, as a card or testpmd would write it."""

from benchmarks import loop_queues
from benchmarks.loop_layout import MemoryQueue
from benchmarks.loop_queues import arm, complete, disarm, flush, refill, reserve, submit
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.providers.base import Frame

__all__ = ["arm", "complete", "disarm", "flush", "receive", "refill", "reserve", "submit"]

PAYLOAD = 42


@inline
def receive(queues: int, frames: int, limit: int) -> int:
    queue = MemoryQueue.at(queues)
    loop_queues.receive(queues, frames, limit)
    for index in range(limit):
        start = Frame.at(frames, index).start
        raw.copy(start, queue.template, 64)
        raw.store64(start + PAYLOAD, queue.position + index)
    return limit
