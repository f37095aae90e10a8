"""The formats of `tiled.assemble`: which row of which block a packet fills."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Final

from tiled.errors import ConfigError
from tiled.formats.fields import LONGEST, Order, Span, bits_of, check_order, end_of, whole_number

MOST_SOURCES: Final = 1 << 20
MOST_STREAMS: Final = 1024


@dataclass(frozen=True, kw_only=True)
class Rows:
    """A packet's row, counted over all blocks, is its tick times `sources`, plus its source."""

    first: int = 0
    step: int = 1
    sources: int = 1
    first_source: int = 0
    source_step: int = 1

    def __post_init__(self) -> None:
        for name in "first", "first_source":
            whole_number(name, getattr(self, name), 0)
        for name, most in ("step", 1 << 48), ("sources", MOST_SOURCES), ("source_step", 1 << 48):
            whole_number(name, getattr(self, name), 1, most)


@dataclass(frozen=True, kw_only=True)
class Counter(Rows):
    counter: Span
    source: Span | None
    order: Order
    header: int


@dataclass(frozen=True, kw_only=True)
class Spead(Rows):
    time: int
    source: int | None
    data: int | None
    stops: int | None


@dataclass(frozen=True, kw_only=True)
class Vdif(Rows):
    frames_per_second: int
    threads: tuple[int, ...]
    offset: int


@dataclass(frozen=True, kw_only=True)
class Vita49(Rows):
    packets_per_second: float | None
    sample_rate: float | None
    streams: tuple[int, ...] | None  # None for one stream, with any id
    offset: int


def counter(
    offset: int | Span = 0,
    bytes: int = 8,
    *,
    order: Order = "big",
    header: int | None = None,
    source: Span | None = None,
    **rows: int,
) -> Counter:
    """Each packet has a counter, and its data starts at `header`: by default, after the fields.

    The counter is `bytes` at `offset`, or a field given in place of both. With a `header` below
    the fields' end, the data includes them.
    """
    check_order(order)
    field = offset if isinstance(offset, tuple | list) else (offset, bytes)
    end = max(end_of("the counter", field), end_of("source", source))
    whole_number("the bits of the counter", bits_of(field), 2)
    header = whole_number("header", end if header is None else header, 0, LONGEST)
    if source is None and rows.get("sources", 1) > 1:
        raise ConfigError("with several sources, say where a packet names its own: source=(8, 2).")
    return Counter(counter=field, source=source, order=order, header=header, **rows)


def spead(
    time: int = 1,
    *,
    source: int | None = None,
    data: int | None = None,
    stops: int | None = None,
    **rows: int,
) -> Spead:
    """A row is a heap's data. `time`, `source` and `data` are ids of items; 1 is the heap counter.

    The stream ends once every sender has sent its stop heap; or after `stops` of them, 0 for never.
    """
    for name, item in ("time", time), ("source", source), ("data", data):
        whole_number(name, 1 if item is None else item, 1)
    if source is None and rows.get("sources", 1) > 1:
        raise ConfigError("with several sources, give the id of the item that names one: source=.")
    stops = None if stops is None else whole_number("stops", stops, 0)
    return Spead(time=time, source=source, data=data, stops=stops, **rows)


def _ids(noun: str, given: int | Iterable[int], highest: int) -> tuple[int, ...]:
    """The ids that a list names, or that a count does: from 0 up."""
    if not isinstance(given, Iterable):
        given = range(whole_number(f"{noun}s", given, 1, MOST_STREAMS))
    some = islice(given, MOST_STREAMS + 1)
    ids = tuple(whole_number(f"a {noun}'s id", each, 0, highest) for each in some)
    if not 0 < len(set(ids)) == len(ids) <= MOST_STREAMS:
        raise ConfigError(
            f"{noun}s must name each {noun} once, and at most {MOST_STREAMS}, not {ids!s:.80}."
        )
    return ids


def vdif(
    frames_per_second: int, threads: int | Iterable[int] = 1, *, offset: int = 0, first: int = 0
) -> Vdif:
    """A row is a frame's data. `threads` is their count or their ids; `offset` is 8 under VTP."""
    ids = _ids("thread", threads, MOST_STREAMS - 1)
    return Vdif(
        frames_per_second=whole_number("frames_per_second", frames_per_second, 1, 1 << 24),
        threads=ids,
        offset=whole_number("offset", offset, 0, LONGEST),
        sources=len(ids),
        first=first,
    )


def vita49(
    packets_per_second: float | None = None,
    streams: int | Iterable[int] = 1,
    *,
    sample_rate: float | None = None,
    offset: int = 0,
    first: int = 0,
) -> Vita49:
    """A row is the samples of a VITA 49 or DIFI data packet, and its time is the timestamp's.

    `streams` is their count or their ids; a count of 1 takes any id. `sample_rate` is for
    timestamps that count samples. Without `packets_per_second`, the time is the 4-bit packet count.
    """
    limits = ("packets_per_second", packets_per_second, 1e9), ("sample_rate", sample_rate, 1e12)
    for name, rate, most in limits:
        if rate is not None and not 0.001 <= rate <= most:
            raise ConfigError(f"{name} must be from 0.001 to {most:g}, not {rate}.")
    ids = _ids("stream", streams, 0xFFFFFFFF)
    return Vita49(
        packets_per_second=packets_per_second,
        sample_rate=sample_rate,
        streams=ids if isinstance(streams, Iterable) or len(ids) > 1 else None,
        offset=whole_number("offset", offset, 0, LONGEST),
        sources=len(ids),
        first=first,
    )
