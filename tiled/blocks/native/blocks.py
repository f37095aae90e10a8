"""Copies placed packets into the window's blocks, and decides when the window moves.

A packet far from the window is a *suspect*, and is kept aside. The window follows only once enough
suspects agree, so that neither a wild index nor a sender that lags can flush it.
"""

from typing import Final

from tiled.blocks import layout as b
from tiled.blocks.layout import Assembly, OpenBlock, Placement
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of

VOTES: Final = 3  # rows that move the window ahead, or back after a pause
MOST_VOTES: Final = 1024
PAUSE_NS: Final = 500_000_000
SUSPECT_AGE: Final = 64
FURTHEST: Final = 1 << 62
GOES_ON: Final = -1


@inline
def _open_block(assembly: Assembly, index: int) -> OpenBlock:
    return OpenBlock.at(assembly.blocks, index % assembly.window)


@inline
def _is_near(assembly: Assembly, one: Placement, other: Placement) -> bool:
    return abs(one.block - other.block) <= assembly.window


@inline
def _reject(assembly: Assembly, suspect: Placement) -> None:
    is_late = assembly.has_begun != 0 and suspect.block < assembly.oldest
    assembly.counts[b.LATE if is_late else b.MISPLACED] += 1


@routine
def _dismiss_suspects(assembly: Assembly) -> None:
    for index in range(assembly.suspect_count):
        _reject(assembly, assembly.suspects[index])
    assembly.suspect_count = 0


@routine
def _follow_suspects(assembly: Assembly) -> None:
    """Keep those that lead up to the last one, to be placed once the window has moved."""
    count = assembly.suspect_count
    lowest = last = assembly.suspects[count - 1].block
    for back in range(count):
        suspect = assembly.suspects[count - 1 - back]
        if lowest - assembly.window <= suspect.block <= last + assembly.window:
            lowest = min(lowest, suspect.block)
        else:
            _reject(assembly, suspect)
            suspect.block = b.SKIP
    assembly.move = b.AHEAD if assembly.has_begun and last >= assembly.oldest else b.AFRESH
    assembly.is_replaying, assembly.replayed, assembly.wanted = 1, 0, lowest


@routine
def _suspect(assembly: Assembly, packet: Placement, after_pause: bool) -> None:
    count = assembly.suspect_count
    if not count:
        assembly.suspect_bytes = assembly.suspect_age = assembly.votes = 0
        assembly.after_pause = after_pause
    if count and _is_near(assembly, packet, assembly.suspects[count - 1]):
        last = assembly.suspects[count - 1]
        assembly.votes += last.block != packet.block or last.row != packet.row
    else:
        assembly.votes, row = 1, packet.row
        for index in range(max(0, count - SUSPECT_AGE), count):
            other = assembly.suspects[index]
            if _is_near(assembly, packet, other) and other.row != row:
                assembly.votes, row = assembly.votes + 1, other.row
    kept = assembly.suspects[count]
    raw.copy(address_of(kept), address_of(packet), Placement.SIZE)
    kept.data = assembly.suspect_data + assembly.suspect_bytes
    raw.copy(kept.data, packet.data, packet.length)
    assembly.suspect_count += 1
    assembly.suspect_bytes += packet.length
    needed = VOTES
    if assembly.has_begun and packet.block < assembly.oldest and not assembly.after_pause:
        needed = max(VOTES, min(assembly.window * assembly.packets, MOST_VOTES))
    is_full = count + 1 == b.SUSPECTS or assembly.suspect_bytes > b.SUSPECT_ROOM - (1 << 16)
    if assembly.votes >= needed or (is_full and _is_near(assembly, packet, assembly.suspects[0])):
        _follow_suspects(assembly)
    elif is_full:
        _dismiss_suspects(assembly)


@routine
def _add_piece(assembly: Assembly, block: OpenBlock, packet: Placement) -> int:
    """Note which granules start in it. The row's end stands for one more."""
    row, end = block.pieces + packet.row * assembly.piece_stride, packet.offset + packet.length
    first = (packet.offset + b.GRANULE - 1) // b.GRANULE
    stop = (end + b.GRANULE - 1) // b.GRANULE + (end == assembly.payload)
    seen = 0
    for granule in range(first, stop):
        seen |= raw.load8(row + 8 + granule)
    if seen or (stop == first and packet.offset):
        return b.DUPLICATE if seen else b.MISPLACED
    raw.fill(row + 8 + first, 1, stop - first)
    raw.store64(row, raw.load64(row) + packet.length)
    return b.PLACED


@inline
def _copy(assembly: Assembly, block: OpenBlock, packet: Placement) -> None:
    verdict, is_whole = b.PLACED, packet.length == assembly.payload
    if raw.load8(block.present + packet.row):
        verdict = b.DUPLICATE
    elif not is_whole:
        verdict = _add_piece(assembly, block, packet)
        is_whole = raw.load64(block.pieces + packet.row * assembly.piece_stride) == assembly.payload
    assembly.counts[verdict] += 1
    if verdict == b.PLACED:
        target = block.data + packet.row * assembly.payload + packet.offset
        raw.copy(target, packet.data, packet.length)
        raw.store8(block.present + packet.row, is_whole)
        block.rows += is_whole


