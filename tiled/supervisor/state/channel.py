"""A running channel and its consumers, and the orders that describe them to a worker."""

import itertools
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from tiled.abi.layout import ConsumerControl, ConsumerStatus, TileControl, TileStatus
from tiled.abi.protocol import Message
from tiled.config import ChannelConfig
from tiled.shm.mapping import Mapping
from tiled.shm.segment import ShmSegment
from tiled.supervisor.resources.labels import AccountLabel
from tiled.supervisor.resources.memory import TileSegments
from tiled.supervisor.resources.sockets import Arrangement, Key, Sockets
from tiled.supervisor.state.access import People
from tiled.supervisor.state.lanes import Lane
from tiled.supervisor.state.plan import InterfacePlan
from tiled.worker import commands

Parcel = tuple[Message, list[int]]  # an order, and descriptors that its taker must close
State = Literal["attached", "returning", "away", "gone"]

_numbers = itertools.count(1)


def retired_order(tile: TileSegments) -> Parcel:
    return commands.SetRetired(tile.number), [ring.open(writable=True) for ring in tile.retired]


@dataclass(eq=False)
class Consumer:
    """Anyone with an account: observers, captures and senders too.

    It is *returning* if it was attached to an earlier daemon and still lives, and *away* if all
    that is left is its name and its place in its lane.
    """

    label: AccountLabel
    account: ShmSegment
    lanes: list[Lane]
    state: State
    desk: tuple[int, Mapping] | None = None
    doorbells: list[socket.socket] = field(default_factory=list)  # the tiles' ends
    link: socket.socket | None = None
    last_cursors: list[int] = field(default_factory=list)  # once it is away

    @property
    def holds_lane(self) -> bool:
        return self.label.role == "consumer"

    def account_tiles(self) -> list[TileStatus]:
        start = self.account.address + ConsumerStatus.SIZE
        return [TileStatus.at(start, index) for index in range(len(self.label.tiles))]

    def desk_tiles(self) -> list[TileControl]:
        if self.desk is None:
            return []
        start, stride = (
            self.desk[1].address + ConsumerControl.SIZE,
            ConsumerStatus.at(self.account.address).control_stride,
        )
        return [TileControl.at(start + index * stride) for index in range(len(self.label.tiles))]

    def cursors(self) -> list[int]:
        """As far as they are known and possible. Below 0 if no tile has placed it yet."""
        if self.state == "away":
            return self.last_cursors
        known = [tile.cursor.load() for tile in self.account_tiles()]
        for index, (desk, ring) in enumerate(
            zip(self.desk_tiles(), self.lanes[0].headers(), strict=False)
        ):
            if 0 <= known[index] < (cursor := desk.cursor.load()) <= ring.head.load():
                known[index] = cursor
        return known

    def lag(self) -> int:
        pairs = zip(self.lanes[0].headers(), self.cursors(), strict=True)
        return sum(min(ring.head.load() - at, ring.depth) for ring, at in pairs if at >= 0)

    def lost(self) -> Counter[str]:
        """Since it attached; or, while it is away, since it left."""
        lost: Counter[str] = Counter()
        rows = zip(self.lanes[0].headers(), self.account_tiles(), self.cursors(), strict=True)
        for ring, mine, cursor in rows:
            if self.state != "away" and mine.placed.load():
                lost["ring_full"] += ring.dropped.load() - mine.dropped_before
                lost["overwritten"] += mine.overwritten
            elif cursor >= 0:
                lost["overwritten"] += max(0, ring.head.load() - ring.depth - cursor)
        return lost

    def has_unsent(self) -> bool:
        pairs = zip(self.desk_tiles(), self.account_tiles(), strict=False)
        return any(desk.send_head.load() != mine.send_tail.load() for desk, mine in pairs)


@dataclass(eq=False)
class Channel:
    config: ChannelConfig  # with every default settled
    tiles: list[TileSegments]
    allowed: People | None
    arrangement: Arrangement
    owner: int | None = None  # the user who opened it at run time
    lanes: list[Lane] = field(default_factory=list)
    consumers: list[Consumer] = field(default_factory=list)
    pacer: int | None = None
    number: int = field(default_factory=_numbers.__next__)
    # What consumers had lost when they left, by shard and name.
    lost_before: defaultdict[tuple[int, str | None], Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )

    def tiles_of(self, interface: InterfacePlan) -> list[TileSegments]:
        return [tile for tile in self.tiles if tile.plan is interface]

    def first_lane(self, shard: int) -> Lane:
        return next(lane for lane in self.lanes if (lane.kind, lane.shard) == ("first", shard))

    def holder_of(self, lane: Lane) -> Consumer | None:
        return next(
            (each for each in self.consumers if each.holds_lane and lane in each.lanes), None
        )

    def lane_order(self, lane: Lane, interface: InterfacePlan) -> Parcel:
        fds = [lane.rings[tile].open(writable=True) for tile in self.tiles_of(interface)]
        return commands.AddLane(lane.number, self.number, lane.shard), fds

    def order(self, sockets: Sockets, interface: InterfacePlan) -> Parcel:
        numbers: dict[Key, int] = {}

        def number(key: Key | None) -> int:
            return -1 if key is None else numbers.setdefault(key, len(numbers))

        inlets, endpoints, made = [], [], self.arrangement
        for tile in self.tiles_of(interface):
            mine = [(key, takes) for key, takes in made.inlets.items() if key[1] == tile.key]
            inlets.append([(number(key), key[0], takes) for key, takes in mine])
            sender = made.endpoints.get
            endpoints.append(
                [
                    (
                        port,
                        number(sender((tile.key, port, False))),
                        number(sender((tile.key, port, True))),
                    )
                    for port in self.config.ports
                ]
            )
        fds = [os.dup(sockets[key].fileno()) for key in numbers]
        if self.config.send_rate and self.pacer is not None:
            fds.append(os.dup(self.pacer))
        return commands.SetChannel(self.number, self.config, made.device, inlets, endpoints), fds

    def consumer_order(self, consumer: Consumer, interface: InterfacePlan) -> Parcel:
        mine = self.tiles_of(interface)
        first = self.tiles.index(mine[0])
        fds = [consumer.account.open(writable=True)]
        if consumer.desk:
            fds.append(os.dup(consumer.desk[0]))
            fds += [os.dup(end.fileno()) for end in consumer.doorbells[first : first + len(mine)]]
        lane = consumer.lanes[0].number if consumer.holds_lane else None
        return commands.SetConsumer(consumer.label.id, self.number, lane, first), fds

    def all_orders(self, sockets: Sockets, interface: InterfacePlan) -> Iterator[Parcel]:
        if not self.tiles_of(interface):
            return
        for lane in self.lanes:
            yield self.lane_order(lane, interface)
        yield self.order(sockets, interface)
        for consumer in self.consumers:
            if consumer.label.tiles and consumer.state != "away":
                yield self.consumer_order(consumer, interface)
