"""The boards on which tiles place consumers' data. Each counts against its user's memory."""

import os
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO

from tiled.abi.placing import BoardStart
from tiled.shm import rings
from tiled.shm.descriptor import Descriptor
from tiled.supervisor.state.model import Change, Consumer, State


@dataclass
class Board:
    uid: int
    size: int
    descriptor: Descriptor[FileIO]
    entry: int  # of its code in the arena; 0 once it is paused


class Boards:
    def __init__(self, state: State) -> None:
        self._state = state
        self.held: dict[str, Board] = {}  # by consumer

    def add(self, consumer: Consumer, size: int, entry: int) -> Board:
        descriptor = Descriptor(FileIO(rings.make_sealed("tiled-board", size, b""), "r+"))
        self.held[consumer.id] = Board(consumer.user.uid, size, descriptor, entry)
        self._state.charge(consumer.user.uid, 0, size)
        return self.held[consumer.id]

    def remove(self, consumer: str) -> None:
        if board := self.held.pop(consumer, None):
            self._state.charge(board.uid, 0, -board.size)
            board.descriptor.close()

    def commit(self, change: Change) -> list[Consumer]:
        """Pause those whose rings get another reader, which needs whole packets. Returns whose."""
        for consumer in change.dropped_consumers:
            self.remove(consumer.id)
        if not self.held:
            return []
        lanes = (lane for each in change.consumers for lane in each.lanes)
        others = {each.id: each for lane in lanes for each in self._state.readers.of(lane.id)}
        paused = [each for id, each in others.items() if id in self.held and self.held[id].entry]
        for board in (self.held[each.id] for each in paused):
            board.entry, start = 0, BoardStart()
            start.is_paused.store(1)
            with suppress(OSError):  # the consumer then goes on copying, and never asks again
                os.pwrite(board.descriptor.fileno(), bytes(start), 0)
        return paused
