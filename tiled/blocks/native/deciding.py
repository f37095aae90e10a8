"""Decides what held packets mean. Those whose counters lie near each other vote together.

| their claim | is believed once                                              | and then          |
|-------------|---------------------------------------------------------------|-------------------|
| any         | another live run has a free row for it, and it is no straggler | it joins that run |
| AHEAD       | 3 agree, from most of the run's sources                       | the window jumps  |
| AHEAD       | 16 agree from one source, and the others are silent           | the window jumps  |
| AHEAD       | 16 agree from one source, and the others go on                | a run begins      |
| BACK        | 3 strong ones agree, and one has no place in its run          | a run begins      |
| BACK        | a window's worth with no place agree, or 64 from the start    | a run begins      |
| NEWCOMER    | 3 strong ones agree, or 16 from one source                    | a run begins      |

A source's next step forward dismisses its claims of BACK, and 64 such steps those of AHEAD. A fresh
claim of AHEAD that its run passes, by a step or a jump, was merely early, and is placed. When no
more packets can be waited for, less evidence will do.
"""

from typing import Final

from tiled.blocks import layout as b
from tiled.blocks.layout import AGAIN, DONE, Assembly, Held, Placement
from tiled.blocks.native.claims import distance, first_run, is_member, is_pause, other_run
from tiled.blocks.native.holding import (
    discard,
    dismiss,
    held_at,
    hold,
    is_full,
    may_be_early,
    release,
    source_at,
)
from tiled.blocks.native.runs import join, open_run
from tiled.blocks.native.window import position_of
from tiled.formats.native.fields import unwrapped
from tiled.jit.compiled import inline, routine

VOTES, VOTES_ALONE, VOTES_FROM_START = 3, 16, 64
AHEAD_AGE: Final = 64
NEW_RUN, JUMP = -1, -2  # in place of a run to move to


@inline
def _is_ally(assembly: Assembly, held: Held, anchor: Held) -> bool:
    """Whether it waits, and makes the same kind of claim."""
    claim, other = held.claim, anchor.claim
    if held.state != b.WAITING:
        return False
    if claim.kind == other.kind == b.AHEAD:
        return source_at(assembly, held.source).run == source_at(assembly, anchor.source).run
    if claim.kind == b.AHEAD or other.kind == b.AHEAD:
        return claim.kind == b.NEWCOMER or held.source == anchor.source
    is_apart = is_pause(held.packet.timestamp, anchor.packet.timestamp)
    return claim.is_strong == other.is_strong or not is_apart  # else one is an old straggler


@inline
def _fills_a_hole(assembly: Assembly, held: Held, run: int) -> bool:
    """Whether it waits only because it came out of order in that run."""
    source = source_at(assembly, held.source)
    is_weak = held.claim.kind == b.BACK and not (held.claim.is_blocked or source.is_strong)
    return held.state == b.WAITING and is_weak and source.run == run


@inline
def _is_borne_out(assembly: Assembly, held: Held, run: int, low: int, high: int) -> bool:
    """Whether a run's jump to those counts explains a packet that did not vote for it.

    It came between two outages, or it was taken for a restart and the others are there too.
    """
    source, count = source_at(assembly, held.source), held.claim.count
    if held.state != b.WAITING or held.claim.kind != b.BACK or source.run != run:
        return may_be_early(assembly, held, run) and count < low
    return max(source.latest, low - assembly.reach) < count <= high + assembly.reach


@inline
def _offset(assembly: Assembly, held: Held, anchor: Held) -> int:
    return distance(assembly, held.packet.counter, anchor.packet.counter)


@routine
def _cluster(assembly: Assembly, anchor: Held) -> tuple[int, int]:
    """How far below and above the anchor its allies go, with no gap wider than a window."""
    low = high = 0
    count = assembly.held_head - assembly.held_tail
    for turn in range(2 * count):  # backwards, and then forwards
        held = held_at(assembly, assembly.held_tail + max(count - 1 - turn, turn - count))
        offset = _offset(assembly, held, anchor)
        if low - assembly.reach <= offset <= high + assembly.reach and _is_ally(
            assembly, held, anchor
        ):
            low, high = min(low, offset), max(high, offset)
    return low, high


@inline
def _is_in_cluster(assembly: Assembly, held: Held, anchor: Held, low: int, high: int) -> bool:
    return low <= _offset(assembly, held, anchor) <= high and _is_ally(assembly, held, anchor)


