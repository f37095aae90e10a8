"""All that the state needs of the host: reserved before a change, and released after it."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from io import FileIO
from pathlib import Path

from tiled import libc
from tiled.abi import layout
from tiled.abi.counters import GroupCount
from tiled.abi.layout import Ring
from tiled.jit.arena import Arena
from tiled.providers.socket.ports import options_of
from tiled.shm import rings
from tiled.shm.descriptor import Descriptor
from tiled.shm.mapping import HUGE_PAGE, Mapping
from tiled.shm.segment import ShmSegment
from tiled.supervisor.resources import labels
from tiled.supervisor.resources.absences import Absences
from tiled.supervisor.resources.attachments import (
    Attachment,
    Connection,
    fill_status,
    identity_of,
    status_size,
)
from tiled.supervisor.resources.boards import Boards
from tiled.supervisor.resources.handlers import Handlers
from tiled.supervisor.resources.lingering import Lingering
from tiled.supervisor.resources.memory import Memory, TileSegments
from tiled.supervisor.resources.remnants import Remnant
from tiled.supervisor.resources.sockets import HeldSocket, Sockets
from tiled.supervisor.state.interfaces import Tile
from tiled.supervisor.state.model import Change, Consumer, Lane, OpenChannel, State

Losses = defaultdict[tuple[int, str | None], Counter[str]]  # by shard and name


def map_again(ring: ShmSegment) -> Mapping:
    """A mapping that outlasts the segment's own."""
    return Mapping(ring.memory.size, ring.descriptor.fileno(), writable=False)


