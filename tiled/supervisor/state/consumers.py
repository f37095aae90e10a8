"""Decides on consumers coming and going: who may, which lane each gets, and what stays after it.

Each decision returns a `Change` or raises a refusal, and leaves the state as it is.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tiled.abi.protocol import Attach, Bind
from tiled.config import values
from tiled.errors import AccessDenied, ConfigError, InUse, UnknownChannel
from tiled.shm.mapping import mib
from tiled.supervisor.state.access import Access, Credentials
from tiled.supervisor.state.model import (
    Change,
    Consumer,
    Lane,
    LaneKind,
    OpenChannel,
    State,
    new_id,
)
from tiled.words import counted
from tiled.worker.commands import TAP


def may_use(access: Access, channel: OpenChannel, user: Credentials) -> bool:
    allowed = access.trusted if channel.allowed is None else channel.allowed
    return user in allowed or user.uid == channel.owner


def may_read(state: State, access: Access, lane: Lane, user: Credentials) -> bool:
    if any(state.interfaces[tile.interface].needs.keeps_pool_private for tile in lane.swaps):
        return user.is_admin
    return user in access.trusted or not lane.swaps


def may_stay(state: State, access: Access, channel: OpenChannel, consumer: Consumer) -> bool:
    if consumer.program and not consumer.program.is_configured:
        return access.may_bind(consumer.user)
    return may_use(access, channel, consumer.user) and all(
        may_read(state, access, lane, consumer.user) for lane in consumer.lanes
    )


def memory_left(state: State, user: Credentials) -> float:
    if user.is_admin:
        return math.inf
    return state.access.config.user_memory - state.memory_used[user.uid]


def check_quotas(state: State, change: Change) -> None:
    """Of the user who comes with this change."""
    (new,), limits = change.consumers, state.access.config
    uid = new.user.uid
    if state.consumer_counts[uid] >= limits.user_consumers and not new.user.is_admin:
        raise InUse(
            f"user {uid} has {counted(state.consumer_counts[uid], 'consumer')}, "
            "which is user_consumers. "
            "Close one and drop its batches, or raise that limit in [daemon]."
        )
    own = {lane for old in change.dropped_consumers if old.user.uid == uid for lane in old.lanes}
    freed = sum(lane.ring_bytes for lane in change.dropped_lanes if lane in own)
    size = new.control_size + sum(lane.ring_bytes for lane in change.lanes)
    if size > (left := memory_left(state, new.user) + freed):
        raise InUse(
            f"this needs {mib(size)}, and user {uid} has {mib(max(0, int(left)))} left of "
            "user_memory. Close a channel and drop its batches, or raise that limit in [daemon]."
        )


def drop(
    state: State,
    change: Change,
    consumers: Iterable[Consumer],
    channels: Iterable[OpenChannel] = (),
) -> Change:
    """Add to `change` the end of these, and of all that exists only for them."""
    gone = {each.id: each for each in consumers}
    closed = {each.id: each for each in channels}
    closed |= {each.channel.id: each.channel for each in gone.values() if each.bound}
    for channel in closed:
        gone |= state.consumers_of_channel.get(channel, {})
        change.dropped_lanes += state.lanes_of_channel.of(channel)
    kept = {lane for each in change.consumers for lane in each.lanes}
    left = Counter(lane for each in gone.values() for lane in each.lanes)
    for lane, leaving in left.items():
        is_unread = leaving == len(state.readers[lane.id]) and lane not in kept
        if is_unread and lane.kind != "first" and lane.channel.id not in closed:
            change.dropped_lanes.append(lane)
    change.dropped_consumers += gone.values()
    change.dropped_channels += (state.channels[each.config.name] for each in closed.values())
    return change


def usable_channel(state: State, name: str, user: Credentials) -> OpenChannel:
    if (channel := state.channels.get(name)) is None:
        hint = values.nearest(name, state.channels)
        raise UnknownChannel(f"the daemon has no channel {values.shown(name)}. {hint}")
    if not may_use(state.access, channel, user):
        raise AccessDenied(
            f"user {user.uid} may not use the channel {name!r}. Add the user or one of its "
            "groups to the channel's 'allow', and run `tiled reload`."
        )
    return channel


def _check_name(request: Attach) -> None:
    if request.name is None:
        return
    try:
        values.name(request.name)
    except values.Invalid as error:
        raise ConfigError(f"name: {error}") from None
    if request.role != "consumer":
        raise ConfigError(
            f"a name keeps a place in a ring, and {request.role}s have none. Omit it."
        )


def _shard(channel: OpenChannel, request: Attach) -> int:
    name, shards = channel.config.name, channel.config.shards
    if request.shard is None and shards > 1:
        raise UnknownChannel(f"{name!r} has {shards} shards. Give shard= from 0 to {shards - 1}.")
    if not 0 <= (request.shard or 0) < shards:
        raise UnknownChannel(f"{name!r} has no shard {request.shard}: use 0 to {shards - 1}.")
    return request.shard or 0


def _shared_lane(state: State, channel: OpenChannel, kind: LaneKind, shard: int) -> Lane:
    found = (lane for lane in state.lanes.of((channel.id, shard)) if lane.kind == kind)
    return next(found, None) or Lane(channel, kind, shard)


def _lane_to_observe(state: State, channel: OpenChannel, shard: int, user: Credentials) -> Lane:
    first = _shared_lane(state, channel, "first", shard)
    is_readable = may_read(state, state.access, first, user)
    return first if is_readable else _shared_lane(state, channel, "observers", shard)


def _namesake(holders: list[Consumer], request: Attach, user: Credentials) -> Consumer | None:
    name = request.name
    earlier = next((each for each in holders if name is not None and each.name == name), None)
    if earlier and earlier.state != "away":
        raise InUse(
            f"the name {name!r} is in use on {request.channel!r}, by process {earlier.user.pid}. "
            "Stop that consumer, or choose another name."
        )
    if earlier and earlier.user.uid != user.uid and not user.is_admin:
        raise InUse(f"the name {name!r} belongs to user {earlier.user.uid}. Choose another.")
    return earlier


def _hold(state: State, new: Consumer, request: Attach) -> Change:
    """Give `new` its namesake's place, else the first lane, else a lane of its own."""
    channel, user = new.channel, new.user
    shard = _shard(channel, request)
    limit = channel.config.max_consumers
    holders = state.holders.of((channel.id, shard))
    earlier = _namesake(holders, request, user)
    if earlier and may_read(state, state.access, earlier.lanes[0], user):
        successor = replace(new, lanes=earlier.lanes, succeeds=earlier.id)
        return drop(state, Change(consumers=[successor]), [earlier])

    others = [each for each in holders if each is not earlier]
    away = sorted((each for each in others if each.state == "away"), key=lambda each: each.made)
    if len(others) - len(away) >= limit:
        raise InUse(
            f"the channel {request.channel!r} has {counted(limit, 'consumer')}, "
            "which is its max_consumers. "
            "Close one, raise that limit, or attach with observe=True."
        )
    evicted = away[: max(0, len(others) + 1 - limit)]
    lane = _shared_lane(state, channel, "first", shard)
    is_taken = any(each.lanes[0] is lane and each not in evicted for each in others)
    if is_taken or (request.copy and lane.swaps) or not may_read(state, state.access, lane, user):
        lane = Lane(channel, "copy", shard)
    change = Change(consumers=[replace(new, lanes=(lane,))])
    change.warnings = [
        f"channel {request.channel!r}: the name {each.name!r} loses its place to a new consumer "
        f"(max_consumers is {limit})"
        for each in evicted
    ]
    return drop(state, change, [*evicted, *filter(None, [earlier])])


