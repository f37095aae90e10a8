"""Gets and puts as calls, which the exporter's process serves."""

import ctypes
from collections import deque
from typing import Final

import numpy as np

from tiled.errors import ProtocolError
from tiled.port import deadline_after
from tiled.rpc.jobs import Calls
from tiled.rpc.layout import SKIPPED
from tiled.segments import ranges, wire
from tiled.segments.memory import Bytes
from tiled.segments.ranges import Ranges
from tiled.segments.transport import Control

MOST_PENDING: Final = 4096
MOST_PENDING_BYTES: Final = 64 << 20


def _portions(control: Control, wanted: Ranges, right: int) -> list[tuple[Ranges, int, int]]:
    """What takes several requests is checked first, so that none is done if one is refused."""
    portions = list(ranges.portions(wanted))
    if len(portions) > 1:
        control.check([some for some, _, _ in portions], right)
    return portions


class UdpFlight:
    def __init__(self, control: Control) -> None:
        self._control, self._client = control, control.client
        self._pending: deque[tuple[Calls, int]] = deque()
        self._pending_bytes = 0
        self._failures = ctypes.c_int64()
        self._error: Exception | None = None
        self._is_fenced = False

    def write(self, wanted: Ranges, data: Bytes) -> None:
        control = self._control
        for some, start, end in _portions(control, wanted, wire.WRITE):
            self._add(
                control.calls(wire.PUT, [control.request(some, data[start:end])]), end - start
            )
            if end < len(data):  # of ranges that overlap, the later one wins
                self.order()

    def signal(self, calls: Calls) -> None:
        self.order()
        self._add(calls, wire.MAX_SIGNAL)

    def order(self) -> None:
        self._is_fenced = True

    def _add(self, calls: Calls, size: int) -> None:
        calls.job.is_fenced, self._is_fenced = self._is_fenced, False
        calls.job.group, calls.kept = ctypes.addressof(self._failures), self._failures
        self._pending.append((calls, size))
        self._pending_bytes += size
        self._client._submit(calls)
        self._client._endpoint.turn()
        self._settle(MOST_PENDING, MOST_PENDING_BYTES)

    def _settle(self, count: int, size: int) -> None:
        """Forget what has ended, and wait until no more than this is left."""
        client, pending, timeout = self._client, self._pending, self._control.timeout
        deadline = deadline_after(timeout)
        while pending:
            calls, its_size = pending[0]
            if not calls.is_over():
                if len(pending) <= count and self._pending_bytes <= size:
                    return
                if not client._endpoint.wait(calls.is_over, deadline, client._spin):
                    raise client._late(timeout)
            client._withdraw(pending.popleft()[0])
            self._pending_bytes -= its_size
            if not self._error and calls.job.error != SKIPPED:
                self._error = self._control.error_of(calls)

    def wait(self) -> None:
        self._settle(0, 0)
        if self._error:
            raise self._error

    def abandon(self) -> None:
        while self._pending:  # the last first, so that none is started in an earlier's place
            self._client._withdraw(self._pending.pop()[0])


class UdpTransport:
    name = "udp"

    def __init__(self, control: Control) -> None:
        self._control = control

    def read(self, wanted: Ranges, out: Bytes | None) -> bytes:
        control = self._control
        portions = _portions(control, wanted, wire.READ)
        calls = control.calls(wire.GET, [control.request(some) for some, _, _ in portions])
        if out is not None:
            base = out.ctypes.data
            targets = np.array([(base + start, end - start) for _, start, end in portions])
            calls.job.into, calls.kept = targets.ctypes.data, (targets, out)
        parts = control.run(calls)
        data = b"".join(parts) if out is None else b""
        if out is None and len(data) != portions[-1][2]:
            raise ProtocolError(f"{control.name}: a get came back with another length.")
        return data

    def write(self, wanted: Ranges, data: Bytes) -> None:
        control = self._control
        for some, start, end in _portions(control, wanted, wire.WRITE):
            control.run(control.calls(wire.PUT, [control.request(some, data[start:end])]))

    def atomic(self, word: Ranges, kind: int, operand: int, expected: int) -> int:
        control = self._control
        request = control.request(word, wire.ATOMIC.pack(kind, operand, expected))
        (answer,) = control.run(control.calls(wire.CHECK, [request]))
        return int.from_bytes(answer, "little")

    def flight(self) -> UdpFlight:
        return UdpFlight(self._control)

    def close(self) -> None:
        """It holds nothing."""
