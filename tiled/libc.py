"""What Linux has, and a build of Python may lack.

`os` and `fcntl` have only what the headers of the build machine had. conda-forge and uv build for
old systems, so theirs lack these on any kernel. The numbers are the same on x86-64 and AArch64.
"""

import ctypes
import os
from typing import Final

MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_OFD_GETLK, F_OFD_SETLK = 36, 37
F_ADD_SEALS: Final = 1033
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4
_SYS_PIDFD_OPEN: Final = 434  # glibc has a function for it only from 2.36

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: str, flags: int = MFD_CLOEXEC) -> int:
    return _checked(_libc.memfd_create(os.fsencode(name), flags))


def syscall(*words: int) -> int:
    """The result, or -1."""
    return int(_libc.syscall(*map(ctypes.c_long, words)))


def pidfd_open(pid: int) -> int:
    return _checked(syscall(_SYS_PIDFD_OPEN, pid, 0))
