"""What the supervisor holds for one consumer: its status and control blocks, and its doorbells."""

import fcntl
import os
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO

from tiled.abi import layout
from tiled.abi.layout import ConsumerControl, ConsumerStatus, Ring, Slot, TileControl, TileStatus
from tiled.jit.layout import address_of
from tiled.shm import rings
from tiled.shm.descriptor import AnyDescriptor, Descriptor
from tiled.shm.mapping import Mapping
from tiled.shm.segment import ShmSegment
from tiled.supervisor.links import refuse_descriptors
from tiled.supervisor.state.model import Consumer, State


def identity_of(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def status_size(consumer: Consumer) -> int:
    return ConsumerStatus.SIZE + len(consumer.tiles) * TileStatus.SIZE


def tile_statuses(status: ShmSegment) -> list[TileStatus]:
    start, tiles = status.address + ConsumerStatus.SIZE, ConsumerStatus.at(status.address).tiles
    return [TileStatus.at(start, index) for index in range(tiles)]


def tile_controls(status: ShmSegment, control: Mapping | None) -> list[TileControl]:
    """None without the control block."""
    header = ConsumerStatus.at(status.address)
    starts = (ConsumerControl.SIZE + index * header.control_stride for index in range(header.tiles))
    return [TileControl.at(control.address + start) for start in starts] if control else []


def cursors_in(
    held: Sequence[Ring], statuses: Sequence[TileStatus], controls: Sequence[TileControl]
) -> list[int]:
    """A consumer's cursor in each ring: its own word where that is possible, else the tile's."""
    known = [tile.cursor.load() for tile in statuses[: len(held)]]
    for index, (control, ring) in enumerate(zip(controls, held, strict=False)):
        if 0 <= known[index] < (cursor := control.cursor.load()) <= ring.head.load():
            known[index] = cursor
    return known


def fill_status(state: State, consumer: Consumer, cursors: Sequence[int], address: int) -> None:
    """With no `cursors`, it starts with the next packet."""
    status, tiles = ConsumerStatus.at(address), consumer.tiles
    status.tiles, status.rings = len(tiles), len(consumer.lanes) * len(consumer.channel.tiles)
    status.has_cursor = consumer.holds_lane
    status.max_datagram = consumer.channel.config.max_datagram or 0
    status.send_ring_size = layout.SEND_RING_SIZE if tiles else 0
    status.control_stride = rings.control_stride(status.send_ring_size)
    for index, tile in enumerate(tiles):
        mine = TileStatus.at(address + ConsumerStatus.SIZE, index)
        mine.first_sibling = index - tile.number
        mine.siblings = state.interfaces[tile.interface].settings.tiles
        mine.cursor.store(cursors[index] if cursors else -1)


@dataclass(eq=False)
class Connection:
    """The part that lasts only while the consumer is attached to this daemon."""

    control: Descriptor[FileIO]
    control_memory: Mapping
    doorbells: list[Descriptor[socket.socket]] = field(default_factory=list)  # the tiles' ends
    for_reply: list[AnyDescriptor] = field(default_factory=list)  # in the order of `Attached`
    link: socket.socket | None = None

    def hand_out(self, segment: ShmSegment, *, held: bool) -> None:
        """A lock tells this daemon and the next that the consumer still has the segment."""
        self.for_reply.append(own := Descriptor(segment.open()))
        with suppress(BlockingIOError):  # another reader's lock will do as well
            fcntl.flock(own, fcntl.LOCK_NB | (fcntl.LOCK_SH if held else fcntl.LOCK_UN))

    def add_doorbell(self) -> None:
        # Unlike an eventfd, a socket can be told not to block in each call, whatever the consumer
        # does to its own end.
        ours, theirs = socket.socketpair()
        with ours:
            self.for_reply.append(Descriptor(theirs))
            refuse_descriptors(ours)
            self.doorbells.append(Descriptor(socket.socket(fileno=ours.detach())))

    def close(self) -> None:
        """The task that serves the link then calls `hang_up`."""
        while self.for_reply:
            self.for_reply.pop().close()
        for doorbell in self.doorbells:
            doorbell.close()
        self.control.close()
        if self.link:
            with suppress(OSError):
                self.link.shutdown(socket.SHUT_RD)

    def hang_up(self) -> None:
        """Tell a consumer that is still there, even one that sleeps."""
        if self.link:
            with suppress(OSError):
                self.link.shutdown(socket.SHUT_RDWR)
        rings.wake_consumer(self.control_memory, layout.HUNG_UP)


@dataclass(eq=False)
class Attachment:
    status: ShmSegment
    control_identity: tuple[int, int]
    rings: list[Ring]  # of the lane that it holds, if it does
    connection: Connection | None = None
    last_cursors: list[int] | None = None  # once it is away

    def _tiles(self) -> list[TileStatus]:
        return tile_statuses(self.status)

    def _header(self) -> ConsumerStatus:
        return ConsumerStatus.at(self.status.address)

    @property
    def control_memory(self) -> Mapping | None:
        return self.connection.control_memory if self.connection else None

    def _controls(self) -> list[TileControl]:
        return tile_controls(self.status, self.control_memory)

    @property
    def missed(self) -> int:
        """Packets for its name or its earlier attachment that its rings never held."""
        return self._header().missed - self._header().missed_booked

    @missed.setter
    def missed(self, count: int) -> None:
        """The count that the consumer reads never goes down."""
        header, change = self._header(), count - self.missed
        header.missed += max(change, 0)
        header.missed_booked -= min(change, 0)

    def offered(self) -> int:
        """The packets that its rings have taken or dropped since it was placed."""
        return sum(
            ring.head.load() - mine.cursor.load() + ring.dropped.load() - mine.dropped_before
            for ring, mine in zip(self.rings, self._tiles(), strict=False)
        )

    def place(self, index: int) -> None:
        """What `tile.mailbox` does for a new consumer, for a tile that is not running."""
        mine, ring = self._tiles()[index], self.rings[index]
        if mine.placed.load():
            return
        head, slots = ring.head.load(), address_of(ring) + Ring.SIZE
        wanted = mine.cursor.load() if mine.cursor.load() >= 0 else head
        cursor = min(max(wanted, head - ring.depth), head)
        while cursor < head and Slot.at(slots, cursor % ring.depth).sequence.load() != cursor:
            cursor += 1
        mine.overwritten, mine.dropped_before = max(0, cursor - wanted), ring.dropped.load()
        mine.cursor.store(cursor)
        mine.placed.store(1)

    def cursors(self) -> list[int]:
        """As far as they are known and possible. Below 0 if no tile has placed it yet."""
        if self.last_cursors is not None:
            return self.last_cursors
        return cursors_in(self.rings, self._tiles(), self._controls())

    def unread(self) -> list[tuple[int, int]]:
        """For each ring, how many packets wait, and its depth."""
        pairs = zip(self.rings, self.cursors(), strict=True)
        return [(min(r.head.load() - at, r.depth), r.depth) for r, at in pairs if at >= 0]

    def lost(self) -> Counter[str]:
        """Since it attached; or, while it is away, since it left."""
        lost = Counter(overwritten=self.missed)
        for ring, mine, cursor in zip(self.rings, self._tiles(), self.cursors(), strict=False):
            if self.last_cursors is None and mine.placed.load():
                lost["ring_full"] += ring.dropped.load() - mine.dropped_before
                lost["overwritten"] += mine.overwritten
            elif cursor >= 0:
                lost["overwritten"] += max(0, ring.head.load() - ring.depth - cursor)
        return lost

    def lost_by_socket(self) -> Counter[str]:
        """For a socket under `tiled exec`."""
        lost = self.lost()
        return Counter(
            ring_full=lost["ring_full"],
            unread=lost["overwritten"],
            unsent=sum(sum(list(e.send_dropped)[: len(layout.TX_DROPS)]) for e in self._tiles()),
        )

    @property
    def upstream_lost(self) -> int:
        return self._header().upstream_lost

    def add_upstream_lost(self, count: int) -> None:
        self._header().upstream_lost += count

    def has_unsent(self) -> bool:
        pairs = zip(self._controls(), self._tiles(), strict=False)
        return any(control.send_head.load() != mine.send_tail.load() for control, mine in pairs)

    def disconnect(self) -> None:
        self.last_cursors = self.cursors()
        for mine, cursor in zip(self._tiles(), self.last_cursors, strict=False):
            mine.cursor.store(cursor)
        if self.connection:
            self.connection.close()
        self.connection = None
