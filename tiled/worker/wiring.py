"""Turns orders about channels, lanes and consumers into the records that one tile reads.

Whatever a record points to is kept alive here until the tile has committed to forgetting it.
"""

import os
import select
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tiled.abi.formats import address_words
from tiled.abi.layout import RING, Account, AccountTile, Desk, DeskTile, Ring
from tiled.config import ChannelConfig, PayloadField
from tiled.config.consistency import EVERY_ADDRESS, unicast_addresses
from tiled.jit.layout import address_of
from tiled.providers.socket.ports import Place
from tiled.shm.mapping import Mapping, map_segment
from tiled.worker import commands, layout
from tiled.worker.layout import NEVER, Binding, Channel, Endpoint, Inlet, Outlet, Sender
from tiled.worker.runner import Runner

Chain = tuple[str, int]  # a table of `Tile`, and an index into it


@dataclass
class _Lane:
    channel: int
    shard: int
    memory: Mapping
    outlet: Outlet


@dataclass
class _Channel:
    record: Channel = field(default_factory=Channel)
    lanes: list[_Lane] = field(default_factory=list)
    bindings: list[tuple[Chain, Binding]] = field(default_factory=list)
    inlets: list[Inlet] = field(default_factory=list)
    kept: list[Any] = field(default_factory=list)


@dataclass
class _Consumer:
    memory: list[Mapping]
    outlet: Outlet | None
    sender: Sender | None


