"""Merges a feed's lines into one stream of messages, in order and each once.

Time is the packets' own, so a backlog and a capture give what would have happened live.
"""

from typing import Final

from tiled.abi.session import Packet
from tiled.feeds import layout as k
from tiled.feeds.layout import Arrival, Feed, Line, Message
from tiled.feeds.native import runs
from tiled.feeds.native.holding import drop_lowest, held_at, hold, lowest
from tiled.feeds.native.messages import LIES, read_header, split
from tiled.formats.native.fields import unwrapped
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.port.native.inputs import oldest_input, prefetch_ahead

ROOM_FOR_TWO: Final = 2 * (Arrival.SIZE + k.LONGEST_PACKET + k.HELD_ALIGN)
_arrival = raw.stack(Arrival.SIZE)


@inline
def _next_message(feed: Feed) -> int:
    return feed.messages + feed.message_count * Message.SIZE


@inline
def _deliver(feed: Feed, packet: Arrival) -> bool:
    """What is new in a packet that is not ahead. False if it lies about a length."""
    counts, seen = Line.at(feed.lines, packet.line).counts, feed.expected - packet.sequence
    if packet.run < feed.run or not raw.below(seen, packet.count):
        counts[k.DUPLICATES if packet.count else k.HEARTBEATS] += 1
        if seen == 0:
            feed.progressed = feed.now
        return True
    count = split(feed.protocol, packet, seen, _next_message(feed))
    if count == LIES:
        return False
    counts[k.WINS] += 1
    feed.message_count += count
    feed.expected, feed.progressed = packet.sequence + packet.count, feed.now
    return True


@inline
def _is_ahead(feed: Feed, packet: Arrival) -> bool:
    return packet.run > feed.run or (packet.run == feed.run and packet.sequence - feed.expected > 0)


@routine
def _receive_unusual(feed: Feed, line: Line, packet: Arrival) -> None:
    if split(feed.protocol, packet, 0, _next_message(feed)) == LIES:
        line.counts[k.MALFORMED] += 1
        return
    packet.run, run_before, bits = 0, line.run, feed.protocol.sequence.bits
    verdict = runs.judge(feed, line, packet)
    has_caught_up = line.run != run_before
    is_odd = verdict != runs.USUAL or has_caught_up
    if line.has_suspect and runs.agrees(feed, line, packet, is_odd):
        if has_caught_up:
            line.suspect.sequence = unwrapped(line.suspect.sequence, bits, packet.sequence)
        elif line.has_suspect == runs.NEW_RUN:
            runs.start_run(feed, line, line.suspect)
        runs.note(feed, line, line.suspect)
        hold(feed, line.suspect)  # which copies it, if only until its turn in this call
        verdict, packet.run = runs.USUAL, 0
        packet.sequence = unwrapped(packet.sequence, bits, line.suspect.sequence)
    elif line.has_suspect:
        line.counts[k.STRAYS] += 1
    line.has_suspect = 0
    if verdict != runs.USUAL:
        runs.suspect(line, packet, verdict)
        return
    if not packet.run:
        runs.note(feed, line, packet)
    if _is_ahead(feed, packet):
        hold(feed, packet)
    else:
        _deliver(feed, packet)


@inline
def _receive(feed: Feed, line: Line, packet: Arrival) -> None:
    if not read_header(feed.protocol, packet):
        line.counts[k.MALFORMED] += 1
        return
    packet.sequence = unwrapped(packet.sequence, feed.protocol.sequence.bits, feed.highest)
    packet.run = line.run
    if raw.unlikely(not runs.follows_on(feed, line, packet) or _is_ahead(feed, packet)):
        _receive_unusual(feed, line, packet)
    elif _deliver(feed, packet):
        runs.note(feed, line, packet)
    else:
        line.counts[k.MALFORMED] += 1


@inline
def _all_lines_are_in(feed: Feed, run: int) -> bool:
    behind = 0
    for index in range(feed.line_count):
        behind += Line.at(feed.lines, index).run < run
    return behind == 0


@routine
def _skip_to(feed: Feed, packet: Arrival) -> None:
    """Give up on what comes before it."""
    first = feed.expected
    if packet.run > feed.run:  # the run before may have ended where it did
        first = feed.protocol.first if feed.run and feed.protocol.first >= 0 else packet.sequence
    if packet.sequence - first > 0:
        feed.gaps[2 * feed.gap_count] = first
        feed.gaps[2 * feed.gap_count + 1] = packet.sequence - first
        feed.gap_count += 1
    feed.run, feed.expected = packet.run, packet.sequence


@inline
def _is_full(feed: Feed) -> bool:
    return feed.message_count >= feed.limit or feed.gap_count == k.GAPS


@inline
def _lacks_room(feed: Feed, kept_from: int) -> bool:
    """For a packet and its line's suspect, if the store is in use from that position on."""
    return feed.store_head - kept_from > feed.store_size - ROOM_FOR_TWO


@routine
def _serve_held(feed: Feed, have_all_spoken: bool) -> bool:
    """Deliver those whose turn has come, or whose time is up. False if the call must end."""
    while feed.held:
        packet = lowest(feed)
        if _is_full(feed):
            return False
        if not _is_ahead(feed, packet):
            _deliver(feed, packet)
            drop_lowest(feed)
            continue
        is_first = packet.sequence == feed.protocol.first
        is_due = feed.now - held_at(feed, feed.oldest).since >= feed.hold
        if is_due and not have_all_spoken and feed.looked < feed.now:
            feed.looked = feed.now  # what is missing may have come since its line was read
            return False
        has_no_room = _lacks_room(feed, feed.oldest)
        is_clean = packet.run > feed.run and (is_first or not feed.run)
        if not (is_due or has_no_room or (is_clean and _all_lines_are_in(feed, packet.run))):
            break
        if packet.run > feed.run and (feed.message_count or feed.gap_count):
            return False  # a call's messages are of one run
        feed.overflows += has_no_room and not is_due
        _skip_to(feed, packet)
    return True


@routine
def _settle_suspects(feed: Feed) -> None:
    """Nothing can bear them out any more. One that is only far ahead can now do no harm."""
    for index in range(feed.line_count):
        line = Line.at(feed.lines, index)
        if line.has_suspect == runs.FAR_AHEAD:
            if _lacks_room(feed, feed.in_use):
                return
            runs.note(feed, line, line.suspect)
            hold(feed, line.suspect)
        elif line.has_suspect:
            line.counts[k.STRAYS] += 1
        line.has_suspect = 0


@export
def arbitrate(feed: Feed) -> int:
    """Returns how many messages there are. Before each call, read the lines that are used up."""
    feed.message_count = feed.gap_count = 0
    if not feed.held:
        feed.store_head = feed.oldest = 0
    feed.in_use, packet = feed.oldest, Arrival.at(_arrival())
    if feed.has_ended:
        _settle_suspects(feed)
    while not _is_full(feed):
        index, have_all = oldest_input(Line.at(feed.lines).input, Line.SIZE, feed.line_count)
        line = Line.at(feed.lines, max(index, 0))
        given = Packet.at(line.input.packet)
        if index >= 0:
            feed.now = max(feed.now, given.timestamp)
        if raw.unlikely(feed.held != 0) and not _serve_held(feed, have_all):
            break
        if index < 0 or _lacks_room(feed, feed.in_use):
            break
        packet.payload, packet.length = line.input.origin + given.offset, given.length
        packet.timestamp, packet.line = given.timestamp, index
        line.input.packet += Packet.SIZE
        prefetch_ahead(line.input)
        _receive(feed, line, packet)
    return feed.message_count
