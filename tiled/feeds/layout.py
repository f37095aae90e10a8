"""The state of a feed."""

from typing import Final

from tiled.formats.fields import Field
from tiled.jit.layout import I64, U8, U16, Array, Layout, array
from tiled.port.layout import Input

LONGEST_PACKET: Final = 1 << 16  # which has no more messages than bytes
GAPS: Final = 256  # that one call may find
HELD_ALIGN: Final = 64

COUNTS: Final = ("wins", "duplicates", "gaps", "heartbeats", "malformed", "strays")
WINS, DUPLICATES, LINE_GAPS, HEARTBEATS, MALFORMED, STRAYS = range(6)


class Message(Layout, size=32):
    """The built-ins that copy payloads take it for a `Packet` whose origin is 0."""

    offset: I64
    timestamp: I64
    sequence: I64
    length: U16
    line: U16
    back: U16  # its packet starts this far before it


class Arrival(Layout):
    """A packet, as its header has it. A held one's bytes follow it."""

    payload: I64
    length: I64
    timestamp: I64
    sequence: I64
    count: I64  # of the numbers that it takes
    session_high: I64
    session_low: I64
    run: I64
    line: I64
    since: I64  # when it was held
    next: I64  # the position of the one that was held after it
    is_done: I64


class Line(Layout):
    input: Input
    run: I64  # 0 before its first packet
    expected: I64
    session_high: I64
    session_low: I64
    has_suspect: I64
    suspect: Arrival
    counts: Array[int] = array(I64, len(COUNTS))
    suspect_bytes: Array[int] = array(U8, LONGEST_PACKET + 8)


class Protocol(Layout):
    sequence: Field
    count: Field
    length: Field
    session_high: Field
    session_low: Field
    header: I64
    length_covers: I64  # the bytes up to a message that its length includes
    end_count: I64  # a count that stands for none; else -1
    numbers_messages: I64
    is_rtp: I64
    first: I64  # -1 if a sender may start anywhere
    reorder: I64


class Feed(Layout):
    protocol: Protocol
    lines: I64
    line_count: I64
    hold: I64
    now: I64
    looked: I64  # every line has been read since packets of this time had come
    run: I64  # that is being delivered
    expected: I64
    progressed: I64  # a time
    newest_run: I64
    newest_since: I64
    highest: I64  # in the newest run
    session_high: I64  # of the newest run, and of the one before
    session_low: I64
    old_session_high: I64
    old_session_low: I64
    messages: I64
    message_count: I64
    limit: I64
    store: I64  # held packets, in a ring of bytes
    store_size: I64
    store_head: I64
    oldest: I64  # the position of the first that is not done
    in_use: I64  # and of the first that this call's messages may lie in
    heap: I64  # their addresses, by run and sequence number
    held: I64
    overflows: I64
    has_ended: I64  # no line will have another packet
    gap_count: I64
    gaps: Array[int] = array(I64, 2 * GAPS)
