"""`RemoteSegment`: a connection to another host's segment."""

import itertools
import operator
import os
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tiled.client.sending import too_large
from tiled.client.socket_methods import Buffer
from tiled.errors import AccessDenied, ProtocolError, TiledError
from tiled.rpc.client import Client
from tiled.rpc.jobs import Calls
from tiled.segments import memory, ranges, wire
from tiled.segments.arrays import RemoteArray, item_type, to_native
from tiled.segments.barrier import Barrier
from tiled.segments.errors import Disconnected, NotMappable, error_of
from tiled.segments.memory import Bytes, bytes_in
from tiled.segments.ranges import Ranges

GOODBYE_SECONDS: Final = 1.0


def _source(data: Buffer) -> Bytes:
    if isinstance(data, np.ndarray):
        return bytes_in(np.ascontiguousarray(data))
    return bytes_in(data if memoryview(data).c_contiguous else memoryview(data).tobytes())


class RemoteSegment:
    """What `connect` returns. Offsets are in bytes. Any thread may use it."""

    def __init__(self, client: Client, segment_id: int, answer: bytes, timeout: float | None):
        self._client, self._timeout, self.id = client, timeout, segment_id
        self._name = f"segment {segment_id} of {client._name}"
        if len(answer) != wire.CONNECTED.size:
            raise ProtocolError(f"{self._name}: the answer to a connect was not understood.")
        self._ticket, rights, size = wire.CONNECTED.unpack(answer)
        self.size: int = size
        self.rights = wire.RIGHTS[rights & (wire.READ | wire.WRITE)]  # when it connected
        self._here = threading.local()
        self._signalling, self._signal_numbers = threading.RLock(), itertools.count(1)
        self._counts = Counter[str]()
        self._is_closed = self._owns_client = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tiled.segments.RemoteSegment: {self._name}, {self.size} bytes>"

    def _open_barrier(self) -> Barrier | None:
        return getattr(self._here, "barrier", None)

    def _calls(self, request_type: int, requests: Iterable[bytes]) -> Calls:
        if self._is_closed:
            raise Disconnected(f"{self._name}: the connection is closed. Connect again.")
        return Calls(self._client._endpoint, request_type, requests)

    def _error_of(self, calls: Calls) -> Exception | None:
        return error_of(self._client, self._name, calls)

    def _run(self, calls: Calls) -> list[bytes]:
        self._client._run(calls, self._timeout)
        if error := self._error_of(calls):
            raise error
        return calls.results

    def _request(self, some: Ranges, after: Any = b"") -> bytes:
        return b"".join((wire.ACCESS.pack(self._ticket, len(some)), some.tobytes(), after))

    def _portions(self, wanted: Ranges, right: int) -> list[tuple[Ranges, int, int]]:
        """What takes several requests is checked first, so that none is done if one is refused."""
        portions = list(ranges.portions(wanted))
        if len(portions) > 1:
            checks = (self._request(some, wire.CHECK_FOR.pack(right)) for some, _, _ in portions)
            self._run(self._calls(wire.CHECK, checks))
        return portions

    def _read(self, wanted: Ranges, out: Bytes | None) -> bytes:
        if barrier := self._open_barrier():
            barrier._wait()
        portions = self._portions(wanted, wire.READ)
        calls = self._calls(wire.GET, (self._request(some) for some, _, _ in portions))
        if out is not None:
            base = out.ctypes.data
            targets = np.array([(base + start, end - start) for _, start, end in portions])
            calls.job.into, calls.kept = targets.ctypes.data, (targets, out)
        parts = self._run(calls)
        data = b"".join(parts) if out is None else b""
        if out is None and len(data) != portions[-1][2]:
            raise ProtocolError(f"{self._name}: a get came back with another length.")
        self._counts["gets"] += 1
        self._counts["bytes_read"] += portions[-1][2]
        return data

    def _write(self, wanted: Ranges, data: Bytes) -> None:
        for some, start, end in self._portions(wanted, wire.WRITE):
            calls = self._calls(wire.PUT, [self._request(some, data[start:end])])
            if barrier := self._open_barrier():
                barrier._add(calls, end - start)
                if end < len(data):  # of ranges that overlap, the later one wins
                    barrier.order()
            else:
                self._run(calls)
        self._counts["puts"] += 1
        self._counts["bytes_written"] += len(data)

    def get(self, offset: int, count: int, dtype: DTypeLike | None = None) -> Any:
        """`count` bytes. Or that many items stored as `dtype`, as an array in our byte order."""
        if dtype is None:
            return self._read(ranges.one(offset, count, self.size), None)
        stored = item_type(dtype)
        wanted = ranges.one(offset, operator.index(count) * stored.itemsize, self.size)
        items = np.empty(count, stored)
        self._read(wanted, bytes_in(items))
        return to_native(items)

    def get_into(self, offset: int, out: Buffer) -> None:
        """Fill a buffer or an array, with no copy between the ring and it."""
        if not (target := bytes_in(out)).flags.writeable:
            raise TypeError("get_into needs memory that can be written, such as a bytearray")
        self._read(ranges.one(offset, len(target), self.size), target)

    def put(self, offset: int, data: Any, dtype: DTypeLike | None = None) -> None:
        """Write a buffer's bytes, or numbers stored as `dtype`. It has landed on return."""
        source = _source(data if dtype is None else np.asarray(data, item_type(dtype)))
        self._write(ranges.one(offset, len(source), self.size), source)

    def getv(self, wanted: Iterable[tuple[int, int]], /) -> list[bytes]:
        """The bytes of each `(offset, length)`."""
        rows = ranges.checked(wanted, self.size)
        data, ends = self._read(rows, None), np.cumsum(rows[:, 1]).tolist()
        return [data[start:end] for start, end in itertools.pairwise([0, *ends])]

    def putv(self, parts: Iterable[tuple[int, Buffer]], /) -> None:
        """Write each `(offset, data)`, in order. If one is refused, none is written."""
        sources = [(offset, _source(data)) for offset, data in parts]
        rows = ranges.checked([(offset, len(data)) for offset, data in sources], self.size)
        self._write(rows, bytes_in(b"".join(data.data for _, data in sources)))

    def array(
        self, dtype: DTypeLike, shape: int | tuple[int, ...] | None = None, offset: int = 0
    ) -> RemoteArray:
        """A part of the segment, to read and write by NumPy's slices."""
        return RemoteArray(self, dtype, shape, offset)

    def barrier(self) -> Barrier:
        """For a `with`. At its end every put in it has landed, or it raises."""
        return Barrier(self, self._timeout)

    def signal(self, payload: Buffer = b"") -> None:
        """Have the exporter's handler called, after this thread's earlier puts and signals."""
        if len(data := _source(payload)) > wire.MAX_SIGNAL:
            raise too_large(
                f"a signal carries at most {wire.MAX_SIGNAL} bytes, not {len(data)}. "
                "Put the rest in the segment."
            )
        with self._signalling:  # they must leave in the order of their numbers
            head = wire.SIGNAL_REQUEST.pack(self._ticket, next(self._signal_numbers))
            calls = self._calls(wire.SIGNAL, [head + data.tobytes()])
            calls.job.is_fenced = 1
            if barrier := self._open_barrier():
                barrier.order()
                barrier._add(calls, len(data))
            else:
                self._run(calls)
            self._counts["signals"] += 1

    def map(self, offset: int = 0, length: int | None = None) -> NDArray[np.uint8]:
        """The memory itself, if it is shared memory of this host. Read-only without the right."""
        length = max(0, self.size - offset) if length is None else length
        request = self._ticket + ranges.one(offset, length, self.size).tobytes()
        (answer,) = self._run(self._calls(wire.LOCATE, [request]))
        if len(answer) <= wire.LOCATED.size:
            raise ProtocolError(f"{self._name}: the answer to a map was not understood.")
        boot, device, inode, start, rights = wire.LOCATED.unpack_from(answer)
        writable = bool(rights & wire.WRITE)
        try:
            if boot != memory.boot_id():
                raise OSError("it is on another host")
            fd = memory.open_shared(answer[wire.LOCATED.size :], writable)
            try:
                if (facts := os.fstat(fd)).st_dev != device or facts.st_ino != inode:
                    raise OSError("its name means other memory here")
                return memory.map_shared(fd, start, length, writable)
            finally:
                os.close(fd)
        except PermissionError as error:
            raise AccessDenied(f"cannot map {self._name}: {error}. Use get and put.") from None
        except (OSError, ValueError, OverflowError) as error:
            raise NotMappable(f"cannot map {self._name}: {error}. Use get and put.") from None

    def stats(self) -> dict[str, int]:
        """What this connection has done."""
        names = "gets", "puts", "bytes_read", "bytes_written", "signals"
        return {name: self._counts[name] for name in names}

    def close(self) -> None:
        """Disconnect. What was mapped stays mapped."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._owns_client:
            self._client.close()
        elif self._client.stats()["connected"]:
            with suppress(TiledError):  # then it ends with the session
                self._client.call(wire.DISCONNECT, self._ticket, GOODBYE_SECONDS)