@inline
def _advance(assembly: Assembly, oldest: int) -> int:
    """Move the window's start up to there, unless a block must first be handed over."""
    while assembly.oldest < oldest and assembly.open_count:
        if _open_block(assembly, assembly.oldest).data:
            return b.HAND_OVER
        assembly.oldest += 1
    assembly.oldest = max(assembly.oldest, oldest)
    return GOES_ON


@inline
def _put(assembly: Assembly, packet: Placement) -> int:
    """Unless this returns GOES_ON, it is called again with the same packet."""
    if packet.block < assembly.oldest:
        assembly.counts[b.LATE] += 1
        return GOES_ON
    if _advance(assembly, packet.block - assembly.window + 1) == b.HAND_OVER:
        return b.HAND_OVER
    block = _open_block(assembly, packet.block)
    if not block.data:
        assembly.wanted = packet.block
        return b.WANTS_BUFFER
    _copy(assembly, block, packet)
    assembly.newest, assembly.last_placed = max(assembly.newest, packet.block), packet.timestamp
    return GOES_ON


@routine
def _replay(assembly: Assembly) -> int:
    if assembly.move == b.AFRESH:
        if assembly.open_count:
            return _advance(assembly, FURTHEST)
        assembly.counts[b.RESTARTS] += assembly.has_begun
        assembly.has_begun, assembly.has_handed_over = 1, 0
        assembly.newest = assembly.wanted
        assembly.oldest = max(assembly.wanted - assembly.window + 1, 0)
    assembly.move = b.NO_MOVE
    while assembly.replayed < assembly.suspect_count:
        suspect = assembly.suspects[assembly.replayed]
        done = GOES_ON if suspect.block == b.SKIP else _put(assembly, suspect)
        if done != GOES_ON:
            return done
        assembly.replayed += 1
    assembly.is_replaying = assembly.suspect_count = 0
    return GOES_ON


@inline
def _is_suspect(assembly: Assembly, packet: Placement, after_pause: bool) -> bool:
    if not assembly.has_begun:
        return True
    if packet.block >= assembly.oldest:
        return packet.block > max(assembly.newest + 1, assembly.oldest + assembly.window - 1)
    count = assembly.suspect_count
    if count and _is_near(assembly, packet, assembly.suspects[count - 1]):
        return True
    return after_pause or packet.block < assembly.oldest - assembly.window


@inline
def _offer(assembly: Assembly, packet: Placement) -> int:
    if not (raw.below(packet.block, FURTHEST) and raw.below(packet.row, assembly.packets)):
        is_skipped = packet.block in (b.SKIP, b.STOP)
        assembly.counts[b.SKIPPED if is_skipped else b.MISPLACED] += 1
        assembly.stops_left -= packet.block == b.STOP
        return GOES_ON
    after_pause = packet.timestamp - assembly.last_placed > PAUSE_NS
    if raw.unlikely(_is_suspect(assembly, packet, after_pause)):
        _suspect(assembly, packet, after_pause)
        return GOES_ON
    done = _put(assembly, packet)
    if raw.unlikely(assembly.suspect_count != 0) and packet.block >= assembly.oldest:
        assembly.suspect_age += done == GOES_ON
        last = assembly.suspects[assembly.suspect_count - 1]
        if assembly.suspect_age > SUSPECT_AGE or last.block < assembly.oldest:
            _dismiss_suspects(assembly)
    return done


@inline
def _has_whole_block(assembly: Assembly) -> bool:
    """Whether the oldest is whole. At a run's start, empty ones before it do not count."""
    oldest = assembly.oldest
    while not assembly.has_handed_over and oldest < assembly.newest:
        if _open_block(assembly, oldest).data:
            break
        oldest += 1
    if _open_block(assembly, oldest).rows < assembly.packets:
        return False
    assembly.oldest = oldest
    return True


@export
def fill_blocks(assembly: Assembly) -> int:
    """Go on from `cursor`. After HAND_OVER, the caller takes the block `oldest` away."""
    done = GOES_ON
    while done == GOES_ON:
        if assembly.open_count and _has_whole_block(assembly):
            done = b.HAND_OVER
        elif assembly.is_replaying:
            done = _replay(assembly)
        elif assembly.stops_left == 0:
            done = b.HAS_STOPPED
        elif assembly.cursor == assembly.count:
            done = b.WANTS_PACKETS
        else:
            done = _offer(assembly, assembly.placements[assembly.cursor])
            assembly.cursor += done == GOES_ON
    return done


@export
def settle_suspects(assembly: Assembly) -> int:
    """At the end. A stream too short to be believed is all that there is, and so is taken."""
    if assembly.suspect_count and not assembly.has_begun:
        _follow_suspects(assembly)
    else:
        _dismiss_suspects(assembly)
    return 0
