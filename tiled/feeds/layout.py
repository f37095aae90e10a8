"""The state of a feed, which Python sets up and compiled code keeps."""

from typing import Final

from tiled.feeds.rules import DOUBT_RULES, PACKET_RULES, PRINTS
from tiled.formats.fields import Field
from tiled.formats.sequenced import MOST_KINDS
from tiled.jit.layout import I64, U16, Array, Layout, array
from tiled.port.layout import Input

LONGEST_PACKET: Final = 1 << 16  # which has no more messages than bytes
GAPS: Final = 256  # that one call may find
HELD_ALIGN: Final = 64
NEVER: Final = (1 << 63) - 1  # as a time, or as a number
ANYWHERE: Final = -(1 << 63)  # as a run's origin: it starts with its lowest packet
RECENT: Final = 4096  # packets with no number, whose copies on other lines are recognised

COUNTS: Final = ("wins", "duplicates", "gaps", "heartbeats", "malformed", "strays")
WINS, DUPLICATES, LINE_GAPS, HEARTBEATS, MALFORMED, STRAYS = range(6)
NEXT, LAST, OWN = range(3)  # what a heartbeat's number is
GENERIC, RTP, MACH = range(3)  # framings


class Message(Layout, size=32):
    """The built-ins that copy payloads take it for a `Packet` whose origin is 0."""

    offset: I64
    timestamp: I64
    sequence: I64
    length: U16
    line: U16
    back: U16  # its packet starts this far before it
    stream: U16  # an index


class Packet(Layout, size=HELD_ALIGN):
    """A packet that has its place in a run. A held one's bytes follow it."""

    payload: I64
    length: I64  # 0 for a heartbeat
    timestamp: I64
    tags: I64  # its line and its stream, where a `Message`'s last word has them
    sequence: I64
    count: I64  # of the numbers that it takes
    end: I64  # after the last of them that may be delivered
    next: I64  # held: the next in its island, 0, or DONE


class Arrival(Layout):
    """A packet, as its header has it."""

    packet: Packet
    number: I64  # as on the wire
    session_high: I64
    session_low: I64
    stream: I64
    clock: I64
    is_resent: I64
    messages: I64  # how many it has


class Island(Layout):
    """Held packets with no hole between them. A stream's islands are a list in order."""

    run: I64
    first: I64
    end: I64
    origin: I64  # the number that its run starts with
    since: I64  # when the hole before it showed
    is_given_up: I64  # that hole's recovery has failed
    head: I64
    tail: I64
    before: I64
    after: I64


class Doubt(Layout):
    """Packets that may be a new run, or a jump. They are held as the run after the newest."""

    kind: I64  # the action that opened it; 0 if there is none
    session_high: I64
    session_low: I64
    origin: I64
    low: I64
    end: I64
    goal: I64  # the `end` with which it has caught up
    since: I64
    last: I64  # when it last grew
    growing_since: I64
    packets: I64
    seen: I64  # facts about its packets
    clock: I64


class Track(Layout):
    """One line's place in one stream."""

    run: I64  # 0 before its first packet
    expected: I64
    spoke: I64  # a time
    is_in_doubt: I64
    doubt_expected: I64
    replay_expected: I64  # in a retransmission that is ignored
    replay_until: I64  # a time


class Prints(Layout):
    """Hashes of a run's or a lap's first messages, which tell a retransmission from a restart."""

    base: I64
    hashes: Array[int] = array(I64, PRINTS)


