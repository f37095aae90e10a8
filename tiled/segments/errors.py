"""How the use of a segment can fail."""

from tiled.errors import (
    AccessDenied,
    InUse,
    ProtocolError,
    ResourceError,
    TiledError,
    VersionMismatch,
)
from tiled.rpc.client import Client
from tiled.rpc.jobs import Calls
from tiled.rpc.wire import FIRST_LIBRARY_STATUS, LAST_STATUS, NO_HANDLER
from tiled.segments import wire


class SegmentError(TiledError):
    """The base of the errors that only segments raise."""


class UnknownSegment(SegmentError, LookupError):
    """The host publishes nothing under this id to this address."""


class OutOfRange(SegmentError, IndexError):
    """A range is outside the segment, or in a part that has no memory bound to it."""


class Disconnected(SegmentError, ConnectionResetError):
    """The connection is over: it was closed, its segment was unpublished, or its session ended."""


class NotMappable(SegmentError, OSError):
    """The range is not POSIX shared memory of this host."""


_BY_STATUS: dict[int, tuple[type[Exception], str]] = {
    wire.OTHER_VERSION: (
        VersionMismatch,
        "the exporter has another version of tiled.segments. Install the same tiled on both.",
    ),
    wire.NO_SEGMENT: (
        UnknownSegment,
        "it is not published, or not to this address. Importer.segments() lists those that are.",
    ),
    wire.DENIED: (
        AccessDenied,
        "this address and key do not have the right. The exporter's access list decides.",
    ),
    wire.NOT_CONNECTED: (
        Disconnected,
        "it was unpublished, its key was changed, or the session ended. Connect again.",
    ),
    wire.OUT_OF_RANGE: (OutOfRange, "a range is outside it."),
    wire.UNBOUND: (OutOfRange, "a range has no memory behind it. The exporter must bind some."),
    wire.READ_ONLY: (AccessDenied, "the memory that is bound there is read-only."),
    wire.TOO_MANY: (InUse, "the exporter takes no more connections. Close some."),
    wire.NOT_SHARED: (
        NotMappable,
        "the range is not within one piece of POSIX shared memory. Use get and put.",
    ),
    wire.NO_SIGNALS: (
        AccessDenied,
        "it takes no signals from this address. The exporter lists senders in on_signal.",
    ),
    wire.MISALIGNED: (
        OutOfRange,
        "an atomic needs 8 bytes of one piece of memory, at an address that is a multiple of 8.",
    ),
    wire.NO_RDMA: (
        ResourceError,
        "its exporter takes no RDMA. Give that rdma=True, or leave rdma out here.",
    ),
    wire.RDMA_FAILED: (ResourceError, "its exporter cannot set up RDMA. There,"),
}


def refusal(what: str, status: int, text: str = "") -> Exception:
    kind, reason = _BY_STATUS.get(status, (ProtocolError, "a request was not understood."))
    return kind(f"{what}: {reason} {text}".strip())


def error_of(client: Client, what: str, calls: Calls) -> Exception | None:
    """Why calls that have ended failed, if they did."""
    if not calls.job.failures:
        return None
    for _, status, text in calls.failures():
        if FIRST_LIBRARY_STATUS <= status <= LAST_STATUS:
            return refusal(what, status, text)
        if status == NO_HANDLER:
            return UnknownSegment(f"{what}: that server has no Exporter.")
    return client._first_error(calls)