@inline
def _goes_along(assembly: Assembly, held: Held, anchor: Held) -> bool:
    """Whether an ally's source moves too. A mere straggler or copy does not take it along."""
    if held.claim.is_strong or held.claim.kind != b.BACK:
        return True
    return not anchor.claim.is_strong and source_at(assembly, held.source).blocked_votes > 1


@routine
def _move(assembly: Assembly, anchor: Held, low: int, high: int, target: int) -> None:
    """Release the cluster to `target`: of the anchor's source alone, if that is an open run."""
    assembly.mark += 2
    moves, has_moved = assembly.mark, assembly.mark + 1
    source_at(assembly, anchor.source).mark, lowest = moves, 0
    for serial in range(assembly.held_tail, assembly.held_head):
        held = held_at(assembly, serial)
        if _is_in_cluster(assembly, held, anchor, low, high):
            if target < 0 and _goes_along(assembly, held, anchor):
                source_at(assembly, held.source).mark = moves
            if source_at(assembly, held.source).mark == moves:
                lowest = min(lowest, _offset(assembly, held, anchor))
    which, count = target, anchor.claim.count
    if target == JUMP:
        which = source_at(assembly, anchor.source).run
        assembly.runs[which].jumps += 1
    elif target == NEW_RUN:
        first = anchor.packet.counter + lowest
        first &= (1 << assembly.bits) - 1 if assembly.bits < 64 else -1
        which, count = open_run(assembly, first, anchor.packet.timestamp), first - lowest
    else:
        count = unwrapped(anchor.packet.counter, assembly.bits, assembly.runs[which].latest)
    for serial in range(assembly.held_tail, assembly.held_head):
        held = held_at(assembly, serial)
        source, offset = source_at(assembly, held.source), _offset(assembly, held, anchor)
        if target == JUMP and _fills_a_hole(assembly, held, which):
            dismiss(assembly, held)
        elif target == JUMP and _is_borne_out(assembly, held, which, count + low, count + high):
            release(assembly, held, which, held.claim.count)
        if held.state != b.WAITING or source.mark < moves:
            continue
        if low <= offset <= high:
            if source.mark == moves and not (is_member(assembly, source) and source.run == which):
                join(assembly, which, source, held.packet, count + offset)
            source.mark = has_moved
            release(assembly, held, which, count + offset)
        elif offset > high and held.claim.kind == b.AHEAD:  # a second outage may have followed
            held.claim.count = held.claim.count if target == JUMP else count + offset
        elif target == JUMP:
            dismiss(assembly, held)
        else:
            discard(assembly, held)


@routine
def _weigh(assembly: Assembly, anchor: Held, occasion: int) -> bool:
    """Whether the anchor's cluster is believed, in which case it is released."""
    low, high = _cluster(assembly, anchor)
    assembly.mark += 2
    entries = votes = strong = blocked = sources = own = own_new = 0
    for serial in range(assembly.held_tail, assembly.held_head):
        held = held_at(assembly, serial)
        if not _is_in_cluster(assembly, held, anchor, low, high):
            continue
        voter, is_blocked = source_at(assembly, held.source), held.is_vote & held.claim.is_blocked
        entries, votes, blocked = entries + 1, votes + held.is_vote, blocked + is_blocked
        strong += held.is_vote & held.claim.is_strong
        sources, voter.mark = sources + (voter.mark != assembly.mark), assembly.mark
        own += is_blocked * (held.source == anchor.source)
        own_new += is_blocked * (held.source == anchor.source and not held.claim.is_copy)
    source, target = source_at(assembly, anchor.source), NEW_RUN
    is_last_chance, is_most = occasion != b.ARRIVAL, 2 * entries > assembly.held_count
    if anchor.claim.kind == b.AHEAD and is_member(assembly, source):
        run = assembly.runs[source.run]
        is_majority = 2 * sources > run.members
        is_believed = (votes >= VOTES and is_majority) or own >= VOTES_ALONE
        is_believed |= is_last_chance and votes >= 2
        target = JUMP if is_majority or run.serial <= source.late_serial else NEW_RUN
    else:
        is_believed = strong >= VOTES and blocked > 0
        is_believed |= blocked >= assembly.patience and own >= VOTES
        is_believed |= source.from_start != 0 and own >= VOTES_FROM_START
        is_believed |= anchor.claim.kind == b.NEWCOMER and own >= VOTES_ALONE
        if is_last_chance:
            is_believed |= strong >= 2 and (blocked > 0 or source.from_start != 0)
            is_believed |= source.from_start != 0 and own_new >= VOTES
            is_believed |= assembly.run_count == 0 and is_most  # a short stream is all there is
    fills_the_room = occasion == b.NO_ROOM and is_most and entries >= VOTES
    if is_believed or (fills_the_room and anchor.claim.is_blocked):
        _move(assembly, anchor, low, high, target)
        return True
    return False


