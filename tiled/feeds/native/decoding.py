"""Decodes messages by a `plan`.

`count_rows` checks each message and counts the rows of each table. `fill_rows` then notes where
each row's block is, and copies a column at a time, so that no branch depends on a message's type.
`work` is an `Output` for each node, and then a 32-bit node for each message.
"""

from typing import Final

from tiled.feeds.layout import Message
from tiled.feeds.plan import FIRST_NODE, SHORT, UNKNOWN, Decoder, Move, Node, Output
from tiled.formats.native.fields import read
from tiled.formats.schema import DEEPEST
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import I64, Layout

CHECK, COUNT, FILL = range(3)
_ROWS_AT_ONCE: Final = 128  # whose blocks and rows stay in the nearest cache


class _Level(Layout):
    """A message or a group that is being walked."""

    node: I64
    block: I64
    left: I64  # entries
    part: I64  # the next of its current entry
    row: I64


_levels = raw.stack((DEEPEST + 1) * _Level.SIZE)


@inline
def _version(decoder: Decoder, start: int) -> int:
    return read(decoder.version, start) if decoder.version.bits else decoder.newest_version


@routine
def _needs(node: Node, version: int) -> int:
    """The bytes of a block that has all the columns of that version."""
    end = 0
    for index in range(node.move_count):
        move = Move.at(node.moves, index)
        if move.since <= version:
            end = max(end, move.source + move.size)
    return end


@inline
def _add_row(node: Node, output: Output, block: int, version: int, index: int, parent: int) -> int:
    row = output.filled
    output.filled += 1
    raw.store64(output.rows + row * node.row_size, index)
    if node.is_group:
        raw.store64(output.rows + row * node.row_size + 8, parent)
    raw.store64(output.blocks + 8 * row, block)
    raw.store64(output.versions + 8 * row, version)
    output.is_mixed |= version < node.newest
    return row


@inline
def _add_data(part: Node, output: Output, row: int, at: int, length: int) -> None:
    raw.store64(row + part.column, output.filled)
    raw.store64(row + part.column + 8, length)
    raw.copy(output.rows + output.filled, at, length)
    output.filled += length


@routine
def _walk(decoder: Decoder, message: Message, root: int, work: int, index: int, mode: int) -> bool:
    """Go through a message's blocks, groups and data. False if it ends too soon."""
    at, end = message.offset + decoder.header, message.offset + message.length
    version, levels, depth = _version(decoder, message.offset), _levels(), 0
    rows_left = message.length + 1  # entries with no bytes must not become billions of rows
    top = _Level.at(levels)
    top.node, top.left, top.part, top.block = root, 1, 0, Node.at(decoder.nodes, root).block
    if decoder.block_length.bits:
        top.block = read(decoder.block_length, message.offset)
    while depth >= 0:
        level = _Level.at(levels, depth)
        node, output = Node.at(decoder.nodes, level.node), Output.at(work, level.node)
        if level.part:
            which, part = level.part, Node.at(decoder.nodes, level.part)
            level.part, count, block = part.next_part, 0, part.block
            if part.since <= version:
                if part.header > end - at:
                    return False
                count = read(part.count, at)
                block = read(part.block_length, at) if part.block_length.bits else block
                at += part.header
            if not raw.below(count, (end - at if part.is_data else rows_left) + 1):
                return False
            if part.is_data:
                if mode == COUNT:
                    Output.at(work, which).count += count
                elif mode == FILL:
                    row = output.rows + level.row * node.row_size
                    _add_data(part, Output.at(work, which), row, at, count)
                at += count
            else:
                depth, rows_left = depth + 1, rows_left - count
                inner = _Level.at(levels, depth)
                inner.node, inner.left, inner.part, inner.block = which, count, 0, block
        elif level.left:
            if not raw.below(level.block, end - at + 1):
                return False
            if level.block < node.needs and level.block < _needs(node, version):
                return False
            if mode == COUNT:
                output.count += 1
            elif mode == FILL:
                parent = _Level.at(levels, depth - 1).row if depth else 0
                level.row = _add_row(node, output, at, version, index, parent)
            at += level.block
            level.left, level.part = level.left - 1, node.first_part
        else:
            depth -= 1
    return True


@inline
def _classify(decoder: Decoder, message: Message, work: int) -> int:
    """A message's node. Its rows are counted."""
    node = SHORT
    if message.length >= decoder.shortest:
        template, node = read(decoder.template, message.offset), UNKNOWN
        is_ours = (
            not decoder.schema_id.bits or read(decoder.schema_id, message.offset) == decoder.id
        )
        if is_ours and raw.below(template, decoder.template_count):
            node = raw.load32(decoder.templates + 4 * template)
    if node >= FIRST_NODE:
        if _walk(decoder, message, node, work, 0, CHECK):
            _walk(decoder, message, node, work, 0, COUNT)
            return node
        node = SHORT
    Output.at(work, node).count += 1
    return node


