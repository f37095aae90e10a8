"""The note at the end of each segment, from which the next daemon learns what it is."""

from typing import Any

import msgspec
from msgspec import Struct

from tiled.abi.handlers import Shape
from tiled.abi.protocol import ProgramSocket, Role
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.interfaces import Tile
from tiled.supervisor.state.model import Consumer, Lane, LaneKind


class Label(Struct, frozen=True, tag=True):
    def encode(self) -> bytes:
        return msgspec.json.encode(self)


class CountersLabel(Label, frozen=True):
    interface: str
    tile: int


class PoolLabel(Label, frozen=True):
    interface: str
    tile: int
    stride: int
    tx_chunks: int
    own_chunks: int
    chunks: int
    private: bool  # only root and the daemon's user ever map it


class RingLabel(Label, frozen=True):
    channel: str
    lane: str
    kind: LaneKind
    shard: int
    shards: int
    depth: int
    max_datagram: int
    interface: str
    tile: int
    pool: str | None  # the name of the one that its chunks are in


class HandlerLabel(Label, frozen=True):
    channel: str
    shape: Shape
    tiles: tuple[tuple[str, int], ...]


class ConsumerLabel(Label, frozen=True):
    id: str
    made: int  # of two for one lane, the later one counts
    channel: str
    lanes: tuple[str, ...]
    tiles: tuple[tuple[str, int], ...]
    role: Role
    name: str | None
    uid: int
    pid: int
    groups: tuple[int, ...]
    control: tuple[int, int]  # the device and inode of its control block
    bound: dict[str, Any] | None  # the keys of the channel that it opened, if it did
    program: ProgramSocket | None
    known_as: str | None

    @property
    def user(self) -> Credentials:
        return Credentials(self.uid, self.pid, frozenset(self.groups))


def of_ring(lane: Lane, tile: Tile, pool: str | None) -> RingLabel:
    config = lane.channel.config
    shape = config.shards, config.depth or 0, config.max_datagram or 0
    return RingLabel(config.name, lane.id, lane.kind, lane.shard, *shape, *tile, pool)


def of_consumer(consumer: Consumer, control: tuple[int, int]) -> ConsumerLabel:
    user, lanes = consumer.user, tuple(lane.id for lane in consumer.lanes)
    return ConsumerLabel(
        *(consumer.id, consumer.made, consumer.channel.config.name, lanes, consumer.tiles),
        *(consumer.role, consumer.name, user.uid, user.pid, tuple(sorted(user.groups))),
        control=control,
        bound=consumer.bound,
        program=consumer.program,
        known_as=consumer.known_as,
    )


def decode(label: bytes) -> Label | None:
    kinds = CountersLabel | PoolLabel | RingLabel | HandlerLabel | ConsumerLabel
    try:
        found: Label = msgspec.json.decode(label, type=kinds)
    except msgspec.MsgspecError:
        return None
    return found