class Holdings:
    """Each table is by the id of what it is for. What was adopted is there before its change."""

    def __init__(self, state: State, memory: Memory, sockets: Sockets, arena: Arena) -> None:
        self._state, self.memory, self.sockets = state, memory, sockets
        self.handlers, self.boards = Handlers(memory, arena), Boards(state)
        self.tiles: dict[Tile, TileSegments] = {}
        self.rings: dict[str, dict[Tile, ShmSegment]] = {}
        self.attachments: dict[str, Attachment] = {}
        self.pacers: dict[str, Descriptor[FileIO]] = {}
        self.remnants: dict[str, list[Remnant]] = {}  # by their heirs; by "" if those have left
        self.lingering, self.absences = Lingering(state), Absences(state, self.headers)
        # What each channel's consumers had lost when they left.
        self.lost_before: defaultdict[str, Losses] = defaultdict(lambda: defaultdict(Counter))
        self.lost_by_sockets: defaultdict[int, Counter[str]] = defaultdict(Counter)  # by inode

    def headers(self, lane: Lane) -> list[Ring]:
        return [Ring.at(ring.address) for ring in self.rings[lane.id].values()]

    def reserve(self, change: Change, control: int | None = None) -> None:
        """All of it or none. `control` is the control block that a returning process brings."""
        with ExitStack() as undo:
            with self.sockets.binding():
                for channel in change.new_channels:
                    self._reserve_channel(channel, undo)
            for lane in (lane for lane in change.lanes if lane.id not in self.rings):
                self.rings[lane.id] = {}
                undo.callback(self.rings.pop, lane.id)
                for tile in lane.channel.tiles:
                    self.rings[lane.id][tile] = ring = self._make_ring(lane, tile)
                    undo.callback(ring.remove)
            for consumer in (each for each in change.consumers if each.state == "attached"):
                self._connect(consumer, control, undo)
            for consumer in change.handed_over().values():
                self._keep_place(consumer, undo)
            for consumer in change.relabelled:
                attachment = self.attachments[consumer.id]
                label = labels.of_consumer(consumer, attachment.control_identity)
                attachment.status.relabel(label.encode(), status_size(consumer))
            for channel in change.new_channels:  # last, since open sockets show it at once
                for key in channel.arrangement.sockets:
                    merges = self._state.interfaces[key.reader.interface].settings.gro
                    self.sockets.set_options(key, options_of(channel.config, merges), undo)
            undo.pop_all()

    def _reserve_channel(self, channel: OpenChannel, undo: ExitStack) -> None:
        for key in channel.arrangement.sockets:
            is_new = self.sockets.acquire(key)
            undo.callback(self.sockets.undo_acquire, key)
            if is_new and (index := self.sockets[key].count_index) is not None:
                for own in self.tiles.values():
                    own.counters.groups[index] = GroupCount()
        self.handlers.reserve(channel, undo)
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

    def _make_status(
        self, consumer: Consumer, cursors: Sequence[int], control: tuple[int, int], undo: ExitStack
    ) -> Attachment:
        fill = partial(fill_status, self._state, consumer, cursors)
        label = labels.of_consumer(consumer, control)
        status = self.memory.make(layout.STATUS, status_size(consumer), label, fill)
        undo.callback(status.remove)
        self.add_attachment(consumer, status, control)
        undo.callback(self.attachments.pop, consumer.id)
        return self.attachments[consumer.id]

    def _keep_place(self, heir: Consumer, undo: ExitStack) -> None:
        """In a remade channel, from its first packet on."""
        missed = upstream_lost = 0
        if old := self._state.consumers.get(heir.succeeds or ""):  # else adoption has done this
            had, lane = self.attachments[old.id], old.lanes[0].id if old.holds_lane else ""
            held = [map_again(ring) for ring in self.rings.get(lane, {}).values()]
            control = had.control_memory
            remnant = Remnant(old.id, old.user, had.status, had.control_identity, held, control)
            remnant.was_read = not old.known_as
            self.remnants[heir.id] = [*self.remnants.get(old.id, ()), remnant]
            undo.callback(self.remnants.pop, heir.id)
            missed = had.missed if old.known_as or old.state == "away" else 0
            upstream_lost = had.upstream_lost if old.known_as else 0
        identities = {each.id: each.control_identity for each in self.remnants[heir.id]}
        control_identity = identities.get(heir.known_as or "", (0, 0))
        cursors = [0] * len(heir.tiles) * heir.holds_lane
        attachment = self._make_status(heir, cursors, control_identity, undo)
        attachment.missed = missed
        attachment.add_upstream_lost(upstream_lost)

    def _connect(self, consumer: Consumer, brought: int | None, undo: ExitStack) -> None:
        is_new = consumer.id not in self.attachments
        if is_new:
            fd = rings.make_control_block(consumer.control_size)
        else:
            assert brought is not None
            fd = os.dup(brought)
        with ExitStack() as unless_connected:
            control = Descriptor(FileIO(fd))
            unless_connected.callback(control.close)
            connection = Connection(control, Mapping(os.fstat(fd).st_size, fd))
            unless_connected.pop_all()
        undo.callback(connection.close)

        if not is_new:
            attachment = self.attachments[consumer.id]
        elif earlier := self.attachments.get(consumer.succeeds or ""):
            attachment = self._make_status(consumer, earlier.cursors(), identity_of(fd), undo)
            is_away = earlier.last_cursors is not None  # the tile counts what that one missed
            attachment.missed = earlier.missed if is_away else earlier.lost().total()
            if consumer.known_as:
                attachment.add_upstream_lost(earlier.upstream_lost)
            for remnant in self.remnants.get(consumer.succeeds or "", ()):
                if brought is not None and remnant.control_identity == identity_of(brought):
                    remnant.control = Mapping(os.fstat(brought).st_size, brought, writable=False)
        else:
            attachment = self._make_status(consumer, (), identity_of(fd), undo)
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
        for lane in change.lanes:
            self.absences.lane_opens(lane)
        for consumer in change.consumers:
            if consumer.state == "away" and not consumer.succeeds:
                self._disconnect(self._state.consumers[consumer.id])
        ended = self._release_consumers(change)
        self._release_lanes(change, ended)
        for consumer, segments in ended.items():
            self.lingering.remove(consumer.user, segments)
        self._pass_on_remnants(change)
        self.handlers.commit(change)
        return self._release_channels(change)

    def _release_consumers(self, change: Change) -> dict[Consumer, list[ShmSegment]]:
        """Returns the segments that each may still have mapped."""
        successors, handed_over = {each.succeeds for each in change.consumers}, change.handed_over()
        ended: dict[Consumer, list[ShmSegment]] = {}
        for consumer in change.dropped_consumers:
            is_ousted = consumer.state == "away" or change.access is not None
            if consumer.program:
                self._book_socket(consumer, consumer.program.inode, consumer.id in successors)
            elif consumer.holds_lane and is_ousted and consumer.id not in successors:
                self.absences.place_is_lost(consumer, self.attachments[consumer.id])
            self._disconnect(consumer)
            status = self.attachments.pop(consumer.id).status
            ended[consumer] = [] if consumer.id in handed_over else [status]
            if consumer.name is not None and consumer.id not in successors:
                place = consumer.lanes[0].shard, consumer.name
                self.lost_before[consumer.channel.id].pop(place, None)
        for heir in (each for each in handed_over.values() if each.state == "away"):
            self.attachments[heir.id].disconnect()
        return ended

    def _book_socket(self, consumer: Consumer, inode: int, has_successor: bool) -> None:
        """With no successor, what waits in its rings is lost too."""
        attachment, lost = self.attachments[consumer.id], self.lost_by_sockets[inode]
        if not (has_successor and consumer.known_as):  # else that one has taken the counts over
            lost += attachment.lost_by_socket()
        if not has_successor:
            lost["unread"] += sum(waiting for waiting, _ in attachment.unread())
            lost["unread"] += sum(each.unread() for each in self.remnants.get(consumer.id, ()))

    def _release_lanes(self, change: Change, ended: dict[Consumer, list[ShmSegment]]) -> None:
        payers = {lane: each for each in ended for lane in each.lanes if not each.user.is_admin}
        payers |= {lane: each for each in ended if each.bound for lane in self._first_lanes(each)}
        for lane in change.dropped_lanes:
            self.absences.lane_closes(lane)
            for tile, ring in self.rings.pop(lane.id).items():
                if tile in lane.swaps:
                    self.tiles[tile].retire(ring)
                elif lane in payers:
                    ended[payers[lane]].append(ring)
                else:
                    ring.remove()

    def _first_lanes(self, consumer: Consumer) -> list[Lane]:
        lanes = self._state.lanes_of_channel.of(consumer.channel.id)
        return [lane for lane in lanes if lane.kind == "first"]

    def _pass_on_remnants(self, change: Change) -> None:
        """Only the one by which a returning process is known keeps its name in /dev/shm."""
        heirs = {each.succeeds: each for each in change.consumers}
        for consumer in change.dropped_consumers:
            left, heir = self.remnants.pop(consumer.id, []), heirs.get(consumer.id)
            if left and not (heir and heir.id in self.remnants):
                self.remnants.setdefault(heir.id if heir else "", []).extend(left)
        changed = [(each.id, each.known_as) for each in (*change.consumers, *change.relabelled)]
        for id, known_as in ("", None), *changed:
            for remnant in self.remnants.get(id, ()):
                if remnant.id != known_as:
                    remnant.status.unlink()

    def _release_channels(self, change: Change) -> list[HeldSocket]:
        remade = {each.config.name: each.id for each in change.channels}
        before = list(change.dropped_channels)
        for channel in change.dropped_channels:
            losses = self.lost_before.pop(channel.id, None)
            if losses and channel.config.name in remade:
                self.lost_before[remade[channel.config.name]] = losses
            if pacer := self.pacers.pop(channel.id, None):
                pacer.close()
        for channel in change.channels:
            if (old := self._state.channels.get(channel.config.name)) and old.id == channel.id:
                before.append(change.part.before if change.part else old)
        closing = self.sockets.release(key for each in before for key in each.arrangement.sockets)
        for channel in change.new_channels:
            for key in channel.arrangement.sockets:
                self.sockets.store(key)
        return closing

    def _disconnect(self, consumer: Consumer) -> None:
        """Its losses so far go into the channel's books, unless its successor has yet to hear."""
        attachment = self.attachments[consumer.id]
        if consumer.holds_lane and attachment.last_cursors is None and not consumer.program:
            lost = attachment.lost()
            attachment.missed = lost.total() if consumer.known_as else 0
            if not consumer.known_as:
                self.lost_before[consumer.channel.id][consumer.lanes[0].shard, consumer.name] += (
                    lost
                )
        attachment.disconnect()

    def is_alive(self, consumer: Consumer) -> bool:
        """Whether the process of a returning consumer still holds the lock on a status block."""
        if consumer.known_as:
            return any(each.status.is_held() for each in self.remnants.get(consumer.id, ()))
        return self.attachments[consumer.id].status.is_held()

    def sweep_remnants(self) -> None:
        """Count what is left in those that no process needs any more, and release them."""
        for id, remnants in list(self.remnants.items()):
            for remnant in [each for each in remnants if each.is_final]:
                if remnant.status.is_held():
                    continue
                if id:
                    self.attachments[id].missed += remnant.unread()
                next(iter(self.tiles.values())).counters.abandoned_sends += remnant.unsent()
                self.lingering.remove(remnant.user, [remnant.status])
                remnants.remove(remnant)
            if not remnants:
                del self.remnants[id]

    def in_use(self) -> set[Path]:
        """What the next daemon needs, to take the consumers back."""
        used = []
        for consumer in self._state.consumers.values():
            used.append(self.attachments[consumer.id].status)
            used += (each.status for each in self.remnants.get(consumer.id, ()))
            used += (self.tiles[tile].counters_segment for tile in consumer.channel.tiles)
            for lane in consumer.lanes:
                used += self.rings[lane.id].values()
                for own in (self.tiles[tile] for tile in lane.swaps):
                    used += own.segment, *own.retired
        attached = (each.channel.config.name for each in self._state.consumers.values())
        return {segment.path for segment in used} | set(self.handlers.in_use(attached))
