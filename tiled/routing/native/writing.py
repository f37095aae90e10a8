"""Compiled: the mirror's allocator, its lock, and changes to records."""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.routing.layout import MAX_RECORD_BYTES, RECORDS, Editor, Header, Record
from tiled.routing.native.reading import at, record_slot

GRAIN: Final = 16
SMALL: Final = 256  # larger blocks come in powers of two


@inline
def size_class(size: int) -> tuple[int, int]:
    """The free list for blocks of this size, and their true size."""
    if size <= SMALL:
        grains = (size + GRAIN - 1) // GRAIN
        return grains, grains * GRAIN
    bits = 64 - raw.leading_zeros(size - 1)
    return SMALL // GRAIN + bits - 8, 1 << bits


@routine
def allocate(editor: Editor, arena_number: int, size: int) -> int:
    """The offset of `size` zeroed bytes, or 0 if the arena is full."""
    arena = editor.arenas[arena_number]
    index, rounded = size_class(size)
    offset = arena.free[index]
    if offset:
        arena.free[index] = raw.load32(at(editor.tables, offset))
        raw.fill(at(editor.tables, offset), 0, size)
    elif arena.top + rounded <= arena.end:
        offset = arena.top
        arena.top += rounded
    return offset


@routine
def release(editor: Editor, arena_number: int, offset: int, size: int) -> None:
    arena = editor.arenas[arena_number]
    index, _ = size_class(size)
    raw.store32(at(editor.tables, offset), arena.free[index])
    arena.free[index] = offset


@inline
def advance(tables: int) -> None:
    """Begin or end a change. A reader that saw any store of it also sees another generation."""
    generation = Header.at(tables).generation
    generation.release(generation.load() + 1)
    raw.fence_release()


@export
def set_doubt(editor: Editor, family: int, reason: int) -> None:
    header = Header.at(editor.tables)
    if header.doubt[family] != reason:
        advance(editor.tables)
        header.doubt[family] = reason
        advance(editor.tables)


@export
def put_record(editor: Editor, key: int, high: int, low: int, content: int, size: int) -> bool:
    """Add or replace a record, or with a negative size remove it. Without room it is removed too.

    One store makes the change, and the old record is spoilt only after the generation has moved
    on. So a reader of a single record need not wait for a change to end.
    """
    tables = editor.tables
    slot = record_slot(tables, key, high, low)
    old = raw.load32(slot)
    following = Record.at(at(tables, old)).next if old else 0
    new = allocate(editor, RECORDS, Record.SIZE + size) if raw.below(size, MAX_RECORD_BYTES) else 0
    if new:
        record = Record.at(at(tables, new))
        record.next, record.size = following, size
        record.key, record.high, record.low = key, high, low
        raw.copy(at(tables, new) + Record.SIZE, content, size)
    advance(tables)
    raw.store32_release(slot, new if new else following)
    advance(tables)
    if old:
        old_size = Record.at(at(tables, old)).size & (MAX_RECORD_BYTES - 1)
        release(editor, RECORDS, old, Record.SIZE + old_size)
    return new != 0 or size < 0
