"""The note at the end of each segment, from which the next daemon learns what it is."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from tiled.abi.protocol import Role
from tiled.supervisor.state.access import Peer

LaneKind = Literal["first", "copy", "observers", "tap"]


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
    # Only root and the daemon's user ever map it. None if made by a daemon that did not say.
    private: bool | None = None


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


class AccountLabel(Label, frozen=True):
    id: str
    made: int  # of two accounts for one lane, the later one counts
    channel: str
    lanes: tuple[str, ...]
    tiles: tuple[tuple[str, int], ...]
    role: Role
    name: str | None
    uid: int
    pid: int
    groups: tuple[int, ...]
    desk: tuple[int, int]  # its device and inode
    bound: dict[str, Any] | None  # the keys of the channel that it opened, if it did

    @property
    def peer(self) -> Peer:
        return Peer(self.uid, self.pid, frozenset(self.groups))


def decode(label: bytes) -> Label | None:
    kinds = CountersLabel | PoolLabel | RingLabel | AccountLabel
    try:
        found: Label = msgspec.json.decode(label, type=kinds)
    except msgspec.MsgspecError:
        return None
    return found
