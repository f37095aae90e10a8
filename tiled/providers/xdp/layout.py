"""What the provider's set-up and its compiled half share."""

from typing import Final

from tiled.jit.layout import I64, U32, Array, Atomic, Layout, array
from tiled.providers.base import QueueState

AF_XDP: Final = 44
HEADROOM: Final = 256  # XDP_PACKET_HEADROOM: a received frame starts this far into its chunk
RING_NEED_WAKEUP: Final = 1
SENDER_SLOTS: Final = 64


class Descriptor(Layout):
    """struct xdp_desc"""

    offset: I64  # from the start of the pool
    length: U32
    options: U32


class Ring(Layout):
    """One of a socket's four rings. The first four fields are addresses in its mapping."""

    producer: I64
    consumer: I64
    flags: I64
    entries: I64
    mask: I64
    position: I64  # our end of it; the kernel sees the low 32 bits


class Socket(Layout, size=256):
    receive: Ring
    fill: Ring
    send: Ring
    completion: Ring
    fd: I64
    send_fd: I64
    frame_flags: I64
    zero_copy: I64
    busy_polls: Atomic  # a system call runs the driver's queue, in place of its interrupt
    flushed: I64  # the send ring's position when the kernel was last told


class Events(Layout):
    send_calls: I64
    send_dropped: I64  # taken by the kernel, then dropped: no carrier, or the far queue was full
    receive_calls: I64  # to wake the driver, or to poll it


EVENTS: Final = tuple(Events.FIELDS)


class Queues(Layout):
    """All of a tile's sockets."""

    state: QueueState
    pool: I64
    chunk_mask: I64  # clears the offset within a chunk
    events: I64
    sockets: I64  # those that can send come first
    socket_count: I64
    sender_count: I64
    current: I64  # the number of the socket that `receive` tried last
    # A zero-copy driver keeps chunks where we cannot see them, so with one we keep a ledger: a
    # byte for each 2**LEDGER_SHIFT of the pool, set while the card has the chunk there.
    ledger: I64
    spare: I64  # a stack of the addresses of free send chunks: the last one used is still cached
    spare_count: I64
    send_chunks: I64
    senders: Array[Atomic] = array(Atomic, SENDER_SLOTS)  # a socket's address, by flow hash


LEDGER_SHIFT: Final = 11
