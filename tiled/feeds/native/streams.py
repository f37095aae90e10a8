"""Finds a packet's stream, a line's place in it, and what its number means there."""

from tiled.feeds import layout as k
from tiled.feeds.layout import Arrival, Feed, Line, Packet, Prints, Start, Stream, Track
from tiled.feeds.rules import PRINTS
from tiled.formats.native.fields import unwrapped
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of

LINE_SHIFT, STREAM_SHIFT = 16, 48  # in a packet's tags
REFUSED, LATER = 0, -1  # in place of a stream's address


@inline
def stream_at(feed: Feed, index: int) -> Stream:
    return Stream.at(feed.streams + index * feed.stream_size)


@inline
def track_of(stream: Stream, line: int) -> Track:
    return Track.at(address_of(stream) + Stream.SIZE, line)


@inline
def prints_of(stream: Stream, run: int) -> Prints:
    return stream.prints[run % 3]


@inline
def line_index(packet: Packet) -> int:
    return packet.tags >> LINE_SHIFT & 0xFFFF


@inline
def count_packet(feed: Feed, packet: Packet, counter: int) -> None:
    """Count what became of a packet. A heartbeat was counted as that when it came."""
    Line.at(feed.lines, line_index(packet)).counts[counter] += packet.length != 0


@routine
def find_stream(feed: Feed, key: int) -> int:
    """The address of the stream with that key; 0 if there is none."""
    for index in range(feed.stream_count):
        if stream_at(feed, index).key == key:
            feed.stream_hints[key & 0xFF] = index
            return address_of(stream_at(feed, index))
    return 0


@routine
def add_stream(feed: Feed, key: int) -> int:
    """At the limit, it replaces the stream that has been silent longest, if that is long enough.

    Returns its address, REFUSED, or LATER if this call's messages may be of the silent one.
    """
    index = feed.stream_count
    if index == feed.stream_limit:
        index, used = -1, feed.now - feed.quiet
        for each in range(feed.stream_count):
            stream = stream_at(feed, each)
            if stream.used < used and not stream.first_island:
                index, used = each, stream.used
        if index < 0:
            return REFUSED
        if feed.message_count:
            return LATER
        raw.fill(address_of(stream_at(feed, index)), 0, feed.stream_size)
    else:
        feed.stream_count += 1
    stream = stream_at(feed, index)
    stream.key, stream.index, stream.plain_from = key, index, k.NEVER
    feed.stream_hints[key & 0xFF] = index
    return address_of(stream)


@inline
def start_of(feed: Feed, stream: Stream) -> int:
    """The number that the user wants first; -1 for whatever comes."""
    for index in range(feed.start_count):
        if Start.at(feed.starts, index).stream == stream.key:
            return Start.at(feed.starts, index).number
    return feed.start


@inline
def update_plain_range(feed: Feed, stream: Stream) -> None:
    if stream.doubt.kind or not stream.run or stream.run != stream.newest:
        stream.plain_from = k.NEVER
    else:
        base, protocol = prints_of(stream, stream.newest).base, feed.protocol
        is_before_start = stream.highest - stream.expected < 0
        stream.plain_from = k.NEVER if is_before_start else max(base + PRINTS, stream.gap_end)
        stream.plain_until = (
            base + protocol.lap if protocol.lap and protocol.first >= 0 else k.NEVER
        )


@inline
def nearest(feed: Feed, number: int, near: int) -> int:
    """Of the sequences that have this number on the wire, the one that is closest to `near`."""
    lap = feed.protocol.lap
    if lap & 1 and number != near:
        return near + (number - near + (lap >> 1)) % lap - (lap >> 1)
    return unwrapped(number, feed.protocol.sequence.bits, near)


@inline
def wrapped(feed: Feed, sequence: int) -> int:
    """Its number on the wire."""
    if feed.protocol.lap & 1:
        return (sequence - 1) % feed.protocol.lap + 1
    return sequence & raw.shift_right(-1, 64 - feed.protocol.sequence.bits)


@inline
def is_within(distance: int, limit: int) -> bool:
    """Whether a distance, which may have overflowed, is at most that far either way."""
    return raw.below(distance + limit, 2 * limit + 1)


@inline
def is_live(feed: Feed, stream: Stream, track: Track) -> bool:
    return track.run == stream.newest and feed.now - track.spoke <= feed.quiet


@inline
def clock_lead(feed: Feed, stream: Stream, arrival: Arrival) -> int:
    """By how much the sender's clock is ahead of the newest packet's; 0 with no clock."""
    bits = feed.protocol.clock.bits
    return unwrapped(arrival.clock, bits, stream.clock) - stream.clock if bits else 0


@routine
def sequence_in_run(feed: Feed, stream: Stream, track: Track, arrival: Arrival) -> int:
    """A packet's number in the newest run, unwrapped by its own line's, so that a line may lag."""
    lap, reorder = feed.protocol.lap, feed.protocol.reorder
    own, live = nearest(feed, arrival.number, track.expected), is_live(feed, stream, track)
    if track.run == stream.newest and own == track.expected:
        return own
    if live and own - track.expected >= -reorder and own - stream.highest <= reorder:
        return own
    sequence = nearest(feed, arrival.number, stream.highest)
    if not lap:
        return sequence
    lead = clock_lead(feed, stream, arrival)
    if sequence - stream.highest > reorder:
        is_moving = feed.now - stream.progressed <= feed.hold
        may_lag = not live and is_moving and sequence - lap >= stream.began
        return sequence - lap if lead < 0 or (lead == 0 and may_lag) else sequence
    is_newer = lead > 0 and not live and stream.highest - sequence > reorder
    return sequence + lap if is_newer else sequence
