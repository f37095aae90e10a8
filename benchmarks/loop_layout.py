from tiled.abi.frames import QueueState
from tiled.jit.layout import I64, Layout


class MemoryQueue(Layout):
    """A receive queue that is always full. Every chunk of the pool holds the same frame."""

    state: QueueState
    chunks: I64  # the address of an array of addresses
    mask: I64
    position: I64
    length: I64
    flags: I64
    template: I64  # for ring_queues