class Stream(Layout):
    """A `Track` for each line follows it."""

    key: I64
    index: I64
    used: I64  # a time
    plain_from: I64  # from this number on, a packet that follows on its line needs no rule
    plain_until: I64  # where the counter wraps around
    run: I64  # that is being delivered; the first is 1
    expected: I64
    first_island: I64
    last_island: I64
    newest: I64  # run, which all that follows describes
    session_high: I64
    session_low: I64
    highest: I64  # after the last number that any line has shown
    progressed: I64  # when that last moved, or a heartbeat confirmed it
    clock: I64
    began: I64  # a number
    began_at: I64
    moved_at: I64  # when `highest` left `began`
    is_unproven: I64
    loops: I64  # it has repeated the same messages from the first number on
    gap_first: I64  # the last gap that was longer than `reorder`
    gap_end: I64
    old_session_high: I64  # of the run before
    old_session_low: I64
    old_highest: I64
    old_progressed: I64
    doubt: Doubt
    prints: Array[Prints] = array(Prints, 3)  # of the run before, the newest, and the doubt


class Line(Layout):
    input: Input
    wins_before: I64  # this call
    counts: Array[int] = array(I64, len(COUNTS))


class SessionField(Layout):
    """Up to eight bytes of a session. They are only compared, so their order does not matter."""

    offset: I64
    mask: I64


class Protocol(Layout):
    sequence: Field
    lap: I64  # the counter's period, which is odd if it skips 0; or 0 if it is too wide to wrap
    count: Field
    length: Field
    session_high: SessionField
    session_low: SessionField
    stream: Field
    kind: Field
    clock: Field
    framing: I64
    is_simple: I64  # it is GENERIC, with no stream, kind, clock or `unnumbered`
    is_usual: I64  # each message starts with two bytes of length
    header: I64
    shortest: I64  # the header of a packet whose kind is a heartbeat's
    length_covers: I64  # the bytes up to a message that its length includes
    end_count: I64  # a count that stands for none; else -1
    numbers_messages: I64
    first: I64  # -1 if a sender may start anywhere
    reorder: I64
    heartbeat_number: I64
    has_unnumbered: I64
    unnumbered: I64
    heartbeat_kinds: I64  # how many of `kinds` are those; the rest are retransmissions
    kind_count: I64
    kinds: Array[int] = array(I64, MOST_KINDS)


class Gap(Layout):
    first: I64
    count: I64
    stream: I64
    run: I64


class Hole(Layout):
    """A gap that is still pending."""

    first: I64
    count: I64
    stream: I64
    run: I64
    island: I64  # the one after it
    is_due: I64  # `hold` has passed
    can_be_asked: I64  # a session and a number still name its messages
    session_high: I64
    session_low: I64


class Start(Layout):
    stream: I64
    number: I64


class Feed(Layout):
    protocol: Protocol
    lines: I64  # and one more after them, for fills
    line_count: I64
    hold: I64
    quiet: I64
    brief: I64
    now: I64
    due: I64  # when time alone next changes something
    looked: I64  # every line has been read since packets of this time had come
    has_ended: I64  # no line will have another packet
    recovers: I64  # a hole waits until Python gives it up
    can_stall: I64  # the lines are captures, which lose nothing by waiting
    is_stalled: I64
    messages: I64
    message_count: I64
    limit: I64
    goes_on: I64  # the next call adds to this one's messages
    streams: I64
    stream_size: I64  # with its tracks
    stream_count: I64
    stream_limit: I64
    starts: I64
    start_count: I64
    start: I64  # for any other stream; -1 if none
    store: I64  # held packets, in a ring of bytes
    store_size: I64
    store_head: I64
    oldest: I64  # the position of the first that is not done
    in_use: I64  # and of the first that this call's messages may lie in
    held: I64
    islands: I64  # the next that was never used
    free_island: I64
    island_count: I64
    recent: I64  # RECENT pairs of a hash with a line, and a time
    resets: I64
    overflows: I64
    unnumbered: I64
    refused: I64  # packets of streams beyond the limit
    gap_count: I64
    gaps: Array[Gap] = array(Gap, GAPS)
    stream_hints: Array[int] = array(U16, 256)  # an index, by a key's low byte
    packet_rules: Array[int] = array(I64, 3 * len(PACKET_RULES))
    doubt_rules: Array[int] = array(I64, 3 * len(DOUBT_RULES))