def _settings(config: ChannelConfig, interface: int) -> dict[str, int]:
    by, rate = config.shard_by, config.send_rate
    high, low = address_words(None if config.address in EVERY_ADDRESS else config.address)
    values = {
        "max_datagram": config.max_datagram or 0,
        "shards": config.shards,
        "shard_by": layout.BY_PORT if by == "port" else layout.BY_FLOW,
        "packet_cost": 10**12 // rate.per_second if rate and rate.unit == "packets" else 0,
        "byte_cost": -(-8 * 10**12 // rate.per_second) if rate and rate.unit == "bits" else 0,
        "address_high": high,
        "address_low": low,
        "interface": interface,
        "ttl": config.ttl or 0,
        "tos": config.dscp << 2,
    }
    if isinstance(by, PayloadField):
        values |= {"shard_by": layout.BY_FIELD, "field_offset": by.offset, "field_bytes": by.bytes}
        values |= {"field_is_big": by.order == "big", "field_shift": by.shift}
    return values


class Wiring:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._channels: defaultdict[int, _Channel] = defaultdict(_Channel)
        self._lanes: dict[int, _Lane] = {}
        self._consumers: dict[str, _Consumer] = {}
        self._chains: defaultdict[Chain, list[Binding]] = defaultdict(list)
        self._exact_bindings = 0
        self._retired: dict[int, Mapping] = {}  # by inode

    def outlets(self) -> list[Outlet]:
        return [lane.outlet for lane in self._lanes.values()]

    def swapping_rings(self) -> list[int]:
        live = [lane.memory for lane in self._lanes.values() if not lane.outlet.stride]
        return [memory.address for memory in (*live, *self._retired.values())]

    def set_retired(self, fds: list[int]) -> None:
        before = self._retired
        self._retired = {os.fstat(fd).st_ino: map_segment(fd, RING) for fd in fds}
        for gone in before.keys() - self._retired.keys():
            self._runner.take_back(before[gone].address)

    def add_lane(self, order: commands.AddLane, fd: int) -> None:
        memory = map_segment(fd, RING, populate=True)
        ring = Ring.at(memory.address)
        outlet = Outlet(
            head=ring.head.load(),
            announced=ring.head.load(),
            limit=NEVER,
            mask=ring.depth - 1,
            slots=memory.address + Ring.SIZE,
            base=memory.address if ring.stride else self._runner.pool.address,
            stride=ring.stride,
            ring=memory.address,
        )
        lane = self._lanes[order.lane] = _Lane(order.channel, order.shard, memory, outlet)
        self._channels[order.channel].lanes.append(lane)
        self._relink_outlets(lane)

    def drop_lane(self, number: int) -> None:
        lane = self._lanes.pop(number)
        channel = self._channels[lane.channel]
        channel.lanes = [other for other in channel.lanes if other is not lane]
        self._relink_outlets(lane)

    def _relink_outlets(self, changed: _Lane) -> None:
        runner, channel = self._runner, self._channels[changed.channel]
        outlets = [lane.outlet for lane in channel.lanes if lane.shard == changed.shard]
        first = 0
        for outlet in sorted(outlets, key=lambda outlet: outlet.stride):  # built from its end
            runner.set(outlet, next=first)
            first = address_of(outlet)
        if changed.shard == commands.TAP:
            runner.set(channel.record, tap=first)
        else:
            runner.set_item(channel.record.outlets, changed.shard, first)
        runner.commit()

    def _bindings(self, order: commands.SetChannel) -> Iterator[tuple[Chain, Binding]]:
        config, channel = order.config, self._channels[order.channel]
        targets = [(address, None) for address in unicast_addresses(config)]
        for address, source in [*targets, *((each.group, each.source) for each in config.groups)]:
            for position, port in enumerate(config.ports):
                binding = Binding(interface=order.interface, port=port, position=position)
                binding.channel = address_of(channel.record)
                binding.high, binding.low = words = address_words(address)
                binding.source_high, binding.source_low = address_words(source)
                if address in EVERY_ADDRESS:
                    yield ("wildcards", 2 * port + (":" in address)), binding
                else:
                    yield ("exact", self._runner.loop.bucket_of(*words, port)), binding

    def _rebind(self, channel: _Channel, bindings: list[tuple[Chain, Binding]]) -> None:
        runner, old = self._runner, channel.bindings
        for chain, binding in old:
            self._chains[chain] = [other for other in self._chains[chain] if other is not binding]
            self._exact_bindings -= chain[0] == "exact"
        for chain, binding in bindings:
            self._chains[chain].append(binding)
            self._exact_bindings += chain[0] == "exact"
        for chain in {chain for chain, _ in old + bindings}:
            first = 0
            for binding in sorted(self._chains[chain], key=lambda binding: binding.interface):
                runner.set(binding, next=first)
                first = address_of(binding)
            runner.set_item(getattr(runner.tile, chain[0]), chain[1], first)
            if not first:
                del self._chains[chain]
        runner.set(runner.tile, has_exact=self._exact_bindings)

    def _replace(
        self,
        channel: _Channel,
        bindings: list[tuple[Chain, Binding]],
        inlets: list[Inlet],
        kept: list[Any],
    ) -> None:
        runner = self._runner
        self._rebind(channel, bindings)
        for inlet in channel.inlets:
            runner.epoll.unregister(inlet.fd)
            runner.set_item(runner.tile.watchers, inlet.fd, 0)
        for inlet in inlets:
            runner.set_item(runner.tile.watchers, inlet.fd, address_of(inlet) | layout.INLET)
        runner.commit()
        for inlet in inlets:
            runner.epoll.register(inlet.fd, select.EPOLLIN)
        channel.bindings, channel.inlets, channel.kept = bindings, inlets, kept

    def set_channel(
        self, order: commands.SetChannel, tile: int, fds: list[int], pacer: Mapping | None
    ) -> None:
        """The caller keeps the descriptors open until the channel is set again or dropped."""
        channel = self._channels[order.channel]
        positions = {port: position for position, port in enumerate(order.config.ports)}

        def inlet(number: int, place: Place, takes_broadcast: bool) -> Inlet:
            made = Inlet(fd=fds[number], six=":" in place.address, takes_broadcast=takes_broadcast)
            binding = made.binding
            binding.channel, binding.interface = address_of(channel.record), place.device
            binding.port, binding.position = place.port, positions[place.port]
            binding.high, binding.low = address_words(place.address)
            return made

        endpoints = (Endpoint * len(order.endpoints[tile]))(
            *(
                Endpoint(port, *(fds[number] if number >= 0 else -1 for number in numbers))
                for port, *numbers in order.endpoints[tile]
            )
        )
        self._runner.set(
            channel.record,
            endpoints=address_of(endpoints),
            endpoint_count=len(endpoints),
            pacer=pacer.address if pacer else 0,
            **_settings(order.config, order.interface),
        )
        inlets = [inlet(*each) for each in order.inlets[tile]]
        self._replace(channel, list(self._bindings(order)), inlets, [endpoints, pacer])

    def drop_channel(self, number: int) -> None:
        channel = self._channels.pop(number)
        self._replace(channel, [], [], [])
        for key in [key for key, lane in self._lanes.items() if lane.channel == number]:
            del self._lanes[key]

    def set_consumer(
        self, order: commands.SetConsumer, tile: int, memory: list[Mapping], doorbell: int
    ) -> None:
        """`memory` is its account, and its desk if we have that. We own the doorbell now."""
        runner, index = self._runner, order.first_tile + tile
        account = Account.at(memory[0].address)
        mine = AccountTile.at(memory[0].address + Account.SIZE, index)
        outlet = None if order.lane is None else self._lanes[order.lane].outlet
        sender = None
        if len(memory) > 1:
            desk = DeskTile.at(memory[1].address + Desk.SIZE + index * account.desk_stride)
            sender = Sender(tail=mine.send_taken, head=address_of(desk.send_head))
            sender.ring, sender.size = address_of(desk) + DeskTile.SIZE, account.send_ring_size
            sender.account, sender.doorbell = address_of(mine), doorbell
            sender.channel = address_of(self._channels[order.channel].record)
            mine.send_tail.store(mine.send_taken)
            runner.post(layout.ADD_SENDER, address_of(sender))
            runner.set_item(runner.tile.watchers, doorbell, address_of(sender) | layout.SENDER)
            if outlet is not None:
                asleep = address_of(Desk.at(memory[1].address).asleep)
                runner.set(outlet, cursor=address_of(desk.cursor), asleep=asleep)
                runner.set(outlet, doorbell=doorbell, woken_for=0)
        else:  # it may only be sending, and then a doorbell that nobody holds tells it the news
            mine.parked.store(mine.parked.load() + 1)
        if outlet is not None:
            runner.post(layout.PROTECT, address_of(outlet), address_of(mine))
        runner.commit()
        if sender is not None:
            # Edge-triggered: a consumer that closes its end must not keep the tile awake.
            runner.epoll.register(doorbell, select.EPOLLIN | select.EPOLLET)
        self._consumers[order.consumer] = _Consumer(memory, outlet, sender)

    def drop_consumer(self, name: str) -> None:
        runner, consumer = self._runner, self._consumers.pop(name)
        if consumer.outlet is not None:
            runner.post(layout.RELEASE, address_of(consumer.outlet))
        if consumer.sender is not None:
            runner.epoll.unregister(consumer.sender.doorbell)
            runner.set_item(runner.tile.watchers, consumer.sender.doorbell, 0)
            runner.post(layout.REMOVE_SENDER, address_of(consumer.sender))
        runner.commit()
        if consumer.sender is not None:
            os.close(consumer.sender.doorbell)

    def save_cursors(self) -> None:
        """After the loop has ended, so that the next daemon knows just where each one is."""
        for consumer in self._consumers.values():
            if consumer.outlet is not None:
                self._runner.post(layout.RELEASE, address_of(consumer.outlet))
        self._runner.commit()
