"""A lane is the rings that carry one shard of a channel to one reader: one from each tile."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from tiled.abi import layout
from tiled.abi.layout import Ring
from tiled.config import ChannelConfig
from tiled.shm import rings
from tiled.shm.mapping import HUGE_PAGE
from tiled.shm.segment import ShmSegment
from tiled.supervisor.resources.labels import LaneKind, RingLabel
from tiled.supervisor.resources.memory import RETIRED, Memory, TileSegments

_numbers = itertools.count(1)


@dataclass(eq=False)
class Lane:
    token: str
    kind: LaneKind
    shard: int
    rings: dict[TileSegments, ShmSegment]
    number: int = field(default_factory=_numbers.__next__)

    def headers(self) -> Iterator[Ring]:
        return (Ring.at(segment.address) for segment in self.rings.values())

    @property
    def shows_a_pool(self) -> bool:
        return any(not ring.stride for ring in self.headers())

    @property
    def shows_a_private_pool(self) -> bool:
        pairs = zip(self.rings, self.headers(), strict=True)
        return any(tile.plan.needs.keeps_pool_private and not ring.stride for tile, ring in pairs)

    @property
    def size(self) -> int:
        return sum(segment.memory.size for segment in self.rings.values())

    def remove(self) -> None:
        for segment in self.rings.values():
            segment.remove()


def make_lane(
    memory: Memory,
    channel: ChannelConfig,
    tiles: Sequence[TileSegments],
    kind: LaneKind,
    shard: int,
) -> Lane:
    """A first lane swaps on each tile whose pool has chunks left for it."""
    lane = Lane(os.urandom(6).hex(), kind, shard, {})
    depth, largest = channel.depth or 0, channel.max_datagram or 0
    shape = channel.name, lane.token, kind, shard, channel.shards, depth, largest
    with ExitStack() as undo:
        undo.callback(lane.remove)
        for tile in tiles:
            if kind == "first" and tile.plan.swaps(channel) and len(tile.unused) >= depth:
                chunks, tile.unused = tile.unused[:depth], tile.unused[depth:]
                label, stride = RingLabel(*shape, *tile.key, tile.pool.path.name), 0
                fill = partial(rings.fill_swap_ring, chunks=chunks)
            else:
                label, stride = RingLabel(*shape, *tile.key, None), rings.copy_stride(largest)
                fill = partial(rings.fill_copy_ring, depth=depth, stride=stride)
            size = rings.ring_size(depth, stride)
            in_the_pools_place = kind == "first" and size > HUGE_PAGE and bool(stride)
            lane.rings[tile] = memory.make(
                layout.RING, size, label, fill, tile.plan, holds_frames=in_the_pools_place
            )
        undo.pop_all()
    return lane


class LeftLanes:
    """The lanes that an earlier daemon left."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._by_channel: defaultdict[str, defaultdict[str, list[tuple[RingLabel, ShmSegment]]]]
        self._by_channel = defaultdict(lambda: defaultdict(list))
        for label, segment in memory.left(RingLabel):
            if segment.path.suffix != RETIRED:
                self._by_channel[label.channel][label.lane].append((label, segment))

    def depth_of(self, channel: str) -> int | None:
        return next((found[0][0].depth for found in self._by_channel[channel].values()), None)

    def adopt(self, channel: ChannelConfig, tiles: Sequence[TileSegments]) -> list[Lane]:
        """Those that are whole, and are as this config would make them."""
        lanes, shape = [], (channel.shards, channel.depth, channel.max_datagram)
        for token, found in self._by_channel.pop(channel.name, {}).items():
            by_tile = {(label.interface, label.tile): (label, ring) for label, ring in found}
            first = found[0][0]
            if by_tile.keys() != {tile.key for tile in tiles}:
                continue
            pools_match = all(by_tile[t.key][0].pool in (None, t.pool.path.name) for t in tiles)
            if pools_match and (first.shards, first.depth, first.max_datagram) == shape:
                adopted = {tile: self._memory.take(by_tile[tile.key][1]) for tile in tiles}
                lanes.append(Lane(token, first.kind, first.shard, adopted))
        return lanes
