"""Turns changes of the state into commands for one worker, which converges by obeying them."""

from collections.abc import Iterable

from tiled.providers.socket.ports import Place
from tiled.shm.descriptor import AnyDescriptor
from tiled.supervisor.resources.holdings import Holdings
from tiled.supervisor.resources.sockets import HeldSocket
from tiled.supervisor.state.arrangement import SocketKey
from tiled.supervisor.state.interfaces import Tile
from tiled.supervisor.state.model import Change, Consumer, OpenChannel, Part
from tiled.supervisor.workers.process import WorkerProcess
from tiled.worker import commands


class Feed:
    """A worker is told to drop only what it was told of."""

    def __init__(self, worker: WorkerProcess, tiles: list[Tile], holdings: Holdings) -> None:
        self.worker, self._tiles, self._holdings = worker, tiles, holdings
        self._consumers: set[str] = set()
        self._sockets: set[int] = set()
        self._handled: set[str] = set()  # channels

    def _serves(self, channel: OpenChannel) -> bool:
        return self._tiles[0] in channel.tiles

    def add(self, change: Change) -> None:
        """Tell the worker what begins, and which consumers end, before the card's new rules."""
        leaving = [each for each in change.consumers if each.state == "away"]
        ending_lanes, handed_over = set(change.dropped_lanes), change.handed_over()
        late = []  # a socket's ring takes packets until its next one does
        for consumer in (*change.dropped_consumers, *leaving):
            if consumer.id in self._consumers:
                self._consumers.remove(consumer.id)
                ends_lane = not ending_lanes.isdisjoint(consumer.lanes)
                drop = commands.DropConsumer(consumer.id, ends_lane, consumer.id in handed_over)
                if consumer.program and consumer.id in handed_over:
                    late.append(drop)
                else:
                    self.worker.send(drop)
        for lane in (lane for lane in change.lanes if self._serves(lane.channel)):
            rings = [self._holdings.rings[lane.id][tile].descriptor for tile in self._tiles]
            self.worker.send(commands.AddLane(lane.id, lane.channel.id, lane.shard), rings)
        served = [each for each in change.consumers if self._tiles[0] in each.tiles]
        for consumer in (each for each in served if each.state == "returning"):
            self._set_consumer(consumer)  # its ring is protected before any packet can come
        for channel in filter(self._serves, change.new_channels):
            if channel.handler:  # before any packet can come
                self._set_handler(channel)
            self._set_channel(channel, change.part)
            if not channel.handler and channel.id in self._handled:
                self._handled.remove(channel.id)
                self.worker.send(commands.DropHandler(channel.id))
        for consumer in (each for each in served if each.state == "attached"):
            self._set_consumer(consumer)
        for consumer in (each for each in change.relabelled if each.id in self._consumers):
            self._set_socket(consumer)
        for drop in late:
            self.worker.send(drop)

    def remove(self, change: Change) -> None:
        """Tell the worker which lanes and channels end, after the card's new rules."""
        dropped = {each.id for each in change.dropped_channels if self._serves(each)}
        for lane in change.dropped_lanes:
            if self._serves(lane.channel) and lane.channel.id not in dropped:
                self.worker.send(commands.DropLane(lane.id))
        self._handled -= dropped
        for channel in dropped:
            self.worker.send(commands.DropChannel(channel))

    def close_sockets(self, closing: Iterable[HeldSocket]) -> None:
        if numbers := self._sockets.intersection(held.number for held in closing):
            self._sockets -= numbers
            self.worker.send(commands.CloseSockets(sorted(numbers)))

    def set_retired(self, tile: Tile) -> None:
        rings = [ring.descriptor for ring in self._holdings.tiles[tile].retired]
        self.worker.send(commands.SetRetired(tile.number), rings)

    def set_board(self, consumer: Consumer) -> None:
        if board := self._holdings.boards.held.get(consumer.id):
            self.worker.send(commands.SetBoard(consumer.id, board.entry), [board.descriptor])
        else:
            self.worker.send(commands.DropBoard(consumer.id))

    def _set_handler(self, channel: OpenChannel) -> None:
        held = self._holdings.handlers.held[channel.config.name]
        memory, first = held.segment.path.name, channel.tiles.index(self._tiles[0])
        command = commands.SetHandler(
            channel.id, memory, held.shape, first, held.entry, held.number
        )
        self._handled.add(channel.id)
        self.worker.send(command, [held.segment.descriptor, held.table.descriptor])

    def _set_channel(self, channel: OpenChannel, part: Part | None) -> None:
        sockets, made = self._holdings.sockets, channel.arrangement
        new: dict[int, AnyDescriptor] = {}

        def number(key: SocketKey | None) -> int:
            if key is None:
                return -1
            if (held := sockets[key]).number not in self._sockets:
                new[held.number] = held.descriptor
            return held.number

        receiving: list[list[tuple[int, Place, bool]]] = [[] for _ in self._tiles]
        for key, takes_broadcast in made.sockets.items():
            if key.reader.interface == self._tiles[0].interface:
                receiving[key.reader.number].append((number(key), key.place, takes_broadcast))
        sender, ports = made.senders.get, channel.config.every_port
        sending = [
            [
                (port, number(sender((tile, port, False))), number(sender((tile, port, True))))
                for port in ports
            ]
            for tile in self._tiles
        ]
        self._sockets.update(new)
        pacer = [self._holdings.pacers[channel.id]] if channel.config.send_rate else []
        device = made.devices[self._tiles[0]]
        command = commands.SetChannel(
            channel.id, channel.config, device, receiving, sending, [*new]
        )
        command.interfaces = [made.indexes[name] for name in channel.config.interfaces]
        indexes = ((key.place, sockets[key].count_index) for key in made.sockets)
        command.groups = [(place, index) for place, index in indexes if index is not None]
        if part:
            command.replaces = [key.place for key in part.before.arrangement.sockets]
        self.worker.send(command, [*new.values(), *pacer])

    def _set_consumer(self, consumer: Consumer) -> None:
        attachment = self._holdings.attachments[consumer.id]
        first = consumer.tiles.index(self._tiles[0])
        descriptors: list[AnyDescriptor] = [attachment.status.descriptor]
        if connection := attachment.connection:
            descriptors += connection.control, *connection.doorbells[first:][: len(self._tiles)]
        lane = consumer.lanes[0].id if consumer.holds_lane else None
        self._consumers.add(consumer.id)
        command = commands.SetConsumer(consumer.id, consumer.channel.id, lane, first)
        self.worker.send(command, descriptors)
        if consumer.id in self._holdings.boards.held:
            self.set_board(consumer)
        self._set_socket(consumer)

    def _set_socket(self, consumer: Consumer) -> None:
        if consumer.program:
            largest = consumer.channel.config.max_datagram or 0
            self.worker.send(commands.SetSocket(consumer.lanes[0].id, consumer.program, largest))
