"""What a packet claims about its source. The first row that applies counts.

| the packet                                                    | claims   | strong          |
|---------------------------------------------------------------|----------|-----------------|
| is from a source that is in no run                            | NEWCOMER | after a pause   |
| follows held packets that began again where the source began  | BACK     | yes             |
| has a narrow counter that went to its start too soon or late  | BACK     | yes             |
| is beyond the window, after a pause far too short for that    | BACK     | yes             |
| is beyond the window                                          | AHEAD    |                 |
| goes on behind the window, after a pause or the window's jump | BACK     | after the pause |
| skips ahead after a pause, to where a newer run is            | BACK     | yes             |
| goes on after an unusual pause, near its start or a newer run | BACK     | yes             |
| steps forward                                                 | FITS     |                 |
| steps back after a pause, or has other data for a row         | BACK     | yes             |
| steps back no further than its source's disorder has done     | FITS     |                 |
| steps back further                                            | BACK     | no              |

A packet that FITS is placed. Any other is held, and `deciding` weighs it with those that follow.
"""

from typing import Final

from tiled.blocks import layout as b
from tiled.blocks.layout import Assembly, Claim, Placement, Run, Source
from tiled.blocks.native.window import (
    DIFFERENT,
    SAME,
    UNSEEN,
    last_in_reach,
    position_of,
    recall,
    span_of,
)
from tiled.formats.native.fields import unwrapped
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of

START: Final = 3  # ticks; a sender's very first packets may be lost
CLOSE: Final = 16  # ticks; a gap that ordinary loss leaves
CLOCK_ERROR: Final = 128  # a source keeps its pace to one part in this many
ROUGHEST: Final = 0.25  # of the error that we allow in a pace


@inline
def is_pause(now: int, since: int) -> bool:
    return abs(now - since) > b.PAUSE_NS


@inline
def distance(assembly: Assembly, counter: int, other: int) -> int:
    """How far `counter` is after `other`, the short way round."""
    return unwrapped(counter, assembly.bits, other) - other


@inline
def is_member(assembly: Assembly, source: Source) -> bool:
    return source.run_number != 0 and assembly.runs[source.run].number == source.run_number


@inline
def _expected(source: Source, now: int) -> float:
    """How far its count has come since it was last heard, at its pace so far; -1 if unknown."""
    if source.latest <= source.first or source.heard <= source.began:
        return -1.0
    return max(now - source.heard, 0) * (
        (source.latest - source.first) / (source.heard - source.began)
    )


@inline
def _is_on_time(assembly: Assembly, source: Source, step: int, expected: float) -> bool:
    """A short run shows its pace only roughly, since its ends may each be a tick late."""
    roughness = min(2 * assembly.step / max(source.latest - source.first, 1), ROUGHEST)
    return abs(step - expected) <= expected * (1 / CLOCK_ERROR + roughness) + START * assembly.step


@inline
def _count_after_pause(assembly: Assembly, source: Source, packet: Placement, count: int) -> int:
    """An outage may take a narrow counter more than half way round, and only the time shows it."""
    expected = _expected(source, packet.timestamp)
    if not 0 <= expected < 1 << assembly.bits:
        return count
    timely = unwrapped(packet.counter, assembly.bits, source.latest + int(expected))
    step = timely - source.latest
    return timely if step > 0 and _is_on_time(assembly, source, step, expected) else count


@inline
def _wrapped_out_of_turn(
    assembly: Assembly, run: Run, source: Source, packet: Placement, count: int
) -> bool:
    """Whether a narrow counter is at its start, though loss would not have brought it there."""
    bits, now, step = assembly.bits, packet.timestamp, count - source.latest
    start = max(START * assembly.step, min(1 << bits >> 8, assembly.reach))
    if count >> bits <= source.latest >> bits or not 0 <= packet.counter - assembly.first <= start:
        return False
    slack = START * assembly.step + source.disorder
    if abs(count - run.latest) <= slack and not is_pause(now, run.heard):
        return False  # the other sources are there too
    expected = _expected(source, now)
    if is_pause(now, source.heard):
        return not _is_on_time(assembly, source, step, expected)
    is_far = step > CLOSE * assembly.step + source.disorder
    return is_far and 2 * expected < step and not packet.after_loss


@inline
def _back(claim: Claim, is_strong: bool) -> int:
    claim.is_strong = is_strong
    return b.BACK


@routine
def _judge_step_after_pause(
    assembly: Assembly, source: Source, packet: Placement, claim: Claim
) -> int:
    """It fits its run, but may be the first to arrive of a restart whose earlier packets do not."""
    step, expected = claim.count - source.latest, _expected(source, packet.timestamp)
    is_unusual = expected >= 0 and not _is_on_time(assembly, source, step, expected)
    if (is_unusual or step > assembly.step) and other_run(assembly, source, packet, False) >= 0:
        return _back(claim, True)
    if is_unusual and claim.from_start and not (source.sends_bursts and step == assembly.step):
        claim.from_start = 0  # so that it only goes along with a restart that others show
        return _back(claim, True)
    source.sends_bursts |= is_unusual and step == assembly.step
    return b.FITS


