"""What `Messages.decode` knows of a feed's messages. A schema is only data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np

from tiled.formats.fields import Order, Span

INDEX, PARENT = "index", "parent"  # the columns that decoding adds
DEEPEST: Final = 8  # groups within groups
Constant = int | float | bytes


@dataclass(frozen=True)
class Column:
    """A number or a string, at a fixed place in a message's or a group's block."""

    name: str
    offset: int
    size: int  # on the wire
    kind: str  # NumPy's: "u", "i", "f" or "S"
    null: Constant | None = None  # the value that stands for none, if it can have none
    since: int = 0  # the first version of the schema that has it

    @property
    def dtype(self) -> np.dtype[Any]:
        size = self.size if self.kind == "S" else 1 << (self.size - 1).bit_length()
        return np.dtype(f"{self.kind}{size}")


@dataclass(frozen=True)
class Data:
    """Bytes that follow a block, after their length."""

    name: str
    length: Span
    header: int
    since: int = 0


@dataclass(frozen=True)
class Table:
    """A type of message, or a repeating group: a block of columns, and the parts that follow it."""

    name: str
    columns: tuple[Column, ...]
    block: int  # its length, unless a header gives one
    parts: tuple["Table | Data", ...] = ()
    constants: Mapping[str, Constant] = field(default_factory=dict)
    since: int = 0
    header: int = 0  # a group's, which has these two fields
    block_length: Span | None = None
    count: Span | None = None

    def walk(self) -> Iterator["Table"]:
        """It, and all the groups within it."""
        yield self
        for part in self.parts:
            if isinstance(part, Table):
                yield from part.walk()


@dataclass(frozen=True, eq=False, repr=False)
class Schema:
    """The messages of one feed, by the value of their header's `template`."""

    name: str
    messages: Mapping[int, Table]
    order: Order
    header: int
    template: Span
    block_length: Span | None = None
    version: Span | None = None
    schema_id: Span | None = None
    id: int = 0
    newest_version: int = 0
    enums: Mapping[str, Mapping[str, Constant]] = field(default_factory=dict)  # sets too, as masks

    def __repr__(self) -> str:
        return f"<tiled.formats.Schema {self.name!r}, with {len(self.messages)} types of message>"

    @property
    def tables(self) -> dict[str, Table]:
        """Every table that decoding can give, by name."""
        return {each.name: each for message in self.messages.values() for each in message.walk()}
