"""The state of an assembly, and of the built-in formats that feed it.

A *source* is what has a counter of its own: an antenna, a thread, a stream. A *sender* is the
socket that a packet came from. A *run* is a stretch of counting with no restart. Each run has a
window of open blocks, and each source is a member of one run at a time.
"""

from typing import Final

from tiled.abi.placing import BoardStart
from tiled.formats.fields import Field
from tiled.jit.layout import I64, Array, Atomic, Layout, array, new_line

BATCH: Final = 2048
HEAPS: Final = 1 << 14  # the last so many heaps of several packets are remembered
THREADS: Final = 1024  # that VDIF can name; also the most streams of VITA 49
SENDERS: Final = 4096
RUNS: Final = 17  # one of these is always free
HELD: Final = 8192
HELD_ROOM: Final = 16 << 20
GRANULE: Final = 64  # of a row that comes in pieces, we note which of these have come
LONGEST_HEADER: Final = 1024  # of what `Block.headers` keeps
FURTHEST: Final = 1 << 62
PAUSE_NS: Final = 500_000_000

# What becomes of a packet. A placer gives one of these too; PLACED there means that it has data.
COUNTS: Final = ("placed", "skipped", "late", "duplicate")
MISPLACED: Final = (
    "too_short",
    "too_long",
    "malformed",
    "off_step",
    "unknown_source",
    "no_time",
    "no_heap_start",
    "out_of_range",
    "stray",
    "conflict",
)
PLACED, SKIPPED, LATE, DUPLICATE = range(4)
TOO_SHORT, TOO_LONG, MALFORMED, OFF_STEP, UNKNOWN_SOURCE, NO_TIME = range(4, 10)
NO_HEAP_START, OUT_OF_RANGE, STRAY, CONFLICT, STOP = range(10, 15)

# What `fill_blocks` returns, and what its steps return besides.
WANTS_PACKETS, WANTS_BUFFER, WANTS_WIDER_ROWS, HAND_OVER, RUN_ENDED, HAS_STOPPED = range(6)
WANTS_OWN_BUFFER: Final = 6  # a tile has put data in a row that is about to be written
DONE, AGAIN = -1, -2  # AGAIN: other work comes first, and then the same step is repeated

NEVER, AT_FRAME_END, ANYWHERE = range(3)  # Assembly.short
FITS, UNFIT, BACK, AHEAD, NEWCOMER = range(5)  # Claim.kind
FREE, WAITING, RELEASED = range(3)  # Held.state
ARRIVAL, QUIET, FINAL, NO_ROOM = range(4)  # the occasions on which held packets are weighed


class Placement(Layout):
    """What a format finds in one packet."""

    verdict: I64
    counter: I64  # as on the wire; of a misplaced packet, the value that was wrong
    source: I64  # from 0 to below `Assembly.sources`
    sender: I64  # a hash; 0 where the format has no use for it
    timestamp: I64
    after_loss: I64
    head: I64  # the address of the payload
    head_length: I64
    data: I64  # an address, at or after the end of the head
    length: I64
    offset: I64  # of this piece in the row
    size: I64  # of the row's data, in all its pieces
    heap: I64  # the same for the pieces of one heap, and for no others
    may_be_short: I64
    on_board: I64  # the row in which a tile has put its data, counted over the board, plus 1


class Heap(Layout):
    """What the packet with a heap's item pointers said, for its other packets."""

    id: I64  # for `Placement.heap`
    number: I64
    sender: I64
    older: I64  # the serial number of the next in its hash chain
    heard: I64
    next_offset: I64
    verdict: I64
    counter: I64
    source: I64
    start: I64  # of its data
    size: I64


class Clock(Layout):
    """Turns one VITA 49 stream's timestamps into a count of packets."""

    id: I64
    has_anchor: I64
    seconds: I64  # a recent packet's timestamp, and its tick
    fraction: I64
    tick: I64
    last_seconds: I64  # the very last packet's, which may be wild
    last_fraction: I64
    last_count: I64
    heard: I64


class Format(Layout):
    counter: Field
    source: Field
    header: I64
    sources: I64
    first_source: I64
    source_step: I64
    payload: I64  # for a heap that states no length; 0 if the user gave none
    time_item: I64  # SPEAD's; -1 for none
    source_item: I64
    data_item: I64
    heap_count: I64
    frames_per_second: I64  # VDIF's, and the whole part of VITA 49's packets a second
    rate_fraction: I64  # the rest of that, in units of 2**-52
    samples_per_kilosecond: I64
    takes_any_stream: I64
    in_a_row: I64  # VITA 49 packets whose own count followed the one before
    off_rate: I64  # those of them whose time did not
    nanorate: I64  # what the last of those showed, in packets for each 10**9 seconds
    latest_clock: I64
    threads: Array[int] = array(I64, THREADS)  # each one's place, plus 1
    clocks: Array[Clock] = array(Clock, THREADS)  # by rising id
    clock_sources: Array[int] = array(I64, THREADS)
    chains: Array[int] = array(I64, 2 * HEAPS)
    heaps: Array[Heap] = array(Heap, HEAPS)


# Each row of the board has a word. The tiles add pieces in rising order, until it is closed.
CLOSED, PIECE, PIECES, FILLED_SHIFT = 1, 2, (1 << 32) - 2, 32
OFFERS, OFFER_SHIFT = 64, 8
COUNTED, SPEAD, VDIF, VITA49 = range(4)  # Geometry.kind


class Geometry(Layout):
    """Where things are on a board, and which row a packet has, as in `Assembly`."""

    kind: I64
    packets: I64
    payload: I64
    first: I64
    step: I64
    sources: I64
    bits: I64
    buffers: I64
    buffers_at: I64
    stride: I64  # from one buffer to the next


