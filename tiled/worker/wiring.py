"""Turns commands about channels, lanes and consumers into the records that one tile reads.

Whatever a record points to is kept alive here until the tile has committed to forgetting it.
"""

import ctypes
import functools
import itertools
import os
import select
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tiled.abi import tile as layout
from tiled.abi.formats import address_words
from tiled.abi.layout import (
    RING,
    SLOT_BUSY,
    ConsumerControl,
    ConsumerStatus,
    Ring,
    Slot,
    TileControl,
    TileStatus,
)
from tiled.abi.mmsg import HEADROOM
from tiled.abi.networks import table_of
from tiled.abi.tile import (
    NEVER,
    Binding,
    RingProducer,
    RxSocket,
    Sender,
    TileChannel,
    TxSockets,
)
from tiled.config import ChannelConfig, PayloadField
from tiled.config.consistency import EVERY_ADDRESS, unicast_addresses
from tiled.config.schema import MAX_DATAGRAM
from tiled.jit.layout import address_of
from tiled.providers.socket.ports import Place
from tiled.shm.mapping import Mapping, map_segment
from tiled.shm.rings import wake_consumer
from tiled.worker import commands
from tiled.worker.runner import Runner
from tiled.worker.sockets import Entry, SocketLists

Chain = tuple[str, int]  # a table of `Tile`, and an index into it
Bindings = dict[Place, tuple[Chain, Binding]]


@dataclass
class _Lane:
    id: str
    channel: str
    shard: int
    memory: Mapping
    producer: RingProducer


@dataclass
class _Channel:
    record: TileChannel = field(default_factory=TileChannel)
    lanes: list[_Lane] = field(default_factory=list)
    positions: dict[int, int] = field(default_factory=dict)  # of its ports
    bindings: Bindings = field(default_factory=dict)
    rx_sockets: dict[Place, RxSocket] = field(default_factory=dict)
    kept: list[Any] = field(default_factory=list)


@dataclass
class _Consumer:
    memory: list[Mapping]
    producer: RingProducer | None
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
        "multicast_ttl": config.multicast_ttl or config.ttl or 1,
        "tos": config.dscp << 2,
        "burst_ns": config.send_burst,
        "kernel_only": not config.fast_path,
        "bypasses_firewall": config.fast_path is True,
    }
    if isinstance(by, PayloadField):
        values |= {"shard_by": layout.BY_FIELD, "field_offset": by.offset, "field_bytes": by.bytes}
        values |= {"field_is_big": by.order == "big", "field_shift": by.shift}
    return values


@functools.lru_cache(maxsize=1)  # a worker's tiles ask one after another, and share it
def _source_table(sources: tuple[str, ...]) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(table_of(sources))


