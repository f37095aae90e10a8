"""A seeded instrument on a bad network, which knows what it sent and what arrived."""

import random
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.captures.files import udp_frame

TICK_NS, PAYLOAD = 20_000_000, 192
TIME, ANTENNA, VOLTAGES = 0x1600, 0x4101, 0x4300
ROW = struct.Struct("<4q")


class Row(NamedTuple):
    source: int
    epoch: int  # how often the whole instrument has restarted
    life: int  # and how often this source has
    tick: int

    def data(self):
        return ROW.pack(*self) * (PAYLOAD // ROW.size)


def spead_packet(items, data=b""):
    words = [1 << 63 | item << 48 | value for item, value in items if value is not None]
    words += [item << 48 for item, value in items if value is None]
    return struct.pack(f">IHH{len(words)}Q", 0x53040206, 0, len(words), *words) + data


def spead_heap(number, time, source, data, pieces=1, repeats=False):
    size = len(data) // pieces
    named = [(TIME, time), (ANTENNA, source), (VOLTAGES, None)]
    return [
        spead_packet(
            [(1, number), (2, len(data)), (3, at), (4, size), *named * (repeats or not at)],
            data[at : at + size],
        )
        for at in range(0, len(data), size)
    ]


def spead_stop(number):
    return spead_packet([(1, number), (2, 1), (3, 0), (4, 1), (6, 2)], b"\0")


@dataclass
class Instrument:
    """Each source sends a row for each tick. `kind` is "spead", or the bits of a counter."""

    seed: int
    kind: str | int
    sources: int
    events: tuple[str, ...]
    step: int = 1
    pieces: int = 1
    repeats: bool = False
    loss: float = 0.0
    copies: float = 0.0
    disorder: float = 0.0  # in ticks
    has_one_sender: bool = False
    arrived: set = field(default_factory=set)  # rows, with all of their pieces
    lost: set = field(default_factory=set)
    restarts: int = 0

    def _packets(self, row):
        time = row.tick * self.step
        if self.kind == "spead":  # a sender numbers its heaps anew when it restarts
            number = 1 + (row.tick - self._began[row.source]) * self.sources + row.source
            return spead_heap(number, time, row.source, row.data(), self.pieces, self.repeats)
        return [struct.pack(">QH", time % (1 << self.kind), row.source) + row.data()]

    def _send(self, row, loss):
        packets, chance = self._packets(row), self._chance
        kept = [each for each in packets if chance.random() >= loss]
        (self.arrived if kept == packets else self.lost).add(row)
        kept += [each for each in kept if chance.random() < self.copies]
        delays = [chance.random() * self.disorder + 1e-6 * n for n in range(len(kept))]
        for packet, delay in zip(kept, delays if self.repeats else sorted(delays), strict=True):
            self._wire.append((self._now + delay + row.source * 1e-9, row.source, packet))

    def _stop(self, source):
        self._wire.append((self._now + self.disorder + 0.1, source, spead_stop((1 << 40) + source)))
        self._silent.add(source)

    def _flow(self, ticks, loss=None):
        for _ in range(ticks):
            for source in sorted({*range(self.sources)} - self._silent):
                row = Row(source, self._epoch, self._lives[source], self._ticks[source])
                self._send(row, self.loss if loss is None else loss)
            self._ticks = [tick + 1 for tick in self._ticks]
            self._now += 1

    def _start_again(self, source):
        self._lives[source] += 1
        self._ticks[source] = self._began[source] = 0

    def _happen(self, event):
        chance, alive = self._chance, sorted({*range(self.sources)} - self._silent)
        if event == "outage":
            self._flow(chance.randint(5, 60), loss=1.0)
        elif event == "restart":
            self._now += chance.uniform(30, 40) + 1000 * (self.kind == 8)
            self._epoch, self.restarts = self._epoch + 1, self.restarts + 1
            for source in alive:
                self._start_again(source)
        elif event == "one restarts" and len(alive) > 1:
            source = chance.choice(alive)
            self._silent.add(source)
            self._flow(30)
            self._silent.remove(source)
            self._start_again(source)
            self.restarts += 1
        elif event == "one stops" and len(alive) > 1:
            self._stop(chance.choice(alive))

    def frames(self):
        """Each with its time."""
        self._chance = chance = random.Random(self.seed)
        start = chance.choice([0, 0, 100, 250, 30_000, 65_520, (1 << 32) - 10])
        self._ticks, self._began = [start] * self.sources, [start] * self.sources
        self._lives, self._silent, self._wire = [0] * self.sources, set(), []
        self._epoch = self._now = 0
        for event in *self.events, None:
            self._flow(4, loss=0.0)  # so that each run is known to have begun where it did
            self._flow(chance.choice([1, 8, 30]))
            self._happen(event)
        for source in {*range(self.sources)} - self._silent if self.kind == "spead" else ():
            self._stop(source)
        self._wire.sort(key=lambda each: each[0])
        return [
            (
                int(time * TICK_NS),
                udp_frame(packet, sender=0 if self.has_one_sender else 1 + source),
            )
            for time, source, packet in self._wire
        ]


def vita49_packet(count, picoseconds, samples, stream=0, *, trailer=b"", kind=1, samples_at=None):
    """As DIFI has it: a stream id, a class id, and both timestamps."""
    seconds, fraction = divmod(picoseconds, 10**12)
    if samples_at:
        fraction = round(fraction * samples_at / 1e12)
    words = 7 + len(samples + trailer) // 4
    flags = kind << 12 | 1 << 11 | bool(trailer) << 10 | 3 << 6 | (1 if samples_at else 2) << 4
    head = struct.pack(
        ">HHIQIQ", flags | count % 16, words, stream, 0x6A621E << 32, seconds, fraction
    )
    return head + samples + trailer
