"""Where a recording goes: a file, a numbered series of them, or standard output."""

import ctypes
import errno
import os
import re
import stat
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Final

from tiled.errors import ResourceError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.writev.restype = ctypes.c_ssize_t
_libc.writev.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]

FALLOC_FL_KEEP_SIZE: Final = 1
MOST_AHEAD: Final = 64 << 20


class CaptureFiles:
    """A write that fails is undone, so a file always ends with a whole block."""

    def __init__(self, name: str, rotate: int | None = None, keep: int | None = None) -> None:
        self.name, self.limit, self._keep = name, rotate or sys.maxsize, keep or sys.maxsize
        self.size, self._reserved, self._fd = 0, 0, -1
        self._series = Path(name) if rotate else None
        self._made: deque[str] = deque()
        self._number = self._highest_number(self._series) if self._series else 0

    @staticmethod
    def _highest_number(series: Path) -> int:
        """An earlier recording's files stay as they are."""
        form = re.compile(f"{re.escape(series.stem)}_([0-9]+){re.escape(series.suffix)}")
        found = filter(None, map(form.fullmatch, os.listdir(series.parent)))
        return max((int(each[1]) for each in found), default=0)

    def open_next(self) -> None:
        self.close()
        if self._series:
            self._number += 1
            self.name = str(self._series.with_stem(f"{self._series.stem}_{self._number:05}"))
            self._made.append(self.name)
            while len(self._made) > self._keep:
                Path(self._made.popleft()).unlink(missing_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if self._series else os.O_TRUNC)
        self._fd = os.dup(1) if self.name == "-" else os.open(self.name, flags, 0o666)
        self.size = self._reserved = 0

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            with suppress(OSError):  # a pipe or a device, which has no space to give back
                if self._reserved:
                    os.ftruncate(fd, self.size)
            os.close(fd)

    def _reserve(self, end: int) -> None:
        """Only a wish. On ext4, writing into blocks that are already there takes far less CPU."""
        if end > self._reserved and self.name != "-":
            self._reserved = max(end, min(end + min(end, MOST_AHEAD), self.limit))
            _libc.fallocate(self._fd, FALLOC_FL_KEEP_SIZE, self.size, self._reserved - self.size)

    def write(self, data: bytes) -> None:
        buffer = ctypes.create_string_buffer(data)
        vector = (ctypes.c_int64 * 2)(ctypes.addressof(buffer), len(data))
        self.write_vectors(ctypes.addressof(vector), 1, len(data))

    def write_vectors(self, vectors: int, count: int, length: int) -> None:
        """`vectors` is an array of `iovec`, which this may change."""
        self._reserve(self.size + length)
        left = length
        while left:
            done = _libc.writev(self._fd, vectors, count)
            if done < 0 and (code := ctypes.get_errno()) != errno.EINTR:
                raise self._undo(length - left, code)
            left -= max(done, 0)
            while left and done > 0:
                vector = (ctypes.c_int64 * 2).from_address(vectors)
                step = min(done, vector[1])
                vector[0], vector[1], done = vector[0] + step, vector[1] - step, done - step
                if not vector[1]:
                    vectors, count = vectors + ctypes.sizeof(vector), count - 1
        self.size += length

    def _undo(self, written: int, code: int) -> OSError:
        if code == errno.EPIPE:
            return BrokenPipeError(code, os.strerror(code))
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(self._fd).st_mode):
                os.ftruncate(self._fd, os.lseek(self._fd, -written, os.SEEK_CUR))
        return ResourceError(
            f"cannot write to {self.name!r}: {os.strerror(code)}. It ends with a whole packet. "
            "Make room, or bound the recording with --rotate and --keep."
        )
