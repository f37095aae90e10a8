"""One tile, from its worker's side: its memory, its thread and its mailbox."""

import ctypes
import fcntl
import os
import select
import threading
import time
from array import array
from collections.abc import Callable, Iterable
from typing import Any, Final

from tiled import jit
from tiled.abi import tile as layout
from tiled.abi.counters import BY_FAST, Counters, settle
from tiled.abi.layout import COUNTERS, POOL
from tiled.abi.mmsg import HEADROOM
from tiled.abi.tile import NEVER, Tile
from tiled.config import InterfaceConfig
from tiled.errors import ResourceError
from tiled.host.capabilities import prctl
from tiled.jit.layout import Layout, address_of, offset_of
from tiled.providers.base import TileMemory, TileQueues
from tiled.providers.socket.inbox import count_filled, prepare_inbox
from tiled.shm.mapping import Mapping, map_segment
from tiled.worker.pool import Pool

DRAIN_NS: Final = 1_000_000_000
LAST_READ_SECONDS: Final = 0.02
PR_SET_NAME, PR_SET_TIMERSLACK = 15, 29


def load_loop(provider: str) -> jit.Library:
    return jit.load("tiled.tile.loop", queues=f"tiled.providers.{provider}.native.queues")


def warm_loop(provider: str) -> None:
    jit.warm("tiled.tile.loop", queues=f"tiled.providers.{provider}.native.queues")