@routine
def _try_to_join(assembly: Assembly, anchor: Held, occasion: int) -> bool:
    source, claim, packet = source_at(assembly, anchor.source), anchor.claim, anchor.packet
    has_votes, target = source.held_votes >= VOTES, -1
    if not is_member(assembly, source):
        target = first_run(assembly, packet)
        if target >= 0 and occasion == b.ARRIVAL and not has_votes:
            run = assembly.runs[target]
            is_behind = distance(assembly, packet.counter, run.latest) <= 0
            if is_behind and is_pause(packet.timestamp, run.heard):
                return False  # it may be the first of a restart, which the others will show
    elif claim.is_strong or claim.is_far or source.blocked_votes >= VOTES:
        target = other_run(assembly, source, packet, has_votes)
    if target >= 0:
        low, high = _cluster(assembly, anchor)
        _move(assembly, anchor, low, high, target)
    return target >= 0


@routine
def decide(assembly: Assembly, anchor: Held, occasion: int) -> None:
    """Settle a held packet without waiting for more. In mere quiet, one with no place may wait."""
    if _try_to_join(assembly, anchor, occasion) or _weigh(assembly, anchor, occasion):
        return
    source = source_at(assembly, anchor.source)
    may_wait = anchor.claim.is_blocked or (source.is_strong and source.from_start)
    if occasion != b.QUIET or not may_wait:
        dismiss(assembly, anchor)


@routine
def consider(assembly: Assembly, index: int, packet: Placement) -> int:
    """Hold a packet that does not simply fit, and see what can be decided with it."""
    source, claim = source_at(assembly, index), assembly.claim
    if source.held:  # what it held before may belong to another run than this packet does
        is_back = distance(assembly, packet.counter, source.last_held) <= 0 and not packet.offset
        is_weak = source.held_back != 0 and not source.is_strong
        is_new = is_pause(packet.timestamp, source.held_at) and (is_back or is_weak)
        if is_new or (is_back and is_weak and claim.is_strong):
            for serial in range(assembly.held_tail, assembly.held_head):
                held = held_at(assembly, serial)
                if held.state == b.WAITING and held.source == index:
                    decide(assembly, held, b.FINAL)
                    return AGAIN
    if is_full(assembly):
        decide(assembly, held_at(assembly, assembly.held_tail), b.NO_ROOM)
        return AGAIN
    held = hold(assembly, index, packet)
    if _try_to_join(assembly, held, b.ARRIVAL) or not held.is_vote:
        return DONE
    if claim.kind == b.BACK and not claim.is_strong:  # spare ordinary disorder the counting
        enough = VOTES if assembly.held_count >= assembly.patience else VOTES_FROM_START
        if not claim.is_blocked or source.blocked_votes < enough:
            return DONE
    if claim.is_blocked or source.blocked_votes:
        _weigh(assembly, held, b.ARRIVAL)
    return DONE


@routine
def clear_the_way(assembly: Assembly, index: int, packet: Placement, count: int) -> bool:
    """Dismiss what a packet that fits contradicts, and what it would push out of the window.

    Returns whether there was any, which must then be placed first.
    """
    source = source_at(assembly, index)
    oldest = position_of(assembly, count, packet.source) // assembly.packets - assembly.window + 1
    contradicts = source.held != 0 and count > source.latest
    if not contradicts and oldest <= assembly.runs[source.run].oldest:
        return False
    for serial in range(assembly.held_tail, assembly.held_head):
        held = held_at(assembly, serial)
        if contradicts and held.source == index and held.state == b.WAITING:
            is_old = source.advances - held.advances > AHEAD_AGE
            if held.claim.kind != b.AHEAD or is_old or held.claim.count < count:
                dismiss(assembly, held)
        elif _fills_a_hole(assembly, held, source.run) or may_be_early(assembly, held, source.run):
            position = position_of(assembly, held.claim.count, held.packet.source)
            if position < oldest * assembly.packets:
                dismiss(assembly, held)
    return assembly.is_replaying != 0
