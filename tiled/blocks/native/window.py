"""Copies a packet into its run's window of open blocks, and moves that window on."""

from typing import Final

from tiled.blocks import layout as b
from tiled.blocks.layout import AGAIN, DONE, Assembly, OpenBlock, Placement, Run, Source, Span
from tiled.blocks.native.board import close_row
from tiled.formats.native.hashing import mix
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine

UNSEEN, SAME, DIFFERENT = range(3)  # what the history knows of a row
PIECE_HEAP, PIECE_BYTES, PIECE_GRANULES = 0, 8, 16
_TAG: Final = -1 << 32


@inline
def tally(assembly: Assembly, verdict: int, wrong_value: int) -> None:
    assembly.counts[verdict] += 1
    assembly.examples[verdict] = wrong_value


@inline
def position_of(assembly: Assembly, count: int, source: int) -> int:
    """A packet's row, counted over all blocks; -1 if its count is no tick's."""
    tick, odd = count - assembly.first, 0
    if assembly.step != 1:
        tick, odd = divmod(tick, assembly.step)
    is_tick = odd == 0 and raw.below(tick, assembly.last_tick)
    return tick * assembly.sources + source if is_tick else -1


@inline
def last_in_reach(assembly: Assembly, run: Run) -> int:
    """The highest block that a single packet may open."""
    return max(run.newest + 1, run.oldest + assembly.window - 1)


@inline
def span_of(run: Run, source: int) -> Span:
    return Span.at(run.spans, source)


@inline
def _slot(assembly: Assembly, run: Run, index: int) -> OpenBlock:
    return OpenBlock.at(run.blocks, index % assembly.window)


@inline
def fingerprint(packet: Placement) -> int:
    """A hash of a packet's length and of four words of its data, which may be a short one."""
    data, length = packet.data, packet.length
    if length < 8:
        return mix(length, raw.load64(data) << (64 - 8 * length))
    state = mix(mix(length, raw.load64(data)), raw.load64(data + min(8, length - 8)))
    return mix(mix(state, raw.load64(data + (length - 8 >> 1))), raw.load64(data + length - 8))


@inline
def _history_of(assembly: Assembly, run: Run, position: int) -> tuple[int, int]:
    """Where the history has that row, and the tag that it has there."""
    turn = mix(run.number, 1)
    index = (position + turn) & assembly.history_mask
    return assembly.history + 8 * index, mix(turn, position) & _TAG | 1 << 32


@inline
def recall(assembly: Assembly, run: Run, position: int, packet: Placement) -> int:
    """Whether the run had that row lately, and with the same data. Only first pieces tell."""
    at, tag = _history_of(assembly, run, position)
    if packet.offset or raw.load64(at) & _TAG != tag:
        return UNSEEN
    return SAME if raw.load32(at) == fingerprint(packet) & ~_TAG else DIFFERENT


@routine
def _hand_over(assembly: Assembly, which: int, index: int) -> int:
    """Runs that got nothing while this block was filling have ended, and their blocks go first."""
    block = _slot(assembly, assembly.runs[which], index)
    for other in range(b.RUNS):
        run = assembly.runs[other]
        if other != which and run.open_count and run.heard < block.opened:
            assembly.to_flush |= 1 << other
    assembly.wanted, assembly.wanted_run = index, which
    return AGAIN if assembly.to_flush else b.HAND_OVER


@routine
def hand_over_whole(assembly: Assembly, which: int) -> int:
    """The run's oldest block, if it is whole. At its start, empty ones do not count."""
    run = assembly.runs[which]
    index = run.oldest
    while index <= run.newest:
        block = _slot(assembly, run, index)
        if block.index == index + 1:
            if block.rows < assembly.packets:
                break
            run.oldest = index
            if block.data:
                return _hand_over(assembly, which, index)
            run.oldest += 1
        elif run.has_handed_over:
            break
        index += 1
    assembly.to_check &= ~(1 << which)
    return DONE


