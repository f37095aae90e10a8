"""What a tile knows, in the worker's private memory.

Once the loop runs, the control thread changes none of this itself: it posts `Edit`s, which the
tile applies between batches.
"""

from typing import Final

from tiled.abi.frames import MAX_BATCH, Frame
from tiled.abi.mmsg import Inbox, Outbox
from tiled.abi.parsed import Parsed
from tiled.abi.routes import Query, Route
from tiled.config.schema import MAX_SHARDS
from tiled.jit.layout import I64, U8, Array, Atomic, Layout, array, new_line

NEVER: Final = (1 << 63) - 1
MAX_READY: Final = 64
MAX_FDS: Final = 1 << 20
FLOWS: Final = 1024
BUCKET_BITS: Final = 13
TARGET_BITS: Final = 12
IDENTS: Final = 2048
LAST_SENDERS: Final = 1 << 15

WAITING: Final = -1  # a `Flow.path` beside those of a route: its datagrams stay in their ring

BY_FLOW, BY_PORT, BY_FIELD = range(3)

# The low bits of an entry of `Tile.watchers`. The rest is the record's address.
RX_SOCKET, SENDER, MAIL = 1, 2, 3
WATCHER_KIND: Final = 3

# Edit.action
STORE, PROTECT, RELEASE, FREEZE, ADD_SENDER, REMOVE_SENDER, NOTE_LOSS, FILL_HOLES = range(8)

# What `run` returns.
STOPPED, FAULTED = range(2)


class RingProducer(Layout, size=192):
    """A ring, as its tile sees it."""

    head: I64
    limit: I64  # the first sequence number that may not be written yet
    announced: I64  # the head that consumers have been told
    mask: I64
    slots: I64
    base: I64  # what slots count their chunks from
    stride: I64  # 0: it swaps
    next: I64  # the shard's next producer. One that swaps is the last.
    next_touched: I64
    placer: I64  # a `Placer`, for a copy ring whose consumer has a board; else 0
    ring: I64
    status: I64  # its consumer's TileStatus; 0 while it overwrites
    cursor: I64  # the address of the consumer's cursor; 0 while we have no control
    control: I64  # the consumer's ConsumerControl, of which we write only the futex
    woken_for: I64
    doorbell: I64
    after_loss: I64  # the sequence number that is to get that flag; NEVER for none


class TxSockets(Layout):
    """A port that a channel may send from, and its sockets; -1 for none."""

    port: I64
    fd4: I64
    fd6: I64


class TileChannel(Layout):
    max_datagram: I64
    hook: I64  # of its handler; 0 for none
    sources: I64  # a NetworkTable; 0 for any
    shards: I64
    shard_by: I64
    field_offset: I64
    field_bytes: I64
    field_is_big: I64
    field_shift: I64
    tap: I64  # the producer that takes copies of sent frames; 0 for none
    pacer: I64  # a word that all tiles share: when the next packet is due; 0 for no pacing
    packet_cost: I64  # picoseconds
    byte_cost: I64
    burst_ns: I64  # how far it may catch up after a pause
    tx_sockets: I64
    tx_port_count: I64
    address_high: I64  # the only source that it may use; both words 0 for any
    address_low: I64
    interface: I64
    ttl: I64  # 0: the route's
    multicast_ttl: I64
    tos: I64
    kernel_only: I64
    bypasses_firewall: I64
    senders: I64  # the first of a list
    sockets: I64  # how many programs' sockets are on it; see `tile.sockets`
    producers: Array[int] = array(I64, MAX_SHARDS)  # the first of each shard


class Binding(Layout):
    """One way that a datagram to a port belongs to a channel. The most specific comes first."""

    interface: I64  # 0 for any
    port: I64
    high: I64
    low: I64
    source_high: I64  # both words 0 for any
    source_low: I64
    channel: I64
    position: I64  # of the port among the channel's
    count: I64  # a group's GroupCount; else 0
    next: I64


class GroupFilter(Layout):
    """Whether a socket hears a group from a source. The first that matches counts."""

    interface: I64
    high: I64
    low: I64
    source_high: I64  # both words 0 for any
    source_low: I64
    hears: I64


class TileSocket(Layout):
    """A socket of a program under `tiled exec`. Those of a port are listed by falling rank."""

    channel: I64
    producer: I64
    max_datagram: I64
    rank: I64
    salt: I64  # for the flow's hash; 0 without SO_REUSEPORT
    interface: I64  # 0 for any
    high: I64
    low: I64
    peer_high: I64
    peer_low: I64
    peer_port: I64  # 0 unless it is connected
    filters: I64
    filter_count: I64
    next: I64
    takes_any: Array[int] = array(I64, 2)  # address of IPv4, and of IPv6
    hears_other_groups: Array[int] = array(I64, 2)


class RxSocket(Layout):
    """A kernel socket that this tile reads."""

    binding: Binding  # the kernel has done the matching
    fd: I64
    six: I64
    takes_broadcast: I64  # every socket on a port gets a copy, and only one may deliver it
    is_plain: I64  # it merges nothing, and what no chunk holds is too large for its channel
    parts: I64  # how its next messages land: see `Inbox`
    piece: I64
    drops: I64  # the socket's count when the last datagram came; below 0 before the first
    cost_ns: I64  # of one message in its last turn, if that left more behind; else 0


