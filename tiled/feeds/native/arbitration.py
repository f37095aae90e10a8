"""Merges a feed's lines into messages, in order and each once.

Time is the packets' own, so a backlog and a capture give what would have happened live.
"""

from typing import Final

from tiled.abi import session
from tiled.feeds import layout as k
from tiled.feeds.layout import Arrival, Feed, Island, Line, Message, Stream
from tiled.feeds.native import runs
from tiled.feeds.native import streams as s
from tiled.feeds.native.delivery import is_full, oldest_holder, serve, serve_all
from tiled.feeds.native.framing import LIES, read_header, split_any
from tiled.feeds.native.holding import lacks_room
from tiled.feeds.native.plain import advance, peek, take_any, take_simple
from tiled.feeds.native.prints import is_on_another_line, next_message
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.port.native.inputs import oldest_input

_FEW: Final = 1024  # messages
_arrival = raw.stack(Arrival.SIZE)


@inline
def _is_unnumbered(feed: Feed, stream: Stream, arrival: Arrival) -> bool:
    """Unless the format says which number stands for none, 0 does where it cannot be a number."""
    protocol, track = feed.protocol, s.track_of(stream, s.line_index(arrival.packet))
    if protocol.has_unnumbered:
        return arrival.number == protocol.unnumbered
    if arrival.number or protocol.first == 0 or (protocol.first < 0 and arrival.packet.length):
        return False
    near = track.expected if track.run == stream.newest else stream.highest
    wrap = s.nearest(feed, 0, near)
    was_passed = arrival.packet.length != 0 and stream.began <= wrap <= stream.highest
    return not (wrap and (was_passed or s.is_within(wrap - near, protocol.reorder)))


@inline
def _deliver_unnumbered(feed: Feed, arrival: Arrival) -> None:
    if not arrival.packet.length or is_on_another_line(feed, arrival):
        s.count_packet(feed, arrival.packet, k.DUPLICATES)
        return
    s.count_packet(feed, arrival.packet, k.WINS)
    for index in range(arrival.messages):
        Message.at(next_message(feed), index).sequence = arrival.number
    feed.message_count += arrival.messages
    feed.unnumbered += arrival.messages


@routine
def _receive(feed: Feed, index: int) -> bool:
    """Take a line's next packet, whatever it is. False if the call must end."""
    line, arrival = Line.at(feed.lines, index), Arrival.at(_arrival())
    packet = arrival.packet
    peek(line, index, arrival)
    packet.sequence, arrival.messages = 0, LIES
    if read_header(feed.protocol, arrival, False):
        arrival.messages = split_any(feed.protocol, packet, 0, next_message(feed))
    if arrival.messages == LIES:
        line.counts[k.MALFORMED] += 1
        advance(line.input)
        return True
    at, is_fill = s.find_stream(feed, arrival.stream), index == feed.line_count
    if not at and not is_fill:
        at = s.add_stream(feed, arrival.stream)
        if at == s.LATER:
            return False
        feed.refused += at == s.REFUSED
    advance(line.input)
    line.counts[k.HEARTBEATS] += not packet.length
    if not at:
        s.count_packet(feed, packet, k.STRAYS)
        return True
    stream = Stream.at(at)
    stream.used = feed.now
    packet.tags |= stream.index << s.STREAM_SHIFT
    if not is_fill and _is_unnumbered(feed, stream, arrival):
        split_any(feed.protocol, packet, 0, next_message(feed))  # now with its stream
        _deliver_unnumbered(feed, arrival)
        return True
    if is_fill or arrival.is_resent:
        runs.fill(feed, stream, arrival)
    else:
        runs.judge(feed, stream, arrival)
    return serve(feed, stream)


@inline
def _must_stall(feed: Feed) -> bool:
    """Whether captures wait for a recovery, which needs the other half of the store."""
    if not feed.can_stall or feed.store_head - feed.oldest <= feed.store_size >> 1:
        return False
    stream = oldest_holder(feed)
    return Island.at(stream.first_island).run <= stream.newest


@inline
def _catch_up(feed: Feed) -> bool:
    """Do what is due before the next packet. False if the call must end."""
    feed.is_stalled = _must_stall(feed)
    is_pressed = feed.is_stalled or feed.has_ended or lacks_room(feed, feed.oldest)
    if (feed.now >= feed.due or is_pressed) and not serve_all(feed):
        return False
    feed.is_stalled = _must_stall(feed)
    return not is_full(feed) and not lacks_room(feed, feed.in_use)


@inline
def _start_over(feed: Feed) -> None:
    feed.message_count = feed.gap_count = 0
    if not feed.held:
        feed.store_head = feed.oldest = 0
    feed.in_use = feed.oldest
    for index in range(feed.line_count):
        line = Line.at(feed.lines, index)
        line.wins_before = line.counts[k.WINS]


@inline
def _can_go_on(feed: Feed) -> bool:
    """Whether a line has more waiting, and no message lies in a batch that is used up.

    Two lines' batches end a few packets apart, and a receive for those few would cost as much as
    one for thousands.
    """
    has_more = False
    for index in range(feed.line_count):
        line = Line.at(feed.lines, index)
        if line.input.packet >= line.input.end:
            if line.counts[k.WINS] != line.wins_before:
                return False
            has_more |= line.input.has_more != 0
    return has_more and 0 < feed.message_count < _FEW and not feed.gap_count


@export
def arbitrate(feed: Feed) -> int:
    """Returns how many messages there are. Before each call, read the lines that are used up.

    After a call that sets `goes_on`, the next adds to its messages.
    """
    if not feed.goes_on:
        _start_over(feed)
    feed.goes_on, fills = 0, Line.at(feed.lines, feed.line_count).input
    while fills.packet < fills.end:
        if is_full(feed) or lacks_room(feed, feed.in_use):
            break
        if not _receive(feed, feed.line_count):
            return feed.message_count
    while _catch_up(feed) and not feed.is_stalled:
        if feed.stream_count and feed.protocol.is_simple:
            take_simple(feed)
        elif feed.stream_count:
            take_any(feed)
        index, have_all = oldest_input(Line.at(feed.lines).input, Line.SIZE, feed.line_count)
        if index < 0 or is_full(feed):
            feed.goes_on = not is_full(feed) and _can_go_on(feed)
            break
        given = session.Packet.at(Line.at(feed.lines, index).input.packet)
        now = max(feed.now, given.timestamp)
        if now >= feed.due and not have_all and feed.looked < now:
            feed.looked = now  # what is missing may have come since its line was read
            break
        feed.now = now
        if now < feed.due and not _receive(feed, index):
            break
    return feed.message_count
