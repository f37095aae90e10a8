"""A port with no daemon: this process stands in for the tile, and fills the ring itself."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Final, Protocol

from tiled import libc
from tiled.abi import layout
from tiled.abi.layout import ConsumerControl, ConsumerStatus, Ring, TileControl, TileStatus
from tiled.abi.protocol import Attach, Attached
from tiled.client.address import Address, received_address
from tiled.client.connection import Connection
from tiled.client.port import Port
from tiled.client.readiness import Readiness
from tiled.client.request import Answer
from tiled.client.view import Descriptors, View
from tiled.shm.mapping import Mapping, write_header

MAX_DATAGRAM: Final = 65507
LONGEST_WAIT: Final = 0.1  # for a pipe, between looks for another thread's `close`
_CONTROL_STRIDE: Final = TileControl.SIZE + layout.SEND_RING_SIZE + layout.SEND_OVERRUN

Sent = list[tuple[bytes, Address]]


class Reader(Protocol):
    """What fills the ring, in place of a tile."""

    @property
    def awaited(self) -> int | None:
        """The descriptor that must become readable before `refill` can add more, if any."""

    def wait(self, seconds: float | None) -> bool:
        """Whether `refill` has something to work on, as soon as it has."""

    def refill(self, deadline: float) -> bool:
        """Add packets, and say whether there were any. Nobody needs the earlier ones any more."""

    def close(self) -> None: ...


class OfflinePort(Port):
    is_offline = True
    reader: Reader

    def __init__(
        self, connection: Connection, status: Mapping, ends: list[socket.socket], sent: Sent | None
    ) -> None:
        super().__init__(connection)
        self._status, self._ends, self._sent = status, ends, sent
        self._lock = threading.RLock()
        self.session.control, self.session.never_waits = 0, 1

    def is_ready(self, minimum: int = 1) -> bool:
        return self.is_closed or bool(self.calls.has_unread()) or self.reader.wait(0.0)

    def longest_sleep(self, since: float) -> float:
        return 0.0 if self.is_ready() else super().longest_sleep(since)

    def watchable(self) -> Readiness:
        with self._lock:
            readiness = super().watchable()
            self._watch_reader()
        return readiness

    def _watch_reader(self) -> None:
        """Keep `Channel.fileno` readable, unless the reader awaits a pipe that is not."""
        if readiness := self.connection.readiness:
            awaited = self.reader.awaited
            readiness.listen_to([] if awaited is None else [awaited])
            self.session.never_waits = awaited is None
            self.calls.update_readiness()

    def wait_for_packets(
        self, deadline: float, since: float, minimum: int = 1, interrupts: int = 0
    ) -> bool:
        with self._lock:
            self.connection.check_open()
            self.unsent_bytes()
            if self.calls.has_unread():
                return True
            self.calls.next_batch(0)  # another thread's batch ends too
            try:
                if self.reader.refill(deadline):
                    return True
            finally:
                self._watch_reader()
        if (left := deadline - time.monotonic()) > 0:
            self.reader.wait(min(left, LONGEST_WAIT))
        return left > 0

    def unsent_bytes(self) -> int:
        """None, since this takes them."""
        with self._lock:
            if not (view := self.connection.view):
                return 0
            tile = TileStatus.at(self._status.address + ConsumerStatus.SIZE)
            head = view.sinks[0].head
            if self._sent is not None:
                self._sent += ((data, received_address(to)) for data, to in view.unsent(head))
            tile.send_taken = head
            tile.send_tail.release(head)
        return 0

    def wait_for_room(self, deadline: float, since: float) -> bool:
        self.connection.check_open()
        return not self.unsent_bytes()

    def close(self, *, flush: bool) -> None:
        self.unsent_bytes()
        super().close(flush=False)
        with self._lock:
            self.reader.close()
            for each in self._ends:
                each.close()


def _segment(stack: ExitStack, kind: int, size: int) -> tuple[int, Mapping]:
    fd = libc.memfd_create("tiled-capture")
    stack.callback(os.close, fd)
    os.ftruncate(fd, size)
    memory = Mapping(size, fd)
    write_header(memory.address, kind, size)
    return fd, memory


def _status_block(stack: ExitStack) -> tuple[int, Mapping]:
    fd, memory = _segment(stack, layout.STATUS, ConsumerStatus.SIZE + TileStatus.SIZE)
    status = ConsumerStatus.at(memory.address)
    status.tiles = status.rings = status.has_cursor = 1
    status.max_datagram = MAX_DATAGRAM
    status.send_ring_size, status.control_stride = layout.SEND_RING_SIZE, _CONTROL_STRIDE
    TileStatus.at(memory.address + ConsumerStatus.SIZE).siblings = 1
    return fd, memory


def open_offline(
    name: str,
    ports: list[int],
    slots: int,
    ring_size: int,
    open_reader: Callable[[Mapping], Reader],
    sent: Sent | None,
) -> OfflinePort:
    """`open_reader` gets the ring's memory. What is sent is added to `sent`, or dropped."""
    with ExitStack() as stack:
        status_fd, status = _status_block(stack)
        control_fd, _ = _segment(stack, layout.CONTROL, ConsumerControl.SIZE + _CONTROL_STRIDE)
        ring_fd, ring = _segment(stack, layout.RING, ring_size)
        Ring.at(ring.address).depth, Ring.at(ring.address).stride = slots, 1
        reader = open_reader(ring)
        (link, link_end), (doorbell, doorbell_end) = socket.socketpair(), socket.socketpair()
        link.setblocking(False)
        stack.enter_context(doorbell)
        reply = Attached("", name, ports, None, False)
        fds = status_fd, control_fd, doorbell.fileno(), ring_fd
        answer = Answer(reply, files := Descriptors(link, fds), View(files, reply, fds))
    connection = Connection(None, Attach(name), 0, math.inf, answer)
    port = OfflinePort(connection, status, [link_end, doorbell_end], sent)
    port.reader = reader
    return port
