"""Whether an address is in one of many networks. `tiled.abi.networks` has the table."""

from tiled.abi.networks import MASK_SHIFT, OFFSET_MASK, POSITION_MASK, Leaf, NetworkTable, Range
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline


@inline
def _is_in_trie(table: int, address: int, six: bool) -> bool:
    root = NetworkTable.at(table).roots[int(six)]
    entry = root.entry
    for _ in range(root.depth):
        digit = raw.load8(address + (entry & POSITION_MASK)) & entry >> MASK_SHIFT
        entry = raw.load32(table + (entry & OFFSET_MASK) + 4 * digit)
    leaf = Leaf.at(table + (entry & OFFSET_MASK))
    differs = (raw.load64(address) & leaf.mask[0]) ^ leaf.value[0]
    if six:
        differs |= (raw.load64(address + 8) & leaf.mask[1]) ^ leaf.value[1]
    return differs == 0


@inline
def contains(table: int, address: int, six: bool) -> bool:
    """`address` points to its 4 or 16 bytes."""
    if not six:
        number, head = raw.load_be32(address), NetworkTable.at(table)
        widest = Range.at(table + head.ranges, number >> head.range_shift)
        if raw.likely(raw.below(number - widest.first, widest.count)):
            return True
    return _is_in_trie(table, address, six)
