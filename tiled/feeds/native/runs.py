"""Works out the facts about a packet, and acts on `rules.PACKET_RULES`."""

from tiled.feeds import layout as k
from tiled.feeds import rules as r
from tiled.feeds.layout import Arrival, Feed, Line, Prints, Stream, Track
from tiled.feeds.native import doubts
from tiled.feeds.native.delivery import offer
from tiled.feeds.native.prints import compare, remember
from tiled.feeds.native.streams import (
    clock_lead,
    count_packet,
    is_live,
    is_within,
    line_index,
    nearest,
    prints_of,
    sequence_in_run,
    start_of,
    track_of,
    wrapped,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of

_SHORT_COUNTER = 16  # bits, with which a start is the number that is nearest to the first packet's


@inline
def _is_of(arrival: Arrival, high: int, low: int) -> bool:
    return arrival.session_high == high and arrival.session_low == low


@inline
def _place(arrival: Arrival, sequence: int) -> None:
    arrival.packet.sequence, arrival.packet.end = sequence, sequence + arrival.packet.count


@routine
def _facts_of_first(feed: Feed, stream: Stream, arrival: Arrival, is_far: bool) -> int:
    """NEAR_FIRST and AT_FIRST. A counter that has wrapped around is near them only by a leap."""
    first, reorder, sequence = feed.protocol.first, feed.protocol.reorder, arrival.packet.sequence
    is_aged = is_far or (stream.highest != stream.began and feed.now - stream.moved_at > feed.hold)
    if first < 0:
        return r.NEAR_FIRST | r.AT_FIRST * (is_aged and sequence == stream.began)
    number = arrival.number if is_far else sequence
    if not raw.below(number - first, reorder):
        return 0
    is_earlier = sequence < stream.began and stream.began_at < feed.now - feed.quiet
    return r.NEAR_FIRST | r.AT_FIRST * (is_aged and (number == first or is_far or is_earlier))


@routine
def _facts_of_run(feed: Feed, stream: Stream, track: Track, arrival: Arrival) -> int:
    """How a packet of the newest run's session stands to that run."""
    reorder, sequence, end = feed.protocol.reorder, arrival.packet.sequence, arrival.packet.end
    is_joined, is_paused = track.run == stream.newest, feed.now - stream.progressed >= feed.quiet
    is_known = is_live(feed, stream, track) or (is_joined and sequence == track.expected)
    back = (
        track.expected if is_known or (is_joined and not is_paused) else stream.highest
    ) - sequence
    steps_back = back > 0 and (is_joined or is_paused)
    facts = r.STEPS_BACK * steps_back | r.FAR_BACK * (steps_back and back > reorder)
    if sequence - stream.highest > reorder:
        is_past_wrap = wrapped(feed, sequence) < wrapped(feed, stream.highest)
        if is_past_wrap and feed.protocol.first >= 0:
            return r.FAR_AHEAD | _facts_of_first(feed, stream, arrival, True)
        return r.FAR_AHEAD
    if steps_back:
        facts |= _facts_of_first(feed, stream, arrival, back > reorder)
    is_open = stream.run < stream.newest or end - stream.expected > 0
    facts |= r.WANTED * (is_open or end - stream.highest >= (arrival.packet.length != 0))
    facts |= r.GIVEN_UP * raw.below(sequence - stream.gap_first, stream.gap_end - stream.gap_first)
    ahead = nearest(feed, arrival.number, track.replay_expected)
    is_replayed = raw.below(ahead - track.replay_expected, reorder + 1)
    facts |= r.REPLAYED * (is_replayed and feed.now < track.replay_until)
    return facts | compare(feed, prints_of(stream, stream.newest), arrival, sequence)


@routine
def _facts_of_old_run(
    feed: Feed, stream: Stream, track: Track, arrival: Arrival, known: int
) -> int:
    """Whether a packet with the session of the run before belongs to that run."""
    reorder, sequence = feed.protocol.reorder, arrival.packet.sequence
    old = nearest(feed, arrival.number, stream.old_highest)
    age, is_behind = feed.now - stream.began_at, track.run == stream.newest - 1
    resumes = raw.below(old - stream.old_highest, reorder + 1)
    away = old - (track.expected if is_behind else stream.old_highest)
    is_beyond = stream.run == stream.newest and old + arrival.packet.count - stream.old_highest > 0
    if not _is_of(arrival, stream.session_high, stream.session_low):
        is_old = age <= feed.quiet or resumes or (is_behind and raw.below(away, reorder + 1))
        if not is_old:
            return r.COPY * (old - stream.old_highest < 0)  # no proof of a new session
    else:
        away_from_new = sequence - (
            track.expected if track.run == stream.newest else stream.highest
        )
        is_old = is_within(away, reorder) and not is_within(away_from_new, abs(away))
        if is_behind:
            is_old &= age <= feed.quiet or not is_within(away_from_new, reorder)
        else:
            is_young = stream.is_unproven != 0 and stream.highest - stream.began <= reorder
            is_old &= feed.now - stream.old_progressed <= feed.hold or (resumes and is_young)
            is_old &= not is_within(away_from_new, r.BIAS * abs(away) + r.SLACK)
        is_old &= compare(feed, prints_of(stream, stream.newest - 1), arrival, old) != r.DIFFERS
        if is_beyond and sequence - stream.highest < 0:  # it may be a retransmission of the newest
            is_old &= known & r.DIFFERS != 0
    return r.OLD_RUN | r.BEYOND_OLD * is_beyond if is_old else 0


@routine
def _facts_of_doubt(feed: Feed, stream: Stream, track: Track, arrival: Arrival, known: int) -> int:
    """How a packet with the open doubt's session stands to it. `known` are its other facts."""
    doubt, reorder, sequence = stream.doubt, feed.protocol.reorder, arrival.packet.sequence
    number = nearest(feed, arrival.number, doubt.end)
    rank = doubts.rank_of(stream, doubt.kind, doubt.seen)
    is_strong = rank != doubts.WEAK_RANK
    is_full = doubt.seen & r.AT_FIRST != 0 and doubts.has_caught_up(stream)
    facts = r.STRONG_DOUBT * is_strong | r.FULL_DOUBT * is_full
    if not raw.below(number - doubt.low + reorder, doubt.end - doubt.low + 2 * reorder + 1):
        return facts
    match = compare(feed, doubts.doubt_prints(stream), arrival, number)
    if track.is_in_doubt and doubt.kind == r.RESTART and number - track.doubt_expected < 0:
        is_first = number == doubts.doubt_prints(stream).base or number - doubt.low < 0
        is_aged = doubt.packets > 1 and feed.now - doubt.since > feed.hold
        is_again = is_first and arrival.packet.length != 0 and is_aged
        facts |= r.LAPS_DOUBT * ((match == r.DIFFERS and not known & r.COPY) or is_again)
    if match == r.DIFFERS:
        return facts
    if known & (r.OTHER_SESSION | r.DIFFERS) or (match == r.COPY and not known & r.COPY):
        return facts | r.FITS_DOUBT
    own = sequence - (track.expected if track.run == stream.newest else stream.highest)
    if track.is_in_doubt and rank == doubts.PROVEN_RANK and doubt.packets > 1:
        away = (abs(number - track.doubt_expected) - r.SLACK - 1) // r.BIAS
    elif track.is_in_doubt:
        away = abs(number - track.doubt_expected) - is_strong
    elif is_live(feed, stream, track) and raw.below(own, reorder + 1):
        return facts
    else:
        away = max(doubt.low - number, number - doubt.end, 0)
    return facts | r.FITS_DOUBT * (away < 0 or not is_within(own, away))


@routine
def _has_left_run(feed: Feed, stream: Stream, track: Track, arrival: Arrival, known: int) -> bool:
    doubt, rank = stream.doubt, doubts.rank_of(stream, stream.doubt.kind, stream.doubt.seen)
    if doubt.packets < 2 or rank == doubts.WEAK_RANK or feed.now - stream.progressed <= feed.hold:
        return False
    if known & (r.OTHER_SESSION | r.DIFFERS):
        return True
    if not _is_of(arrival, doubt.session_high, doubt.session_low):
        return False
    if rank == doubts.PROVEN_RANK and track.is_in_doubt:
        return arrival.packet.sequence != track.expected
    number = nearest(feed, arrival.number, doubt.end)
    match = compare(feed, doubts.doubt_prints(stream), arrival, number)
    return match == r.DIFFERS and not known & r.COPY


@routine
def _facts(feed: Feed, stream: Stream, track: Track, arrival: Arrival) -> int:
    """Also gives the packet its number in the newest run."""
    if not stream.newest:
        return r.UNSTARTED
    _place(arrival, sequence_in_run(feed, stream, track, arrival))
    facts = r.HEARTBEAT * (not arrival.packet.length)
    facts |= r.PAUSE * (feed.now - stream.progressed >= feed.quiet)
    is_near_front = stream.highest - track.expected <= feed.protocol.reorder
    facts |= r.LEADER * (track.run == stream.newest and is_near_front)
    if _is_of(arrival, stream.session_high, stream.session_low):
        facts |= _facts_of_run(feed, stream, track, arrival)
    else:
        facts |= r.OTHER_SESSION | r.AT_FIRST * (arrival.number == feed.protocol.first)
    if stream.newest > 1 and _is_of(arrival, stream.old_session_high, stream.old_session_low):
        facts |= _facts_of_old_run(feed, stream, track, arrival, facts)
    if stream.doubt.kind and _is_of(arrival, stream.doubt.session_high, stream.doubt.session_low):
        facts |= _facts_of_doubt(feed, stream, track, arrival, facts)
    if stream.doubt.kind and _has_left_run(feed, stream, track, arrival, facts):
        facts |= r.LEFT_RUN
    return facts


@inline
def _begin(feed: Feed, stream: Stream, arrival: Arrival) -> None:
    bits, start, sequence = feed.protocol.sequence.bits, start_of(feed, stream), arrival.number
    if start >= 0:
        stream.run, stream.expected = 1, start
        is_near = is_within(nearest(feed, sequence, start) - start, feed.protocol.reorder)
        if bits <= _SHORT_COUNTER or is_near or wrapped(feed, start) != start:
            sequence = nearest(feed, sequence, start)
    _place(arrival, sequence)
    stream.newest, stream.doubt.origin, stream.clock = 1, k.ANYWHERE, arrival.clock
    stream.session_high, stream.session_low = arrival.session_high, arrival.session_low
    stream.highest = stream.began = sequence
    stream.began_at = stream.moved_at = feed.now
    prints_of(stream, 1).base = feed.protocol.first if feed.protocol.first >= 0 else sequence


@routine
def _take(feed: Feed, stream: Stream, track: Track, arrival: Arrival) -> None:
    """The packet is of the newest run."""
    packet = arrival.packet
    if track.run != stream.newest or track.expected - stream.highest > 0:
        track.run, track.expected = stream.newest, packet.sequence
    if packet.end - track.expected >= (packet.length != 0):
        Line.at(feed.lines, line_index(packet)).counts[k.LINE_GAPS] += (
            packet.sequence - track.expected > 0
        )
        track.expected, track.is_in_doubt = packet.end, 0
    if packet.end - stream.highest >= (packet.length != 0):
        if stream.highest == stream.began:
            stream.moved_at = feed.now
        if stream.doubt.kind == r.RESTART and stream.doubt.goal != k.NEVER:
            stream.doubt.goal += packet.end - stream.highest
        stream.highest, stream.progressed = packet.end, feed.now
        stream.clock += max(clock_lead(feed, stream, arrival), 0)
    prints, lap = prints_of(stream, stream.newest), feed.protocol.lap
    if lap and feed.protocol.first >= 0 and packet.end - prints.base > lap:
        base = prints.base + (packet.end - 1 - prints.base) // lap * lap
        raw.fill(address_of(prints), 0, Prints.SIZE)  # a restart would have these numbers again
        prints.base = base
    remember(feed, prints, arrival, packet.sequence)
    offer(feed, stream, packet, stream.newest)


@inline
def _take_old(feed: Feed, stream: Stream, track: Track, arrival: Arrival) -> None:
    packet = arrival.packet
    stream.old_highest += max(packet.end - stream.old_highest, 0)
    if track.run == stream.newest - 1:
        track.expected += max(packet.end - track.expected, 0)
    remember(feed, prints_of(stream, stream.newest - 1), arrival, packet.sequence)
    offer(feed, stream, packet, stream.newest - 1)


@inline
def _number_heartbeat(feed: Feed, arrival: Arrival) -> None:
    """Make a heartbeat's number the one that comes next, or let it take its own."""
    meaning = feed.protocol.heartbeat_number
    if meaning == k.LAST:
        arrival.number = wrapped(feed, arrival.number + 1)
    arrival.packet.count = meaning == k.OWN


@routine
def judge(feed: Feed, stream: Stream, arrival: Arrival) -> None:
    """Deal with a line's packet that is well-formed and has a number."""
    track = track_of(stream, line_index(arrival.packet))
    if not arrival.packet.length:
        _number_heartbeat(feed, arrival)
    facts, action, lapped = 0, r.LAP, 0
    while action == r.LAP:
        facts, lapped = _facts(feed, stream, track, arrival) | lapped, r.LAPPED
        action = doubts.look_up(address_of(feed.packet_rules), facts)
        if action == r.LAP:
            stream.loops |= facts & r.FULL_DOUBT != 0 and not facts & r.STRONG_DOUBT
            doubts.believe(feed, stream)
    track.spoke = feed.now
    if action in (r.TAKE_OLD, r.RESUME):
        _place(arrival, nearest(feed, arrival.number, stream.old_highest))
    if action == r.BEGIN:
        _begin(feed, stream, arrival)
    if action in (r.BEGIN, r.TAKE):
        _take(feed, stream, track, arrival)
    elif action == r.TAKE_OLD:
        _take_old(feed, stream, track, arrival)
    elif action == r.IGNORE:
        number = nearest(feed, arrival.number, track.replay_expected)
        track.replay_expected = number + arrival.packet.count
        track.replay_until = feed.now + feed.quiet
        count_packet(feed, arrival.packet, k.DUPLICATES)
    elif action == r.JOIN:
        doubts.join(feed, stream, track, arrival, facts)
    else:
        doubts.open_doubt(feed, stream, track, arrival, action, facts)


@routine
def fill(feed: Feed, stream: Stream, arrival: Arrival) -> None:
    """Deal with a retransmission. It is no evidence, and gives nothing that no line showed."""
    packet, run, highest = arrival.packet, stream.newest, stream.highest
    if not _is_of(arrival, stream.session_high, stream.session_low):
        is_old = _is_of(arrival, stream.old_session_high, stream.old_session_low)
        run, highest = run - 1 if is_old else 0, stream.old_highest
    near = stream.expected if run == stream.run else highest
    near += max(highest - near, 0) >> 1
    _place(arrival, nearest(feed, arrival.number, near))
    if run <= 0 or packet.sequence - highest >= 0:
        count_packet(feed, packet, k.STRAYS)
    elif packet.length:
        packet.end += min(highest - packet.end, 0)
        offer(feed, stream, packet, run)
