"""Follows each line through sessions and resets. A *run* lasts from one of those to the next.

A packet that would start a run, or open a long gap, is a *suspect*: it is believed only if the
line's next packet agrees with it.
"""

from typing import Final

from tiled.feeds.layout import LINE_GAPS, Arrival, Feed, Line
from tiled.formats.native.fields import unwrapped
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of

SETTLED_NS: Final = 1_000_000_000  # after this, nothing of the run before is still on its way
USUAL, FAR_AHEAD, NEW_RUN = range(3)


@inline
def _is_of(packet: Arrival, high: int, low: int) -> bool:
    return packet.session_high == high and packet.session_low == low


@inline
def _is_long_ago(feed: Feed, time: int) -> bool:
    return feed.now - time > max(SETTLED_NS, feed.hold)


@inline
def follows_on(feed: Feed, line: Line, packet: Arrival) -> bool:
    """Whether it is just what its line was to bring next. Its number must be unwrapped."""
    is_plain = line.run == feed.newest_run and line.run != 0 and not line.has_suspect
    is_next = packet.sequence == line.expected
    return is_plain and is_next and _is_of(packet, line.session_high, line.session_low)


@inline
def note(feed: Feed, line: Line, packet: Arrival) -> None:
    """It belongs to its line's run."""
    end = packet.sequence + packet.count
    packet.run = line.run
    line.counts[LINE_GAPS] += packet.sequence - line.expected > 0
    if end - line.expected > 0:
        line.expected = end
    if line.run == feed.newest_run and end - feed.highest > 0:
        feed.highest = end


@inline
def _enter_newest_run(feed: Feed, line: Line, packet: Arrival) -> None:
    packet.sequence = unwrapped(packet.sequence, feed.protocol.sequence.bits, feed.highest)
    line.run, line.expected = feed.newest_run, packet.sequence
    line.session_high, line.session_low = packet.session_high, packet.session_low


@inline
def wrapped(feed: Feed, sequence: int) -> int:
    return sequence & raw.shift_right(-1, 64 - feed.protocol.sequence.bits)


@routine
def start_run(feed: Feed, line: Line, packet: Arrival) -> None:
    """Or go along with the line that was first to see it."""
    is_known = line.run < feed.newest_run and _is_of(packet, feed.session_high, feed.session_low)
    if not is_known:
        feed.newest_run += 1
        feed.newest_since = feed.progressed = feed.now
        feed.highest = wrapped(feed, packet.sequence)
        feed.old_session_high, feed.old_session_low = feed.session_high, feed.session_low
        feed.session_high, feed.session_low = packet.session_high, packet.session_low
    _enter_newest_run(feed, line, packet)


@inline
def _catches_up(feed: Feed, line: Line, packet: Arrival) -> bool:
    """Whether a line that has not seen the newest run begin is now in it."""
    if line.run == feed.newest_run or not _is_of(packet, feed.session_high, feed.session_low):
        return False
    if not line.run or not _is_of(packet, line.session_high, line.session_low):
        return True
    bits = feed.protocol.sequence.bits
    back = line.expected - unwrapped(packet.sequence, bits, line.expected)
    away = abs(unwrapped(packet.sequence, bits, feed.highest) - feed.highest)
    is_settled = _is_long_ago(feed, feed.newest_since)
    return 0 <= away < back or (is_settled and raw.below(away, feed.protocol.reorder + 1))


@inline
def _is_near_first(feed: Feed, packet: Arrival) -> bool:
    first = feed.protocol.first
    return first >= 0 and raw.below(wrapped(feed, packet.sequence) - first, feed.protocol.reorder)


@inline
def _is_reset(feed: Feed, line: Line, packet: Arrival) -> bool:
    protocol, back = feed.protocol, line.expected - packet.sequence
    if protocol.first < 0:
        return back > protocol.reorder
    if back > protocol.reorder:  # else it is sent again, unless nothing new comes any more
        return _is_near_first(feed, packet) or _is_long_ago(feed, feed.progressed)
    is_first = packet.sequence == protocol.first
    return back > 0 and is_first and feed.now - feed.newest_since > feed.hold


@routine
def judge(feed: Feed, line: Line, packet: Arrival) -> int:
    """Unwraps its number. For a USUAL one it sets the run."""
    bits = feed.protocol.sequence.bits
    if not feed.newest_run:
        start_run(feed, line, packet)
    elif _catches_up(feed, line, packet):
        _enter_newest_run(feed, line, packet)
        if not raw.below(abs(packet.sequence - feed.highest), feed.protocol.reorder + 1):
            line.expected = feed.highest if packet.sequence > feed.highest else packet.sequence
    if not line.run or not _is_of(packet, line.session_high, line.session_low):
        is_old = feed.newest_run > 1 and _is_of(packet, feed.old_session_high, feed.old_session_low)
        if not is_old or _is_long_ago(feed, feed.newest_since):
            return NEW_RUN
        packet.run = feed.newest_run - 1
        packet.sequence = unwrapped(packet.sequence, bits, feed.expected)
        return USUAL
    highest = feed.highest if line.run == feed.newest_run else line.expected
    packet.sequence = unwrapped(packet.sequence, bits, highest)
    if packet.sequence - highest > feed.protocol.reorder:
        is_past_wrap = wrapped(feed, packet.sequence) < wrapped(feed, highest)
        return NEW_RUN if is_past_wrap and _is_near_first(feed, packet) else FAR_AHEAD
    return NEW_RUN if _is_reset(feed, line, packet) else USUAL


@inline
def agrees(feed: Feed, line: Line, packet: Arrival, is_odd: bool) -> bool:
    """Whether it bears out the line's suspect. After a short run, it may only look late."""
    suspect = line.suspect
    if not _is_of(packet, suspect.session_high, suspect.session_low):
        return False
    apart = unwrapped(packet.sequence, feed.protocol.sequence.bits, suspect.sequence)
    apart -= suspect.sequence
    is_close = -feed.protocol.reorder <= apart <= feed.protocol.reorder + suspect.count
    is_odd |= line.has_suspect == NEW_RUN and packet.sequence < line.expected
    return is_odd and is_close and (apart != 0 or suspect.count == 0)


@routine
def suspect(line: Line, packet: Arrival, verdict: int) -> None:
    raw.copy(address_of(line.suspect), address_of(packet), Arrival.SIZE)
    line.suspect.payload, line.has_suspect = address_of(line.suspect_bytes), verdict
    raw.copy(line.suspect.payload, packet.payload, packet.length)
