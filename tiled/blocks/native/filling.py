"""The loop of an assembly: takes placed packets into blocks, until Python is needed."""

from tiled.blocks import layout as b
from tiled.blocks.layout import AGAIN, DONE, Assembly, Placement
from tiled.blocks.native.board import note_taken
from tiled.blocks.native.claims import judge
from tiled.blocks.native.deciding import clear_the_way, consider, decide
from tiled.blocks.native.holding import held_at, replay, source_at
from tiled.blocks.native.senders import find_sender, note_data, note_quiet, note_stop
from tiled.blocks.native.window import hand_over_any, hand_over_whole, put, tally
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine


@inline
def _offer(assembly: Assembly, packet: Placement) -> int:
    if raw.unlikely(packet.verdict != b.PLACED):
        tally(assembly, b.SKIPPED if packet.verdict == b.STOP else packet.verdict, packet.counter)
        if packet.verdict == b.STOP:
            note_stop(assembly, packet)
        return DONE
    if raw.unlikely(not raw.below(packet.counter, b.FURTHEST)):
        tally(assembly, b.STRAY, packet.counter)
        return DONE
    if assembly.cuts and packet.size > assembly.payload:
        packet.size = packet.length = assembly.payload
    index = find_sender(assembly, packet.sender) if assembly.by_sender else packet.source
    source, claim = source_at(assembly, index), assembly.claim
    if packet.sender:
        note_data(assembly, source, packet)
    claim.kind = judge(assembly, source, packet)
    if raw.likely(claim.kind == b.FITS):
        if assembly.held_count and clear_the_way(assembly, index, packet, claim.count):
            return AGAIN
        return put(assembly, source.run, source, packet, claim.count)
    if claim.kind == b.UNFIT:
        tally(assembly, b.OFF_STEP, packet.counter)
        return DONE
    return consider(assembly, index, packet)


@routine
def _flush(assembly: Assembly) -> int:
    """Hand over the blocks of the oldest run that is to be flushed. Without members, it ends."""
    which = raw.trailing_zeros(assembly.to_flush)
    for other in range(b.RUNS):
        is_older = assembly.runs[other].number < assembly.runs[which].number
        which = other if assembly.to_flush >> other & 1 and is_older else which
    run = assembly.runs[which]
    if hand_over_any(assembly, which) == b.HAND_OVER:
        return b.HAND_OVER
    assembly.to_flush &= ~(1 << which)
    if run.members or not run.number:
        return DONE
    assembly.to_check &= ~(1 << which)
    assembly.wanted_run, run.number = which, 0
    return b.RUN_ENDED


@routine
def _drain(assembly: Assembly) -> None:
    """In quiet or at the end: decide on the next held packet, and after the last, flush all."""
    assembly.weighed = max(assembly.weighed, assembly.held_tail)
    if assembly.weighed < assembly.held_head:
        held = held_at(assembly, assembly.weighed)
        assembly.weighed += 1
        if held.state == b.WAITING:
            decide(assembly, held, assembly.occasion)
        return
    if assembly.occasion == b.QUIET:
        note_quiet(assembly)
    assembly.to_flush, assembly.occasion, assembly.weighed = (1 << b.RUNS) - 1, 0, 0


@export
def fill_blocks(assembly: Assembly) -> int:
    """Go on from `cursor`, and return a request. `wanted` and `wanted_run` name its block."""
    done = DONE
    while done < 0:
        if raw.unlikely(assembly.to_flush != 0):
            done = _flush(assembly)
        elif raw.unlikely(assembly.to_check != 0):
            done = hand_over_whole(assembly, raw.trailing_zeros(assembly.to_check))
        elif raw.unlikely(assembly.is_replaying != 0):
            done = replay(assembly)
        elif raw.unlikely(assembly.occasion != 0):
            _drain(assembly)
        elif assembly.has_stopped:
            done = b.HAS_STOPPED
        elif assembly.cursor == assembly.count:
            done = b.WANTS_PACKETS
        else:
            packet = assembly.placements[assembly.cursor]
            done = _offer(assembly, packet)
            if done == DONE and packet.on_board:
                note_taken(assembly, packet)
            assembly.cursor += done == DONE
    return done
