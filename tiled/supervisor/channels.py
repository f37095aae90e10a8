"""The set of running channels: adding, changing and removing them while packets flow."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tiled.abi.layout import PAGE, Ring
from tiled.abi.protocol import Message
from tiled.config import ChannelConfig
from tiled.providers.socket.ports import set_marks
from tiled.shm import segment
from tiled.supervisor.resources.labels import LaneKind, RingLabel
from tiled.supervisor.resources.memory import RETIRED, Memory, TileSegments, is_held
from tiled.supervisor.resources.sockets import Arrangement, Key, Sockets, arrange
from tiled.supervisor.state import plan as planning
from tiled.supervisor.state.access import allowed_on
from tiled.supervisor.state.channel import Channel, Parcel, retired_order
from tiled.supervisor.state.lanes import Lane, LeftLanes, make_lane
from tiled.supervisor.state.plan import InterfacePlan
from tiled.supervisor.workers.interface import Interface
from tiled.worker import commands

if TYPE_CHECKING:
    from tiled.routing.mirror import Mirror


def _shape(config: ChannelConfig) -> object:
    """A channel whose shape changes gets new rings."""
    return config.shards, config.depth, config.max_datagram


class Channels:
    def __init__(self, memory: Memory, sockets: Sockets, mirror: "Mirror | None") -> None:
        self.memory, self.sockets, self.mirror = memory, sockets, mirror
        self.interfaces: list[Interface] = []
        self.by_name: dict[str, Channel] = {}
        self._indexes: dict[str, int] = {}  # an interface that is gone keeps its last one
        self._has_joined = False  # a group, of which older kernels tell the mirror nothing

    @property
    def plans(self) -> list[InterfacePlan]:
        return [interface.plan for interface in self.interfaces]

    def tell(self, channel: Channel, make: Callable[[InterfacePlan], Parcel]) -> None:
        """Send an order to each worker that serves the channel."""
        for interface in self.interfaces:
            if channel.tiles_of(interface.plan):
                interface.send(partial(make, interface.plan))

    def tell_plainly(self, channel: Channel, order: Message) -> None:
        self.tell(channel, lambda _: (order, []))

    async def synced(self) -> None:
        if self._has_joined and self.mirror:  # or tiles would send to a group past its new member
            await self.mirror.catch_up(timeout=1.0)
            self._has_joined = False
        for interface in self.interfaces:
            await interface.synced()

    def settle(self, written: Sequence[ChannelConfig], room: float) -> list[ChannelConfig]:
        """Fill in the defaults of channels that come after the start. New ones share `room`."""
        links = [planning.link_of(self.mirror, p.settings.name) or p.link for p in self.plans]
        found = [link for link in links if link]
        settled = [planning.settle_channel(each, found, self.mirror) for each in written]
        for number, config in enumerate(settled):
            if running := self.by_name.get(config.name):
                settled[number] = replace(config, depth=config.depth or running.config.depth)
        room = min(room, segment.space()[1] // 4, planning.DEFAULT_MEMORY)
        for depth in planning.DEFAULT_DEPTHS:
            new = [replace(each, depth=depth) for each in settled if not each.depth]
            if sum(each.shards * planning.copy_lane_size(self.plans, each) for each in new) <= room:
                break
        return [replace(each, depth=each.depth or depth) for each in settled]

    def _tiles_for(self, config: ChannelConfig) -> list[TileSegments]:
        serving = planning.serving(self.plans, config)
        mine = [each for each in self.interfaces if any(each.plan is plan for plan in serving)]
        return [tile for interface in mine for tile in interface.tiles]

    def _note_indexes(self, names: Iterable[str | None]) -> None:
        for name in names:
            if name and (link := planning.link_of(self.mirror, name)):
                self._indexes[name] = link.index

    def arrangement_of(self, config: ChannelConfig) -> Arrangement:
        self._note_indexes([config.interface, *(p.link.name for p in self.plans if p.link)])
        return arrange(config, self._tiles_for(config), self._indexes, self.sockets.has_ipv6)

    def prepare(
        self, config: ChannelConfig, undo: ExitStack, left: LeftLanes | None = None
    ) -> Channel:
        """Get all that the channel needs, without disturbing any that runs."""
        channel = Channel(
            config, self._tiles_for(config), allowed_on(config), self.arrangement_of(config)
        )
        undo.callback(self.sockets.close, self.sockets.open(channel.arrangement.inlets))
        if self.continues(channel):
            return channel
        channel.lanes = left.adopt(config, channel.tiles) if left else []
        have = {lane.shard for lane in channel.lanes if lane.kind == "first"}
        for shard in (shard for shard in range(config.shards) if shard not in have):
            channel.lanes.append(make_lane(self.memory, config, channel.tiles, "first", shard))
            undo.callback(channel.lanes[-1].remove)
        return channel

    def continues(self, new: Channel) -> Channel | None:
        """The running channel whose rings and consumers `new` can keep."""
        old = self.by_name.get(new.config.name)
        return (
            old
            if old and (_shape(old.config), old.tiles) == (_shape(new.config), new.tiles)
            else None
        )

    def commit(self, prepared: Iterable[Channel], removed: Iterable[Channel] = ()) -> None:
        """`removed` includes those that are replaced. Their consumers must be gone."""
        removed, unwanted = list(removed), set[Key]()
        for new in prepared:
            self._has_joined |= bool(new.config.groups)
            if old := self.continues(new):
                changed = (old.config, old.arrangement) != (new.config, new.arrangement)
                unwanted.update(old.arrangement.inlets)
                old.config, old.arrangement, old.allowed = new.config, new.arrangement, new.allowed
                if changed:
                    self._announce(old)
            else:
                self.by_name[new.config.name] = new
                for lane in new.lanes:
                    self.tell(new, partial(new.lane_order, lane))
                self._announce(new)
        for old in removed:
            if self.by_name[old.config.name] is old:
                del self.by_name[old.config.name]
        self.steer()  # after new channels can take packets, and before old ones cannot
        for old in removed:
            self.tell_plainly(old, commands.DropChannel(old.number))
            unwanted.update(old.arrangement.inlets)
            for tile, ring in (pair for lane in old.lanes for pair in lane.rings.items()):
                if Ring.at(ring.address).stride:
                    ring.remove()
                else:
                    tile.retired.append(ring)
            if old.pacer is not None:
                os.close(old.pacer)
        for channel in self.by_name.values() if unwanted else ():
            unwanted.difference_update(channel.arrangement.inlets)
        self.sockets.close(unwanted)
        if removed:
            self._tell_retired()

    def retire_leftovers(self) -> None:
        """Rings that were not adopted, in pools that were."""
        pools = {tile.pool.path.name: tile for each in self.interfaces for tile in each.tiles}
        for label, ring in self.memory.left(RingLabel):
            if label.pool in pools and is_held(ring):
                pools[label.pool].retired.append(self.memory.take(ring))

    def _tell_retired(self) -> None:
        for interface in self.interfaces:
            for tile in interface.tiles:
                interface.send(partial(retired_order, tile))

    def sweep_retired(self) -> None:
        """Remove those that nobody reads any more, and mark the others for the next daemon."""
        gone = []
        for tile in (tile for interface in self.interfaces for tile in interface.tiles):
            gone += [ring for ring in tile.retired if not is_held(ring)]
            tile.retired = [ring for ring in tile.retired if ring not in gone]
            for ring in (ring for ring in tile.retired if ring.path.suffix != RETIRED):
                ring.path = ring.path.rename(ring.path.with_suffix(RETIRED))
        for ring in gone:
            ring.remove()
        if gone:
            self._tell_retired()

    def _announce(self, channel: Channel) -> None:
        for key in channel.arrangement.inlets:
            set_marks(self.sockets[key], channel.config.ttl, channel.config.dscp)
        if channel.config.send_rate and channel.pacer is None:
            channel.pacer = os.memfd_create("tiled-pacer")
            os.ftruncate(channel.pacer, PAGE)
        self.tell(channel, partial(channel.order, self.sockets))

    def steer(self) -> None:
        for interface in self.interfaces:
            if self.mirror and interface.plan.provider != "socket":
                from tiled.supervisor.state.steering import steering_for

                mine = [
                    each.config for each in self.by_name.values() if each.tiles_of(interface.plan)
                ]
                interface.steer(steering_for(self.mirror, interface.name, mine))

    def follow_host(self) -> list[OSError]:
        """Give sockets to interfaces that came back under a new index, and steer anew."""
        moved, errors = [], []
        self._note_indexes(list(self._indexes))
        for channel in self.by_name.values():
            if channel.arrangement.indexes.items() <= self._indexes.items():
                continue
            arrangement = self.arrangement_of(channel.config)
            try:
                self.sockets.open(arrangement.inlets)
            except OSError as error:  # its address may be yet to come
                errors.append(error)
            else:
                moved.append(dataclasses.replace(channel, arrangement=arrangement))
        self.commit(moved)
        return errors

    def add_lane(self, channel: Channel, kind: LaneKind, shard: int) -> Lane:
        lane = make_lane(self.memory, channel.config, channel.tiles, kind, shard)
        channel.lanes.append(lane)
        self.tell(channel, partial(channel.lane_order, lane))
        return lane

    def drop_unused_lanes(self, channel: Channel) -> None:
        used = {lane for consumer in channel.consumers for lane in consumer.lanes}
        for lane in [lane for lane in channel.lanes if lane.kind != "first" and lane not in used]:
            channel.lanes.remove(lane)
            self.tell_plainly(channel, commands.DropLane(lane.number))
            lane.remove()
