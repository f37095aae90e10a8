"""The records that the Python half and the compiled half share. Times are monotonic, in ns."""

from typing import Final

from tiled.abi.layout import Send
from tiled.jit.layout import I32, I64, U8, U32, Array, Layout, array
from tiled.rpc.wire import PAIR_ADDRESS, REQUEST_TYPES

MAX_LINKS: Final = 1 << 17  # a session's number is its link's place, under random bits
QUEUE_DEPTH: Final = 1 << 16  # requests that wait for a handler
BATCH: Final = 256
NEVER: Final = 1 << 62
NONE: Final = -1  # no slot

MILLISECOND: Final = 1_000_000
SHORTEST_TIMEOUT: Final = 5 * MILLISECOND
FIRST_TIMEOUT: Final = 50 * MILLISECOND
LONGEST_TIMEOUT: Final = 1000 * MILLISECOND

# Link.state. A client's link is DOWN, CONNECTING or UP.
UNUSED, DOWN, CONNECTING, UP, SERVING = range(5)

# Slot.state. A client's slot is FREE, ASKING or PULLING; a server's is never ASKING.
FREE, ASKING, PULLING, QUEUED, RUNNING, ANSWERED, FINISHED = range(7)

# Job.error, beyond the reasons that a server gives; and the status of a call that failed here.
SILENT, CANCELLED, CLIENT_CLOSED, SKIPPED, NO_MEMORY, WRONG_LENGTH = range(128, 134)
NOT_PINNED_HERE, NO_RDMA_HERE, GIVEN_UP = range(134, 137)

# Reader.stage, of a client in its handshake. Python makes the queue pair, and then connects it.
UNMADE, MADE, CONNECTED = range(3)
READ_GRAIN: Final = 20_000  # how often RDMA reads are looked at
LONGEST_DATAGRAM: Final = 1 << 16


class Counters(Layout):
    calls: I64
    handled: I64
    retransmissions: I64
    duplicates: I64
    deferred: I64
    unsent: I64
    malformed: I64
    unknown_session: I64
    unknown_type: I64
    stale: I64
    handshakes_dropped: I64
    packed: I64
    rdma_reads: I64


class Slot(Layout):
    """One request of a session's window."""

    index: I64
    state: U8
    request_type: U8
    status: U8
    is_timed: U8  # what comes next answers what was sent at `sent_at`, so it measures the path
    next: I32  # in the link's list of free slots, or of those that wait for credits
    sent_at: I64
    timeout: U32
    repeats: U32  # since the peer last answered
    due: I64
    region: I64  # the ibv_mr of the large message that is on its way, if the session has RDMA

    # The message that we send. `owner` is its bytes object, if the slot holds a reference.
    data: I64
    owner: I64
    length: U32

    # The message that we receive.
    size: U32
    inbox: I64  # its bytes object, unless it goes to the caller's memory
    target: I64
    bitmap: I64  # of the pieces that have come
    pieces: U32
    asked: U32
    got: U32

    item: U32
    job: I64


class Reader(Layout):
    """A session's queue pair, as libibverbs has it, and the functions to use on it."""

    domain: I64
    pair: I64
    completions: I64
    register: I64
    deregister: I64
    post_send: I64
    poll_cq: I64
    stage: I64
    reads: I64  # that have not completed
    is_broken: I64
    numbers_regions: I64  # the peer addresses a region by its call's index too
    address: Array[int] = array(U8, PAIR_ADDRESS)


class Link(Layout):
    """One end of a session."""

    session: I64
    state: I64
    remote: I64  # the other end's number for the session
    route: Send
    window: I64
    stride: I64
    packet: I64  # the largest datagram
    piece: I64
    wanted_window: I64
    wanted_packet: I64
    nonce: I64
    cookie: I64
    reader: I64  # 0 without RDMA

    first_index: I64
    floor: I64  # the client wants nothing more of any request up to this index
    confirmed: I64  # the floor that the server is known to have
    highest: I64

    slots: I64  # grows with use, and is freed when the session is idle
    capacity: I64
    first_free: I64
    in_flight: I64
    first_job: I64
    last_job: I64

    credits: I64
    allowance: I64  # the part of the credits that loss has left us
    asked: I64  # pieces that are on their way
    pulls: I64
    first_pull: I64
    last_pull: I64
    pull_attempt: I64  # changes when a pull is repeated
    held: I64  # bytes of large messages, on a server
    offers: I64  # large responses among them

    round_trip: I64
    deviation: I64
    timeout: I64
    longest_timeout: I64
    sampled_at: I64
    active_at: I64  # a client's last call; a server's last packet
    heard_at: I64
    probed_at: I64
    ping_attempt: I64  # of the latest PING
    is_ping_timed: I64  # its PONG has not come yet
    unanswered: I64  # probes
    unanswered_since: I64
    patience: I64
    lease: I64


class Job(Layout):
    """Calls of one type, made together. Python keeps it alive, with all that it points to."""

    request_type: I64
    count: I64
    pending: I64
    requests: I64  # a tuple of bytes
    results: I64  # a list
    statuses: I64  # the address of a byte for each call
    into: I64  # if not 0, an address and a length for each response
    is_fenced: I64  # it starts once all earlier calls have ended
    group: I64  # if not 0, a shared count of failures; after one, no further call starts
    token: I64  # if not 0, an object for `Engine.finished`
    rows: I64  # if not 0, the requests lie here side by side, in place of `requests`
    row_length: I64
    out: I64  # if not 0, the responses go here side by side
    out_length: I64
    lengths: I64  # if not 0, a word for each response's length, which may then be shorter
    ended: I64  # if not 0, a word for each call: their places, in the order that they end
    ended_count: I64
    is_reported: I64  # with `ended`: the token is in `Engine.finished`, and Python has yet to look
    started: I64
    failures: I64
    error: I64  # what ended all of it
    detail: I64
    next: I64


class Handler(Layout):
    function: I64  # a Python object
    native: I64  # or a C function of (context, Invocation) that returns a status
    context: I64
    is_quick: I64  # the last time it ran


class Invocation(Layout):
    """The request that a handler is working on. A negative status says that an exception is set."""

    request: I64
    request_length: I64
    response: I64  # room for the longest message; the handler may point it elsewhere
    response_length: I64
    is_lent: I64  # the response stays valid until `recall_loans`, so it need not be copied
    session: I64
    index: I64


class Waiting(Layout):
    session: I64
    index: I64


class Engine(Layout):
    """All of one channel's sessions."""

    port: I64  # `Port.address`
    now: I64
    events: I64  # changes when a job ends or a request is ready for its handler
    is_choked: I64  # the send ring stayed full, so this turn waits for it no more
    no_spin_until: I64
    packets: I64
    links: I64
    link_count: I64
    dues: I64  # when each link needs its timers looked at
    next_due: I64
    pulling: I64  # links
    reads: I64
    slot_bytes: I64

    # Small messages of one session gather here, until a flush sends them as one datagram.
    pack: I64
    pack_length: I64
    pack_session: I64
    pack_route: Send

    is_serving: I64
    queue: I64
    queue_head: I64
    queue_tail: I64
    scratch: I64
    held: I64
    budget: I64
    invocation: Invocation

    # Python objects, which the endpoint keeps alive.
    bytes_type: I64
    to_response: I64
    hellos: I64
    ended: I64
    finished: I64
    pairings: I64

    counters: Counters
    handlers: Array[Handler] = array(Handler, REQUEST_TYPES)
