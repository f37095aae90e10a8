"""Has the tiles put packets' data straight into an assembly's blocks. See `tiled.abi.placing`.

The next few blocks' buffers are on *offer* to the tiles. A buffer in which they have put data that
the assembly has yet to deal with is never written or handed over: its block moves to another.
"""

import ctypes
import logging
import math
import mmap
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final

import numpy as np

from tiled.abi.placing import LARGEST_BOARD, SHORTEST_HOLE
from tiled.blocks import layout as b
from tiled.blocks.block import SPARE, BoardBuffer
from tiled.blocks.layout import Assembly, Board, Format, Geometry
from tiled.blocks.library import library
from tiled.blocks.placers import KINDS, Placer
from tiled.errors import TiledError
from tiled.jit.layout import address_of, offset_of, round_up
from tiled.port import Batch, Channel, close_board, lend, open_board, port_of
from tiled.shm.mapping import HUGE_PAGE, Mapping

log = logging.getLogger("tiled")

LONGEST_PIECE: Final = 9000
RETRY_SECONDS, LONGEST_RETRY = 1.0, 60.0
STUCK_SECONDS: Final = 5.0  # after which a row is taken to have been claimed by a tile that died


def _blocks_ahead(state: Assembly) -> int:
    """Enough for a whole batch; 0 if a narrow counter could not tell so many apart."""
    batch, block = b.BATCH * min(state.payload, LONGEST_PIECE), state.packets * state.payload
    ahead = min(math.ceil(batch / block) + 1, b.OFFERS - 1)
    counts = (ahead + 1) * state.packets * state.step // state.sources
    return ahead if state.bits == 64 or counts < 1 << state.bits - 1 else 0


def _geometry(state: Assembly, kind: int, ahead: int) -> Geometry:
    block = state.packets * state.payload
    made = Geometry(kind, state.packets, state.payload, state.first, state.step, state.sources)
    made.bits, made.buffers = state.bits, min(state.window + SPARE + ahead, 255)
    made.buffers_at = round_up(Board.SIZE + 8 * made.buffers * state.packets, HUGE_PAGE)
    made.stride = round_up(block, mmap.PAGESIZE)
    return made


class Offers:
    """One board, and what each of its buffers is used for."""

    def __init__(self, state: Assembly, memory: Mapping, geometry: Geometry, shape: Format) -> None:
        self._state, self._code, self._address = state, library(), address_of(state)
        self.board, self.geometry, self._memory = Board.at(memory.address), geometry, memory
        self._ahead = _blocks_ahead(state)
        content: Any = (ctypes.c_char * memory.size).from_address(memory.address)
        content.owner = memory  # a block keeps it mapped
        self._content, self._taken = content, np.zeros(geometry.buffers * state.packets, np.int64)
        self._unused = list(range(geometry.buffers))
        self._offered: dict[int, int] = {}  # buffers, by the index of their block
        self._waiting: dict[int, float] = {}  # for packets whose data is in them, and since when
        self._run = 0  # the number of the one that the offers are for
        state.board, state.taken = memory.address, self._taken.ctypes.data
        self.board.geometry = geometry
        ctypes.memmove(
            address_of(self.board.format), address_of(shape), offset_of(Format, "chains")
        )
        for number in self._unused:
            self._code.close_buffer(self._address, number)
        self._code.publish_description(memory.address)

    @property
    def is_awaited(self) -> bool:
        """Whether packets are yet to come whose data is in a buffer that was withdrawn."""
        return bool(self._waiting)

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() - min(self._waiting.values(), default=math.inf) > STUCK_SECONDS

    def close(self, number: int) -> bool:
        """Take a buffer from the tiles. Returns whether no packet needs what is in it."""
        return bool(self._code.close_buffer(self._address, number))

    def withdraw(self, number: int) -> None:
        if self.close(number):
            self._unused.append(number)
            self._waiting.pop(number, None)
        else:
            self._waiting.setdefault(number, time.monotonic())

    def withdraw_all(self) -> None:
        while self._offered:
            self.withdraw(self._offered.popitem()[1])
        for number in list(self._waiting):
            self.withdraw(number)

    def renew(self) -> None:
        """Offer the blocks that come next in the newest run."""
        run = self._state.runs[self._state.newest_run]
        if run.number != self._run:
            self._run = run.number
            self.withdraw_all()
        wanted = range(run.newest + 1, run.newest + 1 + self._ahead if run.number else 0)
        kept = range(run.oldest, wanted.stop)
        stale = [self._offered.pop(each) for each in [*self._offered] if each not in kept]
        for number in *self._waiting, *stale:
            self.withdraw(number)
        self.board.latest.store(run.latest)
        for index in wanted:
            if index not in self._offered and self._unused:
                self._offered[index] = self._unused.pop()
                self._code.offer_buffer(self._address, self._offered[index], index)

    def offered(self, run_number: int, index: int) -> BoardBuffer | None:
        if run_number != self._run or index not in self._offered:
            return None
        geometry, number = self.geometry, self._offered[index]
        shape, start = (geometry.packets, geometry.payload), geometry.stride * number
        rows = np.ndarray(shape, np.uint8, self._content, geometry.buffers_at + start)
        buffer = BoardBuffer((rows, rows))
        buffer.number, buffer.unused = number, self._unused
        return buffer

    def opened(self, index: int) -> None:
        """That block has the buffer that was `offered` for it."""
        del self._offered[index]