@export
def count_rows(decoder: Decoder, messages: int, count: int, work: int) -> int:
    """Returns the bytes of scratch memory that `fill_rows` needs."""
    found, nodes, templates = (
        work + decoder.node_count * Output.SIZE,
        decoder.nodes,
        decoder.templates,
    )
    raw.fill(work, 0, found - work)
    if decoder.is_flat:
        for index in range(count):
            message = Message.at(messages, index)
            node = raw.load32(templates + 4 * raw.load8(message.offset))
            node = SHORT if message.length < max(Node.at(nodes, node).block, 1) else node
            Output.at(work, node).count += 1
            raw.store32(found + 4 * index, node)
        return 8 * count
    for index in range(count):
        raw.store32(found + 4 * index, _classify(decoder, Message.at(messages, index), work))
    rows = 0
    for node in range(decoder.node_count):
        rows += 0 if Node.at(nodes, node).is_data else Output.at(work, node).count
    return 16 * rows


@inline
def _load(at: int, size: int, swaps: bool) -> int:
    if size == 1:
        return raw.load8(at)
    if size == 2:
        return raw.load_be16(at) if swaps else raw.load16(at)
    if size == 4:
        return raw.load_be32(at) if swaps else raw.load32(at)
    if swaps:
        return raw.shift_right(raw.load_be64(at), 64 - 8 * size)
    return raw.load64(at) & raw.shift_right(-1, 64 - 8 * size)


@inline
def _store(at: int, size: int, value: int) -> None:
    if size == 1:
        raw.store8(at, value)
    elif size == 2:
        raw.store16(at, value)
    elif size <= 4:
        raw.store32(at, value)
    else:
        raw.store64(at, value)


@inline
def _copy(move: Move, blocks: int, at: int, step: int, count: int, size: int, swaps: bool) -> None:
    source = move.source
    for row in range(count):
        _store(at + row * step, size, _load(raw.load64(blocks + 8 * row) + source, size, swaps))


@routine
def _copy_column(move: Move, blocks: int, at: int, step: int, count: int) -> None:
    """A constant size and order make each row one load and one store."""
    size, swaps = move.size, move.swaps != 0
    if size == 1:
        _copy(move, blocks, at, step, count, 1, False)
    elif size == 2 and swaps:
        _copy(move, blocks, at, step, count, 2, True)
    elif size == 2:
        _copy(move, blocks, at, step, count, 2, False)
    elif size == 4 and swaps:
        _copy(move, blocks, at, step, count, 4, True)
    elif size == 4:
        _copy(move, blocks, at, step, count, 4, False)
    elif size == 6 and swaps:
        _copy(move, blocks, at, step, count, 6, True)
    elif size == 8 and swaps:
        _copy(move, blocks, at, step, count, 8, True)
    elif size == 8:
        _copy(move, blocks, at, step, count, 8, False)
    else:
        _copy(move, blocks, at, step, count, size, swaps)


@routine
def _copy_table(node: Node, output: Output) -> None:
    step = node.row_size
    for first in range(0, output.filled, _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, output.filled - first)
        for index in range(node.move_count):
            move = Move.at(node.moves, index)
            at, blocks = output.rows + first * step + move.target, output.blocks + 8 * first
            if not (output.is_mixed and move.since):
                _copy_column(move, blocks, at, step, count)
                continue
            for row in range(count):
                value = move.null
                if raw.load64(output.versions + 8 * (first + row)) >= move.since:
                    source = raw.load64(blocks + 8 * row) + move.source
                    value = _load(source, move.size, move.swaps != 0)
                _store(at + row * step, move.size, value)


@export
def fill_rows(
    decoder: Decoder, messages: int, count: int, work: int, rows: int, scratch: int
) -> None:
    """Write each node's rows from `rows` on, the next at a multiple of eight bytes."""
    found, nodes, is_flat = work + decoder.node_count * Output.SIZE, decoder.nodes, decoder.is_flat
    for node in range(decoder.node_count):
        output = Output.at(work, node)
        output.rows, output.blocks, output.versions = rows, scratch, scratch + 8 * output.count
        rows += output.count * Node.at(nodes, node).row_size + 7 & -8
        scratch += 0 if Node.at(nodes, node).is_data else output.count * (8 if is_flat else 16)
    for index in range(count):
        node, message = raw.load32(found + 4 * index), Message.at(messages, index)
        if is_flat or node < FIRST_NODE:
            output = Output.at(work, node)
            row, first, blocks = output.filled, output.rows, output.blocks
            output.filled = row + 1
            raw.store64(first + row * Node.at(nodes, node).row_size, index)
            raw.store64(blocks + 8 * row, message.offset)
        else:
            _walk(decoder, message, node, work, index, FILL)
    for node in range(FIRST_NODE, decoder.node_count):
        if Node.at(nodes, node).move_count:
            _copy_table(Node.at(nodes, node), Output.at(work, node))
