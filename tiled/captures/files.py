"""Where a recording goes: a file, a numbered series of them, or standard output."""

import ctypes
import errno
import fcntl
import logging
import os
import re
import stat
import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from tiled.captures.compression import by_name
from tiled.captures.pcapng import whole_blocks
from tiled.errors import ResourceError

log = logging.getLogger("tiled")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]

FALLOC_FL_KEEP_SIZE: Final = 1
MOST_AHEAD: Final = 64 << 20
DIRECT_ALIGN: Final = 4096  # of a direct write's memory, place and length
DIRECT_FROM: Final = 256 << 10  # a shorter one is not worth its wait for the disk


@dataclass(frozen=True)
class Rotation:
    """When a recording goes on to its next file, and how many of its files stay."""

    size: int | None = None  # before compression
    seconds: float | None = None
    keep: int | None = None


class CaptureFiles:
    """A file always ends with a whole block, even after a write that failed.

    If the name ends as a compressed file's does, each write is a compressed stream of its own.
    """

    def __init__(self, name: str, rotation: Rotation | None = None) -> None:
        self.name, self.rotation = name, rotation or Rotation()
        self._size, self._reserved, self._fd = 0, 0, -1
        self.compression = by_name(name)
        self._library = self.compression and self.compression.load()
        self._path, self._is_numbered = Path(name), rotation is not None
        packed = self._path.suffix if self.compression else ""
        plain = Path(self._path.name.removesuffix(packed))
        self._stem, self._suffix = plain.stem, plain.suffix + packed
        self._made: deque[str] = deque()
        self._number, self._takes_direct = 0, False
        self.salvaged = 0  # the packets of a failed write that are in the file

    @property
    def can_rotate(self) -> bool:
        """False for a pipe or a device."""
        return self.name != "-" and stat.S_ISREG(os.fstat(self._fd).st_mode)

    def _highest_number(self) -> int:
        """An earlier recording's files stay as they are."""
        form = re.compile(f"{re.escape(self._stem)}_([0-9]+){re.escape(self._suffix)}")
        found = filter(None, map(form.fullmatch, os.listdir(self._path.parent)))
        return max((int(each[1]) for each in found), default=0)

    def open_next(self) -> None:
        """A single file is followed by its own name if it was moved away, else by a number."""
        is_first = self._fd < 0
        self.close()
        if self._is_numbered or (not is_first and os.path.lexists(self._path)):
            self._number = (self._number or self._highest_number()) + 1
            self.name = str(self._path.with_name(f"{self._stem}_{self._number:05}{self._suffix}"))
            self._made.append(self.name)
            while len(self._made) > (self.rotation.keep or sys.maxsize):
                Path(self._made.popleft()).unlink(missing_ok=True)
        elif not is_first:
            self.name = str(self._path)
        replaces = is_first and not self._is_numbered
        flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if replaces else os.O_EXCL)
        self._fd = os.dup(1) if self.name == "-" else os.open(self.name, flags, 0o666)
        self._size = self._reserved = 0
        self._takes_direct = self.can_rotate and not self.compression

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            with suppress(OSError):  # a pipe or a device, which has no space to give back
                if self._reserved:
                    os.ftruncate(fd, self._size)
            os.close(fd)

    def _reserve(self, end: int) -> None:
        """Only a wish. On ext4, writing into blocks that are already there takes far less CPU."""
        if end > self._reserved and self.name != "-":
            ahead = min(end + min(end, MOST_AHEAD), self.rotation.size or sys.maxsize)
            self._reserved = max(end, ahead)
            _libc.fallocate(self._fd, FALLOC_FL_KEEP_SIZE, self._size, self._reserved - self._size)

    def _write_direct(self, data: memoryview) -> int:
        """Past the page cache, whose pages cost more CPU than all else that a recording does."""
        flags = fcntl.fcntl(self._fd, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags | os.O_DIRECT)
            return os.write(self._fd, data[: len(data) - len(data) % DIRECT_ALIGN])
        except OSError as error:
            self._takes_direct = False  # if the disk is full, a plain write finds that too
            if error.errno == errno.EINVAL:
                log.info("%r takes no direct writes, so they go through the page cache", self.name)
            return 0
        finally:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags)

    def _write_some(self, data: memoryview, position: int, may_wait: bool) -> int:
        if not (may_wait and self._takes_direct and len(data) >= DIRECT_FROM):
            return os.write(self._fd, data)
        if position % DIRECT_ALIGN:
            return os.write(self._fd, data[: -position % DIRECT_ALIGN])
        return self._write_direct(data)

    def write(self, data: memoryview, *, may_wait: bool = False) -> None:
        """`may_wait` allows direct writes. `data` must then lie in its page as in the file."""
        if self.compression:
            data = memoryview(self.compression.compress(self._library, data))
        self._reserve(self._size + len(data))
        done = 0
        try:
            while done < len(data):
                done += self._write_some(data[done:], self._size + done, may_wait)
        except BrokenPipeError:
            raise
        except OSError as error:
            kept, self.salvaged = (0, 0) if self.compression else whole_blocks(data[:done])
            self._size += kept
            with suppress(OSError):
                if stat.S_ISREG(os.fstat(self._fd).st_mode):
                    os.ftruncate(self._fd, os.lseek(self._fd, kept - done, os.SEEK_CUR))
            raise ResourceError(
                f"cannot write to {self.name!r}: {error.strerror}. It ends with a whole packet. "
                "Make room, or bound the recording with --rotate and --keep."
            ) from None
        self._size += done