@routine
def hand_over_any(assembly: Assembly, which: int) -> int:
    """The run's oldest open block. It stays in the window, and opens again for more rows."""
    run = assembly.runs[which]
    for index in range(run.oldest, run.newest + 1 if run.open_count else 0):
        if _slot(assembly, run, index).data:
            assembly.wanted, assembly.wanted_run = index, which
            return b.HAND_OVER
    return DONE


@routine
def _advance(assembly: Assembly, which: int, oldest: int) -> int:
    """Move the window's start up to there, unless a block must first be handed over."""
    run = assembly.runs[which]
    assembly.to_check |= 1 << which
    while run.oldest < oldest and run.open_count:
        if _slot(assembly, run, run.oldest).data:
            return _hand_over(assembly, which, run.oldest)
        run.oldest += 1
    run.oldest = max(run.oldest, oldest)
    return DONE


@routine
def _add_piece(assembly: Assembly, row: int, packet: Placement) -> int:
    """Note which granules start in it. The row's end stands for one more."""
    if raw.load64(row + PIECE_HEAP) != packet.heap:
        if raw.load64(row + PIECE_BYTES) and packet.offset:
            return b.CONFLICT
        raw.fill(row, 0, assembly.piece_stride)  # a heap's first piece takes over a broken row
        raw.store64(row + PIECE_HEAP, packet.heap)
    end = packet.offset + packet.length
    first = (packet.offset + b.GRANULE - 1) // b.GRANULE
    stop = (end + b.GRANULE - 1) // b.GRANULE + (end == packet.size)
    seen = 0
    for granule in range(first, stop):
        seen |= raw.load8(row + PIECE_GRANULES + granule)
    if seen or stop == first:
        return b.DUPLICATE if seen else b.MALFORMED
    raw.fill(row + PIECE_GRANULES + first, 1, stop - first)
    raw.store64(row + PIECE_BYTES, raw.load64(row + PIECE_BYTES) + packet.length)
    return b.PLACED


@inline
def _copy(assembly: Assembly, block: OpenBlock, row: int, packet: Placement) -> int:
    packets, is_whole = assembly.packets, packet.length == packet.size
    if not is_whole:
        pieces = block.pieces + row * assembly.piece_stride
        verdict = _add_piece(assembly, pieces, packet)
        if verdict != b.PLACED:
            return verdict
        is_whole = raw.load64(pieces + PIECE_BYTES) == packet.size
    target = block.data + row * assembly.payload
    if packet.data == target + packet.offset:
        assembly.in_tile += 1
    else:
        raw.copy(target + packet.offset, packet.data, packet.length)
    if not packet.offset:
        header = block.notes + 17 * packets + row * assembly.header
        raw.copy(header, packet.head, min(packet.head_length, assembly.header))
    if is_whole:
        if packet.size < assembly.payload:
            raw.fill(target + packet.size, 0, assembly.payload - packet.size)
        raw.store64(block.notes + 8 * row, packet.timestamp)
        raw.store64(block.notes + 8 * (packets + row), packet.size)
        raw.store8(block.notes + 16 * packets + row, 1)
        block.rows += 1
    return b.PLACED


@inline
def _may_fill(assembly: Assembly, block: OpenBlock, row: int, packet: Placement) -> bool:
    """A row on the board: unless nothing is to be written, the tiles must be done with it."""
    is_in_place = packet.data == block.data + row * assembly.payload + packet.offset
    if is_in_place and packet.size == assembly.payload:
        return True
    return close_row(assembly, block.first_claim - 1 + row, is_in_place)


@inline
def _size_verdict(assembly: Assembly, packet: Placement, row: int) -> int:
    if packet.size >= assembly.payload:
        return b.PLACED if packet.size <= assembly.widest else b.TOO_LONG
    ends_frame = row == assembly.packets - 1 or 0 < packet.source == assembly.sources - 1
    is_allowed = assembly.short >= (b.AT_FRAME_END if ends_frame else b.ANYWHERE)
    return b.PLACED if is_allowed or packet.may_be_short else b.TOO_SHORT