def attach(state: State, request: Attach, user: Credentials, now: int) -> Change:
    channel = usable_channel(state, request.channel, user)
    _check_name(request)
    new = Consumer(channel, request.role, user, (), now, request.name)
    if request.role == "consumer":
        change = _hold(state, new, request)
    else:
        lanes = []
        if request.role == "observer":
            lanes = [_lane_to_observe(state, channel, _shard(channel, request), user)]
        elif request.role == "capture":
            lanes = [
                _lane_to_observe(state, channel, n, user) for n in range(channel.config.shards)
            ]
            lanes.append(_shared_lane(state, channel, "tap", TAP))
        change = Change(consumers=[replace(new, lanes=tuple(lanes))])
    known = state.lanes_of_channel[channel.id]
    change.lanes = [lane for lane in change.consumers[0].lanes if lane.id not in known]
    check_quotas(state, change)
    return change


def resume(consumer: Consumer, request: Attach | Bind | None, now: int) -> Change:
    """After a restart it has the same blocks again. In a remade channel it gets new ones."""
    if not consumer.known_as:
        return Change(consumers=[replace(consumer, state="attached", succeeds=None)])
    reads_a_shard = consumer.role in ("consumer", "observer")
    if isinstance(request, Attach) and reads_a_shard:
        _shard(consumer.channel, request)  # one that named none must not get a part in silence
    back = replace(consumer, state="attached", succeeds=consumer.id)
    return Change(consumers=[replace(back, id=new_id(), made=now)], dropped_consumers=[consumer])


def answered(consumer: Consumer) -> Change:
    """Its process is told its new id now."""
    return Change(relabelled=[replace(consumer, known_as=None)])


def leave(state: State, consumer: Consumer, *, keeps_place: bool = True) -> Change:
    """One with a name keeps its place. A channel that it opened goes with it."""
    if consumer.name is not None and keeps_place:
        return Change(consumers=[replace(consumer, state="away", succeeds=None, known_as=None)])
    return drop(state, Change(), [consumer])
