"""Keeps the verdicts current, from a thread of its own, so that the supervisor never waits."""

import asyncio
import gc
import logging
import math
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Final

from tiled.firewall.reader import Reader
from tiled.firewall.rules import Unreadable
from tiled.firewall.survey import Request, Surveyor, Verdicts
from tiled.firewall.walk import Cause
from tiled.host.netlink import Interrupted

log = logging.getLogger("tiled")

# A change that nothing announces is found after POLL_SECONDS at most. Verdicts that are not
# confirmed within STALE_SECONDS from then are withdrawn. Together that is less than a second.
POLL_SECONDS, STALE_SECONDS = 0.3, 0.6
ERROR_PAUSE: Final = 5.0
UNREAD: Final = Verdicts(Cause("the rules are being read"))
BLIND: Final = Verdicts(Cause("the daemon lacks CAP_NET_ADMIN, so it cannot read the rules"))


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Its passes over a large ruleset would hold the event loop up, and double the work."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_once(request: Request) -> Verdicts:
    """For a process that follows nothing. Raises OSError."""
    with closing(Reader()) as reader, _without_garbage_collection():
        try:
            reader.has_changed(request)
            return Surveyor(reader.snapshot()).survey(request)
        except Unreadable as error:
            return Verdicts(Cause(str(error)), request)


class Watcher:
    """`on_change()` runs in the event loop whenever `verdicts` has been replaced."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.verdicts = UNREAD
        self._on_change, self._loop = on_change, asyncio.get_running_loop()
        self._request: Request | None = None
        self._asked = self._answered = 0  # how often `look_now` was called, and how many are done
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self._withdrawal: asyncio.TimerHandle | None = None
        self._stopping = False
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        # The thread's own.
        self._reader = Reader()
        self._surveyor: Surveyor | None = None
        self._latest = UNREAD
        self._thread = threading.Thread(target=self._run, name="tiled-firewall", daemon=True)
        self._thread.start()

    async def close(self) -> None:
        self._stopping = True
        os.eventfd_write(self._wake, 1)
        await asyncio.to_thread(self._thread.join)
        os.close(self._wake)
        self._stop_withdrawal()

    def set_request(self, request: Request) -> None:
        """It is judged with the next change of the rules, or the next `look_now`."""
        self._request = request

    def look_now(self) -> "asyncio.Future[None]":
        """The future is done once `verdicts` is for the rules and the request of this moment."""
        self._asked += 1
        self._waiting.append((self._asked, done := self._loop.create_future()))
        if not self._stopping:
            os.eventfd_write(self._wake, 1)
        return done

    def _replace(self, verdicts: Verdicts) -> None:
        if verdicts is not self.verdicts and not self._stopping:
            self.verdicts = verdicts
            self._on_change()

    def _stop_withdrawal(self) -> None:
        if self._withdrawal:
            self._withdrawal.cancel()
            self._withdrawal = None

    def _doubt(self, since: float) -> None:
        if self._withdrawal is None and not self._stopping:
            self._withdrawal = self._loop.call_at(since + STALE_SECONDS, self._replace, UNREAD)

    def _confirm(self, verdicts: Verdicts, asked: int, doubted_since: float | None) -> None:
        self._stop_withdrawal()
        if doubted_since is not None:
            self._doubt(doubted_since)
        self._replace(verdicts)
        while self._waiting and self._waiting[0][0] <= asked:
            if not (done := self._waiting.pop(0)[1]).done():
                done.set_result(None)

    # The rest runs in the thread.

    def _judge(self, request: Request, has_changed: bool) -> Verdicts:
        if has_changed:
            try:
                self._surveyor = None
                self._surveyor = Surveyor(self._reader.snapshot())
            except Unreadable as error:
                return Verdicts(Cause(str(error)))
        return self._surveyor.survey(request) if self._surveyor else self._latest

    def _turn(self, request: Request, asked: int) -> float:
        """Returns how long to rest: under endless change, as long as the work took."""
        has_changed, began = self._reader.has_changed(request), time.monotonic()
        is_new = request is not self._latest.request and self._surveyor and not self._latest.is_open
        if not has_changed and not is_new:
            if asked != self._answered:
                self._tell(self._latest, asked)
            return 0.0
        self._loop.call_soon_threadsafe(self._doubt, began)
        with _without_garbage_collection():
            self._latest = self._judge(request, has_changed)
        is_outdated, took = self._reader.has_changed(request), time.monotonic() - began
        if not is_outdated:
            self._tell(self._latest, asked)
            return 0.0
        self._tell(self._latest if took < STALE_SECONDS else UNREAD, asked, began)
        os.eventfd_write(self._wake, 1)
        return took

    def _tell(self, verdicts: Verdicts, asked: int, doubted_since: float | None = None) -> None:
        self._answered = asked
        self._loop.call_soon_threadsafe(self._confirm, verdicts, asked, doubted_since)

    def _try_turn(self, request: Request, asked: int) -> float:
        began = time.monotonic()
        try:
            return self._turn(request, asked)
        except Interrupted:
            self._loop.call_soon_threadsafe(self._doubt, began)
            self._reader.forget()
            os.eventfd_write(self._wake, 1)
            return time.monotonic() - began
        except PermissionError:
            failed = BLIND
        except Unreadable as error:
            failed = Verdicts(Cause(str(error)))
        except Exception as error:  # whatever a rule does to us, the daemon goes on
            failed = Verdicts(Cause(f"the rules could not be read: {error!r}"))
            if failed.otherwise != self._latest.otherwise:
                log.exception("cannot follow the firewall; channels take the kernel path")
        if failed.otherwise != self._latest.otherwise:
            self._latest = failed
        self._surveyor = None
        self._reader.forget()
        self._tell(self._latest, asked)
        return math.inf

    def _wait(self, descriptors: list[int], seconds: float) -> None:
        readable = select.poll()
        for fd in self._wake, *descriptors:
            readable.register(fd, select.POLLIN)
        readable.poll(1000 * seconds)
        with suppress(BlockingIOError):
            os.eventfd_read(self._wake)

    def _run(self) -> None:
        with closing(self._reader):
            while not self._stopping:
                asked, request = self._asked, self._request  # in this order
                rest = self._try_turn(request, asked) if request else math.inf
                if rest == math.inf:
                    self._wait([], ERROR_PAUSE)
                else:
                    time.sleep(min(rest, 1.0))
                    self._wait(self._reader.descriptors(), POLL_SECONDS)
