"""Calls that were handed to the engine together, and what came of them."""

import ctypes
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiled.errors import ChannelClosed, InUse, ProtocolError, ResourceError, VersionMismatch
from tiled.port import too_large
from tiled.rdma.reliable import PIN_CURE
from tiled.rpc import layout, wire
from tiled.rpc.endpoint import Endpoint, compiled
from tiled.rpc.errors import NoHandler, PeerDead, PeerRestarted, ReadFailed, RemoteError, RpcError
from tiled.words import counted


def as_bytes(request: Any) -> bytes:
    try:
        return request if type(request) is bytes else memoryview(request).tobytes()
    except TypeError:
        raise TypeError(
            f"a request is bytes or another buffer, not {type(request).__name__}"
        ) from None


class Rows:
    """An array that has a message in each place of its first axis."""

    def __init__(self, array: NDArray[Any], name: str, *, is_written: bool) -> None:
        if not isinstance(array, np.ndarray) or not array.ndim or array.dtype.hasobject:
            raise TypeError(f"{name} must be a NumPy array of numbers or records, a row a call.")
        if is_written and not (array.flags.c_contiguous and array.flags.writeable):
            raise ValueError(f"{name} must be C-contiguous and writable, as numpy.empty makes it.")
        self._array = array = np.ascontiguousarray(array)
        self.address, self.count = array.ctypes.data, len(array)
        self.length = array.itemsize * math.prod(array.shape[1:])


class Calls:
    """A `Job`, with all that it points to."""

    __slots__ = ("_requests", "address", "job", "kept", "results", "statuses")

    def __init__(
        self, endpoint: Endpoint, request_type: int, requests: Iterable[Any] | Rows
    ) -> None:
        if not 0 <= request_type < wire.REQUEST_TYPES:
            raise ValueError(f"a request type is from 0 to 255, not {request_type}")
        items = () if isinstance(requests, Rows) else tuple(requests)
        if (longest := compiled.longest_request(endpoint.address, id(items))) < 0:
            items = tuple(map(as_bytes, items))
            longest = max(map(len, items))
        count = len(items)
        if isinstance(requests, Rows):
            count, longest = requests.count, requests.length
        if longest > wire.MAX_MESSAGE:
            raise too_large(
                f"a request of {longest} bytes is above the {wire.MAX_MESSAGE} of a message. "
                "Send it in parts."
            )
        self._requests: list[object] = [items, requests]
        self.statuses = bytearray(count + 1)
        self.results: list[Any] = [None] * count
        self.kept: object = None  # whatever else the job is made to point to
        statuses = ctypes.addressof(ctypes.c_char.from_buffer(self.statuses))
        self.job = layout.Job(
            request_type, count, count or 1, id(items), id(self.results), statuses
        )
        self.address = ctypes.addressof(self.job)
        if isinstance(requests, Rows):
            self.job.rows, self.job.row_length = requests.address, requests.length

    def respond_into(self, out: NDArray[Any], lengths: NDArray[np.int64] | None) -> None:
        rows, count = Rows(out, "out", is_written=True), self.job.count
        if rows.count != count:
            raise ValueError(
                f"out has {counted(rows.count, 'row')} for {counted(count, 'request')}. "
                "Give one for each."
            )
        self.job.out, self.job.out_length = rows.address, rows.length
        if lengths is not None:
            if Rows(lengths, "lengths", is_written=True).count != count or (
                lengths.dtype != np.int64 or lengths.ndim != 1
            ):
                raise ValueError(f"lengths must be {count} int64s, one for each request.")
            lengths[:] = -1
            self.job.lengths = lengths.ctypes.data
        self._requests += out, lengths

    def give_up(self, place: int) -> None:
        """Before it is submitted, and only with `Job.ended`: that call never starts."""
        self.statuses[place] = layout.GIVEN_UP

    def is_over(self) -> bool:
        return not self.job.pending

    def when_over(self, callback: Callable[[], None]) -> None:
        """Before it is submitted. Any thread may make the call."""
        self.kept, self.job.token = callback, id(callback)

    def failures(self) -> Iterable[tuple[int, int, str]]:
        """The place, status and text of each call that failed by itself."""
        for place, status in enumerate(self.statuses):
            if status:
                yield place, status, (self.results[place] or b"").decode(errors="replace")


def call_error(server: str, request_type: int, status: int, text: str) -> Exception:
    if status == wire.NO_HANDLER:
        return NoHandler(f"{server} has no handler for request type {request_type}.")
    if status == layout.NO_MEMORY:
        return MemoryError(f"there is no memory for the response of {server}.")
    if status == layout.WRONG_LENGTH:
        return ProtocolError(f"the response of {server} does not have the length that was due.")
    if status in (wire.NOT_PINNED, layout.NOT_PINNED_HERE):
        who = server if status == wire.NOT_PINNED else "this process"
        return ResourceError(
            f"{who} could not pin a large message for RDMA. {PIN_CURE} A smaller window pins fewer "
            "at once."
        )
    if status != wire.RAISED:
        return RpcError(f"{server} refused request type {request_type}: status {status}. {text}")
    text = text or "MemoryError: the server has no memory for the response"
    error = RemoteError(f"the handler of request type {request_type} at {server} raised {text}")
    error.name, _, error.text = text.partition(": ")
    return error


def session_error(server: str, job: layout.Job, patience: float) -> Exception:
    unsure = "A call that was pending ran once or not at all."
    match job.error:
        case layout.SILENT if job.detail:
            return PeerDead(f"{server} has not answered for {patience:g} s. {unsure}")
        case layout.SILENT:
            return PeerDead(
                f"no server answered at {server} within {patience:g} s. "
                "Check the address, and that a Server has the channel there."
            )
        case wire.SERVER_CLOSED:
            return PeerDead(f"the server at {server} was closed. {unsure}")
        case wire.FORGOTTEN:
            return PeerRestarted(
                f"{server} no longer knows this session: it restarted, or did not hear from us "
                f"for its session_timeout. {unsure} The next call makes a new session."
            )
        case wire.SERVER_FULL:
            return InUse(f"{server} has all the sessions it takes. Raise its max_sessions.")
        case wire.OTHER_VERSION:
            return VersionMismatch(
                f"{server} speaks version {job.detail} of tiled.rpc, and we speak {wire.VERSION}. "
                "Install the same version of tiled on both."
            )
        case wire.NO_RDMA:
            return ResourceError(
                f"{server} takes no RDMA from here. Give its Server rdma=True, and see its log if "
                "it has that; or leave rdma out here."
            )
        case wire.READ_FAILED:
            return ReadFailed(
                f"an RDMA read between here and {server} failed: the path carries no RDMA, or a "
                f"call was given up while its message was read. {unsure} The next call makes a "
                "new session."
            )
        case layout.NO_MEMORY:
            return MemoryError("there is no memory for a call.")
        case layout.CLIENT_CLOSED:
            return ChannelClosed("the client is closed. Make a new one.")
    return RpcError("the call was given up, as an earlier one had failed.")
