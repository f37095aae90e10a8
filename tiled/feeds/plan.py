"""A schema as tables of numbers, which one compiled decoder follows for any schema."""

from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from tiled.formats.fields import Field, end_of, field_of
from tiled.formats.schema import INDEX, PARENT, Column, Data, Schema, Table
from tiled.jit.layout import I64, Layout, address_of

SHORT, UNKNOWN = 0, 1  # the nodes of the messages that are in no table
FIRST_NODE: Final = 2


class Move(Layout):
    """Copies up to eight bytes from each block to its row."""

    source: I64
    target: I64
    size: I64  # on the wire. Six become eight
    swaps: I64
    since: I64
    null: I64  # what an older version's row gets


class Node(Layout):
    """A table, or the data that follows a table's block. Nodes are named by their indexes."""

    row_size: I64  # 1 for data
    is_data: I64
    is_group: I64
    since: I64
    block: I64
    needs: I64  # the bytes of a block that has every column
    newest: I64  # the version from which it has them all
    header: I64
    block_length: Field
    count: Field  # of a group's entries, or of data's bytes
    moves: I64
    move_count: I64
    first_part: I64  # 0 if there is none
    next_part: I64
    column: I64  # where data's offset and length lie in its table's row


class Decoder(Layout):
    template: Field
    block_length: Field
    version: Field
    schema_id: Field
    id: I64
    newest_version: I64
    header: I64
    shortest: I64
    is_flat: I64  # a message is one byte of type and a block, as in ITCH
    templates: I64  # a 32-bit node for each id
    template_count: I64
    nodes: I64
    node_count: I64


class Output(Layout):
    """One call's rows of one node."""

    count: I64
    rows: I64
    blocks: I64  # where each row's block starts
    versions: I64  # of each row; not kept for a flat schema
    filled: I64
    is_mixed: I64  # some rows are of a version that lacks columns


def _moves(column: Column, target: int, is_big: bool) -> Iterator[Move]:
    null = np.array(0 if column.null is None else column.null).astype(column.dtype).tobytes()
    done = 0
    while left := column.size - done:
        size = min(8, 1 << left.bit_length() - 1) if column.kind == "S" else left
        swaps = is_big and column.kind != "S" and size > 1
        value = int.from_bytes(null[done : done + 8], "little", signed=True)
        yield Move(column.offset + done, target + done, size, swaps, column.since, value)
        done += size


class Plan:
    """`names` and `dtypes` are by node. `nulls` and `data_nodes` are by table and column."""

    def __init__(self, schema: Schema) -> None:
        self._order = schema.order
        self._nodes = [Node(row_size=8), Node(row_size=8)]
        self._moves: list[Move] = []
        self.names = ["short", "unknown"]
        self.dtypes: list[np.dtype[Any]] = [np.dtype(np.int64)] * 2
        self.nulls: dict[str, dict[str, Any]] = {}
        self.data_nodes: dict[str, dict[str, int]] = {}
        self._templates = np.full(max(*schema.messages, 0xFF) + 1, UNKNOWN, np.uint32)
        for template, table in schema.messages.items():
            self._templates[template] = self._add_table(table, depth=0)
        self.table_nodes = {
            self.names[index]: index
            for index, node in enumerate(self._nodes)
            if index >= FIRST_NODE and not node.is_data
        }
        self.row_sizes = np.array([node.row_size for node in self._nodes])
        self._move_array = (Move * len(self._moves))(*self._moves)
        for node in self._nodes:
            node.moves = address_of(self._move_array) + node.moves * Move.SIZE
        self._node_array = (Node * len(self._nodes))(*self._nodes)
        self.decoder = self._decoder(schema)

    def _decoder(self, schema: Schema) -> Decoder:
        made = Decoder(id=schema.id, newest_version=schema.newest_version, header=schema.header)
        for name in "template", "block_length", "version", "schema_id":
            setattr(made, name, field_of(getattr(schema, name), schema.order))
        made.shortest = max(schema.header, end_of("template", schema.template))
        has_parts = any(table.parts for table in schema.messages.values())
        has_more = schema.header, schema.block_length, schema.version, schema.schema_id, has_parts
        made.is_flat = schema.template == (0, 1) and not any(has_more)
        made.templates, made.template_count = self._templates.ctypes.data, len(self._templates)
        made.nodes, made.node_count = address_of(self._node_array), len(self._nodes)
        return made

    def _add(self, name: str, node: Node, dtype: np.dtype[Any]) -> int:
        node.row_size = dtype.itemsize
        self._nodes.append(node)
        self.names.append(name)
        self.dtypes.append(dtype)
        return len(self._nodes) - 1

    def _add_table(self, table: Table, depth: int) -> int:
        fields: list[tuple[str, Any]] = [(INDEX, np.int64), *[(PARENT, np.int64)] * (depth > 0)]
        fields += [(column.name, column.dtype) for column in table.columns]
        for part in table.parts:
            if isinstance(part, Data):
                fields += [(f"{part.name}.offset", np.int64), (f"{part.name}.length", np.int64)]
        dtype = np.dtype(fields)
        offsets = {name: place[1] for name, place in (dtype.fields or {}).items()}
        node = Node(is_group=depth > 0, since=table.since, block=table.block, header=table.header)
        node.block_length = field_of(table.block_length, self._order)
        node.count, node.moves = field_of(table.count, self._order), len(self._moves)
        for column in table.columns:
            self._moves += _moves(column, offsets[column.name], self._order == "big")
            node.needs = max(node.needs, column.offset + column.size)
            node.newest = max(node.newest, column.since)
        node.move_count = len(self._moves) - node.moves
        self.nulls[table.name] = {c.name: c.null for c in table.columns if c.null is not None}
        data_nodes = self.data_nodes[table.name] = {}
        index, previous = self._add(table.name, node, dtype), None
        for part in table.parts:
            if isinstance(part, Table):
                added = self._add_table(part, depth + 1)
            else:
                data = Node(is_data=True, since=part.since, header=part.header)
                data.count = field_of(part.length, self._order)
                data.column = offsets[f"{part.name}.offset"]
                data_nodes[part.name] = added = self._add(part.name, data, np.dtype(np.uint8))
            if previous:
                previous.next_part = added
            else:
                node.first_part = added
            previous = self._nodes[added]
        return index
