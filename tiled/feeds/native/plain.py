"""The short way for the packets that need no rule, which is nearly all of them."""

from typing import Final

from tiled.abi import session
from tiled.feeds import layout as k
from tiled.feeds.layout import Arrival, Feed, Line, Message, Stream
from tiled.feeds.native import streams as s
from tiled.feeds.native.framing import LIES, describe, read_header, read_session, split
from tiled.feeds.native.prints import next_message
from tiled.formats.fields import Field
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.port.layout import Input
from tiled.port.native.inputs import oldest_input

_HEADERS_AHEAD: Final = 24 * session.Packet.SIZE
_MESSAGES_AHEAD: Final = 12 * session.Packet.SIZE
_HEADER: Final = 24  # the bytes that a packet's fields usually lie in
_arrival = raw.stack(Arrival.SIZE)


@inline
def peek(line: Line, index: int, arrival: Arrival) -> None:
    given, packet = session.Packet.at(line.input.packet), arrival.packet
    packet.payload, packet.length = line.input.origin + given.offset, given.length
    packet.timestamp, packet.tags = given.timestamp, index << s.LINE_SHIFT


@inline
def advance(given: Input) -> None:
    """Asks for coming packets' headers, and then for their messages, since either line may win.

    Beyond 256 bytes the CPU sees the pattern.
    """
    given.packet += session.Packet.SIZE
    last = given.end - session.Packet.SIZE
    start = given.origin + session.Packet.at(min(given.packet + _HEADERS_AHEAD, last)).offset
    raw.prefetch(start)
    raw.prefetch(start + _HEADER)
    coming = session.Packet.at(min(given.packet + _MESSAGES_AHEAD, last))
    for offset in 64, 128, 192, 256:
        raw.prefetch(given.origin + coming.offset + min(offset, coming.length))


@inline
def _choose(feed: Feed, preferred: int) -> int:
    """The line with the oldest packet, or -1. Packets that a tile took together have one time."""
    index, _ = oldest_input(Line.at(feed.lines).input, Line.SIZE, feed.line_count)
    given = Line.at(feed.lines, preferred).input
    if index < 0 or given.packet >= given.end:
        return index
    oldest = session.Packet.at(Line.at(feed.lines, index).input.packet)
    return preferred if session.Packet.at(given.packet).timestamp == oldest.timestamp else index


@inline
def _time_of(given: Input) -> int:
    """Of a line's next packet. With none, NEVER; or -1 if the line must be read first."""
    if raw.likely(given.packet < given.end):
        return session.Packet.at(given.packet).timestamp
    return -1 if given.has_more else k.NEVER


@inline
def _read(field: Field, start: int, is_big: bool) -> int:
    word = raw.load64(start + field.offset)
    return raw.shift_right((raw.swap64(word) if is_big else word) << field.above, 64 - field.bits)


@inline
def _split_usual(
    feed: Feed, start: int, end: int, time: int, tags: int, count: int, is_big: bool
) -> bool:
    """Deliver `count` messages, or with -1 those up to the end. False if the packet lies."""
    protocol, message = feed.protocol, next_message(feed)
    at, covered, step = start + protocol.header, protocol.length_covers, protocol.numbers_messages
    sequence, rest, left = Stream.at(feed.streams).expected, tags - (start << 32), count
    while left and at < end:
        length = (raw.load_be16(at) if is_big else raw.load16(at)) - covered
        at += 2
        if length < 0:
            return False
        describe(Message.at(message), at, time, sequence, rest + (at << 32) + length)
        at, sequence, left, message = at + length, sequence + step, left - 1, message + Message.SIZE
    if at > end or left > 0:
        return False
    feed.message_count += count - left
    return True


