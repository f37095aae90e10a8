"""Hands over a stream's messages in order, and gives up on holes whose time has passed."""

from tiled.feeds import layout as k
from tiled.feeds.layout import Feed, Hole, Island, Packet, Stream
from tiled.feeds.native.doubts import add_gap, decide
from tiled.feeds.native.framing import split_any
from tiled.feeds.native.holding import held_at, hold, lacks_room, release, remove_island
from tiled.feeds.native.prints import next_message
from tiled.feeds.native.streams import (
    STREAM_SHIFT,
    count_packet,
    stream_at,
    track_of,
    update_plain_range,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine

_SPARE_GAPS = 4  # for the doubts that one packet may end


@inline
def is_full(feed: Feed) -> bool:
    """Whether this call has as many messages or gaps as it may return."""
    return feed.message_count >= feed.limit or feed.gap_count >= k.GAPS - _SPARE_GAPS


@routine
def _deliver(feed: Feed, stream: Stream, packet: Packet) -> None:
    """Hand over what is new in a packet that is well-formed, and not ahead."""
    if packet.end - stream.expected <= 0:
        count_packet(feed, packet, k.DUPLICATES)
        return
    count = split_any(feed.protocol, packet, stream.expected - packet.sequence, next_message(feed))
    if feed.protocol.numbers_messages:
        count = min(count, packet.end - stream.expected)
    count_packet(feed, packet, k.WINS)
    feed.message_count += max(count, 0)
    stream.expected = packet.end


@routine
def offer(feed: Feed, stream: Stream, packet: Packet, run: int) -> None:
    """Deliver, hold or discard a packet of that run."""
    if run < stream.run:
        count_packet(feed, packet, k.DUPLICATES)
    elif run == stream.run and packet.sequence - stream.expected <= 0:
        _deliver(feed, stream, packet)
    elif not hold(feed, stream, packet, run):
        count_packet(feed, packet, k.DUPLICATES)


@inline
def oldest_holder(feed: Feed) -> Stream:
    """The stream of the packet that has been held longest."""
    return stream_at(feed, raw.shift_right(held_at(feed, feed.oldest).tags, STREAM_SHIFT))


@inline
def _has_waited(feed: Feed, island: Island) -> bool:
    return feed.now - island.since >= feed.hold or feed.has_ended != 0 or feed.is_stalled != 0


@inline
def _can_begin(feed: Feed, stream: Stream, island: Island) -> bool:
    """Whether no line can bring anything before a stream's first packet."""
    silent = 0
    for line in range(feed.line_count):
        silent += not track_of(stream, line).run
    return not stream.run and (not silent or island.first == feed.protocol.first)


@inline
def _pass_hole(feed: Feed, stream: Stream, island: Island) -> None:
    add_gap(feed, stream, stream.run, stream.expected, island.first)
    if island.first - stream.expected > feed.protocol.reorder and stream.run == stream.newest:
        stream.gap_first, stream.gap_end = stream.expected, island.first
    stream.expected = island.first


@inline
def _serve(feed: Feed, stream: Stream) -> bool:
    while stream.first_island:
        if is_full(feed):
            return False
        island = Island.at(stream.first_island)
        if island.run == stream.run and island.first - stream.expected <= 0:
            packet = Packet.at(island.head)
            island.head = packet.next
            if not island.head:
                remove_island(feed, stream, island)
            _deliver(feed, stream, packet)
            release(feed, packet)
            continue
        has_no_room = lacks_room(feed, feed.oldest) and oldest_holder(feed).index == stream.index
        if island.run > stream.newest:
            if not (has_no_room or feed.has_ended):
                break
            decide(feed, stream, True)
            continue
        has_waited = _has_waited(feed, island)
        if not (has_waited or has_no_room or _can_begin(feed, stream, island)):
            feed.due = min(feed.due, island.since + feed.hold)
            break
        if island.run > stream.run:
            if stream.run and (feed.message_count or feed.gap_count):
                return False  # a call's messages are of one run
            feed.resets += stream.run != 0
            stream.run = island.run
            stream.expected = island.first if island.origin == k.ANYWHERE else island.origin
            continue
        is_over = island.is_given_up != 0 if feed.recovers else has_waited
        if not (is_over or has_no_room):
            break
        feed.overflows += not is_over
        _pass_hole(feed, stream, island)
    return True


@routine
def serve(feed: Feed, stream: Stream) -> bool:
    """Deliver the held packets whose turn has come. False if the call must end first."""
    is_done = not is_full(feed)
    if is_done and stream.doubt.kind:
        decide(feed, stream, False)
    is_done = is_done and _serve(feed, stream)
    update_plain_range(feed, stream)
    if not is_done:
        feed.due = feed.now
    return is_done


@routine
def serve_all(feed: Feed) -> bool:
    feed.due = k.NEVER
    for index in range(feed.stream_count):
        if stream_at(feed, index).first_island and not serve(feed, stream_at(feed, index)):
            return False
    return True


@inline
def _describe_hole(feed: Feed, stream: Stream, at: int, first: int, hole: Hole) -> None:
    island = Island.at(at)
    hole.first, hole.count, hole.island = first, island.first - first, at
    hole.stream, hole.run, hole.is_due = stream.key, island.run - 1, _has_waited(feed, island)
    hole.session_high, hole.session_low = stream.session_high, stream.session_low
    hole.can_be_asked = island.run == stream.newest
    is_same = stream.old_session_high == stream.session_high
    is_same &= stream.old_session_low == stream.session_low
    if island.run == stream.newest - 1 and not is_same:
        hole.session_high, hole.session_low = stream.old_session_high, stream.old_session_low
        hole.can_be_asked = 1


@export
def list_holes(feed: Feed, holes: int, limit: int) -> int:
    """Describe the pending gaps, at most `limit` of each stream. Returns how many there are."""
    count = 0
    for index in range(feed.stream_count):
        stream, most = stream_at(feed, index), count + limit
        at, run, position = stream.first_island, stream.run, stream.expected
        while at and Island.at(at).run <= stream.newest and count < most:
            island = Island.at(at)
            if island.run != run:
                position = island.first if island.origin == k.ANYWHERE else island.origin
            if island.first - position > 0 and not island.is_given_up:
                _describe_hole(feed, stream, at, position, Hole.at(holes, count))
                count += 1
            at, run, position = island.after, island.run, max(position, island.end)
    return count
