"""The async calls that one pass of an event loop makes, as one job of the engine.

They have one client, request type and time-out. Each still ends, or is cancelled, by itself.
"""

import asyncio
from array import array
from collections.abc import Callable
from typing import Any, Protocol

from tiled.errors import TiledError
from tiled.rpc.endpoint import Endpoint
from tiled.rpc.jobs import Calls
from tiled.rpc.loops import Driver
from tiled.rpc.wire import MAX_MESSAGE


class Caller(Protocol):
    """What a group needs of its `Client`."""

    _endpoint: Endpoint
    _group: Any

    def _submit(self, calls: Calls, *, more_may_follow: bool = False) -> None: ...
    def _withdraw(self, calls: Calls) -> None: ...
    def _withdraw_one(self, calls: Calls, place: int) -> None: ...
    def _error_of(self, calls: Calls, place: int) -> Exception: ...
    def _late(self, timeout: float | None) -> Exception: ...


class CallGroup:
    def __init__(
        self, client: Caller, driver: Driver, request_type: int, timeout: float | None
    ) -> None:
        self._client, self._driver, self._loop = client, driver, driver.loop
        self._request_type, self._timeout = request_type, timeout
        self._requests: list[bytes] = []
        self._futures: list[asyncio.Future[bytes]] = []
        self._places: dict[asyncio.Future[bytes], int] = {}  # once one is cancelled
        self._calls: Calls | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reported = self._cancelled = 0
        self._is_over = False
        self._failure = driver.expect()  # which gets the channel's error, if that ends
        self._failure.add_done_callback(self._on_failure)

    def add(
        self, request_type: int, request: bytes, timeout: float | None
    ) -> "asyncio.Future[bytes] | None":
        """None if the call does not belong here."""
        is_alike = request_type == self._request_type and timeout == self._timeout
        if (
            not is_alike
            or len(request) > MAX_MESSAGE
            or asyncio.get_running_loop() is not self._loop
        ):
            return None
        future: asyncio.Future[bytes] = asyncio.Future(loop=self._loop)
        self._futures.append(future)
        self._requests.append(request)
        return future

    def _take_no_more(self) -> None:
        if self._client._group is self:
            self._client._group = None

    def submit(self, *, more_may_follow: bool = True) -> None:
        self._take_no_more()
        if self._is_over:
            return
        self._calls = calls = Calls(self._client._endpoint, self._request_type, self._requests)
        self._ended = array("q", bytes(8 * len(self._requests)))
        calls.job.ended = self._ended.buffer_info()[0]
        calls.when_over(lambda: self._driver.call(self._report))
        for place, future in enumerate(self._futures):
            if future.done():
                calls.give_up(place)
        if self._timeout is not None:
            self._timer = self._loop.call_later(self._timeout, self._on_timeout)
        try:
            self._client._submit(calls, more_may_follow=more_may_follow)
        except TiledError as error:
            failure = error
            self._end(lambda _: failure)

    def cancel(self, future: "asyncio.Future[bytes]") -> None:
        """For a call whose task was cancelled."""
        self._cancelled += 1
        if self._is_over:
            return
        if self._cancelled + self._reported >= len(self._futures) and all(
            each.done() for each in self._futures
        ):
            self._end(lambda _: TiledError())
        elif self._calls:
            self._places = self._places or {each: at for at, each in enumerate(self._futures)}
            self._client._withdraw_one(self._calls, self._places[future])

    def _deliver(self, calls: Calls) -> None:
        """The calls that have ended since the last time."""
        futures, results, statuses, job = self._futures, calls.results, calls.statuses, calls.job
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
        self._take_no_more()
        if self._timer:
            self._timer.cancel()
        if calls := self._calls:
            self._client._withdraw(calls)
            self._deliver(calls)
            calls.kept = None  # which refers to this group
        if self._reported < len(self._futures):
            for place, future in enumerate(self._futures):
                if not future.done():
                    future.set_exception(error_of(place))
        self._failure.remove_done_callback(self._on_failure)
        self._driver.forget(self._failure)
        for key in [key for key, group in self._driver.gathering.items() if group is self]:
            del self._driver.gathering[key]
