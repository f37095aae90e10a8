"""Opens and closes runs, and moves sources between them."""

from tiled.blocks import layout as b
from tiled.blocks.layout import Assembly, OpenBlock, Placement, Source, Span
from tiled.blocks.native.claims import is_member
from tiled.blocks.native.window import span_of
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine


@inline
def _tick(assembly: Assembly, count: int) -> int:
    return (count - assembly.first) // assembly.step


@inline
def _end_run(assembly: Assembly, which: int) -> None:
    """`fill_blocks` hands over its blocks, and then frees it."""
    run = assembly.runs[which]
    run.members = 0
    assembly.to_flush |= 1 << which
    if assembly.by_sender:
        span_of(run, 0).end = _tick(assembly, run.latest) + 1


@routine
def open_run(assembly: Assembly, count: int, now: int) -> int:
    """A run that begins at `count`. If it takes the last record, the longest silent run ends."""
    which = free = 0
    idlest = -1
    for index in range(b.RUNS):
        run = assembly.runs[index]
        if not run.number:
            which, free = index, free + 1
        elif idlest < 0 or run.serial < assembly.runs[idlest].serial:
            idlest = index
    if free == 1:
        _end_run(assembly, idlest)
    run = assembly.runs[which]
    assembly.run_count += 1
    assembly.newest_run, run.number = which, assembly.run_count
    run.members = run.excused = run.open_count = run.has_handed_over = run.jumps = 0
    run.latest, run.heard, run.serial = count, now, assembly.serial
    run.newest = max(_tick(assembly, count), 0) * assembly.sources // assembly.packets
    run.oldest = max(run.newest - assembly.window + 1, 0)
    raw.fill(run.blocks, 0, assembly.window * OpenBlock.SIZE)
    raw.fill(run.spans, 0, assembly.sources * Span.SIZE)
    if run.number == 1 or assembly.by_sender:  # the first run misses even those that never send
        for source in range(assembly.sources):
            span = span_of(run, source)
            span.begin, span.end = 0 if run.number == 1 else b.FURTHEST, b.FURTHEST
    return which


@inline
def _leave(assembly: Assembly, source: Source, packet: Placement) -> None:
    run = assembly.runs[source.run]
    if not assembly.by_sender:
        span_of(run, packet.source).end = _tick(assembly, source.latest) + 1
    run.members -= 1
    if run.members <= 0:
        _end_run(assembly, source.run)
    sender = assembly.senders[source.sender]
    sender.stops = max(sender.stops - 1, 0)


@routine
def join(assembly: Assembly, which: int, source: Source, packet: Placement, count: int) -> None:
    """Make a source a member of that run, with `packet` as its first there."""
    run = assembly.runs[which]
    if is_member(assembly, source):
        _leave(assembly, source, packet)
    elif not source.run_number:
        source.lowest = b.FURTHEST
        for other in range(0 if assembly.by_sender or run.number == 1 else b.RUNS):
            if assembly.runs[other].number == 1:
                span_of(assembly.runs[other], packet.source).end = 0
    span = span_of(run, packet.source)
    if span.end == 0:
        span.begin = b.FURTHEST
    elif span.end != b.FURTHEST:
        run.excused += max(_tick(assembly, count) - span.end, 0)
    span.end = b.FURTHEST
    run.members += 1
    source.run, source.run_number, source.jumps = which, run.number, run.jumps
    source.latest, source.heard, source.first = count - 1, packet.timestamp, b.FURTHEST
