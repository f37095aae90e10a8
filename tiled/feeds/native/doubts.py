"""Gathers the evidence for a restart or a jump, and acts on `rules.DOUBT_RULES`."""

from tiled.feeds import layout as k
from tiled.feeds import rules as r
from tiled.feeds.layout import Arrival, Feed, Island, Packet, Prints, Stream, Track
from tiled.feeds.native.holding import chain, hold, release, remove_island
from tiled.feeds.native.prints import remember
from tiled.feeds.native.streams import count_packet, nearest, prints_of, track_of
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of

WEAK_RANK, LIKELY_RANK, PROVEN_RANK = range(3)
_OF_ANY_PACKET = r.DIFFERS | r.COPY | r.HEARTBEAT | r.AT_FIRST  # other facts count for the first


@routine
def look_up(table: int, facts: int) -> int:
    """The action of the first rule that fits. The last fits anything."""
    while facts & raw.load64(table) != raw.load64(table) or facts & raw.load64(table + 8):
        table += 24
    return raw.load64(table + 16)


@inline
def add_gap(feed: Feed, stream: Stream, run: int, first: int, end: int) -> None:
    gap = feed.gaps[feed.gap_count]
    gap.first, gap.count, gap.stream, gap.run = first, end - first, stream.key, run - 1
    feed.gap_count += 1


@routine
def rank_of(stream: Stream, kind: int, seen: int) -> int:
    """How strong the evidence is, for a doubt of that kind with those facts about its packets."""
    if kind == r.JUMP:
        return WEAK_RANK
    if kind == r.RESTART and (seen & r.DIFFERS or (seen & r.OTHER_SESSION and not seen & r.COPY)):
        return PROVEN_RANK
    is_sign = seen & r.AT_FIRST != 0 or seen & (r.PAUSE | r.NEAR_FIRST) == r.PAUSE | r.NEAR_FIRST
    if kind == r.RESTART and is_sign and (stream.loops or not seen & r.COPY):
        return LIKELY_RANK
    return LIKELY_RANK if kind == r.RESUME or seen & r.HEARTBEAT else WEAK_RANK


@inline
def has_caught_up(stream: Stream) -> bool:
    return stream.doubt.goal != k.NEVER and stream.doubt.end - stream.doubt.goal >= 0


@inline
def _is_burst(stream: Stream) -> bool:
    """Whether the doubt's numbers came far faster than the run's did."""
    doubt, time = stream.doubt, float(stream.progressed - stream.moved_at)
    numbers = float(stream.highest - stream.began)
    return (doubt.end - doubt.low) * time > r.BURST * numbers * (doubt.last - doubt.since)


@inline
def _may_fill(feed: Feed, stream: Stream) -> bool:
    doubt, base = stream.doubt, prints_of(stream, stream.newest).base
    is_earlier = doubt.end <= stream.began and stream.began - base < feed.protocol.reorder
    return doubt.kind == r.RESTART and (is_earlier or not doubt.seen & (r.AT_FIRST | r.HEARTBEAT))


@routine
def _facts(feed: Feed, stream: Stream, is_forced: bool) -> int:
    doubt, joined, others = stream.doubt, 0, 0
    for line in range(feed.line_count):
        track = track_of(stream, line)
        joined += track.is_in_doubt
        was_live = track.run == stream.newest and doubt.since - track.spoke <= feed.quiet
        others += was_live and not track.is_in_doubt
    rank, silence = rank_of(stream, doubt.kind, doubt.seen), feed.now - stream.progressed
    is_led = doubt.seen & r.LEADER != 0 or doubt.kind == r.RETURN
    has_copies = doubt.seen & r.COPY != 0
    return (
        r.CONTRADICTED * (stream.progressed - doubt.since > feed.hold)
        | r.ABANDONED * (joined == 0)
        | r.AGREED * (doubt.packets > 1)
        | r.IS_JUMP * (doubt.kind == r.JUMP)
        | r.PROVEN * (rank == PROVEN_RANK)
        | r.LIKELY * (rank == LIKELY_RANK)
        | r.FROM_FIRST * (doubt.seen & r.AT_FIRST != 0)
        | r.ALL_LINES * (others == 0)
        | r.SEVERAL_LINES * (joined > 1)
        | r.BRIEFLY_QUIET * (is_forced or silence >= feed.brief)
        | r.QUIET * (is_forced or silence >= feed.quiet)
        | r.AFTER_PAUSE * (is_led and doubt.seen & r.PAUSE != 0)
        | r.CAUGHT_UP * has_caught_up(stream)
        | r.LONG * ((is_led or not has_copies) and doubt.last - doubt.growing_since >= feed.quiet)
        | r.BIG * (is_led and doubt.end - doubt.low > feed.protocol.reorder)
        | r.COPIES * has_copies
        | r.FORCED * is_forced
        | r.PACED * (is_forced or not _is_burst(stream))
        | r.MAY_FILL * _may_fill(feed, stream)
    )


