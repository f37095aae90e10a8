"""What the provider's set-up and its compiled half share."""

from typing import Final

from tiled.abi.frames import QueueState
from tiled.jit.layout import I64, U16, U32, Array, Atomic, Layout, array

AF_XDP: Final = 44
HEADROOM: Final = 256  # XDP_PACKET_HEADROOM: a received frame starts this far into its chunk
FRAMING: Final = 26  # what drivers allow around the MTU: Ethernet, two tags and the CRC
SMALL_CHUNK, LARGE_CHUNK = 2048, 4096  # the only sizes that AF_XDP takes
SENDER_SLOTS: Final = 64

# Descriptor.options
CONTINUED: Final = 1  # XDP_PKT_CONTD: another piece of the frame follows
HAS_METADATA: Final = 2  # XDP_TX_METADATA
OFFSET_SHIFT: Final = 48  # with unaligned chunks, the offset within the chunk is above this bit

TIMESTAMP: Final = 8  # bytes that the program puts in front of a frame: the card's time, or 0
METADATA_ROOM: Final = 64  # in front of a frame to send, which then still starts a cache line
JOINED_FRAMES: Final = 64  # the most in one batch that came in pieces


class SendMetadata(Layout, size=16):
    """struct xsk_tx_metadata"""

    flags: I64
    checksum_start: U16
    checksum_offset: U16


ASK_FOR_CHECKSUM: Final = 2  # XDP_TXMD_FLAGS_CHECKSUM


class Descriptor(Layout):
    """struct xdp_desc"""

    offset: I64  # from `Socket.base`
    length: U32
    options: U32


class Ring(Layout):
    """One of a socket's four rings. The first three fields are addresses in its mapping."""

    producer: I64
    consumer: I64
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
    base: I64  # the start of the memory that it registered, or shares
    frame_flags: I64  # with BORROWED if its chunks are its own, and can never be a slot's
    is_plain: I64  # each frame is one chunk of the pool
    clock: Atomic  # the address of the current Clock; 0 if frames carry no time
    zero_copy: I64
    always_asks: I64  # for a checksum. The card then leaves a right one as it is.
    busy_polls: Atomic  # a system call runs the driver's queue, in place of its interrupt
    flushed: I64  # the send ring's position when the kernel was last told


class Events(Layout):
    send_calls: I64
    send_dropped: I64  # taken by the kernel, then dropped: no carrier, or the far queue was full
    receive_calls: I64  # to poll the driver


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
    joined: I64  # JOINED_FRAMES buffers of `buffer_size`, for frames that came in pieces
    max_frame: I64
    buffer_size: I64
    send_area: I64  # buffers of `buffer_size`
    spare: I64  # a stack of the free ones, as frames' addresses: the last one used is still cached
    spare_count: I64
    piece: I64  # the most bytes in one descriptor; 0 if every frame fits one
    pieces_out: I64  # with `piece`, a byte for each send buffer: how many the kernel still has
    senders: Array[Atomic] = array(Atomic, SENDER_SLOTS)  # a socket's address, by flow hash


LEDGER_SHIFT: Final = 11
