"""Puts handlers on one tile's channels, and has the tile serve the send rings of their answers."""

import time
from dataclasses import dataclass
from typing import Final

from tiled.abi import tile as layout
from tiled.abi.handlers import HandlerTile, Hook
from tiled.abi.layout import SEND_RING_SIZE
from tiled.abi.tile import Sender, TileChannel
from tiled.jit.layout import address_of
from tiled.shm.mapping import Mapping
from tiled.worker import commands
from tiled.worker.runner import Runner
from tiled.worker.wiring import Wiring

DRAIN_SECONDS: Final = 1.0  # for the answers of a handler that is gone


@dataclass
class _Answers:
    """It lasts as long as the segment, which a remade channel shares with its predecessor."""

    segment: Mapping
    shared: HandlerTile
    sender: Sender


@dataclass
class _Hooked:
    channel: TileChannel
    memory: str
    hook: Mapping
    table: Mapping


class Hooks:
    def __init__(self, runner: Runner, wiring: Wiring) -> None:
        self._runner, self._wiring = runner, wiring
        self._hooked: dict[str, _Hooked] = {}  # by channel
        self._answers: dict[str, _Answers] = {}  # by memory

    def _serve(self, channel: TileChannel, segment: Mapping, offset: int) -> _Answers:
        shared = HandlerTile.at(segment.address + offset)
        sender = Sender(tail=shared.status.send_taken, head=address_of(shared.send_head))
        sender.ring, sender.size, sender.doorbell = address_of(shared.ring), SEND_RING_SIZE, -1
        sender.status, sender.channel = address_of(shared.status), address_of(channel)
        sender.number = next(self._wiring.sender_numbers)
        shared.status.send_tail.store(sender.tail)
        self._runner.post(layout.ADD_SENDER, address_of(sender))
        return _Answers(segment, shared, sender)

    def set(
        self, command: commands.SetHandler, tile: int, arena: int, segment: Mapping, table: Mapping
    ) -> None:
        channel, index = self._wiring.record_of(command.channel), command.first_tile + tile
        if command.memory not in self._answers:
            self._answers[command.memory] = self._serve(
                channel, segment, command.shape.tile_at(index)
            )
        answers = self._answers[command.memory]
        new = _Hooked(channel, command.memory, Mapping(Hook.SIZE), table)
        hook = Hook.at(new.hook.address)
        hook.code, hook.number = command.entry and arena + command.entry, command.number
        hook.shared, hook.sender = address_of(answers.shared), address_of(answers.sender)
        hook.state = answers.segment.address + command.shape.state_at(index)
        hook.table = table.address
        self._runner.set(channel, hook=new.hook.address)
        self._runner.commit()
        old, self._hooked[command.channel] = self._hooked.get(command.channel), new
        if old and old.memory != new.memory:
            self._release(old)

    def drop(self, channel: str) -> None:
        if old := self._hooked.pop(channel, None):
            self._runner.set(old.channel, hook=0)
            self._runner.commit()
            self._release(old)

    def _release(self, old: _Hooked) -> None:
        runner, answers = self._runner, self._answers[old.memory]
        sender, deadline = address_of(answers.sender), time.monotonic() + DRAIN_SECONDS
        if heir := next(
            (each for each in self._hooked.values() if each.memory == old.memory), None
        ):
            runner.post(layout.REMOVE_SENDER, sender, True)
            runner.set(answers.sender, channel=address_of(heir.channel), is_hot=0)
            runner.post(layout.ADD_SENDER, sender)
            runner.commit()
            return
        while runner.is_running and time.monotonic() < deadline:
            if answers.sender.tail == answers.shared.send_head.load():
                break
            time.sleep(100e-6)
        runner.post(layout.REMOVE_SENDER, sender, False)
        runner.commit()
        del self._answers[old.memory]
