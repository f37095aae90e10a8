"""Ties a card's counter to wall time.

The card's own PTP time is not believed: it is wall time only where phc2sys keeps it so.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Final, NamedTuple

from tiled.jit.layout import I64, Layout, address_of

CLOCK_SHIFT: Final = 24
MAX_TIMESTAMP_AGE_NS: Final = 30_000_000_000  # keeps cycles times the scale within 64 bits
MAX_DRIFT: Final = 600e-6  # a crystal's 100 ppm, and the 500 by which NTP may slew the host's clock
READINGS: Final = 8
HISTORY: Final = 16
MIN_BASELINE_NS: Final = 500_000_000
PATIENCE_NS: Final = 20_000_000


class Clock(Layout):
    """Wall time is `nanoseconds + ((timestamp - cycles) * scale >> CLOCK_SHIFT)`."""

    cycles: I64
    nanoseconds: I64
    scale: I64
    reach: I64  # a timestamp more cycles away than this is not from this clock


class Sample(NamedTuple):
    cycles: int
    nanoseconds: int  # monotonic, and never before the counter had that value


class CardClock:
    def __init__(self, read_counter: Callable[[], int], khz: int) -> None:
        self._read, self._nominal = read_counter, 1e6 / khz
        self._samples: deque[Sample] = deque(maxlen=HISTORY)
        # A tile reads a record for one batch, and it is rewritten many seconds later.
        self._records = deque(Clock() for _ in range(HISTORY))
        self._fence = threading.Lock()

    def _sample(self) -> Sample:
        """A reading can only be late, so the best is the one whose time is earliest."""
        readings = [Sample(self._read(), time.monotonic_ns()) for _ in range(READINGS)]
        first = readings[0]
        # A counter that stands still shows an old value: wait to see it move.
        while readings[-1].cycles == first.cycles:
            if readings[-1].nanoseconds - first.nanoseconds > PATIENCE_NS:
                break
            time.sleep(20e-6)
            readings.append(Sample(self._read(), time.monotonic_ns()))
        return min(
            readings, key=lambda r: r.nanoseconds - (r.cycles - first.cycles) * self._nominal
        )

    def update(self) -> int:
        """Return the address of a fresh `Clock`."""
        sample, period = self._sample(), self._nominal
        if self._samples and sample.cycles <= self._samples[-1].cycles:
            self._samples.clear()  # the card was reset
        if self._samples and sample.nanoseconds - self._samples[0].nanoseconds > MIN_BASELINE_NS:
            oldest = self._samples[0]
            measured = (sample.nanoseconds - oldest.nanoseconds) / (sample.cycles - oldest.cycles)
            if abs(measured / period - 1) < MAX_DRIFT:
                period = measured
        self._samples.append(sample)

        self._records.rotate()
        record = self._records[0]
        record.cycles = sample.cycles
        record.nanoseconds = sample.nanoseconds + _wall_offset()
        record.scale = round(period * (1 << CLOCK_SHIFT))
        record.reach = int(MAX_TIMESTAMP_AGE_NS / period)
        with self._fence:  # Python's only barrier: the fields before the address that names them
            return address_of(record)


def _wall_offset() -> int:
    """Wall time is read first, so a pause between the two can only make this too small."""
    return max(time.time_ns() - time.monotonic_ns() for _ in range(3))