class Runner:
    def __init__(
        self, loop: jit.Library, settings: InterfaceConfig, pool: Pool, fds: list[int]
    ) -> None:
        """`fds` are the pool and the counters. The pool's lock lasts as long as its mapping."""
        self.loop, self.settings, self.pool = loop, settings, pool
        fcntl.flock(fds[0], fcntl.LOCK_EX)
        self.memory = map_segment(fds[0], POOL, populate=True)
        self._counters = map_segment(fds[1], COUNTERS)
        self.counters = counters = Counters.at(self._counters.address)
        # What the tile before this one was doing when it died.
        self.lost_some = settle(counters, count_filled(address_of(counters.inbox))) > 0
        self.was_announcing = counters.announcing.load() == counters.published != 0

        self._memory = Mapping(Tile.SIZE)
        self.tile = tile = Tile.at(self._memory.address)
        self.epoll, self.nap_epoll = select.epoll(), select.epoll()
        tile.counters, tile.inbox.messages = self._counters.address, address_of(counters.inbox)
        tile.secret = int.from_bytes(os.urandom(7))
        tile.batch, tile.epoll, tile.epoch = settings.batch, self.epoll.fileno(), 1
        tile.nap_epoll = self.nap_epoll.fileno()
        spins = {"spin": NEVER, "adaptive": 1000 * settings.spin_us, "sleep": 0}
        tile.spin_ns = spins[settings.wait]
        self._mail = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        tile.watchers[self._mail] = layout.MAIL
        for epoll in self.epoll, self.nap_epoll:
            epoll.register(self._mail, select.EPOLLIN)

        self._edits = array("q")
        self._thread: threading.Thread | None = None
        self.spare: list[int] = []  # chunks that neither the card, a slot nor a socket has
        self.outcome: int | None = None

    def count_abandoned(self, abandoned_frames: Callable[[int, int], int]) -> None:
        """What the last worker's queues still held is lost, like what was in its hands."""
        counters = self.counters
        counters.rx_packets[BY_FAST] += abandoned_frames(
            self.chunk(0), counters.rx_packets[BY_FAST]
        )
        self.lost_some |= settle(counters, 0) > 0

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self.outcome is None

    def post(self, action: int, target: int, value: int = 0) -> None:
        self._edits.extend((action, target, value))

    def set(self, record: Layout, **values: int) -> None:
        for field, value in values.items():
            self.post(layout.STORE, address_of(record) + offset_of(type(record), field), value)

    def set_item(self, words: Any, index: int, value: int) -> None:
        self.post(layout.STORE, address_of(words) + 8 * index, value)

    def commit(self) -> None:
        """Have the tile apply what was posted, all between two batches."""
        tile = self.tile
        tile.edits, tile.edit_count = self._edits.buffer_info()[0], len(self._edits) // 3
        self.loop.post_edits(address_of(tile))
        os.eventfd_write(self._mail, 1)
        pause = 20e-6
        while not self.loop.edits_are_applied(address_of(tile)):
            if not self.is_running:
                tile.paused.store(0)
                self.loop.apply_edits(address_of(tile))
            else:
                time.sleep(pause)
                pause = min(2 * pause, 0.005)
        del self._edits[:]

    def set_nap(self, nanoseconds: int) -> None:
        self.counters.nap_ns = nanoseconds
        self.set(self.tile, nap_ns=nanoseconds)
        self.commit()

    def await_reading(self, sockets: Iterable[int]) -> None:
        """Give a running tile a moment to empty sockets that it is about to lose."""
        waiter, deadline = select.poll(), time.monotonic() + LAST_READ_SECONDS
        for fd in sockets if self.is_running else ():
            waiter.register(fd, select.POLLIN)
        while any(events & select.POLLIN for _, events in waiter.poll(0)):
            if time.monotonic() > deadline:
                return
            time.sleep(100e-6)

    def chunk(self, number: int) -> int:
        return self.memory.address + self.pool.offset(number)

    def _marks(self, rings: Iterable[int]) -> tuple[bytearray, int]:
        """How many slots name each chunk, and how many name none."""
        marks = bytearray(self.pool.chunks)
        start = ctypes.addressof(ctypes.c_char.from_buffer(marks))
        geometry = self.pool.stride, self.pool.offset(0), start, len(marks)
        return marks, sum(self.loop.mark_chunks(ring, *geometry) for ring in rings)

    def deal_chunks(self, rings: Iterable[int]) -> TileMemory:
        """Share out the chunks that no slot of these swapping rings names."""
        (marks, strays), pool = self._marks(rings), self.pool
        free, number = [], pool.fixed - 1
        while (number := marks.find(0, number + 1)) >= 0:
            free.append(self.chunk(number))
        if strays or len(free) < pool.staged + pool.receiving:
            raise ResourceError("a pool is damaged. Stop the daemon, and run `tiled clean`.")
        staged, self.spare = free[: pool.staged], free[pool.staged :]
        self._overflow = prepare_inbox(self.tile.inbox, staged, pool.stride, self.settings.tiles)
        for_card, events = self.spare[: pool.receiving], address_of(self.counters.events)
        whole, received = (self.memory.address, self.memory.size), self.counters.rx_packets[BY_FAST]
        return TileMemory(*whole, for_card, self.chunk(0), events, received)

    def take_back(self, ring: int) -> None:
        """The chunks of a swapping ring that is gone."""
        marks, _ = self._marks([ring])
        self.spare += [self.chunk(number) for number, mark in enumerate(marks) if mark]

    def connect(self, queues: TileQueues, interface: int, max_frame: int) -> None:
        del self.spare[: self.pool.receiving]
        self.tile.queues, self.tile.interface = queues.address, interface
        self.tile.max_frame = max_frame
        for fd in queues.wait_fds:
            self.epoll.register(fd, select.EPOLLIN)

    def audit(self, rings: Iterable[int], with_card: Callable[[], list[int]]) -> dict[str, int]:
        """Stop the tile for a moment, and see who has each chunk."""
        self.tile.paused.store(1)
        try:
            self.commit()
            marks, strays = self._marks(rings)
            card = with_card()
            staged = [self.tile.inbox.landings[n].payload for n in range(self.tile.batch)]
        finally:
            self.tile.paused.store(0)
        counts = {"total": len(marks), "slots": len(marks) - marks.count(0)}
        card += map(self.chunk, range(self.pool.fixed))
        free = self.spare + [base - HEADROOM for base in staged]
        for owner, chunks in ("card", card), ("free", free):
            counts[owner] = len(set(chunks))
            for chunk in chunks:
                if (number := self.pool.number_at(chunk - self.memory.address)) is None:
                    strays += 1
                else:
                    marks[number] += 1
        return counts | {"misplaced": strays + len(marks) - marks.count(1)}

    def start(self, name: str, cpu: int | None, prepare: Callable[[], None], ended: int) -> None:
        """Run the loop in a thread, after `prepare`. The eventfd `ended` tells when it returns."""
        self.counters.announcing.store(0)
        self.lost_some = self.was_announcing = False
        prepared = threading.Event()
        failures: list[Exception] = []

        def run() -> None:
            try:
                title = ctypes.create_string_buffer(name.encode())
                prctl(PR_SET_NAME, address_of(title))
                prctl(PR_SET_TIMERSLACK, 1000)
                if cpu is not None:
                    os.sched_setaffinity(0, {cpu})
                prepare()
            except Exception as error:
                failures.append(error)
            prepared.set()
            self.outcome = layout.STOPPED if failures else self.loop.run(address_of(self.tile))
            os.eventfd_write(ended, 1)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        prepared.wait()
        if failures:
            raise failures[0]

    def begin_stop(self) -> None:
        self.set(self.tile, stop_at=time.monotonic_ns() + DRAIN_NS)
        self.commit()

    def join(self) -> None:
        if self._thread:
            self._thread.join()
