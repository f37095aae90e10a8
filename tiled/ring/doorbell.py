"""How a tile and a consumer wake each other, from compiled code."""

import socket
from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.jit.machine import syscall_number

SYS_SENDTO: Final = syscall_number("sendto")
QUIETLY: Final = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_byte = raw.stack(1)


@inline
def ring_doorbell(fd: int) -> int:
    """Never waits. Returns 1, or minus the errno."""
    byte = _byte()
    raw.store8(byte, 0)
    return raw.syscall(SYS_SENDTO, fd, byte, 1, QUIETLY, 0, 0)
