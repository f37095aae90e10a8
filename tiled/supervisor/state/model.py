"""Channels, lanes and consumers as values, the `State` that holds them, and a `Change` to it."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Final, Literal, TypeVar

from tiled.abi import layout
from tiled.abi.protocol import ProgramSocket, Role
from tiled.config import ChannelConfig
from tiled.config.consistency import ports_counted
from tiled.handlers.compiling import CompiledHandler
from tiled.shm import rings
from tiled.supervisor.state.access import Access, Credentials, People
from tiled.supervisor.state.arrangement import Arrangement
from tiled.supervisor.state.interfaces import InterfacePlan, Tile, ring_size
from tiled.supervisor.state.steering import PortSets, toggle_ports

LaneKind = Literal["first", "copy", "observers", "tap", "socket"]
Key = TypeVar("Key")
Value = TypeVar("Value")

_ids: Final = itertools.count(int.from_bytes(os.urandom(7)))


def new_id() -> str:
    """Unlike any of this daemon's, and of the daemons' that it adopts from."""
    return f"{next(_ids):016x}"


@dataclass(frozen=True)
class ChannelHandler:
    compiled: CompiledHandler
    writers: People  # of its table
    off_because: str | None = None  # why it was switched off, if it was


@dataclass(frozen=True)
class OpenChannel:
    config: ChannelConfig  # with every default settled
    tiles: tuple[Tile, ...]
    allowed: People | None  # None for the trusted users
    arrangement: Arrangement
    owner: int | None = None  # the user who opened it at run time
    id: str = field(default_factory=new_id)  # lasts as long as its rings do
    keys_list_groups: bool = False  # its owner's keys have a table for each group, in order
    handler: ChannelHandler | None = None


@dataclass(frozen=True)
class Part:
    """A channel with only its groups of some addresses, before and after a join or a leave."""

    addresses: frozenset[bytes]
    before: OpenChannel
    after: OpenChannel
    ports: tuple[int, ...]  # of the whole channel, which keeps them


@dataclass(frozen=True, eq=False)
class Lane:
    """The rings that carry one shard of a channel to one reader: one from each tile."""

    channel: OpenChannel  # as it was then. Its id, name, tiles and shape never change.
    kind: LaneKind
    shard: int
    swaps: frozenset[Tile] = frozenset()  # whose rings name chunks of the tile's pool
    id: str = field(default_factory=new_id)

    @property
    def ring_bytes(self) -> int:
        """The shared memory of its rings, without the chunks that they have in pools."""
        config = self.channel.config
        return sum(ring_size(config, swaps=tile in self.swaps) for tile in self.channel.tiles)


@dataclass(frozen=True, eq=False)
class Consumer:
    """Anyone who attached: observers, captures and senders too.

    It is *returning* if its process lives and has yet to come back, after a restart or after its
    channel was remade. It is *away* if all that is left is its name and its place in its lane.
    """

    channel: OpenChannel  # as for a lane
    role: Role
    user: Credentials
    lanes: tuple[Lane, ...]
    made: int  # on the monotonic clock
    name: str | None = None
    bound: dict[str, Any] | None = None  # the keys of the channel that it opened, if it did
    state: Literal["attached", "returning", "away"] = "attached"
    succeeds: str | None = None  # the id of the one whose place it took
    program: ProgramSocket | None = None  # the socket that it is, under `tiled exec`
    known_as: str | None = None  # in a remade channel, until its process is answered: its old id
    id: str = field(default_factory=new_id)

    @property
    def holds_lane(self) -> bool:
        return self.role == "consumer"

    @property
    def tiles(self) -> tuple[Tile, ...]:
        """Those that it has a send ring to."""
        return self.channel.tiles if self.role in ("consumer", "sender") else ()

    @property
    def control_size(self) -> int:
        size = rings.control_size(len(self.tiles), layout.SEND_RING_SIZE)
        return 0 if self.state == "away" else size


@dataclass
class Change:
    """The difference between two states. What has the id of something existing replaces it."""

    channels: list[OpenChannel] = field(default_factory=list)
    lanes: list[Lane] = field(default_factory=list)
    consumers: list[Consumer] = field(default_factory=list)
    dropped_channels: list[OpenChannel] = field(default_factory=list)
    dropped_lanes: list[Lane] = field(default_factory=list)
    dropped_consumers: list[Consumer] = field(default_factory=list)
    relabelled: list[Consumer] = field(default_factory=list)  # new `bound`, `known_as` or `program`
    access: Access | None = None
    warnings: list[str] = field(default_factory=list)
    part: Part | None = None  # all that is new in its only channel

    @property
    def new_channels(self) -> list[OpenChannel]:
        """As far as they are new."""
        return [self.part.after] if self.part else self.channels

    def handed_over(self) -> dict[str, Consumer]:
        """The places that it keeps in remade channels, by the id of the consumer that had each."""
        kept = (each for each in self.consumers if each.state != "attached")
        return {each.succeeds: each for each in kept if each.succeeds}

    def interfaces(self) -> set[str]:
        """Those whose workers it concerns."""
        lanes, consumers = self.lanes + self.dropped_lanes, self.consumers + self.dropped_consumers
        consumers += (each for each in self.relabelled if each.program)
        channels = [*self.channels, *self.dropped_channels, *(lane.channel for lane in lanes)]
        tiles = [each.tiles for each in channels] + [each.tiles for each in consumers]
        return {tile.interface for some in tiles for tile in some}


class Index(dict[Key, dict[str, Value]]):
    """For each key, some values by their ids."""

    def of(self, key: Key) -> list[Value]:
        return list(self.get(key, {}).values())

    def mark(self, key: Key, id: str, value: Value, sign: int) -> None:
        if sign > 0:
            self.setdefault(key, {})[id] = value
        else:
            del self[key][id]
            if not self[key]:
                del self[key]


class State:
    """Only `apply` and `charge` change it. With its indexes, a request's cost does not grow."""

    def __init__(self, interfaces: Iterable[InterfacePlan], access: Access) -> None:
        self.interfaces = {each.settings.name: each for each in interfaces}
        self.access = access
        self.channels: dict[str, OpenChannel] = {}  # by name
        self.consumers: dict[str, Consumer] = {}  # by id
        self.returning: dict[str, Consumer] = {}  # by the id that each one's process has
        self.on_port = Index[int, OpenChannel]()
        self.port_count = 0
        self.port_sets: PortSets = {}
        self.sockets: dict[int, Consumer] = {}  # those with a `program`, by its inode
        self.socket_claims: PortSets = {}  # what is steered for them; `Programs` sets it
        self.lanes = Index[tuple[str, int], Lane]()  # by channel and shard
        self.lanes_of_channel = Index[str, Lane]()
        self.consumers_of_channel = Index[str, Consumer]()
        self.readers = Index[str, Consumer]()  # by lane
        self.holders = Index[tuple[str, int], Consumer]()  # by channel and shard
        self.held_lanes: set[str] = set()
        # By user:
        self.channel_counts, self.consumer_counts = Counter[int](), Counter[int]()
        self.memory_used = Counter[int]()
        self._lane_uses = Index[tuple[int, str], Consumer]()

    def everything(self) -> Change:
        """From nothing to this."""
        lanes = [lane for some in self.lanes_of_channel.values() for lane in some.values()]
        return Change(list(self.channels.values()), lanes, list(self.consumers.values()))

    def apply(self, change: Change) -> None:
        self.access = change.access or self.access
        for consumer in change.dropped_consumers:
            self._index_consumer(self.consumers.pop(consumer.id), -1)
        for lane in change.dropped_lanes:
            self._index_lane(lane, -1)
        for channel in change.dropped_channels:
            self._index_channel(self.channels.pop(channel.config.name), -1)
        if change.part:
            self._replace_part(change.channels[0], change.part)
        for channel in () if change.part else change.channels:
            if old := self.channels.get(channel.config.name):
                self._index_channel(old, -1)
            self.channels[channel.config.name] = channel
            self._index_channel(channel, 1)
        for lane in change.lanes:
            self._index_lane(lane, 1)
        for consumer in (*change.consumers, *change.relabelled):
            if earlier := self.consumers.get(consumer.id):
                self._index_consumer(earlier, -1)
            self.consumers[consumer.id] = consumer
            self._index_consumer(consumer, 1)

    def charge(self, uid: int, attachments: int, size: int) -> None:
        """Count against a user's quotas what it still maps of attachments that have ended."""
        self.consumer_counts[uid] += attachments
        self.memory_used[uid] += size

    def _index_channel(self, channel: OpenChannel, sign: int) -> None:
        for port in channel.config.every_port:
            self.on_port.mark(port, channel.id, channel, sign)
        self.port_count += sign * ports_counted(channel.config)
        toggle_ports(self.port_sets, channel.config)
        if channel.owner is not None:
            self.channel_counts[channel.owner] += sign

    def _replace_part(self, channel: OpenChannel, part: Part) -> None:
        self.channels[channel.config.name] = channel
        for port in part.ports:
            self.on_port.mark(port, channel.id, channel, 1)
        for sign, each in (-1, part.before), (1, part.after):
            self.port_count += sign * ports_counted(each.config)
            toggle_ports(self.port_sets, each.config)

    def claims_on(self, addresses: frozenset[bytes] | None) -> PortSets:
        """All of them for None."""
        claims = self.port_sets
        if self.socket_claims:
            claims = claims | {k: v | claims.get(k, 0) for k, v in self.socket_claims.items()}
        if addresses is None:
            return claims
        return {key: ports for key, ports in claims.items() if key.address in addresses}

    def _index_lane(self, lane: Lane, sign: int) -> None:
        self.lanes.mark((lane.channel.id, lane.shard), lane.id, lane, sign)
        self.lanes_of_channel.mark(lane.channel.id, lane.id, lane, sign)
        if lane.kind == "first" and lane.channel.owner is not None:
            self.memory_used[lane.channel.owner] += sign * lane.ring_bytes

    def _index_consumer(self, consumer: Consumer, sign: int) -> None:
        uid, channel = consumer.user.uid, consumer.channel.id
        self.consumers_of_channel.mark(channel, consumer.id, consumer, sign)
        self.consumer_counts[uid] += sign * (consumer.state != "away")
        self.memory_used[uid] += sign * (consumer.control_size + layout.PAGE)
        if consumer.state == "returning" and sign > 0:
            self.returning[consumer.known_as or consumer.id] = consumer
        elif consumer.state == "returning":
            del self.returning[consumer.known_as or consumer.id]
        if consumer.program and sign > 0:
            self.sockets[consumer.program.inode] = consumer
        elif consumer.program:
            del self.sockets[consumer.program.inode]
        if consumer.holds_lane:
            self.holders.mark((channel, consumer.lanes[0].shard), consumer.id, consumer, sign)
            self.held_lanes ^= {consumer.lanes[0].id}
        for lane in consumer.lanes:
            self.readers.mark(lane.id, consumer.id, consumer, sign)
            if lane.kind != "first":  # each of its readers' users pays for it once
                had = (uid, lane.id) in self._lane_uses
                self._lane_uses.mark((uid, lane.id), consumer.id, consumer, sign)
                self.memory_used[uid] += lane.ring_bytes * (
                    ((uid, lane.id) in self._lane_uses) - had
                )
