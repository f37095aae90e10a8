"""Decides where each consumer goes on when its channel is remade, by a reload or a restart.

It gets its place in the new rings at once, so what arrives before it comes back waits for it.
"""

from collections.abc import Sequence
from dataclasses import replace

from tiled.supervisor.state.access import Access
from tiled.supervisor.state.consumers import may_read, may_use
from tiled.supervisor.state.model import (
    Change,
    Consumer,
    Lane,
    LaneKind,
    OpenChannel,
    State,
    new_id,
)
from tiled.supervisor.state.programs import with_depth
from tiled.worker.commands import SOCKETS, TAP


class HandOver:
    """Adds to `change` the places in one remade channel, which has `lanes` so far."""

    def __init__(
        self,
        state: State,
        access: Access,
        change: Change,
        channel: OpenChannel,
        lanes: Sequence[Lane],
    ) -> None:
        self._state, self._access, self._change, self._channel = state, access, change, channel
        self._shared = {(lane.kind, lane.shard): lane for lane in lanes}
        self._held = {lane.id for lane in lanes if lane.id in state.held_lanes}

    def _new_lane(self, kind: LaneKind, shard: int) -> Lane:
        self._change.lanes.append(lane := Lane(self._channel, kind, shard))
        return lane

    def _shared_lane(self, kind: LaneKind, shard: int) -> Lane:
        if (kind, shard) not in self._shared:
            self._shared[kind, shard] = self._new_lane(kind, shard)
        return self._shared[kind, shard]

    def _lane_to_observe(self, old: Consumer, shard: int) -> Lane:
        first = self._shared["first", shard]
        is_readable = may_read(self._state, self._access, first, old.user)
        return first if is_readable else self._shared_lane("observers", shard)

    def _lane_to_hold(self, old: Consumer) -> Lane:
        """Rings that need no copy go only to the one that had the first lane."""
        first = self._shared["first", old.lanes[0].shard]
        is_its_due = old.lanes[0].kind == "first" or not first.swaps
        is_readable = may_read(self._state, self._access, first, old.user)
        if first.id in self._held or not (is_its_due and is_readable):
            return self._new_lane("copy", first.shard)
        self._held.add(first.id)
        return first

    def _lanes_for(self, old: Consumer) -> tuple[Lane, ...]:
        if old.program:
            channel = with_depth(self._channel, old.lanes[0].channel.config.depth)
            self._change.lanes.append(lane := Lane(channel, "socket", SOCKETS))
            return (lane,)
        if old.role == "capture":
            shards = range(self._channel.config.shards)
            watched = [self._lane_to_observe(old, shard) for shard in shards]
            return *watched, self._shared_lane("tap", TAP)
        if old.role == "observer":
            return (self._lane_to_observe(old, old.lanes[0].shard),)
        return (self._lane_to_hold(old),) if old.holds_lane else ()

    def _has_a_place(self, old: Consumer) -> bool:
        shards = self._channel.config.shards
        if not may_use(self._access, self._channel, old.user):
            return False
        return old.role in ("capture", "sender") or old.lanes[0].shard < shards

    def add(self, old: Consumer) -> Consumer | None:
        """Its successor; None if it has lost its right or its shard, as it learns when it asks."""
        if not self._has_a_place(old):
            return None
        new = replace(old, channel=self._channel, lanes=self._lanes_for(old), id=new_id())
        known_as = None if old.state == "away" else old.known_as or old.id
        new = replace(new, state="returning" if known_as else "away", known_as=known_as)
        self._change.consumers.append(new := replace(new, succeeds=old.id, made=old.made + 1))
        return new
