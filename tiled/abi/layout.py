"""All that a consumer maps. docs/protocol.md and tiled.h take their numbers from here.

The daemon writes pools, rings and status blocks. A consumer writes only its control block.
"""

from typing import Final

from tiled.jit.layout import I64, U8, U16, U32, Array, Atomic, Layout, array, new_line

MAGIC: Final = int.from_bytes(b"tiled\0\0\0", "little")
LAYOUT_VERSION: Final = 2
KINDS: Final = ("pool", "ring", "status", "control", "counters", "handler")  # in segments' names
POOL, RING, STATUS, CONTROL, COUNTERS, HANDLER = range(len(KINDS))

PAGE: Final = 4096
CHUNK_SHIFT: Final = 6  # a slot names its chunk in units of 64 bytes
HEADER_ROOM: Final = 128  # what a copy ring's chunk holds beyond `max_datagram`
SLOT_BUSY: Final = -1  # never a real sequence number

# Slot.flags
HARDWARE_TIME: Final = 1
KERNEL_PATH: Final = 2
IPV6: Final = 4
TO_MANY: Final = 8  # sent to a group or by broadcast, so its destination cannot be a source
SENT: Final = 16  # a capture's copy of a frame that the channel sent
AFTER_LOSS: Final = 32  # packets were lost between the one before and this one
PLACED: Final = 64  # its data is on the consumer's board; see `tiled.abi.placing`

# Send.interface. With SEND_HAS_TOS, it holds the TOS byte too, above 23 bits of scope.
SEND_HAS_TOS: Final = 1 << 31
SEND_TOS_SHIFT: Final = 23

HUNG_UP: Final = -1  # in ConsumerControl.futex: the daemon has closed the control connection

RX_DROPS: Final = (
    "ring_full",
    "too_large",
    "no_channel",
    "malformed",
    "checksum",
    "fragment",
    "bad_source",
    "bad_tunnel",
    "card_error",
    "restart",
    "source_denied",
    "firewall_denied",
    "handler_error",
    "handler_off",
    "handler_backlog",
)
TX_DROPS: Final = (
    "no_route",
    "too_large",
    "bad_source",
    "malformed",
    "kernel_refused",
    "consumer_gone",
    "restart",
    "firewall_denied",
)
ICMP_ERRORS: Final = ("port_unreachable", "path_mtu", "unreachable")  # of datagrams that were sent
SEND_DROPS: Final = TX_DROPS + ICMP_ERRORS
PORT_UNREACHABLE, PATH_MTU = map(SEND_DROPS.index, ICMP_ERRORS[:2])
MAX_DROPS: Final = 16


class Header(Layout, size=64):
    """The start of every pool, ring, status block and control block. `magic` is written last."""

    magic: I64
    version: U32
    kind: U32
    size: I64
    label_length: I64  # the daemon's own note on what this is, in its last bytes


class Ring(Layout, size=256):
    """One channel's packets from one tile. `depth` slots follow, and then a copy ring's chunks."""

    header: Header
    depth: I64  # a power of two
    stride: I64  # of its own chunks; 0 if the chunks are in the tile's pool
    head: Atomic = new_line()  # every sequence number below this has been published
    dropped: Atomic = new_line()  # packets that found the ring full
    loss_due: I64  # the daemon's own: 1 above the sequence number that is to get AFTER_LOSS


class Slot(Layout, size=32):
    sequence: Atomic  # SLOT_BUSY while the slot or its chunk is being rewritten
    timestamp: I64  # nanoseconds since the epoch
    chunk: U32  # from the start of the pool, or of a copy ring
    interface: U32
    length: U16  # of the payload
    payload: U16  # from the start of the chunk; the UDP header is just before it
    frame_back: U16  # the Ethernet header starts this far before the payload
    ip_back: U8  # and the innermost IP header this far
    flags: U8


class ConsumerStatus(Layout, size=192):
    """What the daemon keeps for one consumer. One `TileStatus` for each of its tiles follows."""

    header: Header
    tiles: I64
    rings: I64
    has_cursor: I64  # 0 for an observer or a sender
    max_datagram: I64
    send_ring_size: I64  # a power of two; 0 if it may not send
    control_stride: I64  # from one `TileControl` to the next
    upstream_lost: I64  # lost before the tiles that serve it, since it attached
    missed: I64  # packets for its name or its earlier attachment that its rings never held
    missed_booked: I64  # the daemon's own: how many of those a successor need not be told of


class TileStatus(Layout, size=320):
    first_sibling: I64  # the tiles of this one's interface start here
    siblings: I64
    placed: Atomic  # not 0 once the tile has set `cursor` and `dropped_before`
    cursor: Atomic  # where the consumer starts; later, the tile's copy of the control block's
    dropped_before: I64  # the ring's `dropped` when the consumer came
    overwritten: I64  # what it missed while it was away
    parked: Atomic = new_line()  # changes when the tile stops watching the send ring
    send_tail: Atomic = new_line()  # the tile no longer needs the bytes below this position
    send_taken: I64  # a successor of the tile goes on from here
    send_dropped: Array[int] = array(I64, MAX_DROPS, new_line=True)  # by SEND_DROPS


class ConsumerControl(Layout, size=128):
    """What one consumer writes. One `TileControl` for each of its tiles follows."""

    header: Header
    asleep: Atomic = new_line()  # changes when the consumer wants its doorbell rung
    futex: Atomic  # above 0 while it waits there. Its waker stores 0, or HUNG_UP.


class TileControl(Layout, size=128):
    """The send ring follows, and after it room for the last record to run past the end."""

    cursor: Atomic  # the consumer has released every sequence number below this
    ring_at: Atomic  # the consumer wants no doorbell while the ring's head is below this
    wake_at: Atomic  # the same for its futex
    send_head: Atomic = new_line()  # bytes ever written to the send ring


class Send(Layout, size=48):
    """One datagram in a send ring. The payload follows, padded to a multiple of SEND_ALIGN.

    An address is 16 bytes in network order; an IPv4 one is `::ffff:a.b.c.d`.
    """

    destination_high: I64
    destination_low: I64
    source_high: I64  # both words 0: the route's address
    source_low: I64
    destination_port: U16
    source_port: U16  # 0: the channel's first port
    interface: U32  # the scope of a link-local address, else 0; and see SEND_HAS_TOS
    length: I64


SEND_ALIGN: Final = 16
SEND_RING_SIZE: Final = 1 << 19
SEND_OVERRUN: Final = (1 << 16) + 256  # the longest record, and what a tile may read beyond one
