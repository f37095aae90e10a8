"""Consumers coming and going: who may, which lane each gets, and what stays when one leaves."""

import logging
import os
import select
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tiled.abi.protocol import Attach
from tiled.config import values
from tiled.errors import AccessDenied, ConfigError, InUse, UnknownChannel
from tiled.shm.mapping import Mapping, mib
from tiled.supervisor.channels import Channels
from tiled.supervisor.resources import accounts
from tiled.supervisor.resources.labels import AccountLabel, LaneKind
from tiled.supervisor.resources.memory import is_held
from tiled.supervisor.state.access import Access, Peer
from tiled.supervisor.state.channel import Channel, Consumer
from tiled.supervisor.state.lanes import Lane
from tiled.supervisor.state.plan import copy_lane_size
from tiled.worker import commands

log = logging.getLogger("tiled")


def has_hung_up(consumer: Consumer) -> bool:
    if consumer.link is None:
        return False
    waiter = select.poll()
    waiter.register(consumer.link, select.POLLIN)
    return bool(waiter.poll(0))


class Consumers:
    def __init__(self, channels: Channels, access: Access) -> None:
        self.channels, self.access = channels, access

    def __iter__(self) -> Iterator[tuple[Channel, Consumer]]:
        every = self.channels.by_name.values()
        return iter([(channel, each) for channel in every for each in channel.consumers])

    def may_use(self, channel: Channel, peer: Peer) -> bool:
        allowed = self.access.trusted if channel.allowed is None else channel.allowed
        return peer in allowed or peer.uid == channel.owner

    def may_stay(self, channel: Channel, consumer: Consumer) -> bool:
        peer = consumer.label.peer
        return self.may_use(channel, peer) and all(
            self._may_read(lane, peer) for lane in consumer.lanes
        )

    def find(self, name: str, peer: Peer) -> Channel:
        channel = self.channels.by_name.get(name)
        if channel is None:
            hint = values.nearest(name, self.channels.by_name)
            raise UnknownChannel(f"the daemon has no channel {values.shown(name)}. {hint}")
        if not self.may_use(channel, peer):
            raise AccessDenied(
                f"user {peer.uid} may not use the channel {name!r}. Add the user or one of its "
                "groups to the channel's 'allow', and run `tiled reload`."
            )
        return channel

    def memory_left(self, peer: Peer) -> float:
        if peer.is_admin:
            return float("inf")
        lanes, used = set[Lane](), 0
        for channel in self.channels.by_name.values():
            for consumer in (each for each in channel.consumers if each.label.uid == peer.uid):
                lanes.update(lane for lane in consumer.lanes if lane.kind != "first")
                used += consumer.account.memory.size + (
                    consumer.desk[1].size if consumer.desk else 0
                )
            if channel.owner == peer.uid:
                lanes.update(lane for lane in channel.lanes if lane.kind == "first")
        return self.access.config.user_memory - used - sum(lane.size for lane in lanes)

    def check_memory(self, peer: Peer, size: int) -> None:
        if size > (left := self.memory_left(peer)):
            raise InUse(
                f"this needs {mib(size)}, and user {peer.uid} has {mib(max(0, int(left)))} left of "
                "user_memory. Close a channel, or raise that limit in [daemon]."
            )

    def _add_lane(self, channel: Channel, kind: LaneKind, shard: int, peer: Peer) -> Lane:
        self.check_memory(peer, copy_lane_size(self.channels.plans, channel.config))
        return self.channels.add_lane(channel, kind, shard)

    def _shared_lane(self, channel: Channel, kind: LaneKind, shard: int, peer: Peer) -> Lane:
        found = (lane for lane in channel.lanes if (lane.kind, lane.shard) == (kind, shard))
        return next(found, None) or self._add_lane(channel, kind, shard, peer)

    def _may_read(self, lane: Lane, peer: Peer) -> bool:
        if lane.shows_a_private_pool:
            return peer.is_admin
        return peer in self.access.trusted or not lane.shows_a_pool

    def _lane_to_observe(self, channel: Channel, shard: int, peer: Peer) -> Lane:
        first = channel.first_lane(shard)
        return (
            first
            if self._may_read(first, peer)
            else self._shared_lane(channel, "observers", shard, peer)
        )

    def _lane_to_hold(self, channel: Channel, shard: int, peer: Peer) -> Lane:
        holders = [
            each for each in channel.consumers if each.holds_lane and each.lanes[0].shard == shard
        ]
        away = sorted(
            (each for each in holders if each.state == "away"), key=lambda each: each.label.made
        )
        limit = channel.config.max_consumers
        if len(holders) - len(away) >= limit:
            raise InUse(
                f"the channel {channel.config.name!r} has {limit} consumers, which is its "
                "max_consumers. Close one, raise that limit, or attach with observe=True."
            )
        for forgotten in away[: max(0, len(holders) + 1 - limit)]:
            log.warning(
                "channel %r: the name %r loses its place to a new consumer (max_consumers is %d)",
                *(channel.config.name, forgotten.label.name, limit),
            )
            self.forget(channel, forgotten)
        first = channel.first_lane(shard)
        if self._may_read(first, peer) and not channel.holder_of(first):
            return first
        return self._add_lane(channel, "copy", shard, peer)

    @staticmethod
    def _shard(channel: Channel, request: Attach) -> int:
        name, shards = channel.config.name, channel.config.shards
        if request.shard is None and shards > 1:
            raise UnknownChannel(
                f"{name!r} has {shards} shards. Give shard= from 0 to {shards - 1}."
            )
        if not 0 <= (request.shard or 0) < shards:
            raise UnknownChannel(f"{name!r} has no shard {request.shard}: use 0 to {shards - 1}.")
        return request.shard or 0

    def _predecessor(
        self, channel: Channel, name: str | None, shard: int, peer: Peer
    ) -> Consumer | None:
        """Whoever had this name, if its place can be taken over."""
        if name is None:
            return None
        named = (each for each in channel.consumers if each.label.name == name)
        earlier = next((each for each in named if each.lanes[0].shard == shard), None)
        if earlier and earlier.state != "away":
            raise InUse(
                f"the name {name!r} is in use on {channel.config.name!r}, by process "
                f"{earlier.label.pid}. Stop that consumer, or choose another name."
            )
        if earlier and earlier.label.uid != peer.uid and not peer.is_admin:
            raise InUse(f"the name {name!r} belongs to user {earlier.label.uid}. Choose another.")
        if earlier and not self._may_read(earlier.lanes[0], peer):
            self.forget(channel, earlier)
            return None
        return earlier

    def attach(
        self, channel: Channel, request: Attach, peer: Peer, bound: dict[str, Any] | None = None
    ) -> Consumer:
        role, name = request.role, request.name
        if name is not None:
            try:
                values.name(name)
            except values.Invalid as error:
                raise ConfigError(f"name: {error}") from None
            if role != "consumer":
                raise ConfigError(
                    f"a name keeps a place in a ring, and {role}s have none. Omit it."
                )
        self.release_the_dead()
        mine = sum(each.label.uid == peer.uid and each.state != "away" for _, each in self)
        if mine >= self.access.config.user_consumers and not peer.is_admin:
            raise InUse(
                f"user {peer.uid} has {mine} consumers, which is user_consumers. "
                "Close one, or raise that limit in [daemon]."
            )
        earlier = None
        try:
            if role == "consumer":
                shard = self._shard(channel, request)
                earlier = self._predecessor(channel, name, shard, peer)
                lanes = earlier.lanes if earlier else [self._lane_to_hold(channel, shard, peer)]
            elif role == "observer":
                lanes = [self._lane_to_observe(channel, self._shard(channel, request), peer)]
            elif role == "capture":
                lanes = [
                    self._lane_to_observe(channel, n, peer) for n in range(channel.config.shards)
                ]
                lanes.append(self._shared_lane(channel, "tap", commands.TAP, peer))
            else:
                lanes = []
            new = {lane for lane in lanes if lane.kind != "first"}
            new.difference_update(*(each.lanes for each in channel.consumers))
            self.check_memory(
                peer, accounts.control_size(channel, role) + sum(lane.size for lane in new)
            )
            cursors = earlier.last_cursors if earlier else ()
            memory = self.channels.memory
            consumer = accounts.open_account(
                memory, channel, lanes, role, name, peer, cursors, bound
            )
            channel.consumers.append(consumer)
        finally:
            self.channels.drop_unused_lanes(channel)
        if earlier:
            channel.consumers.remove(earlier)
            earlier.account.remove()
        return consumer

    def resume(self, account: str, peer: Peer, desk: int) -> tuple[Channel, Consumer] | None:
        """Take back a consumer of an earlier daemon. Only it can have that desk."""
        for channel, consumer in self:
            label = consumer.label
            if (label.id, label.uid, consumer.state) == (account, peer.uid, "returning"):
                if label.desk != accounts.identity_of(desk):
                    return None
                mapped = Mapping(os.fstat(desk).st_size, desk, writable=False)
                consumer.desk, consumer.state = (os.dup(desk), mapped), "attached"
                return channel, consumer
        return None

    def connect(self, channel: Channel, consumer: Consumer, closing: ExitStack) -> list[int]:
        fds = accounts.hand_out(consumer, closing)
        if consumer.label.tiles:
            self.channels.tell(channel, partial(channel.consumer_order, consumer))
        return fds

    def release(self, channel: Channel, consumer: Consumer) -> None:
        """It has left. One with a name keeps its place, and a channel of its own goes with it."""
        if consumer.state in ("away", "gone"):
            return
        if consumer.label.name is None or consumer.label.bound:
            self.forget(channel, consumer)
        else:
            self._disconnect(channel, consumer)
        if consumer.label.bound:
            self.remove_all(channel)
            self.channels.commit([], [channel])

    def _disconnect(self, channel: Channel, consumer: Consumer) -> None:
        if consumer.label.tiles:
            self.channels.tell_plainly(channel, commands.DropConsumer(consumer.label.id))
        if consumer.holds_lane:
            channel.lost_before[consumer.lanes[0].shard, consumer.label.name] += consumer.lost()
            consumer.last_cursors = consumer.cursors()
            for mine, cursor in zip(consumer.account_tiles(), consumer.last_cursors, strict=True):
                mine.cursor.store(cursor)
        consumer.state = "away"
        accounts.take_back(consumer)

    def forget(self, channel: Channel, consumer: Consumer) -> None:
        if consumer.state != "away":
            self._disconnect(channel, consumer)
        consumer.state = "gone"
        channel.consumers.remove(consumer)
        consumer.account.remove()
        if consumer.label.name is not None:
            channel.lost_before.pop((consumer.lanes[0].shard, consumer.label.name), None)
        self.channels.drop_unused_lanes(channel)

    def remove_all(self, channel: Channel) -> None:
        for consumer in list(channel.consumers):
            self.forget(channel, consumer)

    def release_the_dead(self) -> None:
        """Those of an earlier daemon that ended before they came back."""
        for channel, consumer in self:
            if consumer.state == "returning" and not is_held(consumer.account):
                self.release(channel, consumer)

    def segments_in_use(self) -> set[Path]:
        """What the next daemon needs, to take these consumers back."""
        used = set()
        for channel, consumer in self:
            used |= {consumer.account.path, *(tile.counters.path for tile in channel.tiles)}
            for lane in consumer.lanes:
                used.update(ring.path for ring in lane.rings.values())
                for tile in lane.rings if lane.shows_a_pool else ():
                    used |= {tile.pool.path, *(ring.path for ring in tile.retired)}
        return used

    def adopt(self) -> None:
        """The accounts that an earlier daemon left, where their lanes were adopted too."""
        memory = self.channels.memory
        for label, account in sorted(memory.left(AccountLabel), key=lambda left: -left[0].made):
            channel = self.channels.by_name.get(label.channel)
            if channel is None or label.tiles not in ((), tuple(t.key for t in channel.tiles)):
                continue
            by_token = {lane.token: lane for lane in channel.lanes}
            if not by_token.keys() >= set(label.lanes):
                continue
            consumer = Consumer(
                label, account, [by_token[each] for each in label.lanes], "returning"
            )
            if consumer.holds_lane and channel.holder_of(consumer.lanes[0]):
                continue
            if self.may_stay(channel, consumer):
                memory.take(account)
                channel.consumers.append(consumer)
                if label.name and not is_held(account):
                    consumer.last_cursors, consumer.state = consumer.cursors(), "away"
        for channel in list(self.channels.by_name.values()):
            self.channels.drop_unused_lanes(channel)
            if channel.owner is not None and not any(
                each.label.bound for each in channel.consumers
            ):
                self.remove_all(channel)
                self.channels.commit([], [channel])
