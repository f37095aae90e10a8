"""What `tiled.assemble` and `tiled.feed` know of a stream's packets. A format is only data."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal

from tiled.errors import ConfigError

__all__ = ["IEX_TP", "MDP3", "MOLDUDP64", "RTP", "Sequenced", "counter", "spead", "vdif"]

Order = Literal["big", "little"]
Span = tuple[int, int]  # an offset and a number of bytes

_LONGEST: Final = 0xFFFF
_HIGHEST: Final = (1 << 62) - 1


def whole_number(name: str, value: int, low: int, high: int = _HIGHEST) -> int:
    if not low <= (value := operator.index(value)) <= high:
        limits = f"at least {low}" if high == _HIGHEST and value < low else f"from {low} to {high}"
        raise ConfigError(f"{name} must be {limits}, not {value}.")
    return value


def _end_of(name: str, span: Span | None, widest: int = 8) -> int:
    if span is None:
        return 0
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise ConfigError(f"{name} must be (offset, bytes), not {span!r}.")
    offset = whole_number(f"the offset of {name}", span[0], 0, _LONGEST)
    return offset + whole_number(f"the bytes of {name}", span[1], 1, widest)


def _check_order(order: str) -> None:
    if order not in ("big", "little"):
        raise ConfigError(f'order must be "big" or "little", not {order!r}.')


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
    _check_order(order)
    end = max(_end_of("the counter", (offset, bytes)), _end_of("source", source))
    header = whole_number("header", end if header is None else header, end, _LONGEST)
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
        offset=whole_number("offset", offset, 0, _LONGEST),
        sources=len(ids),
        first=first,
    )


@dataclass(frozen=True, kw_only=True)
class Sequenced:
    """A header with a sequence number, and then messages. Each field is `(offset, bytes)`."""

    sequence: Span
    header: int
    order: Order = "big"
    session: Span | None = None
    count: Span | None = None  # of the packet's messages; without it they go on to its end
    length: Span | None = None  # from a message's start; without it a packet is one message
    length_includes_itself: bool = False
    numbers: Literal["messages", "packets"] = "packets"
    end_count: int | None = None  # a count that marks the session's end, and has no messages
    first: int | None = None  # where a sender starts; None if anywhere
    reorder: int = 100  # numbers, by which one line may be out of order

    def __post_init__(self) -> None:
        _check_order(self.order)
        ends = _end_of("count", self.count), _end_of("session", self.session, 16)
        whole_number(
            "header", self.header, max(_end_of("sequence", self.sequence), *ends), _LONGEST
        )
        _end_of("length", self.length)
        whole_number("reorder", self.reorder, 1, (1 << min(8 * self.sequence[1], 63) - 1) - 1)
        for name in "first", "end_count":
            whole_number(name, getattr(self, name) or 0, 0)
        if self.numbers not in ("messages", "packets"):
            raise ConfigError(f'numbers must be "messages" or "packets", not {self.numbers!r}.')
        if self.numbers == "messages" and not self.count:
            raise ConfigError('numbers="messages" needs count, to tell how many a packet takes.')
        if self.count and not self.length:
            raise ConfigError("count needs length, to tell where each message ends.")


class Rtp(Sequenced):
    """Its header has a length of its own, and padding may follow its one message."""


MOLDUDP64: Final = Sequenced(
    session=(0, 10),
    sequence=(10, 8),
    count=(18, 2),
    header=20,
    length=(0, 2),
    numbers="messages",
    end_count=0xFFFF,
    first=1,
    reorder=1000,
)
IEX_TP: Final = Sequenced(
    order="little",
    session=(8, 4),
    count=(14, 2),
    sequence=(24, 8),
    header=40,
    length=(0, 2),
    numbers="messages",
    first=1,
    reorder=1000,
)
MDP3: Final = Sequenced(
    order="little", sequence=(0, 4), header=12, length=(0, 2), length_includes_itself=True, first=1
)
RTP: Final = Rtp(sequence=(2, 2), session=(8, 4), header=12)
