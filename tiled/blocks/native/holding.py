"""Keeps copies of the packets that are in doubt, in order of arrival, and places them later."""

from typing import Final

from tiled.blocks import layout as b
from tiled.blocks.layout import DONE, Assembly, Claim, Held, Placement, Source
from tiled.blocks.native.claims import is_member
from tiled.blocks.native.window import last_in_reach, position_of, put, tally
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of

LONGEST: Final = 1 << 17  # more than a packet takes. The room has this much to spare at its end.
STRAGGLERS: Final = 8  # ticks after a jump, in which packets from before it may still come


@inline
def held_at(assembly: Assembly, serial: int) -> Held:
    return assembly.held[serial & (b.HELD - 1)]


@inline
def source_at(assembly: Assembly, index: int) -> Source:
    return Source.at(assembly.source_states, index)


@inline
def is_full(assembly: Assembly) -> bool:
    count = assembly.held_head - assembly.held_tail
    used = assembly.room_head - held_at(assembly, assembly.held_tail).start
    return count == b.HELD or (count > 0 and used > b.HELD_ROOM - LONGEST)


@routine
def hold(assembly: Assembly, index: int, packet: Placement) -> Held:
    """Keep a copy of the packet, with `assembly.claim`."""
    source, held = source_at(assembly, index), held_at(assembly, assembly.held_head)
    claim, kept = held.claim, held.packet
    raw.copy(address_of(kept), address_of(packet), Placement.SIZE)
    raw.copy(address_of(claim), address_of(assembly.claim), Claim.SIZE)
    kept.head = assembly.room + (assembly.room_head & (b.HELD_ROOM - 1))
    kept.data, kept.on_board = kept.head + packet.head_length, 0
    raw.copy(kept.head, packet.head, packet.head_length)
    raw.copy(kept.data, packet.data, packet.length)
    held.state, held.source, held.advances = b.WAITING, index, source.advances
    held.is_vote = not packet.offset and (
        not source.held_votes or packet.counter != source.last_held
    )
    held.start = assembly.room_head
    assembly.room_head += packet.head_length + packet.length
    assembly.held_head += 1
    assembly.held_count += 1
    if claim.kind != b.AHEAD:
        source.from_start |= claim.from_start
        source.is_strong |= claim.is_strong
        source.held_back += 1
        source.blocked_votes += held.is_vote & claim.is_blocked
    if not source.held:
        source.serial = assembly.serial
    if source.held_votes <= STRAGGLERS:
        source.late_serial = assembly.serial
    source.held += 1
    source.held_votes += held.is_vote
    source.held_at = packet.timestamp
    source.last_held = source.last_held if packet.offset and source.held > 1 else packet.counter
    return held


@inline
def _stop_waiting(assembly: Assembly, held: Held, state: int) -> None:
    source = source_at(assembly, held.source)
    held.state = state
    assembly.held_count -= 1
    source.held -= 1
    source.held_votes -= held.is_vote
    if held.claim.kind != b.AHEAD:
        source.held_back -= 1
        source.blocked_votes -= held.is_vote & held.claim.is_blocked
        if not source.held_back:
            source.is_strong = source.from_start = 0
    assembly.is_replaying, assembly.replayed = 1, assembly.held_tail


@routine
def release(assembly: Assembly, held: Held, run: int, count: int) -> None:
    """Have `replay` place it in that run."""
    _stop_waiting(assembly, held, b.RELEASED)
    held.run, held.claim.count = run, count


@routine
def discard(assembly: Assembly, held: Held) -> None:
    _stop_waiting(assembly, held, b.FREE)
    tally(assembly, b.DUPLICATE if held.claim.is_copy else b.STRAY, held.packet.counter)


@inline
def may_be_early(assembly: Assembly, held: Held, run: int) -> bool:
    """Whether it waits ahead of that run, and only stragglers of its source have come since."""
    source = source_at(assembly, held.source)
    is_ahead = held.state == b.WAITING and held.claim.kind == b.AHEAD and source.run == run
    return is_ahead and source.advances - held.advances <= STRAGGLERS


@routine
def dismiss(assembly: Assembly, held: Held) -> None:
    """It moves nothing, so it is an ordinary packet of its source's run, or a stray."""
    source, claim = source_at(assembly, held.source), held.claim
    run = assembly.runs[source.run]
    index = position_of(assembly, claim.count, held.packet.source) // assembly.packets
    is_ordinary = claim.kind == b.BACK or may_be_early(assembly, held, source.run)
    if not is_ordinary or not is_member(assembly, source) or index > last_in_reach(assembly, run):
        discard(assembly, held)
        return
    if not claim.is_strong and not claim.is_far and source.latest - claim.count <= assembly.reach:
        source.disorder = max(source.disorder, source.latest - claim.count)
    release(assembly, held, source.run, claim.count)


@routine
def replay(assembly: Assembly) -> int:
    """Place the next released packet. After the last, free their room."""
    while assembly.replayed < assembly.held_head:
        held = held_at(assembly, assembly.replayed)
        if held.state == b.RELEASED:
            source = source_at(assembly, held.source)
            is_alone = assembly.runs[held.run].serial <= source.late_serial
            done = put(assembly, held.run, source, held.packet, held.claim.count)
            if is_alone:  # its own packets are no sign that the other sources go on
                source.late_serial = assembly.serial
            if done == DONE:
                held.state = b.FREE
            return done
        assembly.replayed += 1
    while (
        assembly.held_tail < assembly.held_head and not held_at(assembly, assembly.held_tail).state
    ):
        assembly.held_tail += 1
    if assembly.held_tail == assembly.held_head:  # so that mostly the same few pages are used
        assembly.held_tail = assembly.held_head = assembly.room_head = assembly.weighed = 0
    assembly.is_replaying = 0
    return DONE
