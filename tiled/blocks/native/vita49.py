"""Places the signal data packets of VITA 49, and so of DIFI, by their timestamps.

A stream's packets start at any phase within a second, and its rate is seldom a whole number. So
each packet's tick is counted from a recent packet's, and neither phase nor rounding builds up.
"""

from typing import Final

from tiled.abi.session import Packet
from tiled.blocks import layout as b
from tiled.blocks.layout import Clock, Format, Placement
from tiled.blocks.native.placing import begin, refuse, whole_row
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline

DATA_WITH_ID, LAST_TYPE = 1, 7
NO_FRACTION, SAMPLE_COUNT, PICOSECONDS, FREE_RUNNING = range(4)  # the header's TSF
CLOSE: Final = 16  # packets; a timestamp further than this from the last one may be wild
FURTHEST: Final = float(1 << 60)


@inline
def _rounded(value: float) -> int:
    value = max(-FURTHEST, min(value, FURTHEST))
    return int(value + 0.5) if value >= 0 else -int(0.5 - value)


@inline
def _ticks(shape: Format, seconds: int, fraction: int, unit: float) -> int:
    """How many packets are sent in that time. `unit` is the seconds in one step of `fraction`."""
    rest = shape.rate_fraction / (1 << 52)
    part = seconds * rest + fraction * unit * (shape.frames_per_second + rest)
    return seconds * shape.frames_per_second + _rounded(part)


@inline
def _clock_of(shape: Format, stream: int, now: int) -> int:
    """The index of a stream's clock; -1 for a stream that was not asked for."""
    only = shape.clocks[0]
    if shape.takes_any_stream and (not only.heard or abs(now - only.heard) > b.PAUSE_NS):
        only.id = stream
    low, high = 0, shape.sources - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if shape.clocks[middle].id < stream else (low, middle)
    return low if shape.clocks[low].id == stream else -1


@inline
def _tick(shape: Format, which: int, seconds: int, fraction: int, unit: float, count: int) -> int:
    clock: Clock = shape.clocks[which]
    anchor = clock if clock.has_anchor else shape.clocks[shape.latest_clock]  # streams line up
    tick = anchor.tick + _ticks(shape, seconds - anchor.seconds, fraction - anchor.fraction, unit)
    step = _ticks(shape, seconds - clock.last_seconds, fraction - clock.last_fraction, unit)
    if clock.has_anchor and count == (clock.last_count + 1) & 15:
        shape.in_a_row += 1
        gap = seconds - clock.last_seconds + (fraction - clock.last_fraction) * unit
        if step != 1 and gap > 0:
            shape.off_rate, shape.nanorate = shape.off_rate + 1, _rounded(1e9 / gap)
    if not clock.has_anchor or 0 < abs(step) <= CLOSE:
        clock.seconds, clock.fraction, clock.tick, clock.has_anchor = seconds, fraction, tick, 1
        shape.latest_clock = which
    clock.last_seconds, clock.last_fraction, clock.last_count = seconds, fraction, count
    return tick


@inline
def _place_vita49(shape: Format, start: int, length: int, into: Placement) -> None:
    refuse(into, b.MALFORMED, length + shape.header)
    word = raw.load_be32(start) if length >= 4 else 0
    kind, size, count = word >> 28, 4 * (word & 0xFFFF), word >> 16 & 15
    if not 0 < size <= length or kind > LAST_TYPE:
        return
    if kind > DATA_WITH_ID:  # extension data, context and commands
        into.verdict = b.SKIPPED
        return
    has_class, has_trailer = word >> 27 & 1, word >> 26 & 1
    has_seconds, fraction_kind = word >> 22 & 3 != 0, word >> 20 & 3
    time = start + 4 + 4 * kind + 8 * has_class
    data = time + 4 * has_seconds + 8 * (fraction_kind != NO_FRACTION)
    end = start + size - 4 * has_trailer
    if data >= end:
        return
    stream = raw.load_be32(start + 4) if kind == DATA_WITH_ID else 0
    which = _clock_of(shape, stream, into.timestamp)
    if which < 0:
        refuse(into, b.UNKNOWN_SOURCE, stream)
        return
    shape.clocks[which].heard, into.source = into.timestamp, shape.clock_sources[which]
    if shape.frames_per_second or shape.rate_fraction:
        in_samples = fraction_kind != PICOSECONDS
        if fraction_kind == NO_FRACTION or (in_samples and not shape.samples_per_kilosecond):
            refuse(into, b.NO_TIME, fraction_kind)
            return
        seconds = raw.load_be32(time) if has_seconds and fraction_kind != FREE_RUNNING else 0
        unit = 1000 / shape.samples_per_kilosecond if in_samples else 1e-12
        count = _tick(shape, which, seconds, raw.load_be64(data - 8), unit, count)
    whole_row(into, count, data - into.head, end - data)


@export
def place_vita49(shape: Format, packets: int, count: int, origin: int, placements: int) -> int:
    for index in range(count):
        packet, into = Packet.at(packets, index), Placement.at(placements, index)
        begin(into, packet, origin + packet.offset)
        _place_vita49(shape, into.head + shape.header, packet.length - shape.header, into)
    return 0
