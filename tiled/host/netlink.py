"""Netlink sockets, and the framing of their messages.

pyroute2's own sockets will not do: compiled code reads routes from these descriptors, and a worker
asks too little to be worth that import.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator
from typing import Final

# From linux/netlink.h.
HEADER: Final = struct.Struct("=IHHII")  # size, type, flags, sequence, port
ATTRIBUTE: Final = struct.Struct("=HH")  # size, type
NLMSG_ERROR, NLMSG_DONE = 2, 3
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP_INTR, NLM_F_DUMP = 0x1, 0x4, 0x10, 0x300
NLA_TYPE_MASK: Final = 0x3FFF
SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, NETLINK_GET_STRICT_CHK = 270, 1, 12
SO_RCVBUFFORCE: Final = 33

REPLY_BYTES: Final = 1 << 17
EVENT_BUFFER_BYTES: Final = 16 << 20  # a limit, not a reservation
EVENT_HEAD_BYTES: Final = 64
REPLY_TIMEOUT: Final = 30.0


class Interrupted(OSError):
    """The kernel's table changed while it was being dumped."""


def kind_of(message: bytes) -> int:
    return int(HEADER.unpack_from(message)[1])


def raise_if_failed(message: bytes) -> None:
    """For NLMSG_DONE and NLMSG_ERROR."""
    if code := -int.from_bytes(message[HEADER.size : HEADER.size + 4], "little", signed=True):
        raise OSError(code, os.strerror(code))


def attribute(kind: int, content: bytes) -> bytes:
    size = ATTRIBUTE.size + len(content)
    return ATTRIBUTE.pack(size, kind) + content + bytes(-size % 4)


def attributes(data: bytes, start: int = 0) -> dict[int, bytes]:
    """Their contents, by type."""
    found, last, unpack = {}, len(data) - 4, ATTRIBUTE.unpack_from
    while start <= last:
        size, kind = unpack(data, start)
        found[kind & NLA_TYPE_MASK] = data[start + 4 : start + size]
        start += size + 3 & ~3 or 4
    return found


class Netlink:
    def __init__(self, protocol: int = socket.NETLINK_ROUTE) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self.socket.bind((0, 0))
        self.socket.settimeout(REPLY_TIMEOUT)
        self.socket.setsockopt(SOL_NETLINK, NETLINK_GET_STRICT_CHK, 1)
        self._sequence = 0

    def __enter__(self) -> "Netlink":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def fileno(self) -> int:
        return self.socket.fileno()

    def subscribe(
        self, *groups: int, optional: tuple[int, ...] = (), buffer_bytes: int | None = None
    ) -> None:
        buffer_bytes = buffer_bytes or EVENT_BUFFER_BYTES
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, buffer_bytes)
        except PermissionError:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
        for group in groups:
            self.socket.setsockopt(SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, group)
        for group in optional:
            with contextlib.suppress(OSError):  # an older kernel
                self.socket.setsockopt(SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, group)
        self.socket.setblocking(False)

    def waiting(self) -> Iterator[bytes]:
        """Takes the events that wait: the start of each datagram, or nothing for some lost."""
        while True:
            try:
                yield self.socket.recv(EVENT_HEAD_BYTES)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                yield b""

    def discard(self) -> bool:
        """Empty the queue of events. Return whether there were any."""
        return sum(1 for _ in self.waiting()) > 0

    def send(self, kind: int, body: bytes, flags: int) -> None:
        self._sequence = self._sequence % 0xFFFFFFFF + 1
        size = HEADER.size + len(body)
        self.socket.send(HEADER.pack(size, kind, flags | NLM_F_REQUEST, self._sequence, 0) + body)

    def _replies(self) -> Iterator[bytes]:
        while True:
            datagram, start = self.socket.recv(REPLY_BYTES), 0
            while start + HEADER.size <= len(datagram):
                size, kind, _, sequence, _ = HEADER.unpack_from(datagram, start)
                message = datagram[start : start + size]
                start += max(size + 3 & ~3, HEADER.size)
                if sequence != self._sequence:
                    continue
                if kind in (NLMSG_DONE, NLMSG_ERROR):
                    return raise_if_failed(message)
                # Without sequence and port, one fact is always the same bytes, as caches need.
                yield message[:8] + bytes(8) + message[HEADER.size :]

    def request(self, kind: int, body: bytes, flags: int = 0) -> list[bytes]:
        self.send(kind, body, flags | NLM_F_ACK)
        return list(self._replies())

    def stream(self, kind: int, body: bytes) -> Iterator[bytes]:
        """A dump, a message at a time. If it is not read to its end, close the socket."""
        self.send(kind, body, NLM_F_DUMP)
        for message in self._replies():
            if message[6] & NLM_F_DUMP_INTR:
                raise Interrupted(errno.EINTR, "the kernel's table changed while it was being read")
            yield message

    def dump(self, kind: int, body: bytes) -> list[bytes]:
        return self.dump_if_supported(kind, body) or []

    def dump_if_supported(self, kind: int, body: bytes) -> list[bytes] | None:
        """All of one table, or None if this kernel has no such table."""
        self.send(kind, body, NLM_F_DUMP)
        try:
            messages = list(self._replies())
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EAFNOSUPPORT):
                raise
            return None
        if any(HEADER.unpack_from(message)[2] & NLM_F_DUMP_INTR for message in messages):
            raise Interrupted(errno.EINTR, "the kernel's table changed while it was being read")
        return messages
