"""What the daemon tells systemd, and is told by it. All of it is harmless without systemd."""

import array
import asyncio
import logging
import math
import os
import socket
from collections import deque
from typing import Final
from urllib.parse import quote, unquote

from tiled.shm.descriptor import AnyDescriptor, Descriptor
from tiled.supervisor.links import ready
from tiled.words import counted

log = logging.getLogger("tiled")

FIRST_PASSED_FD: Final = 3
PATIENCE_SECONDS: Final = 2.0
NAMES_ROOM: Final = (128 << 10) - 64  # in LISTEN_FDNAMES. With more, systemd cannot start us.


def watchdog_seconds() -> float | None:
    """How long systemd waits for WATCHDOG=1 before it kills us; None if it does not."""
    microseconds, me = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    if not microseconds.isdecimal() or os.environ.get("WATCHDOG_PID", me) != me:
        return None
    return int(microseconds) / 1e6 or None


class Manager:
    """Messages go out in order from a task of their own, so a busy systemd holds up nothing."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = address if address.startswith(("/", "@")) else None
        self._queue: deque[tuple[str, AnyDescriptor | None]] = deque()
        self._sending: asyncio.Task[None] | None = None
        self._stored: set[str] = set()

    def notify(self, message: str, descriptor: AnyDescriptor | None = None) -> None:
        """Send lines such as READY=1, as sd_notify(3) does."""
        if self._address and (not self._queue or self._queue[-1] != (message, descriptor)):
            self._queue.append((message, descriptor and descriptor.share()))
            if len(self._queue) == 1:
                self._sending = asyncio.create_task(self._send_all(self._address))

    async def _send_all(self, address: str) -> None:
        while self._queue:
            message, descriptor = self._queue[0]
            fds = array.array("i", [descriptor.fileno()] if descriptor else [])
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] if fds else []
            try:
                with socket.socket(
                    socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
                ) as link:
                    link.connect("\0" + address[1:] if address[0] == "@" else address)
                    await ready(link, to_write=True)
                    link.sendmsg([message.encode()], rights)
            except BlockingIOError:
                continue
            except OSError as error:
                log.warning("cannot notify systemd at %s: %s", address, error)
            self._queue.popleft()
            if descriptor:
                descriptor.close()

    async def caught_up(self) -> None:
        """Wait, though not for long, until systemd has handled all that was said so far."""
        if self._address:
            ours, theirs = socket.socketpair()
            with ours:
                barrier = Descriptor(theirs, beyond_allowance=math.inf)
                self.notify("BARRIER=1", barrier)  # it closes this once it gets that far
                barrier.close()
                try:
                    await asyncio.wait_for(ready(ours), PATIENCE_SECONDS)
                except TimeoutError:
                    log.warning("systemd has not read our messages for %g s", PATIENCE_SECONDS)

    def stored_descriptors(self) -> dict[str, int]:
        """What an earlier run stored. The first caller owns them; later ones get none."""
        owner, count, names = (os.environ.pop(f"LISTEN_{k}", "") for k in ("PID", "FDS", "FDNAMES"))
        if owner != str(os.getpid()) or not count.isdecimal():
            return {}
        found: dict[str, int] = {}
        for fd, name in enumerate(names.split(":")[: int(count)], FIRST_PASSED_FD):
            os.set_inheritable(fd, False)
            if found.setdefault(unquote(name), fd) != fd:
                os.close(fd)
        self._stored.update(found)
        return found

    def store(self, name: str, descriptor: AnyDescriptor) -> str | None:
        """Have systemd keep it open across a restart. Returns the name, if it will."""
        if not self._address or name in self._stored:
            return None
        if (len(self._stored) + 1) * (len(name) + 1) > NAMES_ROOM:
            log.warning(
                "systemd keeps only %s across a restart", counted(len(self._stored), "socket")
            )
            return None
        self._stored.add(name)
        # Without FDPOLL=0 it would drop a socket as soon as an ICMP error is pending there.
        self.notify(f"FDSTORE=1\nFDPOLL=0\nFDNAME={quote(name, safe='')}", descriptor)
        return name

    def forget(self, name: str | None) -> None:
        if name in self._stored:
            self._stored.remove(name)
            self.notify(f"FDSTOREREMOVE=1\nFDNAME={quote(name, safe='')}")
