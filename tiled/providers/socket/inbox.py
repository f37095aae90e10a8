"""Sets up the memory in which a tile receives from kernel sockets."""

from collections.abc import Sequence

from tiled.abi.frames import MAX_BATCH
from tiled.abi.mmsg import (
    CONTROL_SIZE,
    HEADROOM,
    OVERFLOW_STRIDE,
    OVERFLOWS_IN_A_WORKER,
    UNUSED,
    Inbox,
    Landing,
    Message,
    Name,
)
from tiled.jit.layout import address_of
from tiled.shm.mapping import Mapping


def count_filled(messages: int) -> int:
    return sum(Message.at(messages, index).length != UNUSED for index in range(MAX_BATCH))


def prepare_inbox(inbox: Inbox, chunks: Sequence[int], stride: int, tiles: int) -> Mapping:
    """Returns the overflow areas, for the caller to keep."""
    for index in range(MAX_BATCH):
        Message.at(inbox.messages, index).length = UNUSED
    inbox.capacity, inbox.chunks, inbox.parts = stride - HEADROOM, len(chunks), -1
    inbox.overflow_count = min(len(chunks), OVERFLOWS_IN_A_WORKER // tiles)
    overflow = Mapping(inbox.overflow_count * OVERFLOW_STRIDE)
    inbox.overflows = overflow.address
    for index, chunk in enumerate(chunks):
        message, incoming = Message.at(inbox.messages, index), inbox.incoming[index]
        inbox.landings[index] = Landing(chunk + HEADROOM, address_of(inbox.vectors[index]))
        message.name, message.name_length = address_of(incoming.name), Name.SIZE
        message.control, message.control_length = address_of(incoming.control), CONTROL_SIZE
    return overflow
