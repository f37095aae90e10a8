"""The rest of a datagram socket's methods, over a channel's `recvfrom` and `sendto`."""

import errno
import operator
import os
from abc import ABC, abstractmethod
from typing import Any

from tiled.client.address import Address
from tiled.client.connection import deadline_after
from tiled.errors import Timeout, WouldBlock

Buffer = Any  # whatever has contiguous bytes; Python 3.11 has no name for that
Place = tuple[Any, ...]  # (host, port)


class SocketMethods(ABC):
    _timeout: float | None = None
    _peer: tuple[str, int] | None = None

    @abstractmethod
    def recvfrom(self, *, timeout: float | None = None) -> tuple[bytes, Address]: ...

    @abstractmethod
    def sendto(
        self, data: Buffer, address: Place, timeout: float | None = None, *, tos: int | None = None
    ) -> int: ...

    def _deadline(self, timeout: float | None) -> float:
        return deadline_after(self._timeout if timeout is None else timeout)

    def _too_late(self, what: str, timeout: float | None) -> Timeout:
        if timeout is None and self._timeout == 0:
            return WouldBlock(errno.EAGAIN, f"{what} now")
        return Timeout(f"{what} within {self._timeout if timeout is None else timeout:g} s")

    def settimeout(self, value: float | None, /) -> None:
        """For every call that gives no `timeout` of its own."""
        deadline_after(value)
        self._timeout = None if value is None else float(value)

    def gettimeout(self) -> float | None:
        return self._timeout

    def setblocking(self, flag: bool, /) -> None:
        self.settimeout(None if flag else 0)

    def getblocking(self) -> bool:
        return self._timeout != 0

    def getpeername(self) -> tuple[str, int]:
        if self._peer is None:
            raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))
        return self._peer

    def send(self, data: Buffer, /, *, timeout: float | None = None, tos: int | None = None) -> int:
        """To the peer that `connect` named."""
        if self._peer is None:
            raise OSError(errno.EDESTADDRREQ, "connect the channel first, or use sendto")
        return self.sendto(data, self._peer, timeout, tos=tos)

    def recv(self, bufsize: int = 0, /, *, timeout: float | None = None) -> bytes:
        """The next payload, which is never cut short."""
        operator.index(bufsize)
        return self.recvfrom(timeout=timeout)[0]

    def recvfrom_into(
        self, buffer: Buffer, nbytes: int = 0, /, *, timeout: float | None = None
    ) -> tuple[int, Address]:
        """As a socket does, it drops what does not fit."""
        target = memoryview(buffer).cast("B")
        if target.readonly:
            raise TypeError("the buffer must be writable")
        if not 0 <= nbytes <= len(target):
            raise ValueError(f"nbytes must be from 0 to the buffer's {len(target)}")
        data, address = self.recvfrom(timeout=timeout)
        count = min(len(data), nbytes or len(target))
        target[:count] = data[:count]
        return count, address

    def recv_into(self, buffer: Buffer, nbytes: int = 0, /, *, timeout: float | None = None) -> int:
        return self.recvfrom_into(buffer, nbytes, timeout=timeout)[0]
