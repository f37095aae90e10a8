"""What the daemon tells systemd, and is told by it. All of it is harmless without systemd."""

import array
import logging
import os
import select
import socket
from collections.abc import Sequence
from typing import Final
from urllib.parse import quote, unquote

log = logging.getLogger("tiled")

FIRST_PASSED_FD: Final = 3
PATIENCE_SECONDS: Final = 2.0


def notify(message: str, fds: Sequence[int] = ()) -> bool:
    """Send lines such as READY=1, as sd_notify(3) does. Returns whether anyone took them."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return False
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(PATIENCE_SECONDS)
            manager.connect("\0" + address[1:] if address[0] == "@" else address)
            manager.sendmsg([message.encode(errors="replace")], rights)
    except OSError as error:
        log.warning("cannot notify systemd at %s: %s", address, error)
        return False
    return True


def watchdog_seconds() -> float | None:
    """How long systemd waits for WATCHDOG=1 before it kills us; None if it does not."""
    microseconds, me = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    if not microseconds.isdecimal() or os.environ.get("WATCHDOG_PID", me) != me:
        return None
    return int(microseconds) / 1e6 or None


def stored_descriptors() -> dict[str, int]:
    """What an earlier run stored. The first caller owns them; later ones get none."""
    owner, count, names = (os.environ.pop(f"LISTEN_{key}", "") for key in ("PID", "FDS", "FDNAMES"))
    if owner != str(os.getpid()) or not count.isdecimal():
        return {}
    found: dict[str, int] = {}
    for fd, name in enumerate(map(unquote, names.split(":")[: int(count)]), FIRST_PASSED_FD):
        os.set_inheritable(fd, False)
        if found.setdefault(name, fd) != fd:
            os.close(fd)
    return found


def _name_field(name: str) -> str:
    return f"FDNAME={quote(name, safe='')}"  # systemd takes no colon, as IPv6 addresses have


def store(name: str, fd: int) -> None:
    """Have systemd keep a descriptor open across a restart."""
    # Without FDPOLL=0 it would drop a socket as soon as an ICMP error is pending there.
    notify(f"FDSTORE=1\nFDPOLL=0\n{_name_field(name)}", [fd])


def forget(*names: str) -> None:
    """Have systemd close its copies, and wait for that, so that the sockets' ports are free."""
    if not (names and all(notify(f"FDSTOREREMOVE=1\n{_name_field(name)}") for name in names)):
        return
    reader, writer = os.pipe()
    sent = notify("BARRIER=1", [writer])  # it closes this once it has handled all before
    os.close(writer)
    hang_up = select.poll()
    hang_up.register(reader)
    hang_up.poll(PATIENCE_SECONDS * 1000 if sent else 0)
    os.close(reader)