@routine
def _judge_member(assembly: Assembly, source: Source, packet: Placement, claim: Claim) -> int:
    run, now = assembly.runs[source.run], packet.timestamp
    count, is_silent = claim.count, is_pause(now, source.heard)
    may_have_wrapped = assembly.bits < 64 and not 0 <= count - source.latest <= assembly.step
    if may_have_wrapped and is_silent:
        count = claim.count = _count_after_pause(assembly, source, packet, count)
    step, position = count - source.latest, position_of(assembly, count, packet.source)
    if position < 0 and position_of(assembly, packet.counter, 0) < 0:
        return b.UNFIT
    index = position // assembly.packets
    seen, is_beyond = recall(assembly, run, position, packet), index > last_in_reach(assembly, run)
    # The history forgets, when other runs go on during a pause.
    was_placed = is_silent and not packet.offset and count in (source.first, source.latest)
    claim.is_copy = seen == SAME
    claim.is_blocked = seen != UNSEEN or was_placed or index < run.oldest or is_beyond
    claim.is_far = is_beyond or index < run.oldest - assembly.window or position < 0
    start = 0 if seen == SAME else START * assembly.step
    claim.from_start = count <= source.lowest + start or packet.counter <= assembly.first + start
    is_starting_again = source.is_strong and source.from_start and source.blocked_votes
    from_held = abs(distance(assembly, packet.counter, source.last_held))
    if is_starting_again and from_held <= CLOSE * assembly.step:
        return _back(claim, True)
    if may_have_wrapped and _wrapped_out_of_turn(assembly, run, source, packet, count):
        claim.is_blocked = claim.from_start = 1
        return _back(claim, True)
    if position < 0:
        return _back(claim, is_silent)
    if is_beyond:
        claim.is_strong = is_silent
        is_too_soon = is_silent and step > 2 * _expected(source, now) + assembly.reach
        return b.BACK if is_too_soon else b.AHEAD
    if step > 0:
        if index < run.oldest and (is_silent or source.jumps != run.jumps):
            return _back(claim, is_silent)
        return _judge_step_after_pause(assembly, source, packet, claim) if is_silent else b.FITS
    if step == 0 and packet.offset and not source.held_back:
        return b.FITS
    if is_silent or (seen == DIFFERENT and (step < 0 or claim.from_start != 0)):
        return _back(claim, True)
    if source.held_back:
        return _back(claim, source.is_strong != 0)
    return b.FITS if -step <= source.disorder else _back(claim, False)


@inline
def _fits(assembly: Assembly, run: Run, packet: Placement, behind: int) -> int:
    """The packet's position if it lies in that run's window, or `behind` blocks before; else -1."""
    count = unwrapped(packet.counter, assembly.bits, run.latest)
    position = position_of(assembly, count, packet.source)
    is_inside = run.oldest - behind <= position // assembly.packets <= last_in_reach(assembly, run)
    return position if run.number and is_inside else -1


@routine
def other_run(assembly: Assembly, source: Source, packet: Placement, may_be_older: bool) -> int:
    """The newest live run, other than its own, that has a free row for a member's packet; or -1.

    An older run must have gone on since the source began to differ. A source never returns to a
    block in which it has rows from before.
    """
    found, highest = -1, 0
    for which in range(b.RUNS):
        run = assembly.runs[which]
        is_older = run.number < source.run_number
        if run.number <= highest or which == source.run or is_pause(packet.timestamp, run.heard):
            continue
        position = _fits(assembly, run, packet, 0)
        if position < 0 or (is_older and not (may_be_older and run.serial > source.serial)):
            continue
        count = unwrapped(packet.counter, assembly.bits, run.latest)
        if count != packet.counter and abs(count - run.latest) > CLOSE * assembly.step:
            continue  # any value of a narrow counter is in some lap of a wide window
        end = 0 if assembly.by_sender else span_of(run, packet.source).end
        last_block = ((end - 1) * assembly.sources + packet.source) // assembly.packets
        is_free = recall(assembly, run, position, packet) == UNSEEN
        if is_free and (
            end == 0 or (end != b.FURTHEST and last_block < position // assembly.packets)
        ):
            found, highest = which, run.number
    return found


@routine
def first_run(assembly: Assembly, packet: Placement) -> int:
    """The newest run that a newcomer's packet could belong to; or -1."""
    found, highest = -1, 0
    for which in range(b.RUNS):
        run = assembly.runs[which]
        is_silent = is_pause(packet.timestamp, run.heard)
        position = _fits(assembly, run, packet, 0 if is_silent else assembly.window)
        if position >= 0 and run.number > highest:
            seen = recall(assembly, run, position, packet)
            if seen == UNSEEN or (seen == SAME and not is_silent):
                found, highest = which, run.number
    return found


@routine
def _judge_newcomer(assembly: Assembly, packet: Placement, claim: Claim) -> int:
    run = assembly.runs[assembly.newest_run]
    count = unwrapped(packet.counter, assembly.bits, run.latest) if run.number else packet.counter
    position = position_of(assembly, count, packet.source)
    if position < 0 and position_of(assembly, packet.counter, 0) < 0:
        return b.UNFIT
    is_other_data = run.number != 0 and recall(assembly, run, position, packet) == DIFFERENT
    claim.is_strong = not run.number or is_pause(packet.timestamp, run.heard) or is_other_data
    claim.is_blocked, claim.from_start = first_run(assembly, packet) < 0, 1
    return b.NEWCOMER


@inline
def judge(assembly: Assembly, source: Source, packet: Placement) -> int:
    """Returns the kind of claim. The rest of it is in `assembly.claim`."""
    claim = assembly.claim
    raw.fill(address_of(claim), 0, Claim.SIZE)
    if raw.unlikely(not is_member(assembly, source)):
        return _judge_newcomer(assembly, packet, claim)
    run = assembly.runs[source.run]
    claim.count = unwrapped(packet.counter, assembly.bits, run.latest)
    is_next = claim.count - source.latest == assembly.step and source.jumps == run.jumps
    is_near = claim.count - run.latest <= assembly.step and assembly.sources <= assembly.packets
    is_steady = not source.held and packet.timestamp - source.heard <= b.PAUSE_NS
    if raw.likely(is_next and is_near and is_steady):  # so it is at most one block ahead
        return b.FITS
    return _judge_member(assembly, source, packet, claim)
