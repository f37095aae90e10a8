"""Another host's memory, over tiled.rpc. See docs/segments.md. Traffic is not encrypted."""

# First, and whole: two threads deadlock if one imports a package and the other one of its modules.
import tiled.rpc  # noqa: F401
from tiled.segments.errors import (
    Disconnected,
    NotMappable,
    OutOfRange,
    SegmentError,
    UnknownSegment,
)
from tiled.segments.exporter import Exporter
from tiled.segments.importer import Importer, connect
from tiled.segments.remote import RemoteSegment
from tiled.segments.segment import Segment

__all__ = [
    "Disconnected",
    "Exporter",
    "Importer",
    "NotMappable",
    "OutOfRange",
    "RemoteSegment",
    "Segment",
    "SegmentError",
    "UnknownSegment",
    "connect",
]