class Board(Layout):
    """The start of a board. Its rows' words follow. Tiles believe nothing of it unchecked."""

    start: BoardStart
    is_described: Atomic  # the tiles read `geometry` and `format` once, after this is set
    latest: Atomic  # a count near the stream's, for a narrow counter
    offers: Array[Atomic] = array(Atomic, OFFERS)  # by index: that plus 1, above a buffer's number
    geometry: Geometry = new_line()
    format: Format


class OpenBlock(Layout):
    index: I64  # plus 1; 0 for none
    rows: I64  # that are whole, those handed over before it was whole too
    was_handed_over: I64
    handed_rows: I64
    opened: I64  # the time of its first packet
    data: I64  # 0 while it has no buffer
    notes: I64  # each row's timestamp; then their lengths, `present` bytes, and headers
    pieces: I64  # for each row its heap, a count of bytes, and a byte for each granule
    first_claim: I64  # the number of its first row on the board, plus 1; 0 if it is not there


class Span(Layout):
    """The ticks for which a source was a member of a run."""

    begin: I64
    end: I64  # FURTHEST while it is, and 0 if it never was


class Run(Layout):
    number: I64  # from 1; 0 while the record is free
    members: I64
    blocks: I64  # an `OpenBlock` for each index modulo `window`
    spans: I64  # a `Span` for each source
    excused: I64  # rows inside spans, for which their source was in another run
    open_count: I64
    oldest: I64  # the window's first index
    newest: I64  # the highest index that has a packet
    has_handed_over: I64
    latest: I64  # the highest count: a counter, as it would be if it did not wrap
    heard: I64  # when it last got a packet
    serial: I64  # and `Assembly.serial` then
    jumps: I64  # of the window, over a long loss


class Source(Layout):
    run: I64  # an index of `Assembly.runs`
    run_number: I64  # 0 until it has been in one
    latest: I64
    heard: I64  # when `latest` last rose
    first: I64  # its lowest count in this run
    began: I64  # and when that came
    lowest: I64  # its lowest count in any run
    disorder: I64  # the longest step back that turned out to be no restart
    sends_bursts: I64  # it has paused, and gone on with the next count
    jumps: I64  # its run's, when it was last in the window
    advances: I64
    sender: I64  # an index of `Assembly.senders`
    sender_key: I64
    held: I64
    held_back: I64  # those of them that claim a restart
    held_votes: I64
    blocked_votes: I64
    last_held: I64  # its counter
    held_at: I64
    is_strong: I64
    from_start: I64  # they begin where the source once began
    serial: I64  # `Assembly.serial` when the first of them came
    late_serial: I64  # and when stragglers from before a jump had had time to come
    mark: I64


class Sender(Layout):
    key: I64
    heard: I64  # when it last sent data; 0 if never
    sources: I64  # that it carried, at the last stop heap
    stops: I64
    stopped_at: I64
    since_stop: I64  # packets of data


class Claim(Layout):
    """What a packet says about its source, if it is believed."""

    kind: I64
    count: I64
    is_strong: I64  # a pause, or other data for the same row, speaks for a restart
    is_blocked: I64  # its own run has no place for it
    is_copy: I64
    is_far: I64
    from_start: I64


class Held(Layout):
    """A packet that is kept aside until later ones show what it means."""

    packet: Placement
    claim: Claim
    state: I64
    source: I64
    run: I64  # where it goes once it is released
    is_vote: I64
    advances: I64  # its source's, when it came
    start: I64  # the position of its bytes in the room


class Assembly(Layout):
    packets: I64
    window: I64
    payload: I64
    header: I64
    piece_stride: I64  # 0 until a row has come in pieces
    widest: I64  # that `payload` may grow to
    cuts: I64  # a longer packet gives its first `payload` bytes
    short: I64
    first: I64
    step: I64
    sources: I64
    bits: I64  # of the counter; 64 if it does not wrap
    last_tick: I64
    reach: I64  # the counts that a window spans, up to a quarter of the counter's range
    patience: I64  # packets in a row that show a restart, where nothing else does
    by_sender: I64  # the format names no sources, so each sender's address stands for one
    stops: I64  # that end the stream; 0 for never
    stops_by_sender: I64
    stop_count: I64
    has_stopped: I64
    source_states: I64
    history: I64  # for each recent row, a word that tells its position and its data
    history_mask: I64
    serial: I64  # counts placed packets
    pace: I64  # the shorter of the last two gaps between a source's packets
    last_gap: I64
    run_count: I64
    newest_run: I64
    mark: I64
    cursor: I64
    count: I64
    to_check: I64  # a bit for each run whose oldest block may be whole
    to_flush: I64  # a bit for each run whose open blocks go, whole or not
    occasion: I64  # QUIET or FINAL, while all that is held is being weighed
    weighed: I64
    wanted: I64  # the block that a request is about, and its run
    wanted_run: I64
    wanted_payload: I64
    wanted_header: I64
    wants_pieces: I64
    held_head: I64
    held_tail: I64
    held_count: I64  # that wait
    replayed: I64  # no packet before this one is released
    is_replaying: I64
    room: I64
    room_head: I64
    board: I64
    taken: I64  # for each row of the board, how many of the tiles' pieces have been dealt with
    in_tile: I64  # packets whose data a tile had put in its place
    claim: Claim
    counts: Array[int] = array(I64, STOP)
    examples: Array[int] = array(I64, STOP)  # the last wrong value of each kind
    runs: Array[Run] = array(Run, RUNS)
    senders: Array[Sender] = array(Sender, SENDERS)
    placements: Array[Placement] = array(Placement, BATCH)
    held: Array[Held] = array(Held, HELD)
