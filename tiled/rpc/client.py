"""`Client`."""

import functools
import importlib
import operator
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Final, Self

import numpy as np
from numpy.typing import NDArray

from tiled.errors import Timeout
from tiled.port import Buffer, Channel, Place, deadline_after, port_of
from tiled.rdma.paths import path_to
from tiled.rpc import layout, wire
from tiled.rpc.endpoint import CREDITS, SPIN_SECONDS, Endpoint, compiled, nanoseconds, whole
from tiled.rpc.jobs import Calls, Rows, as_bytes, call_error, session_error
from tiled.rpc.pairing import ClientPairing

Array = NDArray[Any]
PROBES_BEFORE_DEATH: Final = 8  # at the least, so the time-out stops growing at this part of it


@functools.cache
def _loops() -> ModuleType:
    return importlib.import_module("tiled.rpc.loops")  # asyncio is slow to import


@functools.cache
def _groups() -> ModuleType:
    return importlib.import_module("tiled.rpc.groups")


def _retire(endpoint: Endpoint, session: int, pairing: ClientPairing | None) -> None:
    compiled.close_client(endpoint.address, session)
    with endpoint.event_lock:
        if pairing:
            del endpoint.on_pairing[session]
            pairing.close()
    endpoint.free_link(session)
    endpoint.notify()