@inline
def _wants_wider_rows(assembly: Assembly, packet: Placement) -> bool:
    header = min(packet.head_length, b.LONGEST_HEADER)
    needs_pieces = packet.length != packet.size and not assembly.piece_stride
    if packet.size <= assembly.payload and header <= assembly.header and not needs_pieces:
        return False
    assembly.wanted_payload = max(packet.size, assembly.payload)
    assembly.wanted_header = max(header, assembly.header)
    assembly.wants_pieces |= needs_pieces
    return True


@inline
def _note_progress(assembly: Assembly, source: Source, now: int, count: int) -> None:
    if count > source.latest:
        gap = now - source.heard
        assembly.pace, assembly.last_gap = min(gap, assembly.last_gap), gap
        source.latest, source.heard = count, now
        source.advances += 1


@inline
def _note_place(
    assembly: Assembly, run: Run, source: Source, packet: Placement, count: int
) -> None:
    _note_progress(assembly, source, packet.timestamp, count)
    if raw.unlikely(count < source.first):
        source.first, source.began = count, packet.timestamp
        source.lowest, span = min(source.lowest, count), span_of(run, packet.source)
        span.begin = min(span.begin, (count - assembly.first) // assembly.step)
    assembly.serial += 1
    run.latest, run.heard, run.serial = max(run.latest, count), packet.timestamp, assembly.serial
    source.jumps = run.jumps


@routine
def put(assembly: Assembly, which: int, source: Source, packet: Placement, count: int) -> int:
    """Place a packet or count why not. Unless this returns DONE, it is called again."""
    run, position = assembly.runs[which], position_of(assembly, count, packet.source)
    index, row = divmod(position, assembly.packets)
    verdict = b.OFF_STEP if position < 0 else _size_verdict(assembly, packet, row)
    if verdict != b.PLACED:
        tally(assembly, verdict, packet.counter if position < 0 else packet.size)
        return DONE
    if index < run.oldest:
        tally(assembly, b.LATE, packet.counter)
        if source.jumps == run.jumps:  # it lags, but it is there
            _note_progress(assembly, source, packet.timestamp, count)
        return DONE
    if raw.unlikely(_wants_wider_rows(assembly, packet)):
        return b.WANTS_WIDER_ROWS
    if index >= run.oldest + assembly.window:
        done = _advance(assembly, which, index - assembly.window + 1)
        if done != DONE:
            return done
    block = _slot(assembly, run, index)
    if block.index != index + 1:
        block.index, block.rows, block.was_handed_over, block.handed_rows = index + 1, 0, 0, 0
    is_taken = block.data != 0 and raw.load8(block.notes + 16 * assembly.packets + row) != 0
    if raw.unlikely(is_taken or block.was_handed_over != 0):
        seen = recall(assembly, run, position, packet)
        if is_taken or block.rows >= assembly.packets or (block.was_handed_over and seen != UNSEEN):
            tally(assembly, b.CONFLICT if seen == DIFFERENT else b.DUPLICATE, packet.counter)
            return DONE
    if not block.data:
        assembly.wanted, assembly.wanted_run, block.opened = index, which, packet.timestamp
        run.newest = max(run.newest, index)
        return b.WANTS_BUFFER
    if block.first_claim and not _may_fill(assembly, block, row, packet):
        assembly.wanted, assembly.wanted_run = index, which
        return b.WANTS_OWN_BUFFER
    verdict = _copy(assembly, block, row, packet)
    tally(assembly, verdict, packet.counter)
    if verdict == b.PLACED:
        _note_place(assembly, run, source, packet, count)
        if not packet.offset:
            at, tag = _history_of(assembly, run, position)
            raw.store64(at, tag | fingerprint(packet) & ~_TAG)
        assembly.to_check |= (block.rows == assembly.packets) << which
    return DONE
