"""The first state: the config's channels, and whatever fits of what an earlier daemon left."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace as changed

from msgspec.structs import replace

from tiled.config import Config, channel_from
from tiled.errors import TiledError
from tiled.shm.segment import ShmSegment
from tiled.supervisor.plan import Plan
from tiled.supervisor.resources.labels import ConsumerLabel, RingLabel
from tiled.supervisor.resources.memory import RETIRED
from tiled.supervisor.service import Service
from tiled.supervisor.state import channels, consumers
from tiled.supervisor.state.interfaces import Tile
from tiled.supervisor.state.model import Change, Consumer, Lane, OpenChannel
from tiled.supervisor.users import allowed_on

LeftLane = dict[Tile, tuple[RingLabel, ShmSegment]]


class _Adoption:
    def __init__(self, service: Service) -> None:
        self._service, self._state, self._holdings = service, service.state, service.holdings
        self._memory = service.holdings.memory
        self._left: defaultdict[str, defaultdict[str, LeftLane]]  # by channel and lane
        self._left = defaultdict(lambda: defaultdict(dict))
        for label, ring in self._memory.left(RingLabel):
            if ring.path.suffix != RETIRED:
                self._left[label.channel][label.lane][Tile(label.interface, label.tile)] = (
                    label,
                    ring,
                )
        self._promised = Counter[Tile]()  # of each pool's spare chunks

    def depth_of(self, channel: str) -> int | None:
        labels = (label for lane in self._left[channel].values() for label, _ in lane.values())
        return next((label.depth for label in labels), None)

    def _left_lane(self, channel: OpenChannel, id: str) -> Lane | None:
        """If it is whole, and is as this config would make it."""
        config, found = channel.config, self._left[channel.config.name].get(id, {})
        if found.keys() != set(channel.tiles):
            return None
        for tile, (label, _) in found.items():
            shape = label.shards, label.depth, label.max_datagram
            is_in_reach = label.pool in (None, self._holdings.tiles[tile].segment.path.name)
            if not is_in_reach or shape != (config.shards, config.depth, config.max_datagram):
                return None
        swaps = frozenset(tile for tile, (label, _) in found.items() if label.pool)
        return Lane(channel, label.kind, label.shard, swaps, id)

    def _new_first_lane(self, channel: OpenChannel, shard: int) -> Lane:
        """It swaps on each tile whose pool has chunks left for it."""
        depth, swaps = channel.config.depth or 0, set()
        for tile in channel.tiles if channel.owner is None else ():
            has_room = self._promised[tile] + depth <= len(self._holdings.tiles[tile].spare)
            if has_room and self._state.interfaces[tile.interface].swaps(channel.config):
                self._promised[tile] += depth
                swaps.add(tile)
        return Lane(channel, "first", shard, frozenset(swaps))

    def _first_lanes(self, channel: OpenChannel) -> list[Lane]:
        found = (self._left_lane(channel, id) for id in list(self._left[channel.config.name]))
        firsts = {lane.shard: lane for lane in found if lane and lane.kind == "first"}
        shards = range(channel.config.shards)
        return [firsts.get(shard) or self._new_first_lane(channel, shard) for shard in shards]

    def _apply(
        self, change: Change, status: tuple[ConsumerLabel, ShmSegment] | None = None
    ) -> None:
        taken: list[ShmSegment] = []
        for lane in change.lanes:
            if found := self._left[lane.channel.config.name].get(lane.id):
                self._holdings.rings[lane.id] = {t: found[t][1] for t in lane.channel.tiles}
                taken += self._holdings.rings[lane.id].values()
        if status:
            self._holdings.add_attachment(change.consumers[0], status[1], status[0].control)
            taken.append(status[1])
        self._service.apply(change)
        for segment in taken:
            self._memory.take(segment)

    def open_channels(self, configured: list[OpenChannel]) -> None:
        lanes = [lane for channel in configured for lane in self._first_lanes(channel)]
        self._apply(Change(configured, lanes))

    def take_back(self, label: ConsumerLabel, status: ShmSegment) -> None:
        """A consumer, with its lanes, and with its channel if it opened that."""
        state, change = self._state, Change()
        if label.bound:
            allowed = allowed_on(channel_from(label.bound))
            channel = self._service.resolve_keys(label.bound, allowed, label.user)
            channels.check_bound(state, channel, label.user)
            change = Change([channel], self._first_lanes(channel))
        elif label.channel in state.channels:
            channel = state.channels[label.channel]
        else:
            return
        known = state.lanes_of_channel.get(channel.id, {}) | {
            each.id: each for each in change.lanes
        }
        found = [known.get(id) or self._left_lane(channel, id) for id in label.lanes]
        lanes = tuple(filter(None, found))
        if len(lanes) < len(found) or label.tiles not in ((), channel.tiles):
            return
        consumer = Consumer(
            *(channel, label.role, label.user, lanes, label.made, label.name, label.bound),
            state="returning",
            program=label.program,
            id=label.id,
        )
        is_superseded = consumer.holds_lane and lanes[0].id in state.held_lanes
        if not is_superseded and consumers.may_stay(state, state.access, channel, consumer):
            change.lanes += (lane for lane in lanes if lane.id not in known)
            self._apply(changed(change, consumers=[consumer]), (label, status))
            if label.name and not status.is_held():
                self._holdings.attachments[label.id].disconnect()
                self._service.apply(consumers.leave(state, consumer))


def adopt(service: Service, config: Config, plan: Plan) -> None:
    """Fill the service's state, which is empty."""
    holdings, memory = service.holdings, service.holdings.memory
    for each in plan.interfaces:
        holdings.tiles |= {tile: memory.tile(each, tile) for tile in each.tiles}
    adoption, configured = _Adoption(service), []
    for written, planned in zip(config.channel, plan.channels, strict=True):
        is_given = written.depth or written.ring_memory
        depth = planned.depth if is_given else adoption.depth_of(planned.name) or planned.depth
        configured.append(service.resolve(replace(planned, depth=depth), allowed_on(planned)))
    adoption.open_channels(configured)
    # Owners first, since others may be on their channels. Of two for one lane, the later counts.
    left = sorted(memory.left(ConsumerLabel), key=lambda each: (not each[0].bound, -each[0].made))
    for label, status in left:
        with suppress(TiledError):  # its owner learns why when it comes back
            adoption.take_back(label, status)
    service.close_sockets(holdings.sockets.release_inherited())

    pools = {own.segment.path.name: own for own in holdings.tiles.values()}
    for ring_label, ring in memory.left(RingLabel):
        if ring_label.pool in pools and ring.is_held():
            pools[ring_label.pool].retired.append(memory.take(ring))
    for own in holdings.tiles.values():
        own.spare = ()  # from now on they are the worker's