class Client:
    """A session with one server. Any thread may use it, and a channel may have many."""

    _group: Any = None  # the `CallGroup` that the last async call joined, while it takes more

    def __init__(
        self,
        channel: Channel,
        address: Place,
        *,
        window: int = 256,
        credits: int = CREDITS,
        peer_timeout: float = 10.0,
        packet_size: int | None = None,
        spin: float = SPIN_SECONDS,
        rdma: bool | str = False,
    ) -> None:
        self._endpoint = endpoint = Endpoint.of(channel)
        route = port_of(channel).current_headers().get(address)
        self._name = ("[{}]:{}" if ":" in address[0] else "{}:{}").format(*address)
        self._spin, self._peer_timeout = nanoseconds("spin", spin, 0, 0.1), peer_timeout
        patience = nanoseconds("peer_timeout", peer_timeout, 0.05, 1e9)
        window = whole("window", window, 1, wire.MAX_RDMA_WINDOW if rdma else wire.MAX_WINDOW)
        packet = endpoint.packet_size(route) if packet_size is None else packet_size
        packet = whole("packet_size", packet, wire.SMALLEST_PACKET, channel.max_datagram)
        path = path_to(address[0], rdma) if rdma else None

        self._link = link = endpoint.new_link(route, whole("credits", credits, 1, 1 << 16))
        link.wanted_window, link.wanted_packet, link.patience = window, packet, patience
        link.longest_timeout = min(layout.LONGEST_TIMEOUT, patience // PROBES_BEFORE_DEATH)
        link.state, self._session = layout.DOWN, link.session
        self._pairing = ClientPairing(endpoint, link, path) if path else None
        if self._pairing:
            endpoint.on_pairing[link.session] = self._pairing.step
        self._retire = weakref.finalize(self, _retire, endpoint, link.session, self._pairing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tiled.rpc.Client of {self._name}{'' if self._retire.alive else ', closed'}>"

    def _submit(self, calls: Calls, *, more_may_follow: bool = False) -> None:
        """`_withdraw` must follow."""
        self._endpoint.port.check_open()
        self._endpoint.jobs.add(calls)
        compiled.submit(self._endpoint.address, self._session, calls.address, more_may_follow)
        if not calls.job.pending:
            self._endpoint.notify()

    def _withdraw(self, calls: Calls) -> None:
        if calls.job.pending and calls in self._endpoint.jobs:
            compiled.cancel(self._endpoint.address, self._session, calls.address)
            self._endpoint.notify()
        self._endpoint.jobs.discard(calls)

    def _withdraw_one(self, calls: Calls, place: int) -> None:
        compiled.cancel_call(self._endpoint.address, self._session, calls.address, place)
        self._endpoint.notify()

    def _error_of(self, calls: Calls, place: int) -> Exception:
        """Of a call that failed by itself, or with its session."""
        if status := calls.statuses[place]:
            text = (calls.results[place] or b"").decode(errors="replace")
            return call_error(self._name, calls.job.request_type, status, text)
        return self._session_error(calls.job)

    def _late(self, timeout: float | None) -> Timeout:
        return Timeout(
            f"{self._name} did not answer within {timeout:g} s. "
            "A call that was pending runs once or not at all."
        )

    def _run(self, calls: Calls, timeout: float | None) -> None:
        deadline = deadline_after(timeout)
        try:
            self._submit(calls)
            if not self._endpoint.wait(calls.is_over, deadline, self._spin):
                raise self._late(timeout)
        finally:
            self._withdraw(calls)

    async def _run_async(self, calls: Calls, timeout: float | None) -> None:
        deadline_after(timeout)
        driver = _loops().Driver.of(self._endpoint)
        future = driver.expect()
        try:
            calls.when_over(lambda: driver.resolve(future))
            self._submit(calls, more_may_follow=driver.will_flush())
            await (future if timeout is None else driver.limit(future, timeout))
        except TimeoutError:
            raise self._late(timeout) from None
        finally:
            self._withdraw(calls)
            driver.forget(future)

    def _first_error(self, calls: Calls) -> Exception:
        for _, status, text in calls.failures():
            return call_error(self._name, calls.job.request_type, status, text)
        return self._session_error(calls.job)

    def _session_error(self, job: layout.Job) -> Exception:
        if job.error == layout.NO_RDMA_HERE and self._pairing and self._pairing.error:
            return self._pairing.error
        return session_error(self._name, job, self._peer_timeout)

    def _results(self, calls: Calls, return_exceptions: bool = False) -> list[Any]:
        job, results = calls.job, calls.results
        if not job.failures:
            return results
        if not return_exceptions:
            raise self._first_error(calls)
        for place, status, text in calls.failures():
            results[place] = call_error(self._name, job.request_type, status, text)
        error = self._session_error(job) if job.error else None
        return [error if result is None else result for result in results]

    def _many(
        self,
        request_type: int,
        requests: Any,
        out: Array | None,
        lengths: Array | None,
        return_exceptions: bool,
    ) -> Calls:
        if isinstance(requests, bytes | bytearray | memoryview | str):
            raise TypeError("call_many takes a list of requests. For one, use call.")
        if out is None:
            if lengths is not None:
                raise TypeError("lengths are those of the rows of out. Give out too.")
            return Calls(self._endpoint, request_type, requests)
        if return_exceptions:
            raise TypeError("out cannot hold exceptions. Give lengths, and look for -1 there.")
        if isinstance(requests, np.ndarray):
            requests = Rows(requests, "requests", is_written=False)
        calls = Calls(self._endpoint, request_type, requests)
        calls.respond_into(out, lengths)
        return calls

    def connect(self, timeout: float | None = None) -> Self:
        """Make the session now. Otherwise the first call does."""
        self.call_many(0, (), timeout)
        return self

    def call(self, request_type: int, request: Buffer = b"", timeout: float | None = None) -> bytes:
        """Have the server's handler run once, and return its response."""
        calls = Calls(self._endpoint, request_type, (request,))
        self._run(calls, timeout)
        response: bytes = self._results(calls)[0]
        return response

    def call_many(
        self,
        request_type: int,
        requests: Iterable[Buffer],
        timeout: float | None = None,
        *,
        return_exceptions: bool = False,
        out: Array | None = None,
        lengths: Array | None = None,
    ) -> Any:
        """A call for each request, a window of them at a time. They may run in any order.

        Returns the responses in the order of the requests. Once all have ended it raises the first
        failure, unless `return_exceptions` puts each in its response's place.

        With `out`, responses fill its rows and it is returned. Shorter ones need `lengths`.
        """
        calls = self._many(request_type, requests, out, lengths, return_exceptions)
        self._run(calls, timeout)
        results = self._results(calls, return_exceptions)
        return results if out is None else out

    def _call_in_other_group(
        self, request_type: int, request: bytes, timeout: float | None
    ) -> tuple[Any, Any]:
        if len(request) > wire.MAX_MESSAGE or not 0 <= request_type < wire.REQUEST_TYPES:
            Calls(self._endpoint, request_type, (request,))  # which says what is wrong
        if timeout is not None and not timeout >= 0:
            deadline_after(timeout)  # likewise
        driver, key = _loops().Driver.of(self._endpoint), (self._session, request_type, timeout)
        group = driver.gathering.get(key) or _groups().CallGroup(
            self, driver, operator.index(request_type), timeout
        )
        future = group.add(request_type, request, timeout)
        if driver.will_flush():
            self._group = driver.gathering[key] = group
        else:  # the first of a pass waits for no other
            group.submit(more_may_follow=False)
        return group, future

    async def call_async(
        self, request_type: int, request: Buffer = b"", timeout: float | None = None
    ) -> bytes:
        """`call`, for asyncio. The calls of one pass of the event loop leave together."""
        if type(request) is not bytes:
            request = as_bytes(request)
        group = self._group
        if not (group and (future := group.add(request_type, request, timeout))):
            group, future = self._call_in_other_group(request_type, request, timeout)
        try:
            response: bytes = await future
        except BaseException:
            if future.cancel() or future.cancelled():
                group.cancel(future)
            raise
        return response

    async def call_many_async(
        self,
        request_type: int,
        requests: Iterable[Buffer],
        timeout: float | None = None,
        *,
        return_exceptions: bool = False,
        out: Array | None = None,
        lengths: Array | None = None,
    ) -> Any:
        """`call_many`, for asyncio."""
        calls = self._many(request_type, requests, out, lengths, return_exceptions)
        await self._run_async(calls, timeout)
        results = self._results(calls, return_exceptions)
        return results if out is None else out

    def stats(self) -> dict[str, float]:
        """The session's state, with times in seconds, and the channel's counters."""
        link = self._link if self._retire.alive else layout.Link()
        return {
            "connected": link.state == layout.UP,
            "window": link.window,
            "packet_size": link.packet,
            "packing": True,
            "in_flight": link.in_flight,
            "round_trip": link.round_trip / 1e9,
            "retransmit_after": link.timeout / 1e9,
            **self._endpoint.counters(),
        }

    def close(self) -> None:
        """End the session, and fail the calls that are pending. The channel stays open."""
        self._retire()
