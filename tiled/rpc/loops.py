"""Turns an endpoint from an asyncio loop, for as long as that has calls pending."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

from tiled.errors import TiledError
from tiled.rpc.endpoint import Endpoint, compiled

LONGEST_PAUSE: Final = 0.05  # no event tells the loop that another thread closed the channel


class Driver:
    def __init__(self, endpoint: Endpoint, loop: asyncio.AbstractEventLoop) -> None:
        self._endpoint, self.loop, self._thread = endpoint, loop, threading.get_ident()
        self._waiting: set[asyncio.Future[None]] = set()
        # Our own copy: the channel may close its descriptor while the loop still watches it.
        self._fd = os.dup(endpoint.channel.fileno())
        self._timer = loop.call_soon(self._on_time)
        self._timer_due = 0.0
        self._will_flush = False
        self.gathering: dict[object, Any] = {}  # the `CallGroup`s of this pass of the loop
        loop.add_reader(self._fd, self._turn)

    @staticmethod
    def of(endpoint: Endpoint) -> "Driver":
        loop = asyncio.get_running_loop()
        if loop not in endpoint.drivers:
            endpoint.drivers[loop] = Driver(endpoint, loop)
        driver: Driver = endpoint.drivers[loop]
        return driver

    def expect(self) -> "asyncio.Future[None]":
        future = self.loop.create_future()
        self._waiting.add(future)
        return future

    def will_flush(self) -> bool:
        """False for the first call in a pass of the loop, which leaves at once.

        Those that other ready tasks make share datagrams, and leave when the pass ends.
        """
        if self._will_flush:
            return True
        self._will_flush = True
        self.loop.call_soon(self._flush)
        return False

    def _flush(self) -> None:
        self._will_flush = False
        while self.gathering:
            self.gathering.pop(next(iter(self.gathering))).submit()
        if self._waiting:
            compiled.send_held(self._endpoint.address)
            self._set_timer()

    @staticmethod
    async def limit(future: "asyncio.Future[None]", timeout: float) -> None:
        async with asyncio.timeout(timeout):
            await future

    def call(self, function: Callable[[], None]) -> None:
        """From any thread, on the loop's."""
        if threading.get_ident() == self._thread:
            function()
        else:
            with suppress(RuntimeError):  # the loop is closed
                self.loop.call_soon_threadsafe(function)

    def resolve(self, future: "asyncio.Future[None]") -> None:
        """From any thread."""
        self.call(lambda: None if future.done() else future.set_result(None))

    def forget(self, future: "asyncio.Future[None]") -> None:
        self._waiting.discard(future)
        if not self._waiting:
            del self._endpoint.drivers[self.loop]
            self._timer.cancel()
            self.loop.remove_reader(self._fd)
            os.close(self._fd)

    def _set_timer(self) -> None:
        now = time.monotonic()
        due = min(self._endpoint.engine.next_due / 1e9, now + LONGEST_PAUSE)
        if due < self._timer_due:
            self._timer.cancel()
            self._timer, self._timer_due = self.loop.call_later(due - now, self._on_time), due

    def _on_time(self) -> None:
        self._timer_due = math.inf
        self._turn()

    def _turn(self) -> None:
        try:
            self._endpoint.turn()
            self._endpoint.port.try_to_return()
        except TiledError as error:
            for future in self._waiting:
                if not future.done():
                    future.set_exception(error)
        self._set_timer()
