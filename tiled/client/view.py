"""One attachment to one daemon: its descriptors, and its memory as compiled code reads it."""

import ctypes
import fcntl
import math
import os
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from tiled.abi import layout
from tiled.abi.layout import ConsumerControl, ConsumerStatus, Ring, Send, TileControl, TileStatus
from tiled.abi.protocol import Attached
from tiled.abi.session import HEADER_BYTES, Reading, RxRing, Sending, TxRing
from tiled.client.frames import Frames, identity_of, region_of, scratch_region
from tiled.errors import ProtocolError
from tiled.jit.layout import address_of, round_up
from tiled.shm.mapping import Mapping, map_segment, read_header


class Descriptors:
    """Those that stay open while a consumer is attached. It takes `link`, and copies the rest."""

    def __init__(self, link: socket.socket, fds: Sequence[int]) -> None:
        read_header(fds[0], layout.STATUS)
        tiles = ConsumerStatus.from_buffer_copy(os.pread(fds[0], ConsumerStatus.SIZE, 0)).tiles
        self.link = link
        self.control = open(os.dup(fds[1]), "rb", buffering=0)  # noqa: SIM115
        self.doorbells = [socket.socket(fileno=os.dup(fd)) for fd in fds[2 : 2 + tiles]]

    def is_cut_off(self) -> bool:
        """The daemon sends nothing after its reply, so a readable link means that it has gone."""
        try:
            self.link.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def ring_doorbells(self) -> None:
        for doorbell in self.doorbells:
            with suppress(OSError):
                doorbell.send(b"\0", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self.control.close()
        for each in self.link, *self.doorbells:
            each.close()


def _rings(fds: Iterator[int], count: int) -> list[tuple[int, int]]:
    """Each ring's descriptor, with that of whatever holds its chunks."""
    found = []
    for _ in range(count):
        ring = next(fds)
        read_header(ring, layout.RING)
        if Ring.from_buffer_copy(os.pread(ring, Ring.SIZE, 0)).stride:
            found.append((ring, ring))
        else:
            read_header(pool := next(fds), layout.POOL)
            found.append((ring, pool))
    return found


class View:
    """Its memory is unmapped when it goes, but for the `frames` that a batch still holds."""

    def __init__(self, descriptors: Descriptors, reply: Attached, fds: Sequence[int]) -> None:
        self.descriptors = descriptors
        self._status_memory = map_segment(fds[0], layout.STATUS, writable=False)
        self._lock = open(os.dup(fds[0]), "rb", buffering=0)  # noqa: SIM115  (as that mapping's)
        self.status = status = ConsumerStatus.at(self._status_memory.address)
        self._control_memory = Mapping(os.fstat(fds[1]).st_size, fds[1])
        self.control = self._control_memory.address if status.has_cursor else 0
        try:
            rings = _rings(iter(fds[2 + status.tiles :]), status.rings)
        except StopIteration:
            raise ProtocolError("the daemon sent fewer descriptors than it has rings") from None
        self._map(rings, from_start=reply.handed_over)
        self.sinks = sinks = (TxRing * status.tiles)(*map(self._sink, range(status.tiles)))
        has_interfaces = any(sink.siblings < len(sinks) for sink in sinks)
        self.sending = Sending(len(sinks), address_of(sinks), status.max_datagram, has_interfaces)

    def _tile_status(self, index: int) -> TileStatus:
        return TileStatus.at(self._status_memory.address + ConsumerStatus.SIZE, index)

    def _tile_control(self, index: int) -> TileControl:
        return TileControl.at(
            self._control_memory.address + ConsumerControl.SIZE + index * self.status.control_stride
        )

    def _map(self, rings: list[tuple[int, int]], *, from_start: bool) -> None:
        """An observer starts with the next packet, or in a remade channel `from_start`."""
        self.is_observer = bool(rings) and not self.status.has_cursor
        self._chunks = region_of([chunks for _, chunks in rings])
        self.region = scratch_region() if self.is_observer else self._chunks
        self.frames, self._swap_rings = Frames(self.region), []
        self.sources, self._dropped_before = (RxRing * len(rings))(), 0
        for index, (source, (fd, chunks)) in enumerate(zip(self.sources, rings, strict=True)):
            source.ring = base = self._chunks.places[identity_of(chunks)]
            if fd != chunks:
                self._swap_rings.append(map_segment(fd, layout.RING, writable=False, populate=True))
                source.ring = self._swap_rings[-1].address
            ring = Ring.at(source.ring)
            source.mask, source.base = ring.depth - 1, base - self.frames.origin
            if not self.is_observer:
                mine = self._tile_status(index)
                source.cursor, source.first_sibling = mine.cursor.load(), mine.first_sibling
                source.release = address_of(self._tile_control(index).cursor)
                source.after_loss = mine.overwritten > 0
                self._dropped_before += mine.dropped_before - mine.overwritten
            elif not from_start:
                source.cursor = ring.head.load()
                self._dropped_before += ring.dropped.load()
            source.head = source.cursor
        if self.status.missed:
            self.mark_loss()
        scratch = layout.PAGE if self.is_observer else 0
        places = address_of(self.sources), self.frames.origin, scratch
        self.reading = Reading(len(rings), *places, id(self.frames))

    def _sink(self, index: int) -> TxRing:
        mine, control = self._tile_status(index), self._tile_control(index)
        sink = TxRing(head=control.send_head.load(), size=self.status.send_ring_size, rang_for=-1)
        sink.control, sink.ring = address_of(control), address_of(control) + TileControl.SIZE
        sink.status, sink.siblings = address_of(mine), mine.siblings
        sink.doorbell = self.descriptors.doorbells[index].fileno()
        return sink

    def reconnect(self, descriptors: Descriptors) -> Descriptors:
        """To a daemon that has the same memory. Returns the earlier ones, to be closed."""
        earlier, self.descriptors = self.descriptors, descriptors
        for sink, doorbell in zip(self.sinks, descriptors.doorbells, strict=True):
            sink.doorbell, sink.rang_for = doorbell.fileno(), -1
        return earlier

    def mark_loss(self) -> None:
        """The next packet of each ring gets AFTER_LOSS."""
        for source in self.sources:
            source.after_loss = 1

    def lost(self) -> int:
        dropped = sum(Ring.at(source.ring).dropped.load() for source in self.sources)
        return dropped - self._dropped_before + self.status.missed

    def arrived(self) -> int:
        rings = (Ring.at(source.ring) for source in self.sources)
        return sum(ring.head.load() + ring.dropped.load() for ring in rings)

    def unread(self) -> int:
        return sum(Ring.at(each.ring).head.load() - each.cursor for each in self.sources)

    def release_all(self) -> None:
        """Of rings that have ended: tell the daemon that each packet is read or counted."""
        for source in self.sources if self.control else ():
            ctypes.c_int64.from_address(source.release).value = Ring.at(source.ring).head.load()

    def send_drops(self) -> Counter[str]:
        drops: Counter[str] = Counter()
        for sink in self.sinks:
            counts = TileStatus.at(sink.status).send_dropped
            drops.update(dict(zip(layout.SEND_DROPS, counts, strict=False)))
        return drops

    def unsent_bytes(self) -> int:
        return sum(sink.head - TileStatus.at(sink.status).send_tail.load() for sink in self.sinks)

    def unsent(self, end: float = math.inf) -> Iterator[tuple[bytes, bytes]]:
        """The payload and header of each datagram that no tile has taken."""
        for sink in self.sinks:
            position = TileStatus.at(sink.status).send_taken
            while position < min(sink.head, end):
                record = sink.ring + position % sink.size
                length = Send.at(record).length
                yield (
                    ctypes.string_at(record + Send.SIZE, length),
                    ctypes.string_at(record, HEADER_BYTES),
                )
                position += round_up(Send.SIZE + length, layout.SEND_ALIGN)

    def give_up_place(self) -> None:
        """Tell the daemon, and the next, not to wait for us. A mapping would keep the lock."""
        with suppress(OSError, ValueError):
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def close(self) -> None:
        self._lock.close()
        self.descriptors.close()

    def disown(self) -> None:
        """In the child of a fork, where the frames of the parent's other threads may hold it."""
        self.close()
        for memory in self._status_memory, self._control_memory, *self._swap_rings:
            memory.place(memory.address, memory.size, writable=True)
        del self._chunks, self.region
