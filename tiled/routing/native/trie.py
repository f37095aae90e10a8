"""Compiled: growing and pruning the tries, and sharing FibInfos between routes."""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.routing.layout import (
    FANOUT,
    FIB_INFO_BUCKETS,
    MAX_CHAIN,
    MAX_HOPS,
    MAX_LEVELS,
    STRIDE,
    Editor,
    FibInfo,
    Hop,
    Message,
    Node,
    Root,
)
from tiled.routing.native.reading import at, child_slot, common_bits, digit, mix, root_of
from tiled.routing.native.writing import allocate, release

BRANCH_BYTES: Final = Node.SIZE + 4 * FANOUT
ROOT_NODE: Final = offset_of(Root, "node")
FIB_INFO_COMPARED: Final = offset_of(FibInfo, "digest")


@inline
def new_node(editor: Editor, message: Message, depth: int, branches: int) -> int:
    offset = allocate(editor, message.family, BRANCH_BYTES if branches else Node.SIZE)
    if offset:
        node = Node.at(at(editor.tables, offset))
        node.high, node.low, node.depth, node.branches = message.high, message.low, depth, branches
    return offset


@routine
def make_node(editor: Editor, message: Message) -> int:
    """The address of the node for the message's prefix, or 0 if there is no room."""
    tables, depth = editor.tables, message.length & -STRIDE
    root = root_of(tables, message.family, message.table)
    if root.table != 0 and root.table != message.table:
        return 0
    root.table = message.table
    slot = address_of(root) + ROOT_NODE
    for _ in range(MAX_LEVELS):
        offset = raw.load32(slot)
        if offset == 0:
            offset = new_node(editor, message, depth, 0)
            raw.store32(slot, offset)
            return at(tables, offset) if offset else 0
        node = Node.at(at(tables, offset))
        shared = min(common_bits(node.high, node.low, message.high, message.low), depth) & -STRIDE
        if shared < node.depth or (node.depth < depth and not node.branches):
            # Put a branch above this node, or in place of this leaf.
            branch_offset = new_node(editor, message, min(shared, node.depth), 1)
            if branch_offset == 0:
                return 0
            branch = Node.at(at(tables, branch_offset))
            if shared < node.depth:
                raw.store32(child_slot(branch, digit(node.high, node.low, shared)), offset)
            else:
                branch.entries = node.entries
                release(editor, message.family, offset, Node.SIZE)
            raw.store32(slot, branch_offset)
            node = branch
        if node.depth == depth:
            return address_of(node)
        slot = child_slot(node, digit(message.high, message.low, node.depth))
    return 0


@routine
def drop_if_idle(editor: Editor, family: int, slot: int) -> None:
    """Take out a node that holds no route and leads to one node at most."""
    offset = raw.load32(slot)
    node = Node.at(at(editor.tables, offset))
    if node.entries:
        return
    heir = 0
    for index in range(FANOUT if node.branches else 0):
        child = raw.load32(child_slot(node, index))
        if child and heir:
            return
        heir |= child
    raw.store32(slot, heir)
    release(editor, family, offset, BRANCH_BYTES if node.branches else Node.SIZE)


@routine
def prune(editor: Editor, message: Message) -> None:
    """Undo what `make_node` made, as far as it is no longer needed."""
    above = 0
    slot = address_of(root_of(editor.tables, message.family, message.table)) + ROOT_NODE
    for _ in range(MAX_LEVELS):
        node = Node.at(at(editor.tables, raw.load32(slot)))
        if node.depth == message.length & -STRIDE:
            drop_if_idle(editor, message.family, slot)
            if above:
                drop_if_idle(editor, message.family, above)
            return
        above, slot = slot, child_slot(node, digit(message.high, message.low, node.depth))


@inline
def fib_info_bytes(fib_info: FibInfo) -> int:
    return FibInfo.SIZE + min(fib_info.hops, MAX_HOPS) * Hop.SIZE


@routine
def fib_info_slot(editor: Editor, family: int, fib_info: FibInfo) -> int:
    """The address of the offset that names an equal FibInfo, or of the 0 that ends its bucket."""
    start, size, state = address_of(fib_info), fib_info_bytes(fib_info), 0
    for position in range(FIB_INFO_COMPARED, size, 8):
        state = mix(state, raw.load64(start + position))
    slot = address_of(editor.families[family].fib_infos) + 4 * (state & (FIB_INFO_BUCKETS - 1))
    for _ in range(MAX_CHAIN):
        if raw.load32(slot) == 0:
            break
        other, position = at(editor.tables, raw.load32(slot)), FIB_INFO_COMPARED
        while position < size and raw.load64(start + position) == raw.load64(other + position):
            position += 8
        if position == size:
            break
        slot = other
    return slot


@routine
def hold_fib_info(editor: Editor, family: int, fib_info: FibInfo) -> int:
    """The offset of its shared copy, which has one more user; 0 if there is no room."""
    slot = fib_info_slot(editor, family, fib_info)
    offset = raw.load32(slot)
    if offset == 0:
        offset = allocate(editor, family, fib_info_bytes(fib_info))
        if offset == 0:
            return 0
        raw.copy(at(editor.tables, offset), address_of(fib_info), fib_info_bytes(fib_info))
        raw.store32(slot, offset)
    FibInfo.at(at(editor.tables, offset)).users += 1
    return offset


@routine
def drop_fib_info(editor: Editor, family: int, offset: int) -> None:
    fib_info = FibInfo.at(at(editor.tables, offset))
    fib_info.users -= 1
    if fib_info.users == 0:
        raw.store32(fib_info_slot(editor, family, fib_info), fib_info.next)
        release(editor, family, offset, fib_info_bytes(fib_info))
