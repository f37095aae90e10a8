"""The code and the memory of the channels' handlers.

A handler's segment outlives workers, reloads and the daemon, for as long as its types stay. Its
table is apart, in a sealed memfd, since consumers write that. The segment keeps a copy of it.
"""

import ctypes
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from msgspec.structs import replace

from tiled.abi import layout
from tiled.abi.handlers import OUTCOMES, HandlerHeader, HandlerTile, Shape
from tiled.handlers.compiling import EXPORT
from tiled.jit.arena import Arena
from tiled.jit.layout import Atomic
from tiled.shm import rings
from tiled.shm.descriptor import Descriptor
from tiled.shm.mapping import Mapping
from tiled.shm.segment import ShmSegment
from tiled.supervisor.resources.labels import HandlerLabel
from tiled.supervisor.resources.memory import Memory
from tiled.supervisor.state.access import People
from tiled.supervisor.state.model import Change, OpenChannel


@dataclass(eq=False)
class Table:
    writers: People
    descriptor: Descriptor[FileIO]
    memory: Mapping
    is_inherited: bool = False  # from an earlier daemon's copy, and nobody has asked for it yet


@dataclass(eq=False)
class HeldHandler:
    label: HandlerLabel
    segment: ShmSegment
    table: Table
    entry: int
    number: int

    @property
    def shape(self) -> Shape:
        return self.label.shape

    @property
    def generation(self) -> Atomic:
        return HandlerHeader.at(self.segment.address).generation

    def tiles(self) -> Iterator[HandlerTile]:
        offsets = map(self.shape.tile_at, range(self.shape.tiles))
        return (HandlerTile.at(self.segment.address + offset) for offset in offsets)

    def counts(self) -> dict[str, int]:
        by_tile = (list(each.counts) for each in self.tiles())
        return dict(zip(OUTCOMES, map(sum, zip(*by_tile, strict=True)), strict=True))

    def saved_table(self) -> bytes:
        start = self.segment.address + self.shape.saved_table_at
        return ctypes.string_at(start, self.shape.table_bytes)

    def save_table(self) -> None:
        start = self.segment.address + self.shape.saved_table_at
        ctypes.memmove(start, self.table.memory.address, self.shape.table_bytes)


class Handlers:
    def __init__(self, memory: Memory, arena: Arena) -> None:
        self._memory, self.arena = memory, arena
        self.held: dict[str, HeldHandler] = {}  # by the channel's name
        self._reserved: dict[str, HeldHandler] = {}
        self._numbers = itertools.count(1)

    def _segment(self, label: HandlerLabel, undo: ExitStack) -> tuple[ShmSegment, bool]:
        """With whether an earlier daemon left it."""
        for left, segment in self._memory.left(HandlerLabel):
            if left == label:
                return self._memory.take(segment), True
        segment = self._memory.make(layout.HANDLER, label.shape.size, label)
        undo.callback(segment.remove)
        return segment, False

    def reserve(self, channel: OpenChannel, undo: ExitStack) -> None:
        if not (handler := channel.handler):
            return
        name, old = channel.config.name, self.held.get(channel.config.name)
        shape = replace(handler.compiled.shape, tiles=len(channel.tiles))
        label = HandlerLabel(name, shape, tuple((name, number) for name, number in channel.tiles))
        entry = 0 if handler.off_because else self.arena.add(handler.compiled.code, EXPORT)
        old = old if old and old.label == label else None
        segment, is_inherited = (old.segment, False) if old else self._segment(label, undo)
        if old and old.table.writers == handler.writers:
            table = old.table
        else:  # whoever may no longer write it keeps the old one
            if old:
                old.save_table()
            content = ctypes.string_at(segment.address + shape.saved_table_at, shape.table_bytes)
            size = max(shape.table_bytes, 1)
            descriptor = Descriptor(FileIO(rings.make_sealed("tiled-table", size, content), "r+"))
            undo.callback(descriptor.close)
            table = Table(handler.writers, descriptor, Mapping(size, descriptor.fileno()))
            table.is_inherited = is_inherited
        self._reserved[name] = HeldHandler(label, segment, table, entry, next(self._numbers))
        undo.callback(self._reserved.pop, name)

    def commit(self, change: Change) -> None:
        for name in {each.config.name for each in (*change.channels, *change.dropped_channels)}:
            old, new = self.held.pop(name, None), self._reserved.pop(name, None)
            if new:
                self.held[name] = new
            if old and new and old.table is new.table:
                continue
            if changed := old or new:
                changed.generation.store(changed.generation.load() + 1)
            if old:
                old.table.descriptor.close()
                if not new or new.segment is not old.segment:
                    old.segment.remove()

    def channel_with(self, number: int) -> str | None:
        return next((name for name, each in self.held.items() if each.number == number), None)

    def save_tables(self) -> None:
        for each in self.held.values():
            each.save_table()

    def in_use(self, attached: Iterable[str]) -> Iterator[Path]:
        """What the next daemon needs: for those channels' consumers, and each written table."""
        names = set(attached)
        for name, each in self.held.items():
            if name in names or each.saved_table().strip(b"\0"):
                yield each.segment.path
