"""The state of an assembly."""

from typing import Final

from tiled.formats.fields import Field
from tiled.jit.layout import I64, Array, Layout, array

BATCH: Final = 2048
HEAPS: Final = 4096  # whose first packets are remembered
THREADS: Final = 1024  # that VDIF can name
SUSPECTS: Final = 4096
SUSPECT_ROOM: Final = 16 << 20
GRANULE: Final = 64  # of a row that comes in pieces, we note which of these have come

SKIP, MISPLACE, STOP = -1, -2, -3  # in place of a block's index
COUNTS: Final = ("placed", "skipped", "misplaced", "late", "duplicate", "restarts")
PLACED, SKIPPED, MISPLACED, LATE, DUPLICATE, RESTARTS = range(6)
WANTS_PACKETS, WANTS_BUFFER, HAND_OVER, HAS_STOPPED = range(4)  # what `fill_blocks` returns
NO_MOVE, AHEAD, AFRESH = range(3)  # Assembly.move


class Placement(Layout):
    """Where one packet's data goes. A user's function gets the first three to fill in."""

    block: I64
    row: I64
    data: I64  # an address
    offset: I64  # in the row
    length: I64
    timestamp: I64


class Heap(Layout):
    number: I64
    flow: I64
    position: I64  # its row, counted over all blocks; or SKIP, MISPLACE or STOP
    start: I64  # of its data


class Format(Layout):
    packets: I64
    payload: I64
    counter: Field
    source: Field
    header: I64
    first: I64
    step: I64
    sources: I64
    first_source: I64
    source_step: I64
    latest: I64  # the counter, as it would be if it did not wrap
    previous: I64
    time_item: I64  # SPEAD's; -1 for none
    source_item: I64
    data_item: I64
    frames_per_second: I64
    threads: Array[int] = array(I64, THREADS)  # each one's place, plus 1
    heaps: Array[Heap] = array(Heap, HEAPS)


class OpenBlock(Layout):
    data: I64  # 0 while it has no packet
    present: I64
    pieces: I64  # for each row, a count of bytes and then a byte for each granule
    rows: I64  # that are whole


class Assembly(Layout):
    packets: I64
    payload: I64
    window: I64
    piece_stride: I64
    blocks: I64  # an `OpenBlock` for each index modulo `window`
    open_count: I64
    oldest: I64  # the window's first index
    newest: I64  # the highest that has a packet
    has_begun: I64
    has_handed_over: I64  # in this run
    last_placed: I64  # a time
    stops_left: I64
    wanted: I64  # the block that WANTS_BUFFER is about
    cursor: I64
    count: I64
    move: I64
    is_replaying: I64
    replayed: I64
    suspect_count: I64
    suspect_bytes: I64
    suspect_age: I64  # packets placed since the first of them
    votes: I64  # their rows near the last one
    after_pause: I64
    suspect_data: I64
    counts: Array[int] = array(I64, len(COUNTS))
    placements: Array[Placement] = array(Placement, BATCH)
    suspects: Array[Placement] = array(Placement, SUSPECTS)