@inline
def _take_in_order(feed: Feed, preferred: int, is_big: bool) -> bool:
    """A packet after a loss stays in its batch, while the other line brings what it lacks in time.

    That gives the same messages as holding it would, and copies nothing.
    """
    protocol, stream = feed.protocol, Stream.at(feed.streams)
    one, other, now = Line.at(feed.lines, preferred), Line.at(feed.lines, 1 - preferred), feed.now
    if stream.first_island or (feed.line_count == 1 and other.input.packet < other.input.end):
        return False  # with one line, the other is that of fills
    high, low, has_taken = stream.session_high, stream.session_low, False
    filler, lacking, due = 0, stream.expected, feed.due  # that line's turn, up to that number
    while feed.message_count < feed.limit:
        time, other_time = _time_of(one.input), _time_of(other.input)
        index, time = preferred ^ (other_time < time), min(time, other_time)
        is_filling = lacking - stream.expected > 0
        if raw.unlikely(is_filling):
            index, time = filler, _time_of(Line.at(feed.lines, filler).input)
        heard = max(now, time)
        if time < 0 or heard >= (due if is_filling else feed.due):
            break
        line, track = Line.at(feed.lines, index), s.track_of(stream, index)
        given, sequence = session.Packet.at(line.input.packet), track.expected
        start, length = line.input.origin + given.offset, given.length
        if length <= protocol.header or sequence < stream.plain_from or track.run != stream.newest:
            break
        count = _read(protocol.count, start, is_big) if protocol.count.bits else -1
        if (
            read_session(protocol.session_high, start) ^ high
            | read_session(protocol.session_low, start) ^ low
        ) or (
            protocol.count.bits
            and (count == protocol.end_count or not raw.below(count - 1, length))
        ):
            break
        number, unused = _read(protocol.sequence, start, is_big), 64 - protocol.sequence.bits
        lost = raw.shift_right(number - sequence << unused, unused)
        if raw.unlikely(lost != 0):
            is_loss = raw.below(lost, protocol.reorder) and heard - track.spoke <= feed.quiet
            if not is_loss or not number:
                break
            sequence += lost
        end = sequence + (count if protocol.numbers_messages else 1)
        if end > stream.plain_until:
            break
        if end - stream.expected <= 0:
            line.counts[k.DUPLICATES] += 1
        elif raw.likely(sequence == stream.expected):
            tags = index << s.LINE_SHIFT
            if not _split_usual(feed, start, start + length, time, tags, count, is_big):
                break
            line.counts[k.WINS] += 1
            stream.expected = stream.highest = end
            stream.progressed = now if is_filling else heard
        elif is_filling or sequence - stream.expected < 0:
            break
        else:
            filler, lacking, now = 1 - index, sequence, heard
            due = min(feed.due, heard + max(feed.hold, 1))
            continue
        now, has_taken = now if is_filling else heard, True
        line.counts[k.LINE_GAPS] += lost != 0
        track.expected, track.spoke = end, heard
        advance(line.input)
    feed.now = now
    return has_taken


@routine
def _take_usual(feed: Feed, preferred: int) -> bool:
    """`_take_plain` for the usual feed, while nothing is held. Returns whether it took a packet.

    That feed has one stream on one or two lines, and two bytes of length before each message.
    """
    if feed.protocol.sequence.is_big:
        return _take_in_order(feed, preferred, True)
    return _take_in_order(feed, preferred, False)


@inline
def _take_plain(feed: Feed, is_simple: bool) -> None:
    """Take packets for as long as each moves its line forward, and is next or a duplicate.

    The rules say TAKE for all of these, so this is only the short way to the same result. Before a
    packet that does not fit, the other lines' packets of the same time have their turn.
    """
    protocol, arrival = feed.protocol, Arrival.at(_arrival())
    packet, preferred, misfits = arrival.packet, 0, 0
    while feed.message_count < feed.limit and misfits < feed.line_count:
        if is_simple and protocol.is_usual and feed.line_count <= 2:
            misfits *= not _take_usual(feed, preferred)
        index = _choose(feed, preferred)
        if index < 0 or feed.message_count >= feed.limit:
            return
        line = Line.at(feed.lines, index)
        peek(line, index, arrival)
        now = max(feed.now, packet.timestamp)
        if now >= feed.due or not read_header(protocol, arrival, is_simple) or not packet.length:
            return
        stream = Stream.at(feed.streams)
        if not is_simple:
            stream = s.stream_at(feed, feed.stream_hints[arrival.stream & 0xFF])
            is_unnumbered = protocol.has_unnumbered != 0 and arrival.number == protocol.unnumbered
            if stream.key != arrival.stream or arrival.is_resent or is_unnumbered:
                return
            packet.tags |= stream.index << s.STREAM_SHIFT
        track = s.track_of(stream, index)
        sequence = s.nearest(feed, arrival.number, track.expected)
        if (
            track.expected < stream.plain_from
            or sequence + packet.count > stream.plain_until
            or track.run != stream.newest
            or arrival.session_high != stream.session_high
            or arrival.session_low != stream.session_low
        ):
            return
        end, seen = sequence + packet.count, stream.expected - sequence
        is_new = seen < packet.count
        if raw.unlikely(sequence != track.expected):
            if not arrival.number:
                return  # it may stand for no number
            is_loss = raw.below(sequence - track.expected, protocol.reorder)
            if not is_loss or now - track.spoke > feed.quiet or (is_new and stream.first_island):
                return
        if not is_new:
            line.counts[k.DUPLICATES] += 1
        elif seen < 0 or stream.first_island:
            preferred, misfits = (preferred + 1) % feed.line_count, misfits + 1
            continue
        else:
            packet.sequence = sequence
            count = split(protocol, packet, seen, next_message(feed))
            if count == LIES:
                return
            line.counts[k.WINS] += 1
            feed.message_count += count
            stream.expected = stream.highest = end
            stream.progressed = now
            if not is_simple:
                stream.clock += max(s.clock_lead(feed, stream, arrival), 0)
        line.counts[k.LINE_GAPS] += sequence != track.expected
        track.expected, misfits = end, 0
        feed.now = track.spoke = stream.used = now
        advance(line.input)


@routine
def take_simple(feed: Feed) -> None:
    _take_plain(feed, True)


@routine
def take_any(feed: Feed) -> None:
    _take_plain(feed, False)
