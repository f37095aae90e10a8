"""All that the state needs of the host: reserved before a change, and released after it."""

import os
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from io import FileIO
from pathlib import Path

from tiled import libc
from tiled.abi import layout
from tiled.abi.counters import GroupCount
from tiled.abi.layout import Ring
from tiled.providers.socket.ports import set_gro, set_marks
from tiled.shm import rings
from tiled.shm.descriptor import Descriptor
from tiled.shm.mapping import HUGE_PAGE, Mapping
from tiled.shm.segment import ShmSegment
from tiled.supervisor.resources import labels
from tiled.supervisor.resources.attachments import (
    Attachment,
    Connection,
    fill_status,
    identity_of,
    status_size,
)
from tiled.supervisor.resources.memory import Memory, TileSegments
from tiled.supervisor.resources.sockets import HeldSocket, Sockets
from tiled.supervisor.state.interfaces import Tile
from tiled.supervisor.state.model import Change, Consumer, Lane, OpenChannel, State

Losses = defaultdict[tuple[int, str | None], Counter[str]]  # by shard and name


class Holdings:
    """Each table is by the id of what it is for. What was adopted is there before its change."""

    def __init__(self, state: State, memory: Memory, sockets: Sockets) -> None:
        self._state, self.memory, self.sockets = state, memory, sockets
        self.tiles: dict[Tile, TileSegments] = {}
        self.rings: dict[str, dict[Tile, ShmSegment]] = {}
        self.attachments: dict[str, Attachment] = {}
        self.pacers: dict[str, Descriptor[FileIO]] = {}
        # What each channel's consumers had lost when they left.
        self.lost_before: defaultdict[str, Losses] = defaultdict(lambda: defaultdict(Counter))

    def headers(self, lane: Lane) -> list[Ring]:
        return [Ring.at(ring.address) for ring in self.rings[lane.id].values()]

    def reserve(self, change: Change, control: int | None = None) -> None:
        """All of it or none. `control` is the control block of a consumer that resumes."""
        with ExitStack() as undo:
            for channel in change.channels:
                self._reserve_channel(channel, undo)
            for lane in (lane for lane in change.lanes if lane.id not in self.rings):
                self.rings[lane.id] = {}
                undo.callback(self.rings.pop, lane.id)
                for tile in lane.channel.tiles:
                    self.rings[lane.id][tile] = ring = self._make_ring(lane, tile)
                    undo.callback(ring.remove)
            for consumer in (each for each in change.consumers if each.state == "attached"):
                self._connect(consumer, control, undo)
            for consumer in change.relabelled:
                attachment = self.attachments[consumer.id]
                label = labels.of_consumer(consumer, attachment.control_identity)
                attachment.status.relabel(label.encode(), status_size(consumer))
            undo.pop_all()

    def _reserve_channel(self, channel: OpenChannel, undo: ExitStack) -> None:
        for key in channel.arrangement.sockets:
            is_new = self.sockets.acquire(key)
            undo.callback(self.sockets.undo_acquire, key)
            if is_new and (index := self.sockets[key].count_index) is not None:
                for own in self.tiles.values():
                    own.counters.groups[index] = GroupCount()
        if channel.config.send_rate and channel.id not in self.pacers:
            pacer = self.pacers[channel.id] = Descriptor(FileIO(libc.memfd_create("tiled-pacer")))
            undo.callback(lambda: self.pacers.pop(channel.id).close())
            os.ftruncate(pacer.fileno(), layout.PAGE)

    def _make_ring(self, lane: Lane, tile: Tile) -> ShmSegment:
        config, own = lane.channel.config, self.tiles[tile]
        depth, stride, pool = config.depth or 0, rings.copy_stride(config.max_datagram or 0), None
        fill = partial(rings.fill_copy_ring, depth=depth, stride=stride)
        if tile in lane.swaps:  # only at the start, where a failure ends the daemon
            chunks, own.spare = own.spare[:depth], own.spare[depth:]
            fill, stride, pool = (
                partial(rings.fill_swap_ring, chunks=chunks),
                0,
                own.segment.path.name,
            )
        size, plan = rings.ring_size(depth, stride), self._state.interfaces[tile.interface]
        holds_frames = lane.kind == "first" and size > HUGE_PAGE and not pool
        label = labels.of_ring(lane, tile, pool)
        return self.memory.make(layout.RING, size, label, fill, plan, holds_frames=holds_frames)

    def _connect(self, consumer: Consumer, resumed_control: int | None, undo: ExitStack) -> None:
        if resumed_control is None:
            fd = rings.make_control_block(consumer.control_size)
        else:
            fd = os.dup(resumed_control)
        with ExitStack() as unless_connected:
            control = Descriptor(FileIO(fd))
            unless_connected.callback(control.close)
            connection = Connection(control, Mapping(os.fstat(fd).st_size, fd, writable=False))
            unless_connected.pop_all()
        undo.callback(connection.close)

        if resumed_control is None:
            earlier = self.attachments[consumer.succeeds].cursors() if consumer.succeeds else ()
            fill = partial(fill_status, self._state, consumer, earlier)
            label = labels.of_consumer(consumer, identity_of(fd))
            status = self.memory.make(layout.STATUS, status_size(consumer), label, fill)
            undo.callback(status.remove)
            self.add_attachment(consumer, status, label.control)
            undo.callback(self.attachments.pop, consumer.id)
        attachment = self.attachments[consumer.id]
        connection.hand_out(attachment.status, held=True)
        connection.for_reply.append(control.share())
        for _ in consumer.tiles:
            connection.add_doorbell()
        for lane in consumer.lanes:
            for tile, ring in self.rings[lane.id].items():
                connection.hand_out(ring, held=True)
                if tile in lane.swaps:
                    connection.hand_out(self.tiles[tile].segment, held=False)
        attachment.connection = connection

    def add_attachment(
        self, consumer: Consumer, status: ShmSegment, control: tuple[int, int]
    ) -> None:
        held = self.headers(consumer.lanes[0]) if consumer.holds_lane else []
        self.attachments[consumer.id] = Attachment(status, control, held)

    def commit(self, change: Change) -> list[HeldSocket]:
        """Release what the state needs no longer after `change`, which has yet to be applied.

        Returns the sockets that now close.
        """
        successors = {each.succeeds for each in change.consumers}
        for consumer in (each for each in change.consumers if each.state == "away"):
            self._disconnect(consumer)
        for consumer in change.dropped_consumers:
            self._disconnect(consumer)
            self.attachments.pop(consumer.id).status.remove()
            if consumer.name is not None and consumer.id not in successors:
                place = consumer.lanes[0].shard, consumer.name
                self.lost_before[consumer.channel.id].pop(place, None)
        for lane in change.dropped_lanes:
            for tile, ring in self.rings.pop(lane.id).items():
                if tile in lane.swaps:
                    self.tiles[tile].retire(ring)
                else:
                    ring.remove()
        before = list(change.dropped_channels)
        for channel in change.dropped_channels:
            self.lost_before.pop(channel.id, None)
            if pacer := self.pacers.pop(channel.id, None):
                pacer.close()
        for channel in change.channels:
            if (old := self._state.channels.get(channel.config.name)) and old.id == channel.id:
                before.append(old)
        closing = self.sockets.release(key for each in before for key in each.arrangement.sockets)
        for channel in change.channels:
            for key in channel.arrangement.sockets:
                self.sockets.store(key)
                made = self.sockets[key].descriptor.file
                set_marks(made, channel.config)
                set_gro(made, self._state.interfaces[key.reader.interface].settings.gro)
        return closing

    def _disconnect(self, consumer: Consumer) -> None:
        attachment = self.attachments[consumer.id]
        if consumer.holds_lane and attachment.last_cursors is None:
            place = consumer.lanes[0].shard, consumer.name
            self.lost_before[consumer.channel.id][place] += attachment.lost()
        attachment.disconnect()

    def in_use(self) -> set[Path]:
        """What the next daemon needs, to take the consumers back."""
        used = []
        for consumer in self._state.consumers.values():
            used.append(self.attachments[consumer.id].status)
            used += (self.tiles[tile].counters_segment for tile in consumer.channel.tiles)
            for lane in consumer.lanes:
                used += self.rings[lane.id].values()
                for own in (self.tiles[tile] for tile in lane.swaps):
                    used += own.segment, *own.retired
        return {segment.path for segment in used}
