"""`RemoteSegment`: a connection to another host's segment."""

import itertools
import operator
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tiled.errors import AccessDenied, ProtocolError, TiledError
from tiled.port import Buffer, too_large
from tiled.rdma.paths import Path
from tiled.rpc.client import Client
from tiled.segments import memory, ranges, wire
from tiled.segments.arrays import RemoteArray, item_type, to_native
from tiled.segments.barrier import Barrier, OpenFlight
from tiled.segments.errors import NotMappable
from tiled.segments.memory import Bytes, bytes_in
from tiled.segments.over_rdma import RdmaTransport
from tiled.segments.over_udp import UdpTransport
from tiled.segments.ranges import Ranges
from tiled.segments.transport import Control, Transport

GOODBYE_SECONDS: Final = 1.0


def _source(data: Buffer) -> Bytes:
    if isinstance(data, np.ndarray):
        return bytes_in(np.ascontiguousarray(data))
    return bytes_in(data if memoryview(data).c_contiguous else memoryview(data).tobytes())


class RemoteSegment:
    """What `connect` returns. Offsets are in bytes. Any thread may use it."""

    def __init__(
        self,
        client: Client,
        segment_id: int,
        answer: bytes,
        timeout: float | None,
        path: Path | None,
    ) -> None:
        self._client, self.id = client, segment_id
        self._name = f"segment {segment_id} of {client._name}"
        if len(answer) != wire.CONNECTED.size:
            raise ProtocolError(f"{self._name}: the answer to a connect was not understood.")
        self._ticket, rights, size = wire.CONNECTED.unpack(answer)
        self.size: int = size
        self.rights = wire.RIGHTS[rights & (wire.READ | wire.WRITE)]  # when it connected
        self._here = OpenFlight()
        self._signalling, self._signal_numbers = threading.RLock(), itertools.count(1)
        self._counts = Counter[str]()
        self._owns_client = False
        self._control = control = Control(client, self._name, self._ticket, timeout)
        self._transport: Transport = UdpTransport(control)
        try:
            if path:
                self._transport = RdmaTransport(control, path)
                weakref.finalize(self, self._transport.close).atexit = False
        except TiledError:
            self.close()
            raise
        self.transport = self._transport.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tiled.segments.RemoteSegment: {self._name}, {self.size} bytes>"

    def _wait_for_puts(self) -> None:
        if flight := self._here.flight:
            flight.wait()

    def _read(self, wanted: Ranges, out: Bytes | None) -> bytes:
        self._wait_for_puts()
        data = self._transport.read(wanted, out)
        self._counts["gets"] += 1
        self._counts["bytes_read"] += len(data if out is None else out)
        return data

    def _write(self, wanted: Ranges, data: Bytes) -> None:
        (self._here.flight or self._transport).write(wanted, data)
        self._counts["puts"] += 1
        self._counts["bytes_written"] += len(data)

    def _atomic(self, offset: int, kind: int, *words: int) -> int:
        if not all(-(1 << 63) <= operator.index(each) < 1 << 64 for each in words):
            raise OverflowError(f"an atomic works on 64 bits, and {words} need more.")
        operand, expected = (operator.index(each) % (1 << 64) for each in words)
        word = ranges.one(offset, 8, self.size)
        self._wait_for_puts()
        before = self._transport.atomic(word, kind, operand, expected)
        self._counts["puts"] += 1
        self._counts["bytes_written"] += 8
        return before

    def fetch_add(self, offset: int, amount: int) -> int:
        """Add to an unsigned 64-bit word in one step, and return what it held. It wraps."""
        return self._atomic(offset, wire.FETCH_ADD, amount, 0)

    def compare_and_swap(self, offset: int, expected: int, value: int) -> int:
        """Store `value` in a 64-bit word if that holds `expected`. Returns what it held."""
        return self._atomic(offset, wire.COMPARE_SWAP, value, expected)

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
        return Barrier(self._transport, self._here)

    def signal(self, payload: Buffer = b"") -> None:
        """Have the exporter's handler called, after this thread's earlier puts and signals."""
        if len(data := _source(payload)) > wire.MAX_SIGNAL:
            raise too_large(
                f"a signal carries at most {wire.MAX_SIGNAL} bytes, not {len(data)}. "
                "Put the rest in the segment."
            )
        with self._signalling:  # they must leave in the order of their numbers
            head = wire.SIGNAL_REQUEST.pack(self._ticket, next(self._signal_numbers))
            calls = self._control.calls(wire.SIGNAL, [head + data.tobytes()])
            calls.job.is_fenced = 1
            if flight := self._here.flight:
                flight.signal(calls)
            else:
                self._control.run(calls)
            self._counts["signals"] += 1

    def map(self, offset: int = 0, length: int | None = None) -> NDArray[np.uint8]:
        """The memory itself, if it is shared memory of this host. Read-only without the right."""
        length = max(0, self.size - offset) if length is None else length
        request = self._ticket + ranges.one(offset, length, self.size).tobytes()
        (answer,) = self._control.run(self._control.calls(wire.LOCATE, [request]))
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
        if self._control.is_closed:
            return
        self._control.is_closed = True
        self._transport.close()
        if self._owns_client:
            self._client.close()
        elif self._client.stats()["connected"]:
            with suppress(TiledError):  # then it ends with the session
                self._client.call(wire.DISCONNECT, self._ticket, GOODBYE_SECONDS)
