"""The formats of `tiled.assemble`: which row of which block a packet fills."""

from collections.abc import Iterable
from dataclasses import dataclass

from tiled.errors import ConfigError
from tiled.formats.fields import LONGEST, Order, Span, check_order, end_of, whole_number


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
        for name in "step", "sources", "source_step":
            whole_number(name, getattr(self, name), 1)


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
    stops: int


@dataclass(frozen=True, kw_only=True)
class Vdif(Rows):
    frames_per_second: int
    threads: tuple[int, ...]
    offset: int


def counter(
    offset: int = 0,
    bytes: int = 8,
    *,
    order: Order = "big",
    header: int | None = None,
    source: Span | None = None,
    **rows: int,
) -> Counter:
    """Each packet has a counter, and its data starts at `header`: by default, after the fields."""
    check_order(order)
    end = max(end_of("the counter", (offset, bytes)), end_of("source", source))
    header = whole_number("header", end if header is None else header, end, LONGEST)
    if source is None and rows.get("sources", 1) > 1:
        raise ConfigError("with several sources, say where a packet names its own: source=(8, 2).")
    return Counter(counter=(offset, bytes), source=source, order=order, header=header, **rows)


def spead(
    time: int = 1,
    *,
    source: int | None = None,
    data: int | None = None,
    stops: int | None = None,
    **rows: int,
) -> Spead:
    """A row is a heap's data. `time`, `source` and `data` are ids of items; 1 is the heap counter.

    The stream ends after `stops` stop heaps: by default one for each source; with 0, never.
    """
    for name, item in ("time", time), ("source", source), ("data", data):
        whole_number(name, 1 if item is None else item, 1)
    if source is None and rows.get("sources", 1) > 1:
        raise ConfigError("with several sources, give the id of the item that names one: source=.")
    stops = whole_number("stops", rows.get("sources", 1) if stops is None else stops, 0)
    return Spead(time=time, source=source, data=data, stops=stops, **rows)


def vdif(
    frames_per_second: int, threads: int | Iterable[int] = 1, *, offset: int = 0, first: int = 0
) -> Vdif:
    """A row is a frame's data. `threads` is their count or their ids; `offset` is 8 under VTP."""
    given = threads if isinstance(threads, Iterable) else range(whole_number("threads", threads, 1))
    ids = tuple(whole_number("a thread's id", each, 0, 1023) for each in given)
    if not ids or len(set(ids)) < len(ids):
        raise ConfigError(f"threads must name each thread once, not {ids}.")
    return Vdif(
        frames_per_second=whole_number("frames_per_second", frames_per_second, 1, 1 << 24),
        threads=ids,
        offset=whole_number("offset", offset, 0, LONGEST),
        sources=len(ids),
        first=first,
    )
