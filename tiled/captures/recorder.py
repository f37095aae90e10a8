"""Writes channels' packets as pcapng, oldest first."""

import math
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from tiled.abi.session import Packet
from tiled.captures import pcapng
from tiled.captures.files import DIRECT_ALIGN, CaptureFiles
from tiled.captures.layout import CHUNK, LONGEST_BLOCK, Source
from tiled.captures.layout import Recorder as State
from tiled.captures.library import library
from tiled.captures.shards import Shards
from tiled.captures.writer import BUFFER, Writer
from tiled.errors import TiledError
from tiled.jit.layout import address_of
from tiled.port import Batch, Channel, port_of, sleep_on
from tiled.port.inputs import refill

BATCH: Final = 8192
GATHER_PACKETS, GATHER_SECONDS = 4096, 0.02  # a wake-up costs as much as many packets
IDLE_SECONDS: Final = 0.1  # between looks at what signals have asked for
FLUSH_SECONDS, COMPRESSED_FLUSH_SECONDS = 0.1, 1.0  # until a packet is given to the file


@dataclass
class _Tap:
    """One attachment that is recorded."""

    channel: Channel
    missed: int = 0  # before it was attached
    batch: Batch | None = None
    written: int = 0
    lost: int = 0  # as last seen
    has_ended: bool = False