class Placing:
    """Gets a board when it can, and gives it up when it must. Its calls come between batches."""

    def __init__(
        self,
        channel: Channel,
        memory: tuple[Mapping, Assembly],
        placer: Placer,
        leave: Callable[[], Callable[[], None] | None],
    ) -> None:
        """`leave` is a weak reference to what moves the open blocks off the board."""
        self._channel, self._port, self._placer = channel, port_of(channel), placer
        (self._memory, self._state), self._leave = memory, leave
        self.offers: Offers | None = None
        self._asking: tuple[Future[Mapping], Geometry] | None = None
        self._is_on = self._is_receiving = False
        self._outages, self._next_try, self._said = 0, 0.0, ""
        self._pause = RETRY_SECONDS

    def _ask(self) -> None:
        """On a thread, since the daemon may have to compile."""
        state, self._next_try = self._state, time.monotonic() + self._pause
        self._pause = min(2 * self._pause, LONGEST_RETRY)
        ahead = _blocks_ahead(state)
        geometry = _geometry(state, KINDS[type(self._placer.format)], ahead)
        size = geometry.buffers_at + geometry.buffers * geometry.stride
        if not ahead or size > LARGEST_BOARD:
            return
        answer, port = Future[Mapping](), self._port
        self._asking, self._outages = (answer, geometry), port.connection.outages

        def ask() -> None:
            try:
                answer.set_result(open_board(port, size))
            except Exception as error:
                close_board(port)  # an earlier assembly's, or one that we could not map
                answer.set_exception(error)

        threading.Thread(target=ask, name="tiled-board", daemon=True).start()

    def _begin(self, answer: Future[Mapping], geometry: Geometry) -> None:
        self._asking = None
        try:
            memory = answer.result()
        except (TiledError, OSError) as error:
            if self._said != (said := str(error)):
                self._said = said
                log.info("%r: assemble copies the data itself: %s", self._channel.name, error)
            return
        if (geometry.payload, geometry.bits) != (self._state.payload, self._state.bits):
            close_board(self._port)
            return
        self.offers, self._is_on = Offers(self._state, memory, geometry, self._placer.shape), True
        self._pause = RETRY_SECONDS
        lend(self._channel, self._reclaim)
        self.offers.renew()

    def _stop(self) -> None:
        """Unless the daemon fills the holes, the board serves until their packets are read."""
        assert self.offers
        self._is_on, self._next_try = False, time.monotonic() + RETRY_SECONDS
        self.offers.withdraw_all()
        if leave := self._leave():
            leave()
        is_same_daemon = self._port.connection.outages == self._outages
        if close_board(self._port) and is_same_daemon:
            self._forget()

    def _forget(self) -> None:
        self.offers, self._state.board = None, 0
        lend(self._channel, None)

    def _reclaim(self) -> None:
        """Something else is about to receive, and needs whole packets."""
        if self._is_receiving:
            return
        if self._is_on:
            self._stop()
        self._next_try = time.monotonic() + LONGEST_RETRY  # it may take turns with the assembly
        if self.offers:
            self._port.discard_unread()
            self._forget()

    def _follow(self) -> None:
        state, offers = self._state, self.offers
        if offers and self._is_on:
            has_changed = offers.geometry.payload != state.payload or offers.is_stuck
            is_cut_off = self._port.connection.outages != self._outages
            if has_changed or is_cut_off or offers.board.start.is_paused.load():
                self._stop()
            else:
                offers.renew()
        elif offers:
            offers.withdraw_all()
            if (offers.is_stuck or not offers.is_awaited) and not self._port.unread():
                self._forget()
        elif self._asking:
            if self._asking[0].done():
                self._begin(*self._asking)
        elif state.serial and state.payload >= SHORTEST_HOLE and time.monotonic() >= self._next_try:
            self._ask()

    def receive(self, *arguments: Any) -> Batch:
        """As the channel's `recv_batch`."""
        self._is_receiving = True
        try:
            self._follow()
            return self._channel.recv_batch(*arguments)
        finally:
            self._is_receiving = False

    def end(self) -> None:
        """The assembly has, and the channel may go on."""
        if not self._port.is_closed:
            self._reclaim()
