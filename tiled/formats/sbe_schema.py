"""Reads the XML of a schema in FIX's Simple Binary Encoding."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Final

from tiled.formats.fields import Order, Span
from tiled.formats.sbe_types import Flat, Types, number
from tiled.formats.schema import DEEPEST, INDEX, PARENT, Data, Schema, Table
from tiled.formats.xml import Element, read_xml

_ORDERS: Final[dict[str, Order]] = {"littleEndian": "little", "bigEndian": "big"}
_MOST_COLUMNS: Final = 1 << 18  # of all tables together
_NEWEST: Final = (1 << 32) - 1


def _member(element: Element, header: Flat, name: str, is_needed: bool = True) -> Span | None:
    """Where a header has that number; None if it is a constant, or missing and not needed."""
    for column in header.columns:
        if column.name == name and column.kind in "iu":
            return column.offset, column.size
    if is_needed and name not in header.constants:
        raise element.error(f"its header's type has no whole number {name}. Add that member.")
    return None


def _varying(element: Element, header: Flat, name: str) -> Span:
    if not (span := _member(element, header, name)):
        raise element.error(f"its header's {name} is a constant, and must be on the wire.")
    return span


class _Tables:
    def __init__(self, root: Element) -> None:
        self.types, self._columns_left = Types(root), _MOST_COLUMNS

    def _data(self, element: Element, name: str, since: int) -> Data:
        header = self.types.named(element, element.need("type"))
        offset, size = length = _varying(element, header, "length")
        bytes_at = [each.offset for each in header.columns if each.name.startswith("varData")]
        return Data(name, length, min(bytes_at, default=max(header.size, offset + size)), since)

    def _group(self, element: Element, name: str, since: int, depth: int) -> Table:
        if depth == DEEPEST:
            raise element.error(f"groups are more than {DEEPEST} deep.")
        kind = element.attributes.get("dimensionType", "groupSizeEncoding")
        header = self.types.named(element, kind)
        return replace(
            self.read(element, name, depth + 1),
            since=since,
            header=header.size,
            block_length=_member(element, header, "blockLength"),
            count=_varying(element, header, "numInGroup"),
        )

    def read(self, element: Element, title: str, depth: int = 0) -> Table:
        """A message or a group. A field that has the name of one of our columns gains a "_"."""
        block, names = Flat(), set()
        parts: list[Table | Data] = []
        for child in element.children:
            if child.tag not in ("field", "group", "data"):
                raise child.error(f"<{child.tag}> is no field, group or data.")
            name, since = child.need("name"), number(child, "sinceVersion", 0, _NEWEST)
            name += "_" * (name in (INDEX, PARENT))
            if name in names or "." in name:
                raise child.error(f"{name} has a dot, or {title} has it twice. Rename it.")
            names.add(name)
            if child.tag == "group":
                parts.append(self._group(child, f"{title}.{name}", since, depth))
            elif child.tag == "data":
                parts.append(self._data(child, name, since))
            elif parts:
                raise child.error(f"the field {name} follows a group or data. Move it before them.")
            else:
                kind = self.types.named(child, child.need("type"))
                block.add(child, name, self.types.with_presence(child, kind), since)
        length = number(element, "blockLength", block.size)
        if length < block.size:
            raise element.error(f"blockLength is {length}, but the fields take {block.size} bytes.")
        self._columns_left -= len(block.columns) + len(block.constants) + 1
        if self._columns_left < 0:
            raise element.error(f"the schema has more than {_MOST_COLUMNS} columns.")
        return Table(title, tuple(block.columns), length, tuple(parts), block.constants)


def sbe(path: str | os.PathLike[str]) -> Schema:
    """The schema in an SBE XML file, for messages that start with their SBE header.

    One that cannot be used raises `ConfigError`, with its line.
    """
    root = read_xml(Path(path))
    if root.tag != "messageSchema":
        raise root.error(f"this is <{root.tag}>, and an SBE schema is a <messageSchema>.")
    if (order := root.attributes.get("byteOrder", "littleEndian")) not in _ORDERS:
        raise root.error(f"byteOrder must be littleEndian or bigEndian, not {order!r:.40}.")
    tables, names = _Tables(root), set()
    messages: dict[int, Table] = {}
    for part in root.children:
        for element in part.children if part.tag == "messages" else [part]:
            if element.tag != "message":
                continue
            template, name = number(element, "id"), element.need("name")
            if template in messages or name in names or "." in name:
                raise element.error(f"{name} has a dot, or another message has its name or its id.")
            names.add(name)
            messages[template] = tables.read(element, name)
    if not messages:
        raise root.error("this schema has no <message>.")
    header = tables.types.named(root, root.attributes.get("headerType", "messageHeader"))
    return Schema(
        root.attributes.get("package", Path(path).name),
        messages,
        _ORDERS[order],
        header.size,
        template=_varying(root, header, "templateId"),
        block_length=_member(root, header, "blockLength"),
        version=_member(root, header, "version", is_needed=False),
        schema_id=_member(root, header, "schemaId", False) if "id" in root.attributes else None,
        id=number(root, "id", 0, _NEWEST),
        newest_version=number(root, "version", 0, _NEWEST),
        enums=tables.types.enums,
    )
