"""The descriptor behind `Channel.fileno`: readable while a receive would not wait."""

import os
import select
import threading
import time
import weakref
from contextlib import suppress
from io import FileIO
from typing import Final

from tiled.client.connection import Connection, State
from tiled.client.request import RETRY_SECONDS
from tiled.client.view import View
from tiled.errors import TiledError

WATCH_MS: Final = 250
LONGEST_POLL: Final = 0.005  # seconds between looks for what no tile tells us of

_live: "weakref.WeakSet[Readiness]" = weakref.WeakSet()


class Readiness:
    """An epoll set of the doorbells, and a flag for what is still unread.

    A thread stands in for the tiles where they say nothing: for an observer, and in an outage.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._epoll = select.epoll()
        self._fileno = self._epoll.fileno()  # another thread may close it before we say
        self._flag = FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self._epoll.register(self._flag, select.EPOLLIN)
        self._is_raised = False
        self._listening_to: View | None = None
        _live.add(self)
        self.settle()
        threading.Thread(target=_watch, args=[weakref.ref(self)], name="tiled", daemon=True).start()

    def fileno(self) -> int:
        return self._fileno

    def duplicate(self) -> list[FileIO]:
        """Copies, of which the first can be watched. It stays readable after `close`."""
        return [FileIO(os.dup(each.fileno())) for each in (self._epoll, self._flag)]

    def close(self, *, is_ours: bool = True) -> None:
        with self._connection.lock:
            if is_ours and not self._epoll.closed:
                self._set(True)
            self._epoll.close()
            self._flag.close()

    def _set(self, raised: bool) -> None:
        if raised != self._is_raised:
            self._is_raised = raised
            if raised:
                os.eventfd_write(self._flag.fileno(), 1)
            else:
                os.eventfd_read(self._flag.fileno())

    def settle(self) -> None:
        """After each receive."""
        connection = self._connection
        if self._is_raised and connection.calls.has_unread():
            return
        with connection.lock:
            if self._epoll.closed:
                return
            wanted = connection.view if connection.state is State.ATTACHED else None
            if wanted is not self._listening_to:
                for doorbell in self._listening_to.doorbells if self._listening_to else ():
                    with suppress(OSError, ValueError):  # closed, and so gone from the set
                        self._epoll.unregister(doorbell)
                for doorbell in wanted.doorbells if wanted else ():
                    self._epoll.register(doorbell, select.EPOLLIN)
                self._listening_to = wanted
            if not connection.calls.has_unread():
                connection.view.drain_doorbells()
                if connection.calls.may_sleep() and not connection.failure:
                    self._set(False)
                    return
            self._set(True)

    def look(self) -> tuple[View, float] | None:
        """The thread's turn. Returns what to watch next, and for how long; None when it is over."""
        connection = self._connection
        with connection.lock:
            if self._epoll.closed:
                return None
            if connection.ended:
                self._set(True)
                return None
            is_down = connection.notice_outage()
            if is_down or connection.view is not self._listening_to:
                self.settle()
            elif connection.view.scratch and connection.calls.has_unread():
                self._set(True)
        # A new daemon may bring new rings, so what waits in the old ones is read first.
        if is_down and (not connection.calls.has_unread() or connection.view.unsent_bytes()):
            with suppress(TiledError):  # it is the connection's `failure`
                connection.try_to_return()
            self.settle()
        return connection.view, LONGEST_POLL / 5 if connection.view.scratch else WATCH_MS / 1000


def _disown_all() -> None:
    """The child of a fork shares the flag, and must not raise it for the parent."""
    for readiness in _live:
        readiness.close(is_ours=False)


os.register_at_fork(after_in_child=_disown_all)  # after the connections', which renews their locks


def _watch(reference: "weakref.ref[Readiness]") -> None:
    """Holds the channel only while it looks, so that one that is dropped still closes."""
    while (readiness := reference()) and (found := readiness.look()):
        fd, seconds = found[0].link.fileno(), found[1]
        del readiness, found
        waiter = select.poll()
        if fd >= 0:
            waiter.register(fd, select.POLLIN)
        if fd < 0 or waiter.poll(0):  # cut off
            time.sleep(RETRY_SECONDS)
        else:
            waiter.poll(1000 * seconds)
