"""A consumer's private records, which its Python and its compiled code share."""

from typing import Final

from tiled.jit.layout import I64, U8, U16, U32, Array, Layout, array

HEADER_BYTES: Final = 40  # a `Send` without its length
KEY_WORDS: Final = 6  # such a header for the reply to a packet, and the packet's TO_MANY flag
CACHED_ADDRESSES: Final = 4096
HEARD_PEERS: Final = 4096
OBSERVER_ROOM: Final = 4 << 20

# What sending returns in place of a length or a count.
FULL, TOO_LARGE = -1, -2


class Source(Layout):
    """A ring."""

    cursor: I64  # the next sequence number to read
    head: I64  # the ring's, when we last looked
    ring: I64
    mask: I64
    base: I64  # what its slots count their chunks from, as an offset from `Session.origin`
    release: I64  # the address of our cursor on the desk; 0 for an observer
    first_sibling: I64


class Sink(Layout):
    """A send ring."""

    head: I64
    limit: I64  # there is room below this position
    ring: I64
    size: I64
    desk: I64  # its DeskTile
    account: I64  # its AccountTile
    doorbell: I64
    rang_for: I64
    siblings: I64


class Packet(Layout, size=32):
    """One of a batch. Its fields lie where a `Slot` has them."""

    offset: I64  # of the payload, from `Session.origin`
    timestamp: I64
    chunk: U32
    interface: U32
    length: U16
    payload: U16
    frame_back: U16
    ip_back: U8
    flags: U8


class Endpoint(Layout, size=28, packed=True):
    """An item of `Batch.sources` and `Batch.destinations`."""

    high: I64
    low: I64
    ipv4: U32
    scope: U32
    port: U16


class Session(Layout):
    """Lasts as long as its channel. With no sources and no sinks, every call finds nothing."""

    source_count: I64
    sources: I64
    next_source: I64
    unreleased: I64  # a bit for each source whose cursor is ahead of the desk's
    generation: I64  # changes with each receive
    origin: I64  # where all that we read is mapped
    scratch: I64  # an observer's copies go to this offset from `origin`; 0 for a consumer
    overwritten: I64  # an observer's losses
    asleep: I64  # the address of `Desk.asleep`

    sink_count: I64
    sinks: I64
    unannounced: I64  # a bit for each sink whose head is ahead of the desk's
    max_datagram: I64
    unheard: I64  # a doorbell has nobody at its other end
    has_interfaces: I64  # more than one

    make_address: I64  # Python objects, which the channel keeps alive
    addresses: I64
    address_keys: Array[int] = array(I64, CACHED_ADDRESSES * KEY_WORDS)
    heard: Array[int] = array(U8, HEARD_PEERS)  # the first tile of the interface, by peer
