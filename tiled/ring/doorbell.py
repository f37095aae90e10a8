"""How a tile and a consumer wake each other, from compiled code."""

import socket
from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.jit.machine import syscall_number

SYS_SENDTO: Final = syscall_number("sendto")
SYS_FUTEX: Final = syscall_number("futex")
FUTEX_WAIT, FUTEX_WAKE = 0, 1
QUIETLY: Final = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_byte, _timespec = raw.stack(1), raw.stack(16)


@inline
def ring_doorbell(fd: int) -> int:
    """Never waits. Returns 1, or minus the errno."""
    byte = _byte()
    raw.store8(byte, 0)
    return raw.syscall(SYS_SENDTO, fd, byte, 1, QUIETLY, 0, 0)


@inline
def wake_futex(word: int, waiters: int) -> None:
    """Wake up to that many threads of any process. It never waits."""
    raw.syscall(SYS_FUTEX, word, FUTEX_WAKE, waiters, 0, 0, 0)


@inline
def as_timespec(timespec: int, nanoseconds: int) -> int:
    """Fill in those 16 bytes, and return their address."""
    raw.store64(timespec, nanoseconds // 1_000_000_000)
    raw.store64(timespec + 8, nanoseconds % 1_000_000_000)
    return timespec


@inline
def wait_on_futex(word: int, value: int, nanoseconds: int) -> int:
    """Sleep if the word's low half still has that value. Returns 0, or minus the errno."""
    return raw.syscall(
        SYS_FUTEX, word, FUTEX_WAIT, value, as_timespec(_timespec(), nanoseconds), 0, 0
    )