def _ring(doorbell: int) -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(doorbell)) as bell:
        bell.send(b"\0", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _settle_head(ring: Ring, *, announce: bool) -> None:
    """A tile that was killed may have left slots beyond the head. Only counted ones are shown."""
    slots, head = address_of(ring) + Ring.SIZE, ring.head.load()
    while (slot := Slot.at(slots, head % ring.depth)).sequence.load() == head:
        head += 1
        if announce:
            ring.head.store(head)
        else:
            slot.sequence.store(SLOT_BUSY)


class Wiring:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._channels: defaultdict[str, _Channel] = defaultdict(_Channel)
        self._lanes: dict[str, _Lane] = {}
        self._consumers: dict[str, _Consumer] = {}
        self._chains: defaultdict[Chain, list[Binding]] = defaultdict(list)
        self._rx_sockets: dict[int, RxSocket] = {}  # by descriptor
        self._exact_bindings = 0
        self.sender_numbers = itertools.count(1)
        self._retired: dict[int, Mapping] = {}  # by inode
        self._verdicts: dict[bool, object] = {}
        self._sockets = SocketLists(runner)

    def producers(self) -> list[RingProducer]:
        return [lane.producer for lane in self._lanes.values()]

    def swapping_rings(self) -> list[int]:
        live = [lane.memory for lane in self._lanes.values() if not lane.producer.stride]
        return [memory.address for memory in (*live, *self._retired.values())]

    def set_retired(self, fds: list[int]) -> None:
        before = self._retired
        self._retired = {os.fstat(fd).st_ino: map_segment(fd, RING) for fd in fds}
        for gone in before.keys() - self._retired.keys():
            self._runner.take_back(before[gone].address)

    def set_verdicts(self, is_inbound: bool, table: "ctypes.Array[ctypes.c_char] | None") -> None:
        name = "inbound_verdicts" if is_inbound else "outbound_verdicts"
        self._runner.set(self._runner.tile, **{name: address_of(table) if table else 0})
        self._runner.commit()
        self._verdicts[is_inbound] = table

    def add_lane(self, command: commands.AddLane, fd: int) -> None:
        memory = map_segment(fd, RING, populate=True)
        ring = Ring.at(memory.address)
        _settle_head(ring, announce=self._runner.was_announcing)
        is_due = self._runner.lost_some or ring.loss_due > ring.head.load()
        producer = RingProducer(
            head=ring.head.load(),
            announced=ring.head.load(),
            limit=NEVER,
            after_loss=ring.head.load() if is_due else NEVER,
            mask=ring.depth - 1,
            slots=memory.address + Ring.SIZE,
            base=memory.address if ring.stride else self._runner.memory.address,
            stride=ring.stride,
            ring=memory.address,
        )
        lane = self._lanes[command.lane] = _Lane(
            command.lane, command.channel, command.shard, memory, producer
        )
        self._channels[command.channel].lanes.append(lane)
        self._relink_producers(lane)

    def note_loss(self) -> None:
        for lane in self._lanes.values():
            if lane.shard != commands.TAP:
                self._runner.post(layout.NOTE_LOSS, address_of(lane.producer))
        self._runner.commit()

    def drop_lane(self, id: str) -> None:
        self._sockets.drop(id)
        lane = self._lanes.pop(id)
        channel = self._channels[lane.channel]
        channel.lanes = [other for other in channel.lanes if other is not lane]
        self._relink_producers(lane)

    def set_socket(self, command: commands.SetSocket) -> None:
        lane, runner = self._lanes[command.lane], self._runner
        record = self._channels[lane.channel].record
        if lane.channel == commands.OWN_SOCKETS:
            runner.set(record, max_datagram=MAX_DATAGRAM, shards=1)
            runner.set(runner.tile.own_sockets, channel=address_of(record))
        self._sockets.set(
            Entry(lane.id, command.socket, record, lane.producer, command.max_datagram)
        )

    def _relink_producers(self, changed: _Lane) -> None:
        if changed.shard == commands.SOCKETS:
            return
        runner, channel = self._runner, self._channels[changed.channel]
        producers = [lane.producer for lane in channel.lanes if lane.shard == changed.shard]
        first = 0
        for producer in sorted(
            producers, key=lambda producer: producer.stride
        ):  # built from its end
            runner.set(producer, next=first)
            first = address_of(producer)
        if changed.shard == commands.TAP:
            runner.set(channel.record, tap=first)
        else:
            runner.set_item(channel.record.producers, changed.shard, first)
        runner.commit()

    def _binder(self, command: commands.SetChannel) -> Callable[[Place], Binding]:
        channel, groups = self._channels[command.channel], dict(command.groups)
        positions = channel.positions

        def binding_for(place: Place) -> Binding:
            made = Binding(interface=place.device, port=place.port, position=positions[place.port])
            made.channel = address_of(channel.record)
            made.high, made.low = address_words(place.address)
            made.source_high, made.source_low = address_words(place.source)
            if place.is_group:
                made.count = address_of(self._runner.counters.groups[groups[place]])
            return made

        return binding_for

    def _bindings(
        self, command: commands.SetChannel
    ) -> Iterator[tuple[Place, tuple[Chain, Binding]]]:
        binding_for, config = self._binder(command), command.config
        unicast = itertools.product(
            unicast_addresses(config), config.ports, command.interfaces or [0]
        )
        for place in *itertools.starmap(Place, unicast), *(place for place, _ in command.groups):
            binding = binding_for(place)
            if place.address in EVERY_ADDRESS:
                yield place, (("wildcards", 2 * place.port + (":" in place.address)), binding)
            else:
                bucket = self._runner.loop.bucket_of(binding.high, binding.low, place.port)
                yield place, (("exact", bucket), binding)

    def _rebind(
        self, old: list[tuple[Chain, Binding]], bindings: list[tuple[Chain, Binding]]
    ) -> None:
        runner = self._runner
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
        places: list[Place] | None,
        bindings: Bindings,
        sockets: dict[Place, RxSocket],
    ) -> None:
        """What the channel has at those places, or anywhere for None."""
        runner, rx_sockets = self._runner, sockets.values()
        if places is None:
            places = list(channel.bindings.keys() | channel.rx_sockets.keys())
        unbound = [channel.bindings.pop(each) for each in places if each in channel.bindings]
        unread = [channel.rx_sockets.pop(each) for each in places if each in channel.rx_sockets]
        # A port that moves to another channel keeps its socket, which that one may read already.
        old = [each.fd for each in unread if self._rx_sockets.get(each.fd) is each]
        runner.await_reading({*old} - {each.fd for each in rx_sockets})
        self._rebind(unbound, list(bindings.values()))
        for fd in old:
            del self._rx_sockets[fd]
            runner.epoll.unregister(fd)
            runner.set_item(runner.tile.watchers, fd, 0)
        for each in rx_sockets:
            runner.set_item(runner.tile.watchers, each.fd, address_of(each) | layout.RX_SOCKET)
        runner.commit()
        for each in rx_sockets:
            if each.fd not in self._rx_sockets:
                runner.epoll.register(each.fd, select.EPOLLIN)
            self._rx_sockets[each.fd] = each
        channel.bindings.update(bindings)
        channel.rx_sockets.update(sockets)

    def _configure(
        self, command: commands.SetChannel, tile: int, fds: dict[int, int], pacer: Mapping | None
    ) -> list[Any]:
        """Returns what the channel's record will point to."""
        channel = self._channels[command.channel]
        channel.positions = {port: place for place, port in enumerate(command.config.every_port)}
        tx_sockets = (TxSockets * len(command.tx_sockets[tile]))(
            *(
                TxSockets(port, *(fds[number] if number >= 0 else -1 for number in numbers))
                for port, *numbers in command.tx_sockets[tile]
            )
        )
        sources = _source_table(command.config.sources) if command.config.sources else None
        self._runner.set(
            channel.record,
            sources=address_of(sources) if sources else 0,
            tx_sockets=address_of(tx_sockets),
            tx_port_count=len(tx_sockets),
            pacer=pacer.address if pacer else 0,
            **_settings(command.config, command.interface),
        )
        return [tx_sockets, pacer, sources]

    def set_channel(
        self, command: commands.SetChannel, tile: int, fds: dict[int, int], pacer: Mapping | None
    ) -> None:
        """`fds` are the sockets, by number. The caller keeps them open while a channel has them."""
        channel = self._channels[command.channel]
        kept = (
            channel.kept
            if command.replaces is not None
            else self._configure(command, tile, fds, pacer)
        )
        binding_for = self._binder(command)
        largest, capacity = command.config.max_datagram or 0, self._runner.pool.stride - HEADROOM

        def rx_socket(number: int, place: Place, takes_broadcast: bool) -> RxSocket:
            made = RxSocket(binding_for(place), fds[number], six=":" in place.address, drops=-1)
            made.takes_broadcast, made.parts, made.piece = takes_broadcast, 1, capacity
            made.is_plain = not self._runner.settings.gro and largest <= capacity
            return made

        rx_sockets = {each[1]: rx_socket(*each) for each in command.rx_sockets[tile]}
        self._replace(channel, command.replaces, dict(self._bindings(command)), rx_sockets)
        channel.kept = kept

    def record_of(self, channel: str) -> TileChannel:
        return self._channels[channel].record

    def lanes_of(self, channel: str) -> list[str]:
        return [lane.id for lane in self._channels[channel].lanes]

    def depth_of(self, lane: str) -> int:
        return self._lanes[lane].producer.mask + 1

    def drop_channel(self, id: str, when_unbound: Callable[[], None] = lambda: None) -> None:
        """`when_unbound` is called once no packet comes, while the channel can still send."""
        channel = self._channels.pop(id)
        self._replace(channel, None, {}, {})
        when_unbound()
        for lane in channel.lanes:
            self._sockets.drop(lane.id)
            del self._lanes[lane.id]

    def set_consumer(
        self, command: commands.SetConsumer, tile: int, memory: list[Mapping], doorbell: int
    ) -> None:
        """`memory` is its status block; then, if we have them, its control block and that block's
        first page, writable. We own the doorbell now."""
        runner, index = self._runner, command.first_tile + tile
        status = ConsumerStatus.at(memory[0].address)
        mine = TileStatus.at(memory[0].address + ConsumerStatus.SIZE, index)
        producer = None if command.lane is None else self._lanes[command.lane].producer
        sender = None
        if len(memory) > 1:
            control = TileControl.at(
                memory[1].address + ConsumerControl.SIZE + index * status.control_stride
            )
            sender = Sender(tail=mine.send_taken, head=address_of(control.send_head))
            sender.ring, sender.size = address_of(control) + TileControl.SIZE, status.send_ring_size
            sender.status, sender.doorbell = address_of(mine), doorbell
            sender.number = next(self.sender_numbers)
            sender.channel = address_of(self._channels[command.channel].record)
            mine.send_tail.store(mine.send_taken)
            runner.post(layout.ADD_SENDER, address_of(sender))
            runner.set_item(runner.tile.watchers, doorbell, address_of(sender) | layout.SENDER)
            if producer is not None:
                runner.set(producer, cursor=address_of(control.cursor), control=memory[2].address)
                runner.set(producer, doorbell=doorbell, woken_for=0)
                if runner.was_announcing:  # and so it may not have woken the consumer
                    _ring(doorbell)
                    wake_consumer(memory[2], 0)
        else:  # make a send-only consumer ring its doorbell: the write fails, and it reconnects
            mine.parked.store(mine.parked.load() + 1)
        if producer is not None:
            runner.post(layout.PROTECT, address_of(producer), address_of(mine))
        runner.commit()
        if sender is not None:
            # Edge-triggered: a consumer that closes its end must not keep the tile awake.
            for epoll in runner.epoll, runner.nap_epoll:
                epoll.register(doorbell, select.EPOLLIN | select.EPOLLET)
        self._consumers[command.consumer] = _Consumer(memory, producer, sender)

    def producer_of(self, consumer: str) -> RingProducer | None:
        return self._consumers[consumer].producer

    def set_key(self, consumer: str, key: int) -> None:
        if (sender := self._consumers[consumer].sender) is not None:
            self._runner.set(sender, key=key)
            self._runner.commit()

    def drop_consumer(self, command: commands.DropConsumer) -> None:
        runner, consumer = self._runner, self._consumers.pop(command.consumer)
        if consumer.producer is not None:
            action = layout.FREEZE if command.ends_lane else layout.RELEASE
            runner.post(action, address_of(consumer.producer))
        if consumer.sender is not None:
            for epoll in runner.epoll, runner.nap_epoll:
                epoll.unregister(consumer.sender.doorbell)
            runner.set_item(runner.tile.watchers, consumer.sender.doorbell, 0)
            runner.post(layout.REMOVE_SENDER, address_of(consumer.sender), command.keeps_unsent)
        runner.commit()
        if consumer.sender is not None:
            os.close(consumer.sender.doorbell)

    def save_cursors(self) -> None:
        """After the loop has ended, so that the next daemon knows just where each one is."""
        for consumer in self._consumers.values():
            if consumer.producer is not None:
                self._runner.post(layout.RELEASE, address_of(consumer.producer))
        self._runner.commit()
