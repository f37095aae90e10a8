"""One attachment to one daemon: its descriptors, and its memory mapped into one range.

The range is unmapped when the last batch or array that looks into it is gone.
"""

import copy
import ctypes
import fcntl
import math
import os
import select
import socket
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tiled.abi import layout
from tiled.abi.layout import ConsumerControl, ConsumerStatus, Ring, Send, TileControl, TileStatus
from tiled.abi.protocol import Attached
from tiled.abi.session import HEADER_BYTES, OBSERVER_ROOM, RxRing, TxRing
from tiled.client.calls import Builtins
from tiled.errors import ProtocolError
from tiled.jit.layout import address_of, round_up
from tiled.shm.mapping import HUGE_PAGE, Mapping, map_segment, read_header


class _ReadOnly:
    """Shows memory to NumPy in a way that cannot be made writable."""

    def __init__(self, memory: Mapping) -> None:
        self.memory = memory
        self.__array_interface__ = {
            "version": 3,
            "data": (memory.address, True),
            "shape": (memory.size,),
            "typestr": "|u1",
        }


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
    def __init__(self, link: socket.socket, reply: Attached, fds: list[int]) -> None:
        """It takes over `link`, and copies those of `fds` that it keeps."""
        self.link, self.reply = link, reply
        self._status_memory = map_segment(fds[0], layout.STATUS, writable=False)
        self.status = status = ConsumerStatus.at(self._status_memory.address)
        self._control_memory = Mapping(os.fstat(fds[1]).st_size, fds[1])
        try:
            self._map(_rings(iter(fds[2 + status.tiles :]), status.rings))
        except StopIteration:
            raise ProtocolError("the daemon sent fewer descriptors than it has rings") from None
        self._lock, self.control = (open(os.dup(fd), "rb", buffering=0) for fd in fds[:2])  # noqa: SIM115
        self.doorbells = [socket.socket(fileno=os.dup(fd)) for fd in fds[2 : 2 + status.tiles]]
        self.sinks = (TxRing * status.tiles)(*map(self._sink, range(status.tiles)))
        self.waiter = select.poll()
        for each in link, *self.doorbells:
            self.waiter.register(each, select.POLLIN)

    def _tile_status(self, index: int) -> TileStatus:
        return TileStatus.at(self._status_memory.address + ConsumerStatus.SIZE, index)

    def _tile_control(self, index: int) -> TileControl:
        return TileControl.at(
            self._control_memory.address + ConsumerControl.SIZE + index * self.status.control_stride
        )

    def _map(self, rings: list[tuple[int, int]]) -> None:
        facts = {fd: os.fstat(fd) for pair in rings for fd in pair}
        unique = {(each.st_dev, each.st_ino): fd for fd, each in facts.items()}
        observes = bool(rings) and not self.status.has_cursor
        sizes = [round_up(facts[fd].st_size, HUGE_PAGE) for fd in unique.values()]
        self.memory = Mapping(sum(sizes) + HUGE_PAGE + observes * OBSERVER_ROOM, writable=False)
        self.origin, places = self.memory.address, {}
        at = round_up(self.origin, HUGE_PAGE)
        for (identity, fd), size in zip(unique.items(), sizes, strict=True):
            self.memory.place(at, facts[fd].st_size, fd)
            places[identity], at = at, at + size
        self.scratch = at - self.origin if observes else 0
        if observes:
            self.memory.place(at, OBSERVER_ROOM, writable=True)
        self.pool: NDArray[np.uint8] = np.asarray(_ReadOnly(self.memory))

        self.sources, self.dropped_before = (RxRing * len(rings))(), []
        for index, (source, pair) in enumerate(zip(self.sources, rings, strict=True)):
            source.ring, base = (places[facts[fd].st_dev, facts[fd].st_ino] for fd in pair)
            ring = Ring.at(source.ring)
            source.mask, source.base = ring.depth - 1, base - self.origin
            source.cursor, dropped = ring.head.load(), ring.dropped.load()
            if not observes:
                mine = self._tile_status(index)
                source.cursor, dropped = mine.cursor.load(), mine.dropped_before - mine.overwritten
                source.release = address_of(self._tile_control(index).cursor)
                source.first_sibling, source.after_loss = mine.first_sibling, mine.overwritten > 0
            source.head = source.cursor
            self.dropped_before.append(dropped)

    def _sink(self, index: int) -> TxRing:
        mine, control = self._tile_status(index), self._tile_control(index)
        sink = TxRing(head=control.send_head.load(), size=self.status.send_ring_size, rang_for=-1)
        sink.control, sink.ring = address_of(control), address_of(control) + TileControl.SIZE
        sink.status, sink.siblings = address_of(mine), mine.siblings
        sink.doorbell = self.doorbells[index].fileno()
        return sink

    def carry_on_from(self, earlier: "View") -> None:
        """Take over the positions of an uninstalled view of the same rings and control block."""
        for source, old in zip(self.sources, earlier.sources, strict=True):
            source.cursor = source.head = old.cursor
            source.after_loss = old.after_loss
        for sink, old_sink in zip(self.sinks, earlier.sinks, strict=True):
            sink.head = old_sink.head
        self.dropped_before = earlier.dropped_before

    def keep_range(self) -> None:
        """Map zeros in place of unmapping: arrays from compiled code hold no reference to it."""
        memory = self.memory
        memory.close.detach()
        blank = copy.copy(memory).place  # a finalizer must not refer to its object
        memory.close = weakref.finalize(memory, blank, memory.address, memory.size)
        memory.close.atexit = False

    def install(self, calls: Builtins) -> None:
        """The counts come last: another thread may call in between any two of these lines."""
        session, asleep, unreleased = calls.session, 0, 0
        if session.is_shared:
            self.keep_range()
        session.origin, session.scratch = self.origin, self.scratch
        session.sources, session.sinks = address_of(self.sources), address_of(self.sinks)
        session.max_datagram, session.doorbell_failed = self.status.max_datagram, 0
        session.has_interfaces = any(sink.siblings < len(self.sinks) for sink in self.sinks)
        if not self.reply.resumed:
            ctypes.memset(address_of(session.heard), 0, len(session.heard))
        if self.status.has_cursor:
            asleep = address_of(ConsumerControl.at(self._control_memory.address).asleep)
            if self.reply.resumed:  # we may have read on while the daemon was away
                unreleased = ctypes.c_int64((1 << len(self.sources)) - 1).value
        calls.use_rings(len(self.sources), len(self.sinks), unreleased, asleep)

    @staticmethod
    def uninstall(calls: Builtins) -> None:
        calls.use_rings(0, 0, 0, 0)

    def lost(self) -> int:
        rings = (Ring.at(source.ring) for source in self.sources)
        return sum(ring.dropped.load() for ring in rings) - sum(self.dropped_before)

    def unread(self) -> int:
        return sum(Ring.at(each.ring).head.load() - each.cursor for each in self.sources)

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

    def drain_doorbells(self) -> None:
        for doorbell in self.doorbells:
            with suppress(OSError):
                doorbell.recv(4096, socket.MSG_DONTWAIT)

    def give_up_place(self) -> None:
        """Tell the next daemon not to wait for us. Our mapping would keep the lock otherwise."""
        with suppress(OSError, ValueError):
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def close_descriptors(self) -> None:
        self._lock.close()
        self.control.close()
        for each in self.link, *self.doorbells:
            each.close()
