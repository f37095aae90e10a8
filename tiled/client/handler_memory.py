"""A consumer's view of its channel's handler: the tiles' states, and the table."""

import ast
import ctypes
import os
from typing import Any

import numpy as np

from tiled.abi import protocol
from tiled.abi.handlers import HandlerHeader, Shape
from tiled.abi.layout import HANDLER
from tiled.client import control
from tiled.errors import ConfigError, ProtocolError
from tiled.shm.mapping import Mapping, map_segment

Records = np.recarray[Any, Any]


def _records(memory: Mapping, offset: int, described: str, shape: Any, strides: Any) -> Records:
    content: Any = (ctypes.c_char * memory.size).from_address(memory.address)
    content.owner = memory  # an array keeps it mapped
    kind = np.lib.format.descr_to_dtype(ast.literal_eval(described))
    return np.recarray(shape, kind, content, offset, strides)


class HandlerMemory:
    """Over a segment that is laid out as `shape` says, and a table."""

    def __init__(self, shape: Shape, segment: Mapping, table: Mapping) -> None:
        self.shape, self.segment, self.table_memory = shape, segment, table
        self._header = HandlerHeader.at(segment.address)
        self.generation = self._header.generation.load()
        self._state = self._table = None
        if shape.state_type:
            place = shape.state_at(0), shape.state_type, shape.tiles, shape.state_stride
            self._state = _records(segment, *place)
            self._state.flags.writeable = False
        if shape.table_type:
            self._table = _records(table, 0, shape.table_type, (), None)

    @property
    def is_stale(self) -> bool:
        return self._header.generation.load() != self.generation

    @property
    def state(self) -> Records:
        if self._state is None:
            raise ConfigError("the handler has no state. Give @tiled.handler its state=.")
        return self._state

    @property
    def table(self) -> Records:
        if self._table is None:
            raise ConfigError("the handler has no table. Give @tiled.handler its table=.")
        return self._table


def _renew(old: HandlerMemory, shared: protocol.Shared, fds: list[int]) -> None:
    """In place, so that arrays which the program has kept go on working."""
    table = old.table_memory
    if shared.follows == old.generation:  # the daemon's copy may be older
        os.pwrite(fds[1], ctypes.string_at(table.address, table.size), 0)
    table.place(table.address, table.size, fds[1], writable=True)
    old.segment.place(old.segment.address, old.segment.size, fds[0])


def fetch(run_dir: control.RunDir, channel: str, old: HandlerMemory | None) -> HandlerMemory:
    with control.connect(run_dir)[0] as link:
        shared, fds = control.ask(link, protocol.Share(channel))
    try:
        if not isinstance(shared, protocol.Shared):
            raise ProtocolError(f"the daemon gave an unexpected answer: {type(shared).__name__}")
        if old and old.shape == shared.shape:
            _renew(old, shared, fds)
        else:
            segment = map_segment(fds[0], HANDLER, writable=False)
            old = HandlerMemory(shared.shape, segment, Mapping(os.fstat(fds[1]).st_size, fds[1]))
        old.generation = shared.generation
        return old
    finally:
        protocol.close_all(fds)
