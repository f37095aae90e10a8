"""The queues' functions, callable from Python, and a loop that measures them."""

import time

from tiled.abi.frames import MAX_BATCH, SEND_HEADERS_SHIFT, SEND_LENT, Frame
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export
from tiled.jit.layout import address_of
from tiled.providers.mlx5.native import queues as card

frame_space = raw.stack(Frame.SIZE)


@export
def receive(queues: int, frames: int, limit: int) -> int:
    return card.receive(queues, frames, limit)


@export
def refill(queues: int, frames: int, count: int) -> None:
    card.refill(queues, frames, count)


@export
def submit(queues: int, data: int, length: int, flags: int) -> bool:
    frame = Frame.at(frame_space())
    if not card.reserve(queues, address_of(frame), 1):
        return False
    raw.copy(frame.start, data, length)
    frame.length, frame.flags = length, flags
    card.submit(queues, address_of(frame), 1)
    return True


@export
def lend(queues: int, data: int, length: int, headers: int, key: int) -> bool:
    """`data` is in memory that `key` names."""
    frame = Frame.at(frame_space())
    if not card.reserve(queues, address_of(frame), 1):
        return False
    raw.copy(frame.start, data, headers)
    frame.chunk, frame.timestamp = data + headers, key
    frame.length, frame.flags = length, SEND_LENT | headers << SEND_HEADERS_SHIFT
    card.submit(queues, address_of(frame), 1)
    return True


@export
def submit_many(queues: int, frames: int, data: int, step: int, count: int) -> int:
    """Each frame follows its length and its flags. Returns how many the queue took."""
    count = card.reserve(queues, frames, count)
    for index in range(count):
        frame, at = Frame.at(frames, index), data + index * step
        frame.length, frame.flags = raw.load32(at), raw.load32(at + 4)
        raw.copy(frame.start, at + 8, frame.length)
    if count:
        card.submit(queues, frames, count)
    return count


@export
def flush(queues: int) -> None:
    card.flush(queues)


@export
def complete(queues: int) -> int:
    return card.complete(queues)


@export
def arm(queues: int) -> bool:
    return card.arm(queues)


@export
def disarm(queues: int) -> None:
    card.disarm(queues)


@export
def pump(
    sender: int, receiver: int, frames: int, data: int, length: int, count: int, deadline: int
) -> int:
    """Send one frame `count` times, with a few batches in flight. Return how many arrived."""
    sent = received = 0
    while received < count and raw.clock_ns(time.CLOCK_MONOTONIC) < deadline:
        limit = min(min(sent + 64, received + MAX_BATCH), count)
        while sent < limit and submit(sender, data, length, 0):
            sent += 1
        flush(sender)
        complete(sender)
        arrived = receive(receiver, frames, MAX_BATCH)
        if arrived:
            refill(receiver, frames, arrived)
            received += arrived
    return received