@routine
def _detach(feed: Feed, stream: Stream) -> int:
    """Take the doubt's packets out of the stream's islands, as one chain."""
    head = 0
    while stream.last_island and Island.at(stream.last_island).run > stream.newest:
        island = Island.at(stream.last_island)
        Packet.at(island.tail).next, head = head, island.head
        remove_island(feed, stream, island)
    return head


@routine
def drop(feed: Feed, stream: Stream) -> None:
    """Discard the doubt's packets. Numbers that no run had become a gap."""
    doubt = stream.doubt
    is_replay = doubt.kind != r.JUMP and rank_of(stream, doubt.kind, doubt.seen) == WEAK_RANK
    at = _detach(feed, stream)
    while at:
        packet = Packet.at(at)
        at = packet.next
        count_packet(feed, packet, k.DUPLICATES if is_replay else k.STRAYS)
        release(feed, packet)
    if doubt.kind == r.RESUME and doubt.end - stream.old_highest > 0:
        add_gap(feed, stream, stream.newest - 1, stream.old_highest, doubt.end)
        stream.old_highest = doubt.end
    for line in range(feed.line_count):
        track = track_of(stream, line)
        if is_replay and track.is_in_doubt:
            track.replay_expected, track.replay_until = track.doubt_expected, feed.now + feed.quiet
        track.is_in_doubt = 0
    doubt.kind = 0


@inline
def _jump(feed: Feed, stream: Stream) -> None:
    """The doubt's packets are of the newest run, after a long hole."""
    doubt, at = stream.doubt, _detach(feed, stream)
    while at:
        packet = Packet.at(at)
        at = packet.next
        if not chain(feed, stream, packet, stream.newest):
            count_packet(feed, packet, k.DUPLICATES)
            release(feed, packet)
    stream.highest += max(doubt.end - stream.highest, 0)


@inline
def _begin_run(feed: Feed, stream: Stream) -> None:
    doubt = stream.doubt
    stream.is_unproven = rank_of(stream, doubt.kind, doubt.seen) != PROVEN_RANK
    stream.old_session_high, stream.old_session_low = stream.session_high, stream.session_low
    stream.session_high, stream.session_low = doubt.session_high, doubt.session_low
    stream.old_highest, stream.highest, stream.began = stream.highest, doubt.end, doubt.low
    stream.began_at, stream.moved_at = feed.now, doubt.since
    stream.old_progressed = stream.progressed
    stream.gap_first = stream.gap_end = 0
    stream.newest += 1


@routine
def believe(feed: Feed, stream: Stream) -> None:
    doubt = stream.doubt
    if doubt.kind == r.JUMP:
        _jump(feed, stream)
    else:
        _begin_run(feed, stream)
    stream.progressed, stream.clock = max(stream.progressed, doubt.last), doubt.clock
    for line in range(feed.line_count):
        track = track_of(stream, line)
        if track.is_in_doubt:
            k.Line.at(feed.lines, line).counts[k.LINE_GAPS] += doubt.kind == r.JUMP
            track.run, track.expected = stream.newest, track.doubt_expected
        track.is_in_doubt = track.replay_until = 0
    doubt.kind = 0


