"""`Barrier`: puts that travel together, and the point where all have landed."""

import ctypes
from collections import deque
from typing import TYPE_CHECKING, Final, Self

from tiled.client.connection import deadline_after
from tiled.rpc.jobs import Calls
from tiled.rpc.layout import SKIPPED
from tiled.segments.errors import SegmentError

if TYPE_CHECKING:
    from tiled.segments.remote import RemoteSegment

MOST_PENDING: Final = 4096
MOST_PENDING_BYTES: Final = 64 << 20


class Barrier:
    """Inside its `with`, this thread's puts and signals to the segment do not wait."""

    def __init__(self, remote: "RemoteSegment", timeout: float | None) -> None:
        deadline_after(timeout)
        self._remote, self._client, self._timeout = remote, remote._client, timeout
        self._pending: deque[tuple[Calls, int]] = deque()
        self._pending_bytes = 0
        self._failures = ctypes.c_int64()
        self._error: Exception | None = None
        self._is_fenced = False

    def __enter__(self) -> Self:
        if self._remote._open_barrier():
            raise SegmentError("a barrier is already open on this segment. Use its order().")
        self._failures, self._error = ctypes.c_int64(), None
        self._remote._here.barrier = self
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._remote._here.barrier = None
        try:
            if kind is None:
                self._wait()
        finally:
            while self._pending:  # the last first, so that none is started in an earlier's place
                self._client._withdraw(self._pending.pop()[0])
            self._pending_bytes = 0

    def order(self) -> None:
        """What was put so far lands before what is put from now on. It does not wait."""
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
        client, pending, deadline = self._client, self._pending, deadline_after(self._timeout)
        while pending:
            calls, its_size = pending[0]
            if not calls.is_over():
                if len(pending) <= count and self._pending_bytes <= size:
                    return
                if not client._endpoint.wait(calls.is_over, deadline, client._spin):
                    raise client._late(self._timeout)
            client._withdraw(pending.popleft()[0])
            self._pending_bytes -= its_size
            if not self._error and calls.job.error != SKIPPED:
                self._error = self._remote._error_of(calls)

    def _wait(self) -> None:
        self._settle(0, 0)
        if self._error:
            raise self._error
