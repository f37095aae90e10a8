"""What an exporter shares with its compiled handlers."""

from typing import Final

from tiled.jit.layout import I64, U32, Layout

MAX_CONNECTIONS: Final = 1 << 17


class Extent(Layout):
    """Memory that is bound to a part of a segment."""

    start: I64
    end: I64
    address: I64
    is_writable: I64


class Table(Layout):
    """A segment's extents follow, in order. It is never changed, only replaced."""

    count: I64


class Traffic(Layout):
    gets: I64
    puts: I64
    bytes_read: I64
    bytes_written: I64
    signals: I64
    refused: I64


class Record(Layout):
    """A segment."""

    size: I64
    table: I64
    traffic: Traffic


class Grant(Layout):
    """A connection."""

    session: I64  # 0 while it is not in use. A session belongs to one address.
    secret_low: I64
    secret_high: I64
    rights: I64
    record: I64
    traffic: Traffic


class Exports(Layout):
    grants: I64
    not_connected: I64
    malformed: I64


class Access(Layout, packed=True):
    """The start of a GET, PUT or CHECK."""

    connection: U32
    secret_low: I64
    secret_high: I64
    ranges: U32


class Range(Layout):
    offset: I64
    length: I64