@routine
def decide(feed: Feed, stream: Stream, is_forced: bool) -> None:
    """Believe or drop the open doubt, or note when time alone may decide it."""
    verdict = look_up(address_of(feed.doubt_rules), _facts(feed, stream, is_forced))
    if verdict == r.BELIEVE:
        believe(feed, stream)
    elif verdict == r.DROP:
        drop(feed, stream)
    elif feed.now - stream.progressed < feed.brief:
        feed.due = min(feed.due, stream.progressed + feed.brief)
    elif feed.now - stream.progressed < feed.quiet:
        feed.due = min(feed.due, stream.progressed + feed.quiet)


@inline
def doubt_prints(stream: Stream) -> Prints:
    return prints_of(stream, stream.newest + 1)


@routine
def join(feed: Feed, stream: Stream, track: Track, arrival: Arrival, facts: int) -> None:
    """Add a packet to the open doubt."""
    doubt, packet = stream.doubt, arrival.packet
    packet.sequence = nearest(feed, arrival.number, doubt.end)
    packet.end = packet.sequence + packet.count
    is_repeat = track.is_in_doubt != 0 and packet.end == track.doubt_expected and packet.length != 0
    doubt.packets += not is_repeat
    has_wrapped = packet.sequence != arrival.number and feed.protocol.first >= 0
    doubt.seen |= facts & _OF_ANY_PACKET & ~(r.AT_FIRST * has_wrapped)
    doubt.low += min(packet.sequence - doubt.low, 0)
    if packet.end - doubt.end > 0 or not packet.length:
        if doubt.seen & r.COPY and 2 * (feed.now - doubt.last) > feed.quiet:
            doubt.growing_since = feed.now  # two retransmissions are not one long one
        doubt.end += max(packet.end - doubt.end, 0)
        doubt.last, doubt.clock = feed.now, arrival.clock
    if not track.is_in_doubt or packet.end - track.doubt_expected > 0:
        track.doubt_expected = packet.end
    track.is_in_doubt = 1
    remember(feed, doubt_prints(stream), arrival, packet.sequence)
    if not hold(feed, stream, packet, stream.newest + 1):
        count_packet(feed, packet, k.DUPLICATES)


@inline
def _outranks(feed: Feed, stream: Stream, track: Track, rank: int) -> bool:
    """Whether the open doubt stays, in place of a new one with that rank."""
    doubt = stream.doubt
    lead = rank_of(stream, doubt.kind, doubt.seen) - rank
    if feed.now - doubt.last > feed.quiet:
        return False
    if doubt.packets > 1:
        return lead > 0 or (lead == 0 and rank != WEAK_RANK)
    return lead > 0 and not track.is_in_doubt


@routine
def open_doubt(
    feed: Feed, stream: Stream, track: Track, arrival: Arrival, kind: int, facts: int
) -> None:
    """The packet's `sequence` is its number in the run that it jumps in or goes back to."""
    doubt, packet, first = stream.doubt, arrival.packet, feed.protocol.first
    if doubt.kind:
        if _outranks(feed, stream, track, rank_of(stream, kind, facts)):
            count_packet(feed, packet, k.STRAYS)
            return
        drop(feed, stream)
    doubt.low, doubt.origin, doubt.goal = packet.sequence, k.ANYWHERE, k.NEVER
    if kind == r.RESTART:
        doubt.low, doubt.origin = arrival.number, first if first >= 0 else k.ANYWHERE
        if not facts & (r.OTHER_SESSION | r.FAR_AHEAD):
            doubt.goal = arrival.number + stream.highest - packet.sequence
    elif kind == r.RESUME:
        doubt.origin = stream.old_highest
    elif kind == r.RETURN:
        doubt.origin, doubt.goal = stream.gap_first, stream.gap_end
    doubt.kind, doubt.end, doubt.seen, doubt.packets = kind, doubt.low, facts, 0
    doubt.session_high, doubt.session_low = arrival.session_high, arrival.session_low
    doubt.since = doubt.growing_since = feed.now
    raw.fill(address_of(doubt_prints(stream)), 0, Prints.SIZE)
    doubt_prints(stream).base = first if first >= 0 else doubt.low
    join(feed, stream, track, arrival, facts)
