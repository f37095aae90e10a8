"""The async calls that one pass of an event loop makes, as one job of the engine.

They have one client, request type and time-out. Each still ends, or is cancelled, by itself.
"""

import asyncio
from array import array
from collections.abc import Callable
from typing import Protocol

from tiled.errors import TiledError
from tiled.rpc.endpoint import Endpoint
from tiled.rpc.jobs import Calls
from tiled.rpc.loops import Driver


class Caller(Protocol):
    """What a group needs of its `Client`."""

    _endpoint: Endpoint

    def _submit(self, calls: Calls, *, more_may_follow: bool = False) -> None: ...
    def _withdraw(self, calls: Calls) -> None: ...
    def _withdraw_one(self, calls: Calls, place: int) -> None: ...
    def _error_of(self, calls: Calls, place: int) -> Exception: ...
    def _late(self, timeout: float | None) -> Exception: ...


class CallGroup:
    def __init__(
        self, client: Caller, driver: Driver, request_type: int, timeout: float | None
    ) -> None:
        self._client, self._driver = client, driver
        self._request_type, self._timeout = request_type, timeout
        self.requests: list[bytes] = []
        self.futures: list[asyncio.Future[bytes]] = []
        self._calls: Calls | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reported = self._cancelled = 0
        self._is_over = False
        self._failure = driver.expect()  # which gets the channel's error, if that ends
        self._failure.add_done_callback(self._on_failure)

    def submit(self, *, more_may_follow: bool = True) -> None:
        if self._is_over:
            return
        self._calls = calls = Calls(self._client._endpoint, self._request_type, self.requests)
        self._ended = array("q", bytes(8 * len(self.requests)))
        calls.job.ended = self._ended.buffer_info()[0]
        calls.when_over(lambda: self._driver.call(self._report))
        for place, future in enumerate(self.futures):
            if future.done():
                calls.give_up(place)
        if self._timeout is not None:
            self._timer = self._driver.loop.call_later(self._timeout, self._on_timeout)
        try:
            self._client._submit(calls, more_may_follow=more_may_follow)
        except TiledError as error:
            failure = error
            self._end(lambda _: failure)

    def cancel(self, place: int) -> None:
        """For a call whose task was cancelled."""
        self._cancelled += 1
        if self._is_over:
            return
        if self._cancelled + self._reported >= len(self.futures) and all(
            future.done() for future in self.futures
        ):
            self._end(lambda _: TiledError())
        elif self._calls:
            self._client._withdraw_one(self._calls, place)

    def _deliver(self, calls: Calls) -> None:
        """The calls that have ended since the last time."""
        futures, results, statuses, job = self.futures, calls.results, calls.statuses, calls.job
        job.is_reported = 0
        first, self._reported = self._reported, job.ended_count
        for place in self._ended[first : self._reported]:
            if (future := futures[place]).done():
                continue
            if statuses[place]:
                future.set_exception(self._client._error_of(calls, place))
            else:
                future.set_result(results[place])

    def _report(self) -> None:
        if (calls := self._calls) and not self._is_over:
            if calls.job.pending:
                self._deliver(calls)
            else:
                self._end(lambda place: self._client._error_of(calls, place))

    def _on_timeout(self) -> None:
        self._end(lambda _: self._client._late(self._timeout))

    def _on_failure(self, failure: "asyncio.Future[None]") -> None:
        if error := failure.exception():
            self._end(lambda _: error)

    def _end(self, error_of: Callable[[int], BaseException]) -> None:
        """Each call that has no answer by now fails."""
        if self._is_over:
            return
        self._is_over = True
        if self._timer:
            self._timer.cancel()
        if calls := self._calls:
            self._client._withdraw(calls)
            self._deliver(calls)
            calls.kept = None  # which refers to this group
        if self._reported < len(self.futures):
            for place, future in enumerate(self.futures):
                if not future.done():
                    future.set_exception(error_of(place))
        self._failure.remove_done_callback(self._on_failure)
        self._driver.forget(self._failure)
        for key in [key for key, group in self._driver.gathering.items() if group is self]:
            del self._driver.gathering[key]
