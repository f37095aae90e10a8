"""The first state: the config's channels, and whatever fits of what an earlier daemon left."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace as changed

from msgspec.structs import replace

from tiled.config import Config, channel_from
from tiled.errors import TiledError
from tiled.handlers.compiling import CompiledHandler
from tiled.shm.segment import ShmSegment
from tiled.supervisor.plan import Plan
from tiled.supervisor.resources.attachments import Attachment
from tiled.supervisor.resources.holdings import map_again
from tiled.supervisor.resources.labels import ConsumerLabel, RingLabel
from tiled.supervisor.resources.memory import RETIRED
from tiled.supervisor.resources.remnants import Remnant
from tiled.supervisor.service import Service
from tiled.supervisor.state import channels, consumers, programs
from tiled.supervisor.state.handover import HandOver
from tiled.supervisor.state.interfaces import Tile
from tiled.supervisor.state.model import Change, Consumer, Lane, OpenChannel
from tiled.supervisor.users import allowed_on
from tiled.worker.commands import OWN_SOCKETS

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
        self._statuses = {label.id: each for label, each in self._memory.left(ConsumerLabel)}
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
            if label.kind == "socket":
                config = (channel := programs.with_depth(channel, label.depth)).config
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

    def _apply(self, change: Change, *statuses: ShmSegment) -> None:
        taken = list(statuses)
        for lane in change.lanes:
            if found := self._left[lane.channel.config.name].get(lane.id):
                self._holdings.rings[lane.id] = {t: found[t][1] for t in lane.channel.tiles}
                taken += self._holdings.rings[lane.id].values()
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
        elif label.program and not label.program.is_configured:
            if not (channel := programs.own_channel(state, label.program.max_datagram)).tiles:
                return
        elif label.channel in state.channels:
            channel = state.channels[label.channel]
        else:
            return
        known = state.lanes_of_channel.get(channel.id, {}) | {
            each.id: each for each in change.lanes
        }
        consumer = Consumer(
            *(channel, label.role, label.user, (), label.made, label.name, label.bound),
            state="returning",
            program=label.program,
            known_as=label.known_as,
            id=label.id,
        )
        found = [known.get(id) or self._left_lane(channel, id) for id in label.lanes]
        lanes = tuple(filter(None, found))
        if len(lanes) == len(found) and label.tiles in ((), channel.tiles):
            change.lanes += (lane for lane in lanes if lane.id not in known)
            self._keep_rings(change, changed(consumer, lanes=lanes), label, status)
        elif channel.id != OWN_SOCKETS and self._left[label.channel].keys().isdisjoint(known):
            self._hand_over(change, consumer, list(known.values()), label, status)

    def _earlier_remnants(self, label: ConsumerLabel) -> list[Remnant]:
        """The status block by which a process is known that has yet to see its remade channel."""
        status = self._statuses.get(label.known_as or "")
        return (
            [Remnant(label.known_as or "", label.user, status, label.control, ())] if status else []
        )

    def _keep_rings(
        self, change: Change, consumer: Consumer, label: ConsumerLabel, status: ShmSegment
    ) -> None:
        state, holdings = self._state, self._holdings
        is_superseded = consumer.holds_lane and consumer.lanes[0].id in state.held_lanes
        is_superseded |= bool(label.program and label.program.inode in state.sockets)
        if is_superseded or not consumers.may_stay(state, state.access, consumer.channel, consumer):
            return
        self._apply(change)
        holdings.add_attachment(consumer, status, label.control)
        if remnants := self._earlier_remnants(label):
            remnants[0].is_final, holdings.remnants[consumer.id] = True, remnants
        self._apply(Change(consumers=[consumer]), status, *(each.status for each in remnants))
        if label.name and not holdings.is_alive(consumer):
            if not label.known_as:  # an earlier daemon has had its losses in its books
                holdings.attachments[label.id].disconnect()
            self._service.apply(consumers.leave(state, consumer))

    def _hand_over(
        self,
        change: Change,
        consumer: Consumer,
        lanes: list[Lane],
        label: ConsumerLabel,
        status: ShmSegment,
    ) -> None:
        """The config has given its channel another shape, or other tiles."""
        had = [self._left[label.channel].get(id, {}) for id in label.lanes]
        if not all(had):
            return
        shapes = [next(iter(rings.values()))[0] for rings in had]
        old_lanes = tuple(Lane(consumer.channel, each.kind, each.shard) for each in shapes)
        tiles = [Tile(*tile) for tile in label.tiles] if consumer.holds_lane else []
        held = [map_again(had[0][tile][1]) for tile in tiles if tile in had[0]]
        remnant = Remnant(label.id, label.user, status, label.control, held)
        remnant.was_read = not label.known_as
        remnants = [*self._earlier_remnants(label), remnant]
        is_alive = any(each.status.is_held() for each in remnants)
        old = changed(consumer, lanes=old_lanes, state="returning" if is_alive else "away")
        hand_over = HandOver(self._state, self._state.access, change, consumer.channel, lanes)
        if len(held) == len(tiles) and (heir := hand_over.add(old)):
            self._holdings.remnants[heir.id] = remnants
            try:
                self._apply(change, *(each.status for each in remnants))
            except TiledError:
                del self._holdings.remnants[heir.id]
                raise
            if label.known_as or not is_alive:
                untold = Attachment(status, label.control, []).missed
                self._holdings.attachments[heir.id].missed = untold


def adopt(
    service: Service, config: Config, plan: Plan, handlers: dict[str, CompiledHandler]
) -> None:
    """Fill the service's state, which is empty."""
    holdings, memory = service.holdings, service.holdings.memory
    for each in plan.interfaces:
        holdings.tiles |= {tile: memory.tile(each, tile) for tile in each.tiles}
    adoption, configured = _Adoption(service), []
    for written, planned in zip(config.channel, plan.channels, strict=True):
        is_given = written.depth or written.ring_memory
        depth = planned.depth if is_given else adoption.depth_of(planned.name) or planned.depth
        channel = service.resolve(replace(planned, depth=depth), allowed_on(planned))
        configured.append(channels.with_handler(channel, handlers, service.state.access))
    adoption.open_channels(configured)
    # Owners first, since others may be on their channels. Of two for one lane, the later counts.
    left = sorted(memory.left(ConsumerLabel), key=lambda each: (not each[0].bound, -each[0].made))
    remnants = {label.known_as for label, _ in left}
    for label, status in (each for each in left if each[0].id not in remnants):
        with suppress(TiledError):  # its owner learns why when it comes back
            adoption.take_back(label, status)
    service.close_sockets(holdings.sockets.release_inherited())

    pools = {own.segment.path.name: own for own in holdings.tiles.values()}
    for ring_label, ring in memory.left(RingLabel):
        if ring_label.pool in pools and ring.is_held():
            pools[ring_label.pool].retired.append(memory.take(ring))
    for own in holdings.tiles.values():
        own.spare = ()  # from now on they are the worker's
