"""Writes channels' packets as pcapng, oldest first."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from tiled.abi.session import Packet
from tiled.captures import pcapng
from tiled.captures.files import CaptureFiles
from tiled.captures.layout import Recorder as State
from tiled.captures.layout import Source
from tiled.captures.library import library
from tiled.errors import ResourceError
from tiled.jit.layout import address_of
from tiled.port import Batch, Channel, port_of, sleep_on
from tiled.port.inputs import refill

BATCH: Final = 8192
GATHER_PACKETS, GATHER_SECONDS = 4096, 0.02  # a wake-up and a write cost as much as many packets
IDLE_SECONDS: Final = 0.1  # between looks at `is_stopping`


class Recorder:
    def __init__(self, channels: Sequence[Channel], files: CaptureFiles, count: int | None) -> None:
        """Channels of one name, such as its shards, are one interface in the file."""
        self.is_stopping = False
        self._channels, self._ports, self._files = channels, [*map(port_of, channels)], files
        self._names = [*dict.fromkeys(channel.name for channel in channels)]
        self._sources = (Source * len(channels))(
            *(Source(interface=self._names.index(each.name)) for each in channels)
        )
        self._state = state = State(sources=address_of(self._sources), source_count=len(channels))
        state.packets_left = sys.maxsize if count is None else min(count, sys.maxsize)
        self._batches: list[Batch | None] = [None] * len(channels)
        self._written, self._lost = [0] * len(channels), [0] * len(channels)
        self._write_blocks = library().write_blocks
        self._begin_file()

    @property
    def written(self) -> int:
        return sum(self._written)

    @property
    def lost(self) -> int:
        return sum(channel.lost for channel in self._channels)

    def _statistics(self) -> bytes:
        """For each interface, since the recording began."""
        totals = [[0, 0, 0] for _ in self._names]
        for source, port, written in zip(self._sources, self._ports, self._written, strict=True):
            overwritten, total = port.overwritten, totals[source.interface]
            for at, count in enumerate((written, port.lost - overwritten, overwritten)):
                total[at] += count
        return b"".join(pcapng.statistics(index, *total) for index, total in enumerate(totals))

    def _begin_file(self) -> None:
        self._files.open_next()
        self._files.write(pcapng.start(self._names))
        self._state.file_packets = self._state.is_file_full = 0
        self._limit = self._files.limit - len(self._statistics())

    def _read(self) -> bool:
        """The channels that are used up. Returns whether any has packets."""
        for index, (source, channel) in enumerate(zip(self._sources, self._channels, strict=True)):
            given = source.input
            if given.packet == given.end:
                self._batches[index] = batch = channel.recv_batch(BATCH, 0)
                refill(given, batch, has_more=len(batch) == BATCH)
                lost = channel.lost
                source.lost, self._lost[index] = source.lost + lost - self._lost[index], lost
        return any(each.input.packet < each.input.end for each in self._sources)

    def _write(self) -> None:
        """As much as can go before a channel must be read again."""
        state, files = self._state, self._files
        while True:
            before = [source.input.packet for source in self._sources]
            state.room = self._limit - files.size
            if count := self._write_blocks(address_of(state)):
                files.write_vectors(address_of(state.vectors), state.vector_count, state.length)
            for index, source in enumerate(self._sources):
                self._written[index] += (source.input.packet - before[index]) // Packet.SIZE
            state.file_packets += count
            state.packets_left -= count
            if state.is_file_full:
                files.write(self._statistics())
                self._begin_file()
            elif not count:
                return

    def _wait(self, deadline: float, *, is_idle: bool) -> None:
        now = time.monotonic()
        deadline = min(deadline, now + (IDLE_SECONDS if is_idle else GATHER_SECONDS))
        minimum = 1 if is_idle else min(GATHER_PACKETS, self._state.packets_left)
        for port in self._ports:
            port.take(0)  # so that the rings have room meanwhile
        while not any(port.is_ready(minimum) for port in self._ports):
            if not sleep_on(self._ports, deadline, now, minimum):
                return

    def run(self, deadline: float) -> None:
        """Until then, the count or `is_stopping`. What waits in the rings by then is written."""
        state = self._state
        try:
            while state.packets_left and not self.is_stopping and time.monotonic() < deadline:
                had_packets = self._read()
                self._write()
                is_behind = any(each.input.has_more for each in self._sources)
                if state.packets_left and not is_behind:
                    self._wait(deadline, is_idle=not had_packets)
            last = self.written + sum(port.unread() for port in self._ports)
            last += sum(each.input.end - each.input.packet for each in self._sources) // Packet.SIZE
            while state.packets_left and self.written < last and self._read():
                self._write()
        except BaseException:
            with suppress(ResourceError, BrokenPipeError):  # the first error is the one to tell
                self._files.write(self._statistics())
            raise
        self._files.write(self._statistics())
