"""Whether an address is in one of many networks. `tiled.abi.networks` has the table."""

from tiled.abi.networks import MASK_SHIFT, OFFSET_MASK, POSITION_MASK, Leaf, NetworkTable
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline


@inline
def contains(table: int, address: int, six: bool) -> bool:
    """`address` points to its 4 or 16 bytes. No branch depends on them."""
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
