"""The descriptor behind `Channel.fileno`: readable while a receive would not wait."""

import os
import select
import socket
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO

from tiled.client.calls import Builtins


class Readiness:
    """An epoll set of the doorbells, and of a flag that compiled code raises for what is unread."""

    def __init__(self, calls: Builtins) -> None:
        self._calls, self._epoll = calls, select.epoll()
        self._fileno = self._epoll.fileno()  # another thread may close it before we say
        self._flag = FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self._epoll.register(self._flag, select.EPOLLIN)
        self._doorbells: Sequence[socket.socket | int] = ()
        calls.session.flag = self._flag.fileno()

    def fileno(self) -> int:
        return self._fileno

    def duplicate(self) -> list[FileIO]:
        """Copies, of which the first can be watched. It stays readable after `close`."""
        return [FileIO(os.dup(each.fileno())) for each in (self._epoll, self._flag)]

    def listen_to(self, doorbells: Sequence[socket.socket | int]) -> None:
        """In place of the earlier ones. Those of a daemon that has gone are readable for ever."""
        for doorbell in self._doorbells:
            with suppress(OSError, ValueError):
                self._epoll.unregister(doorbell)
        self._doorbells = doorbells
        for doorbell in doorbells:
            self._epoll.register(doorbell, select.EPOLLIN)

    def close(self) -> None:
        self._calls.session.flag = -1
        self._calls.wake_sleepers()  # after which no compiled code has the flag in hand
        self._epoll.close()
        self._flag.close()
