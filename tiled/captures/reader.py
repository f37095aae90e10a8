"""Reads a capture file into a ring, a piece at a time. The slots point into the file's bytes."""

import ctypes
import gzip
import logging
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Final

from tiled.abi.formats import address_words
from tiled.abi.layout import PAGE, Ring, Slot
from tiled.captures import layout as c
from tiled.captures.layout import Reader, Wanted
from tiled.captures.library import library
from tiled.config.schema import Group
from tiled.errors import BadCapture, EndOfCapture
from tiled.jit.layout import address_of
from tiled.shm.mapping import Mapping

log = logging.getLogger("tiled")

GZIP: Final = b"\x1f\x8b"
_FILE_START: Final = Ring.SIZE + c.SLOTS * Slot.SIZE + PAGE
RING_SIZE: Final = _FILE_START + c.FILE_ROOM + c.SPILL_ROOM + PAGE
_UNREADABLE: Final = {
    "truncated": "frames cut short by the capture's snap length",
    "unknown_link": "frames of a link type that tiled does not know",
    "incomplete": "datagrams that lack fragments",
}


class CaptureReader:
    def __init__(
        self, path: str, ring: Mapping, ports: Sequence[int], groups: Sequence[Group]
    ) -> None:
        self.path, self._ring, self._memory = path, ring, Mapping(Reader.SIZE)
        self._state = state = Reader.at(self._memory.address)
        self._groups = (Wanted * len(groups))(
            *(Wanted(*address_words(each.group), each.port or 0) for each in groups)
        )
        state.groups, state.group_count = address_of(self._groups), len(groups)
        ctypes.memset(address_of(state.ports), not ports, len(state.ports))
        for port in ports:
            state.ports[port] = 1
        self._start = state.cursor = state.end = ring.address + _FILE_START
        self._room = memoryview((ctypes.c_char * c.FILE_ROOM).from_address(self._start)).cast("B")
        state.ring, state.spill_end = ring.address, self._start + c.FILE_ROOM + c.SPILL_ROOM
        self._offset, self._is_read, self._trouble = 0, False, ""
        self._ending: BadCapture | EndOfCapture | None = None
        with ExitStack() as stack:
            file = stack.enter_context(open(path, "rb"))
            is_packed = file.peek(2).startswith(GZIP)
            self._file = stack.enter_context(gzip.GzipFile(fileobj=file)) if is_packed else file
            self._parse()
            self._refuse_if_no_capture()
            self.close = stack.pop_all().close

    def _refuse_if_no_capture(self) -> None:
        state = self._state
        if state.kind == c.UNKNOWN and self._ending:
            why = self._trouble or "it starts as neither pcap nor pcapng does"
            raise BadCapture(f"{self.path!r} is no capture: {why}.")
        if state.kind == c.PCAP and (link := state.interfaces[0].link) not in c.LINKS:
            raise BadCapture(
                f"{self.path!r} has link type {link}, which tiled does not know. "
                "Capture on an Ethernet interface, or on `any`."
            )

    def stats(self) -> dict[str, int]:
        return dict(zip(c.VERDICTS, self._state.counts, strict=True))

    def _read(self) -> None:
        state = self._state
        filled = state.end - state.cursor
        ctypes.memmove(self._start, state.cursor, filled)
        self._offset += state.cursor - self._start
        try:
            while filled < c.FILE_ROOM and not self._is_read:
                count = self._file.readinto1(self._room[filled:])
                filled, self._is_read = filled + count, not count
        except (EOFError, OSError, zlib.error) as error:
            how = "its gzip stream is cut short" if isinstance(error, EOFError) else str(error)
            self._is_read, self._trouble = True, how
        finally:
            state.cursor, state.end = self._start, self._start + filled

    def _parse(self) -> None:
        state = self._state
        self._read()
        state.spill = self._start + c.FILE_ROOM
        outcome = library().read_capture(address_of(state))
        Ring.at(self._ring.address).head.release(state.head)
        where = f"byte {self._offset + state.cursor - self._start}"
        if outcome in (c.NO_CAPTURE, c.DAMAGED):
            self._end(f"the record at {where} is damaged")
        elif outcome == c.WANTS_BYTES and self._is_read:
            is_cut = state.cursor < state.end or state.skip
            self._end(self._trouble or (f"it is cut short, at {where}" if is_cut else ""))

    def _end(self, trouble: str) -> None:
        counts = self.stats()
        if skipped := [f"{counts[key]} {what}" for key, what in _UNREADABLE.items() if counts[key]]:
            log.warning("%r: skipped %s", self.path, ", and ".join(skipped))
        self._ending = (
            BadCapture(f"{self.path!r} cannot be read to its end: {trouble}. All before it was.")
            if trouble
            else EndOfCapture(f"{self.path!r} has no more packets")
        )

    def refill(self) -> None:
        """Once nobody needs the ring's packets. It adds at least one, or raises."""
        before = self._state.head
        while self._state.head == before:
            if self._ending:
                raise type(self._ending)(*self._ending.args)
            self._parse()
