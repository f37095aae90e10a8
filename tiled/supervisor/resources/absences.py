"""Counts what a consumer missed while it had no place in its channel.

That befalls a name that was evicted, a user whose right was withdrawn for a while, and a process
whose rings the daemon did not find at its start. A shard's first lane is offered every packet of
the shard, so its count is the measure.
"""

from collections.abc import Callable, Iterable
from typing import Final

from tiled.abi.layout import Ring
from tiled.supervisor.resources.attachments import Attachment
from tiled.supervisor.state.model import Consumer, Lane, State

REMEMBERED: Final = 4096  # the latest ones
READINGS: Final = 100  # of two counts that a running tile moves one after the other

Key = tuple[str, int, str]  # a channel's name, a shard, and a consumer's name or id


def _offered(rings: Iterable[Ring]) -> int:
    return sum(ring.head.load() + ring.dropped.load() for ring in rings)


class Absences:
    def __init__(self, state: State, rings_of: Callable[[Lane], list[Ring]]) -> None:
        self._state, self._rings_of = state, rings_of
        self._left_at: dict[Key, int] = {}  # the first lane's count, less what was unread
        self._opened_at: dict[str, int] = {}  # by first lane, where it was adopted

    def _first_lane(self, lane: Lane) -> Lane:
        lanes = self._state.lanes.of((lane.channel.id, lane.shard))
        return next(each for each in lanes if each.kind == "first")

    def lane_opens(self, lane: Lane) -> None:
        if lane.kind == "first" and (count := _offered(self._rings_of(lane))):
            self._opened_at[lane.id] = count

    def lane_closes(self, lane: Lane) -> None:
        """The shard's next first lane counts from 0 again."""
        self._opened_at.pop(lane.id, None)
        if lane.kind == "first" and lane.channel.owner is None:
            for key in self._left_at:
                if key[:2] == (lane.channel.config.name, lane.shard):
                    self._left_at[key] -= _offered(self._rings_of(lane))

    def place_is_lost(self, consumer: Consumer, attachment: Attachment) -> None:
        """A process that is still attached counts its own unread packets."""
        lane, unread = consumer.lanes[0], 0
        if consumer.state == "away":
            unread = attachment.lost().total() + sum(count for count, _ in attachment.unread())
        key = lane.channel.config.name, lane.shard, consumer.name or consumer.id
        self._left_at[key] = _offered(self._rings_of(self._first_lane(lane))) - unread
        if len(self._left_at) > REMEMBERED:
            del self._left_at[next(iter(self._left_at))]

    def missed_by(self, consumer: Consumer, attachment: Attachment, resumes: str | None) -> int:
        """For one that the tiles have just placed. `resumes` is the id that its process had."""
        missed = 0
        for lane in (lane for lane in consumer.lanes if lane.kind != "tap"):
            first = self._first_lane(lane)
            key = lane.channel.config.name, lane.shard, consumer.name or resumes or ""
            since = self._left_at.pop(key, self._opened_at.get(first.id, 0) if resumes else None)
            if since is not None:
                missed += max(0, self._before_its_place(first, attachment) - since)
        return missed

    def _before_its_place(self, first: Lane, attachment: Attachment) -> int:
        rings, count = self._rings_of(first), -1
        for _ in range(READINGS):
            last, count = count, _offered(rings) - attachment.offered()
            if count == last:
                break
        return count
