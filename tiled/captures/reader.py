"""Reads a series of capture files into a ring, a piece at a time. Slots point into their bytes."""

import ctypes
import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import IO, Final

from tiled.abi.layout import PAGE, Ring, Slot
from tiled.captures import layout as c
from tiled.captures import passed_over
from tiled.captures.compression import Damaged
from tiled.captures.filters import Filters
from tiled.captures.inputs import NothingYet, OpenInput, is_readable, name_of
from tiled.captures.layout import Reader
from tiled.captures.library import library
from tiled.errors import BadCapture, ConfigError, EndOfCapture, TiledError
from tiled.jit.layout import address_of
from tiled.shm.mapping import Mapping

log = logging.getLogger("tiled")

_FILE_START: Final = Ring.SIZE + c.SLOTS * Slot.SIZE + PAGE
RING_SIZE: Final = _FILE_START + c.FILE_ROOM + c.SPILL_ROOM + PAGE
OUT_OF_ORDER_NS: Final = 1_000_000_000


class CaptureReader:
    """A damaged file of a series gives what it has. The others follow, and then comes its error."""

    def __init__(self, files: Sequence[str | IO[bytes]], ring: Mapping, filters: Filters) -> None:
        self.name, self._is_series = name_of(files[0]), len(files) > 1
        self._ring, self._memory, self._filters = ring, Mapping(Reader.SIZE), filters
        self._state = state = Reader.at(self._memory.address)
        filters.install(state)
        self._start = ring.address + _FILE_START
        self._room = memoryview((ctypes.c_char * c.FILE_ROOM).from_address(self._start)).cast("B")
        state.ring, state.spill_end = ring.address, self._start + c.FILE_ROOM + c.SPILL_ROOM
        self._files, self._names = deque(files), set[str]()
        self._file: OpenInput | None = None
        self._errors: list[TiledError] = []
        self._ending: TiledError | None = None
        self._last_time, self._has_remarked = 0, False
        try:
            while state.kind == c.UNKNOWN and not self._ending and not self._errors:
                try:
                    self._parse()
                except NothingYet:
                    self.wait(None)
            if self._errors and not state.head and not self._has_records:
                raise self._errors[0]
            if isinstance(self._ending, ConfigError):
                raise self._ending
        except BaseException:
            self._has_remarked = True
            self.close()
            raise

    def stats(self) -> dict[str, int]:
        return dict(zip(c.VERDICTS, self._state.counts, strict=True))

    def passed_over(self) -> dict[str, int]:
        return passed_over.by_type(self._state)

    def _open_next(self) -> OpenInput:
        state = self._state
        self._file = OpenInput(self._files[0])
        self._files.popleft()
        state.cursor = state.end = self._start
        state.kind = state.skip = state.first_timestamp = state.interface_count = 0
        self._offset, self._is_read, self._trouble = 0, False, ""
        self._has_records, self._wants_bytes = False, True
        return self._file

    def _read(self, file: OpenInput) -> None:
        """Once, so that a pipe's packets come as they flow."""
        state = self._state
        filled = state.end - state.cursor
        ctypes.memmove(self._start, state.cursor, filled)
        self._offset += state.cursor - self._start
        state.cursor, state.end = self._start, self._start + filled
        try:
            count = file.readinto(self._room[filled:])
            state.end, self._is_read = state.end + count, not count
        except TiledError:
            raise
        except (Damaged, OSError, EOFError) as error:
            self._is_read, self._trouble = True, str(error)

    def _parse(self) -> None:
        state, file = self._state, self._file or self._open_next()
        if self._wants_bytes:
            self._read(file)
        state.spill = self._start + c.FILE_ROOM
        outcome = library().read_capture(address_of(state))
        self._wants_bytes = outcome == c.WANTS_BYTES
        if state.kind == c.PCAP and not self._has_records:
            self._check_pcap(file.name)
        self._has_records = state.kind != c.UNKNOWN
        Ring.at(self._ring.address).head.release(state.head)
        where = f"byte {self._offset + state.cursor - self._start}"
        if outcome in (c.NO_CAPTURE, c.DAMAGED):
            self._end_file(file, f"the record at {where} is damaged")
        elif self._wants_bytes and self._is_read:
            is_cut = state.cursor < state.end or state.skip
            self._end_file(
                file, self._trouble or (f"it is cut short, at {where}" if is_cut else "")
            )

    def _check_pcap(self, name: str) -> None:
        """The older format has one link type, which tells what can be asked of it."""
        link, filters = self._state.interfaces[0].link, self._filters
        if link not in c.LINKS and not self._is_series:
            raise BadCapture(
                f"{name!r} has link type {link}, which tiled does not know. "
                "Capture on an Ethernet interface, or on `any`."
            )
        if filters.names or (filters.number is not None and link != c.COOKED_2):
            cure = (
                "Give its index, as `ip link` showed it" if link == c.COOKED_2 else "Leave that out"
            )
            raise ConfigError(
                f"{name!r} does not name its interfaces, and one is asked for. {cure}."
            )
        if filters.direction == c.OUTBOUND and link not in (c.COOKED, c.COOKED_2, *c.PKTAP):
            raise ConfigError(
                f"{name!r} does not say which way its packets went. Choose them with sources=."
            )

    def _end_file(self, file: OpenInput, trouble: str) -> None:
        state, self._file = self._state, None
        file.close()
        named = (state.interfaces[index] for index in range(state.interface_count))
        self._names |= {
            bytes(each.name).partition(b"\0")[0].decode(errors="replace")
            for each in named
            if each.name_key
        }
        if state.kind == c.UNKNOWN and (
            trouble or not self._is_series
        ):  # a rotation may leave one empty
            why = self._trouble or "it starts as neither pcap nor pcapng does"
            self._errors.append(BadCapture(f"{file.name!r} is no capture: {why}."))
        elif trouble:
            cause = f"{file.name!r} cannot be read to its end: {trouble}."
            self._errors.append(BadCapture(f"{cause} All before it was."))
        if trouble and self._files:
            state.after_loss = 1
            log.warning("%s Going on with the next file.", self._errors[-1])
        if 0 < state.first_timestamp < self._last_time - OUT_OF_ORDER_NS:
            log.warning("%r begins before the file ahead of it ends. Check their order.", file.name)
        self._last_time = state.timestamp
        if not self._files:
            self._remark()
            self._ending = self._unmet_filter() or self._final_error()

    def _unmet_filter(self) -> ConfigError | None:
        filters, state = self._filters, self._state
        was_met = len(filters.names) == 1 and state.counts[c.DATAGRAM]  # in an earlier section
        if not was_met and (lacking := sorted(filters.names - self._names)):
            has = ", ".join(map(repr, sorted(self._names)[:20])) or "none with a name"
            return ConfigError(f"{self.name!r} has no interface {lacking[0]!r}. It has {has}.")
        if filters.number is not None and not state.has_found_number and state.counts[c.FILTERED]:
            log.warning("%r has no packet from interface %d", self.name, filters.number)
        return None

    def _final_error(self) -> TiledError:
        counts = self._state.counts
        if self._errors:
            return self._errors[0]
        has_udp = counts[c.DATAGRAM] or counts[c.FILTERED]
        opaque = {} if has_udp else passed_over.by_type(self._state, only_opaque=True)
        if 2 * sum(opaque.values()) > counts[c.NOT_UDP] + counts[c.UNKNOWN_LINK]:
            return BadCapture(
                f"{self.name!r} shows no UDP, and tiled cannot look into "
                f"{passed_over.listed(opaque)}. Strip those headers, or capture elsewhere."
            )
        return EndOfCapture(f"{self.name!r} has no more packets")

    def _remark(self) -> None:
        if not self._has_remarked:
            self._has_remarked = True
            for remark in passed_over.remarks(self._state):
                log.warning("%r: %s", self.name, remark)

    @property
    def awaited(self) -> int | None:
        """The descriptor of a pipe, once all that came from it has been parsed."""
        file = self._file
        return file.pipe if file and self._wants_bytes and file.is_drained else None

    def wait(self, seconds: float | None) -> bool:
        """Whether there is something to parse, as soon as there is."""
        return (pipe := self.awaited) is None or is_readable(pipe, seconds)

    def refill(self, deadline: float) -> bool:
        """Once nobody needs the ring's packets. Only a pipe adds none and does not raise."""
        before = self._state.head
        while True:
            if self._ending:
                raise type(self._ending)(*self._ending.args)
            try:
                self._parse()
            except NothingYet:
                return False
            if self._state.head != before:
                return True
            if self.awaited is not None and time.monotonic() >= deadline:
                return False  # what is filtered out may never stop coming

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._state.counts[c.INCOMPLETE] -= sum(
                bool(self._state.reassemblies[index].order)
                for index in range(self._state.reassemblies_used)
            )  # their other fragments were not read
        self._file = None
        self._remark()
