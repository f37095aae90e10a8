"""A consumer's private records, which its Python and its compiled code share."""

from typing import Final

from tiled.jit.layout import I64, U8, U16, U32, Array, Atomic, Layout, array

HEADER_BYTES: Final = 40  # a `Send` without its length
KEY_WORDS: Final = 6  # such a header for the reply to a packet, and the packet's TO_MANY flag
CACHED_ADDRESSES: Final = 4096
HEARD_PEERS: Final = 4096
OBSERVER_ROOM: Final = 4 << 20
ANNOUNCE_EVERY: Final = 64  # so that the tile can start on a long batch
MAX_COMPILED_BATCH: Final = 4096
CLOCK_COARSE: Final = 6  # CLOCK_MONOTONIC_COARSE, which Python does not name

ANY_COUNT: Final = 1 << 62  # of interrupts, for a sleep that does not mind earlier ones

# What sending returns in place of a length or a count.
FULL, TOO_LARGE = -1, -2

ROWS, PACKETS, BUFFERS = range(3)  # TxRequest.kind

# What a user's compiled function asks of Python, and the answer when that raised.
(
    TURN,
    WAIT_FOR_PACKETS,
    WAIT_FOR_ROOM,
    BEFORE_SENDING,
    AFTER_SENDING,
    COUNT_LOST,
    COUNT_OUTAGES,
    REFUSE,
    BAD_LENGTHS,
    STALE,
    COUNT_UPSTREAM_LOST,
    WAIT_FOR_ANY,
) = range(12)
FAILED: Final = -1


class RxRing(Layout):
    """Our end of a ring that a tile publishes into."""

    cursor: I64  # the next sequence number to read
    head: I64  # the ring's, when we last looked
    ring: I64
    mask: I64
    base: I64  # what its slots count their chunks from, as an offset from `Session.origin`
    release: I64  # the address of our cursor on the control block; 0 for an observer
    first_sibling: I64
    after_loss: I64  # we missed the packets before the cursor, and no slot says so


class TxRing(Layout):
    """Our end of a send ring."""

    head: I64
    limit: I64  # there is room below this position
    ring: I64
    size: I64
    control: I64  # its TileControl
    status: I64  # its TileStatus
    doorbell: I64
    rang_for: I64  # the tile's `parked` when we last rang its doorbell
    ring_by: I64  # when to ring again even if that has not changed, on the coarse clock
    siblings: I64


class Packet(Layout, size=32):
    """One packet of a batch. Its fields lie where a `Slot` has them."""

    offset: I64  # of the payload, from `Session.origin`
    timestamp: I64
    chunk: U32
    interface: U32
    length: U16
    payload: U16
    frame_back: U16
    ip_back: U8
    flags: U8


class AddressRecord(Layout, size=28, packed=True):
    """An item of `Batch.sources` and `Batch.destinations`."""

    high: I64
    low: I64
    ipv4: U32
    scope: U32
    port: U16


class Reading(Layout):
    """The rings that one attachment reads."""

    source_count: I64
    sources: I64
    origin: I64  # what the offsets of its packets count from
    scratch: I64  # an observer's copies go to this offset from `origin`; 0 for a consumer
    frames: I64  # the Python object that keeps those packets' memory mapped


class Sending(Layout):
    """The send rings of one attachment."""

    sink_count: I64
    sinks: I64
    max_datagram: I64
    has_interfaces: I64  # the tiles belong to more than one interface


class Session(Layout):
    """Lasts as long as its channel. With no sources and no sinks, every call finds nothing."""

    source_count: I64  # these five as in a `Reading`
    sources: I64
    origin: I64
    scratch: I64
    frames: I64
    unreleased: I64  # a bit for each source whose cursor is ahead of the control block's
    generation: I64  # changes with each receive
    overwritten: I64  # an observer's losses
    next_reading: I64  # a `Reading` for when these rings, of a remade channel, are read out
    leftovers_until: I64  # the last generation that may look into earlier rings; -1 for none

    sink_count: I64  # these four as in a `Sending`
    sinks: I64
    max_datagram: I64
    has_interfaces: I64
    unannounced: I64  # a bit for each sink whose head is ahead of the control block's
    doorbell_failed: I64  # a write to a doorbell failed, so the daemon may be gone

    # See `tiled.client.native.waiting`.
    control: I64  # the ConsumerControl; 0 where no tile wakes us
    link: I64  # the control connection; -1 unless a daemon is known to have its other end
    longest_wait: I64  # in nanoseconds
    ticket: I64  # what we last stored in the futex
    sleepers: I64  # threads that wait there
    has_unwoken: I64  # some of them may not know yet that their ticket is gone
    interrupts: I64  # how often this process has woken them itself
    pollers: I64  # threads that wait for the doorbells
    flag: I64  # an eventfd that is readable while a receive would not wait; -1 for none
    is_raised: I64
    never_waits: I64  # a receive raises instead, or fills the ring itself

    is_shared: I64  # with a user's compiled code; see `tiled.client.native.locking`
    tickets: Atomic
    serving: Atomic

    make_address: I64  # Python objects, which the channel keeps alive
    addresses: I64
    no_frames: I64  # those of a batch while there are no rings
    address_keys: Array[int] = array(I64, CACHED_ADDRESSES * KEY_WORDS)
    heard: Array[int] = array(U8, HEARD_PEERS)  # the first tile of the interface, by peer


class ThreadContext(Layout):
    """One thread's use of a session from a user's compiled code."""

    session: I64
    receive: I64  # addresses in `native.numba_calls`, kept here so that numba can cache its callers
    send: I64
    wait_for_any: I64
    ask_python: I64

    packets: I64  # the last batch
    origin: I64
    generation: I64

    is_main_thread: I64
    is_offline: I64  # its ring is filled only when Python is asked to wait
    next_turn: I64  # when to let signal handlers and other threads run
    next_look: I64  # when a receive that spins next checks for an outage

    since: I64  # the arguments of a request to Python
    deadline: I64
    longest: I64
    minimum: I64
    others: I64  # the addresses of the contexts to wait for
    other_count: I64
    serve: I64  # Python objects: what answers, and where its error goes
    errors: I64
    error_name: I64


class TxRequest(Layout):
    """Many datagrams to send."""

    count: I64
    headers: I64  # `Send`s without their lengths; 0 to answer each of `packets`
    header_step: I64  # from one header to the next; 0 if one serves them all
    kind: I64  # where the payloads are: ROWS, PACKETS or BUFFERS
    packets: I64
    origin: I64
    rows: I64  # the rows of an array, or a Py_buffer for each payload
    width: I64
    lengths: I64  # an int64 for each row; 0 for whole rows
    heads: I64  # bytes to put in front of each payload
    head_width: I64
    head_step: I64  # from one to the next; 0 if one serves them all
    marks: I64  # for answers: the bits of `Send.interface` that set their TOS
