"""Compiled: finding things in the tables.

A reader may meet a change half made. So every offset is masked, every count capped and every walk
bounded, and the reader checks the generation before it believes what it found.
"""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.routing.layout import (
    MAX_CHAIN,
    MAX_RECORD_BYTES,
    MAX_TABLES,
    RECORD_BUCKETS,
    SPAN,
    STRIDE,
    Header,
    Node,
    Prefix,
    Record,
    Root,
)

GOLDEN: Final = 0x9E3779B97F4A7C15 - (1 << 64)


@inline
def at(tables: int, offset: int) -> int:
    return tables + (offset & (SPAN - 1))


@inline
def mix(state: int, word: int) -> int:
    state = (state ^ word) * GOLDEN
    return state ^ raw.shift_right(state, 32)


@inline
def record_slot(tables: int, key: int, high: int, low: int) -> int:
    """The address of the offset that names this record, or of the 0 that ends its bucket."""
    bucket = raw.shift_right(mix(mix(key * GOLDEN, high), low) * GOLDEN, 40) & (RECORD_BUCKETS - 1)
    slot = address_of(Header.at(tables).buckets) + 4 * bucket
    for _ in range(MAX_CHAIN):
        offset = raw.load32_acquire(slot)
        record = Record.at(at(tables, offset))
        if offset == 0 or (record.key == key and record.high == high and record.low == low):
            break
        slot = address_of(record) & -4
    return slot


@routine
def find(tables: int, kind: int, number: int, high: int, low: int) -> int:
    """The address of a record's content, or 0."""
    key = number << 8 | kind
    offset = raw.load32_acquire(record_slot(tables, key, high, low))
    record = Record.at(at(tables, offset))
    if offset == 0 or record.key != key or record.high != high or record.low != low:
        return 0
    return address_of(record) + Record.SIZE


@inline
def count_of(content: int, item_size: int) -> int:
    """How many items a record lists."""
    if content == 0:
        return 0
    return (Record.at(content - Record.SIZE).size & (MAX_RECORD_BYTES - 1)) // item_size


@inline
def covers(prefix: Prefix, high: int, low: int) -> bool:
    return (high ^ prefix.high) & prefix.mask_high | (low ^ prefix.low) & prefix.mask_low == 0


@inline
def common_bits(high: int, low: int, other_high: int, other_low: int) -> int:
    if high != other_high:
        return raw.leading_zeros(high ^ other_high)
    return 64 + raw.leading_zeros(low ^ other_low)


@inline
def digit(high: int, low: int, depth: int) -> int:
    """The STRIDE bits of a key that follow its first `depth`."""
    word = high if depth < 64 else low
    return raw.shift_right(word << (depth & 63), 64 - STRIDE)


@inline
def child_slot(node: Node, index: int) -> int:
    return address_of(node) + Node.SIZE + 4 * index


@inline
def root_of(tables: int, family: int, table: int) -> Root:
    """The table's place in the directory, or the empty one that it would take, or any if full."""
    roots = Header.at(tables).roots
    root = roots[0]
    for probe in range(MAX_TABLES):
        root = roots[family * MAX_TABLES + ((table + probe) & (MAX_TABLES - 1))]
        if root.table == table or root.table == 0:
            break
    return root