class Recorder:
    """A signal handler may set `is_stopping` or `wants_new_file`."""

    def __init__(
        self,
        channels: Sequence[Channel],
        files: CaptureFiles,
        count: int | None,
        shards: Shards | None = None,
        buffer: int = BUFFER,
    ) -> None:
        """Channels of one name, such as its shards, are one interface in the file."""
        self.is_stopping = self.wants_new_file = False
        self._files, self._shards, self._write_blocks = files, shards, library().write_blocks
        self._names = [*dict.fromkeys(channel.name for channel in channels)]
        self._state = State(packets_left=sys.maxsize if count is None else min(count, sys.maxsize))
        self._taps: list[_Tap] = []
        self._sources = (Source * 0)()
        for channel in channels:
            self._add(channel, 0)
        self._reported = [[0, 0, 0] for _ in self._names]  # in the statistics of earlier files
        files.open_next()
        self._writer, self.can_rotate = Writer(files, buffer), files.can_rotate
        self._flush_seconds = FLUSH_SECONDS if self.can_rotate else 0.0
        if files.compression:
            self._flush_seconds = COMPRESSED_FLUSH_SECONDS
        self._new_chunk()
        self._begin_file(is_open=True)

    @property
    def written(self) -> int:
        return self._writer.written

    @property
    def lost(self) -> int:
        return sum(tap.lost for tap in self._taps) + self._writer.dropped

    def _add(self, channel: Channel, missed: int) -> None:
        self._taps.append(_Tap(channel, missed))
        new = Source(interface=self._names.index(channel.name), is_after_loss=missed > 0)
        self._sources = (Source * len(self._taps))(*self._sources, new)
        self._state.sources, self._state.source_count = address_of(self._sources), len(self._taps)

    def _note_losses(self, tap: _Tap, source: Source) -> None:
        lost = tap.channel.lost + tap.missed
        source.lost, tap.lost = source.lost + lost - tap.lost, lost

    def _statistics(self, *, is_last: bool) -> bytes:
        """Of this file. A loss that the next file's packets will tell is left to that one."""
        totals, blocks = [[0, 0, 0] for _ in self._names], []
        for tap, source in zip(self._taps, self._sources, strict=True):
            total = totals[source.interface]
            total[0] += tap.written
            total[1] += tap.lost - (0 if is_last else source.lost)
            total[2] += port_of(tap.channel).overwritten
        for index, (total, before) in enumerate(zip(totals, self._reported, strict=True)):
            written, lost = total[0] - before[0], total[1] - before[1]
            overwritten = min(total[2] - before[2], lost)
            blocks.append(
                pcapng.statistics(index, self._began, written, lost - overwritten, overwritten)
            )
            before[:] = total[0], total[1], before[2] + overwritten
        return b"".join(blocks)

    def _new_chunk(self) -> None:
        self._chunk, self._chunk_packets, self._flush_at = self._writer.new_chunk(), 0, math.inf
        self._state.last = self._chunk.address + CHUNK - LONGEST_BLOCK

    def _start_chunk_at(self, position: int) -> None:
        """Blocks lie in their pages as they will in the file's, which direct writes need."""
        self._chunk_start = position % DIRECT_ALIGN
        self._state.cursor = self._chunk.address + self._chunk_start

    def _flush(self) -> None:
        if self._chunk_packets:
            end = self._state.cursor - self._chunk.address
            self._writer.write_chunk(self._chunk, self._chunk_start, end, self._chunk_packets)
            self._new_chunk()
            self._start_chunk_at(end)

    def _begin_file(self, *, is_open: bool = False) -> None:
        start, state = pcapng.start(self._names), self._state
        self._writer.write(start, begins_file=not is_open)
        self._start_chunk_at(len(start))
        self._began, state.file_packets, state.is_file_full = time.time_ns(), 0, 0
        ending = len(pcapng.statistics(0, 0, 0, 0, 0)) * len(self._names)
        state.room = (self._files.rotation.size or sys.maxsize) - len(start) - ending

    def _rotate(self) -> None:
        self._flush()
        self._writer.write(self._statistics(is_last=False))
        self._begin_file()

    def _end_if_removed(self, tap: _Tap, error: TiledError) -> None:
        """A shard that a reload took away ends only its own part of the recording."""
        if not self._shards or not self._shards.was_removed(tap.channel, error):
            raise error
        tap.has_ended, tap.batch = True, None

    def _read(self) -> bool:
        """The channels that are used up. Returns whether any has packets."""
        for channel, missed in self._shards.added() if self._shards else ():
            self._add(channel, missed)
        for tap, source in zip(self._taps, self._sources, strict=True):
            given = source.input
            if given.packet == given.end and not tap.has_ended:
                given.has_more = False
                try:
                    tap.batch = batch = tap.channel.recv_batch(BATCH, 0)
                    refill(given, batch, has_more=len(batch) == BATCH)
                except TiledError as error:
                    self._end_if_removed(tap, error)
                self._note_losses(tap, source)
        return any(each.input.packet < each.input.end for each in self._sources)

    def _write(self) -> None:
        """As much as can go before a channel must be read again."""
        state, before = self._state, [source.input.packet for source in self._sources]
        while True:
            count = self._write_blocks(address_of(state))
            if count and not self._chunk_packets:
                self._flush_at = time.monotonic() + self._flush_seconds
            self._chunk_packets += count
            state.file_packets += count
            state.packets_left -= count
            is_chunk_full = state.cursor >= state.last
            if state.is_file_full or not is_chunk_full:
                for index, source in enumerate(self._sources):
                    self._taps[index].written += (
                        source.input.packet - before[index]
                    ) // Packet.SIZE
                    before[index] = source.input.packet
            if state.is_file_full:
                self._rotate()
            elif is_chunk_full:
                self._flush()
            else:
                return

    def _wait(self, deadline: float, *, is_idle: bool) -> None:
        now, ports = (
            time.monotonic(),
            [port_of(tap.channel) for tap in self._taps if not tap.has_ended],
        )
        deadline = min(
            deadline, self._flush_at, now + (IDLE_SECONDS if is_idle else GATHER_SECONDS)
        )
        minimum = 1 if is_idle else min(GATHER_PACKETS, self._state.packets_left)
        with suppress(TiledError):  # the next read meets it again, and knows whose it is
            for port in ports:
                port.take(0)  # so that the rings have room meanwhile
            while not any(port.is_ready(minimum) for port in ports):
                if not sleep_on(ports, deadline, now, minimum):
                    return

    def _record(self, deadline: float) -> None:
        state, period = self._state, self._files.rotation.seconds or math.inf
        rotate_at = time.monotonic() + period
        while state.packets_left and not self.is_stopping and (now := time.monotonic()) < deadline:
            had_packets = self._read()
            self._write()
            if self.wants_new_file or (now >= rotate_at and state.file_packets):
                self.wants_new_file = False
                self._rotate()
            if now >= rotate_at:
                rotate_at += period * (1 + (now - rotate_at) // period)
            if time.monotonic() >= self._flush_at:
                self._flush()
            self._writer.check()
            if state.packets_left and not any(each.input.has_more for each in self._sources):
                self._wait(min(deadline, rotate_at), is_idle=not had_packets)

    def _drain(self) -> None:
        """Write what waits in the rings now, and not what keeps coming."""
        self._read()
        last = sum(tap.written for tap in self._taps)
        last += sum(port_of(tap.channel).unread() for tap in self._taps if not tap.has_ended)
        last += sum(each.input.end - each.input.packet for each in self._sources) // Packet.SIZE
        while (
            self._state.packets_left
            and sum(tap.written for tap in self._taps) < last
            and self._read()
        ):
            self._write()

    def run(self, deadline: float) -> None:
        """Until then, the count or `is_stopping`. What waits in the rings by then is written."""
        try:
            self._record(deadline)
            if self._state.packets_left:
                self._drain()
        finally:
            for tap, source in zip(self._taps, self._sources, strict=True):
                self._note_losses(tap, source)
            self._flush()
            self._writer.write(self._statistics(is_last=True))
            self._writer.finish()
        self._writer.check()