class Sender(Layout):
    """One consumer's send ring to this tile. A hot one is polled; a parked one must ring."""

    tail: I64
    head: I64  # the address of the consumer's `send_head`
    ring: I64
    size: I64
    status: I64
    channel: I64
    doorbell: I64
    is_hot: I64
    next_hot: I64
    last_active: I64
    not_before: I64
    bad_head: I64  # the last impossible head, so that it is counted once
    merge_limit: I64  # the largest datagram that the kernel is believed to segment
    merge_limit_until: I64
    number: I64  # the same in each of the worker's tiles
    next_of_channel: I64
    cost_ns: I64  # of one datagram in its last turn, if that was on the kernel path; else 0
    unwatched: I64  # bytes that it may send before we look at the socket's buffer again
    held_level: I64  # see `tile.fairness`
    held_until: I64
    key: I64  # by which the card reads its ring; 0 if it cannot. See `tile.lending`.
    lent_until: I64  # `QueueState.submitted` after its last lent payload; 0 once that has gone
    next_tail: I64  # what the consumer gets back next, and when
    next_tail_at: I64


class Flow(Layout, size=320):
    """What to do with the datagrams that have one `Send` header."""

    key: Array[int] = array(I64, 5)
    channel: I64
    epoch: I64
    path: I64
    room: I64  # the longest payload for that path
    header_length: I64
    ip: I64  # the offset of the innermost IP header
    outer: I64  # the offset of a tunnel's; 0 for none
    six: I64
    ip_sum: I64
    udp_sum: I64
    submit_flags: I64
    reason: I64  # for the kernel path, one of routing's; for a drop, one of TX_DROPS
    fd: I64
    source_high: I64
    source_low: I64
    source_port: I64
    binding: I64  # for local delivery
    ident: I64  # the address of the counter that numbers its IPv4 packets
    sender_number: I64  # of the last one that used it
    template: Array[int] = array(U8, 128, new_line=True)


class Target(Layout, size=128):
    """Where the frames go that have one destination, port and VLAN. See `tile.mixed`."""

    key: I64  # the port and the tag, and the epoch
    low: I64  # IPv4's two addresses as they last were, or the second half of IPv6's destination
    shape: I64
    producer: I64  # the first of the only shard; 0 if there are shards, or sources to check
    too_long: I64
    count: I64  # a GroupCount, or 0
    interface: I64
    channel: I64
    position: I64
    high: I64
    low_mask: I64
    denied: I64  # the PeerSet of sources that the firewall drops; 0 for none


class Verdict(Layout, size=32):
    """Where one frame of a batch goes."""

    producer: I64
    target: I64
    slot: I64  # 0 if `publish` must see to it
    sequence: I64


class Ident(Layout):
    """Numbers the IPv4 packets to some destinations."""

    counter: I64
    last_used: I64  # in milliseconds


class Edit(Layout):
    action: I64
    target: I64
    value: I64


class Tile(Layout):
    counters: I64
    queues: I64  # the provider's; 0 while the tile has only the kernel path
    interface: I64
    max_frame: I64
    batch: I64
    spin_ns: I64  # how long to poll in vain before sleeping
    nap_ns: I64  # how long a stream may gather; 0 for never
    epoll: I64
    nap_epoll: I64  # has only the doorbells and the mailbox
    tables: I64  # of routes; 0 for none
    inbound_verdicts: I64  # a PeerTable of the sources that the firewall denies; 0 for none
    outbound_verdicts: I64  # one for all other questions; 0 for a tile with no supervisor
    redirecting_ports: I64  # a pipe to the control thread; see `tile.firewall`
    has_exact: I64
    last_senders: I64  # LAST_SENDERS words that the worker's tiles share
    secret: I64

    now: I64
    last_work: I64
    next_poll: I64
    wake_at: I64  # when a waiting sender may go on
    stop_at: I64  # 0 while it runs
    touched: I64  # the producers with something to announce
    delivered: I64  # packets that are published with that announcement
    local_time: I64  # the timestamp of this batch of local deliveries
    hot: I64
    unflushed: I64
    unflushed_bytes: I64
    unsent: I64  # flushed, and not yet counted as sent
    outstanding: I64
    epoch: I64  # flows of another epoch are stale
    epoch_ends: I64
    generation: I64
    idle_since: I64  # 0 while it has work. See `tile.idling` for these.
    streak: I64
    is_gathering: I64  # it has napped, and announces only once it has caught up
    no_nap_until: I64
    is_spinning: I64
    sent_last: I64
    spin_hopes: Array[int] = array(I64, 2)  # by `sent_last`
    next_yield: I64
    shared_until: I64
    no_spin_until: I64
    last_channel: I64  # see `tile.fairness`
    crowded_until: I64
    ready_count: I64
    ready: Array[int] = array(I64, MAX_READY)  # sockets that may hold more

    edits: I64 = new_line()
    edit_count: I64
    posted: Atomic
    applied: Atomic
    paused: Atomic

    frames: Array[Frame] = array(Frame, MAX_BATCH, new_line=True)  # received, or to send
    verdicts: Array[Verdict] = array(Verdict, MAX_BATCH)
    newly_touched: Array[int] = array(I64, MAX_BATCH + 1)
    single: Frame
    parsed: Parsed
    query: Query
    route: Route
    events: Array[int] = array(I64, 2 * MAX_READY)
    inbox: Inbox = new_line()
    outbox: Outbox
    flows: Array[Flow] = array(Flow, FLOWS, new_line=True)
    targets: Array[Target] = array(Target, 1 << TARGET_BITS)
    idents: Array[Ident] = array(Ident, IDENTS)
    scratch: Array[int] = array(U8, (1 << 16) + 256)  # for a frame that no chunk holds
    # The first of each list of bindings: by hash of address and port, and by port and family.
    exact: Array[int] = array(I64, 1 << BUCKET_BITS)
    wildcards: Array[int] = array(I64, 2 << 16)
    sockets: Array[int] = array(I64, 1 << 16)  # by port: the first TileSocket
    own_sockets: Binding  # for those that are on no channel
    watchers: Array[int] = array(I64, MAX_FDS)  # by descriptor
