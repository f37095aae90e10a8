"""Where a capture's bytes come from: files, pipes or file objects, compressed or not."""

import glob
import io
import os
import re
import select
import socket
import stat
import sys
from collections.abc import Iterable
from typing import IO, Any, Final, TypeAlias

from tiled.captures.compression import MAGIC_BYTES, Decompressed, by_magic
from tiled.errors import ConfigError

Input: TypeAlias = str | bytes | os.PathLike[str] | IO[bytes]
COMPRESSED_READ: Final = 1 << 17


def _in_natural_order(name: str) -> list[Any]:
    """So that tcpdump's `day2` comes before `day10`."""
    parts = re.split("([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _expanded(given: Input) -> list[str | IO[bytes]]:
    if isinstance(given, io.TextIOBase):
        raise TypeError('a capture is binary. Open it with "rb", or give "-" for standard input.')
    if not isinstance(given, str | bytes | os.PathLike):
        if not hasattr(given, "read"):
            raise TypeError(f"give a capture's path or a binary file, not {given!r:.60}")
        return [given]
    name = os.fsdecode(given)
    if given == "-":
        return [sys.stdin.buffer]
    if not os.path.lexists(name) and (found := glob.glob(name)):
        return [*sorted(found, key=_in_natural_order)]
    os.stat(name)  # so that a wrong name in a series is found now
    return [name]


def series_of(given: Input | Iterable[Input]) -> list[str | IO[bytes]]:
    """The files to read, in order. A name that no file has may be a pattern."""
    is_one = (
        isinstance(given, str | bytes) or hasattr(given, "read") or not isinstance(given, Iterable)
    )
    many: Any = [given] if is_one else given
    if series := [file for each in many for file in _expanded(each)]:
        return series
    raise ConfigError("the list of captures is empty. Give at least one file.")


def name_of(given: str | IO[bytes]) -> str:
    name = given if isinstance(given, str) else getattr(given, "name", None)
    return name if isinstance(name, str) else f"<{type(given).__name__}>"


class NothingYet(Exception):
    """A pipe is empty, and its writer has not closed it."""


def _without_waiting(name: str, flags: int) -> int:
    """A named pipe may have no writer yet."""
    return os.open(name, flags | os.O_NONBLOCK)


def _pipe_of(file: Any) -> int | None:
    """Its descriptor, if that says when a read would wait. Other objects may hide a buffer."""
    raw = file.raw if isinstance(file, io.BufferedReader) else file
    if not isinstance(raw, io.FileIO | socket.SocketIO):
        return None
    return None if stat.S_ISREG(os.fstat(raw.fileno()).st_mode) else raw.fileno()


def is_readable(fd: int, seconds: float | None = 0.0) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(None if seconds is None else 1000 * seconds))


class OpenInput:
    """`readinto` gives what has come, and 0 at the end. An empty `pipe` raises NothingYet."""

    def __init__(self, given: str | IO[bytes]) -> None:
        self.name, self._is_ours = name_of(given), isinstance(given, str)
        self._file: Any = io.FileIO(given, opener=_without_waiting) if self._is_ours else given  # type: ignore[arg-type]
        self.pipe = _pipe_of(self._file)
        self._may_have_buffered = isinstance(self._file, io.BufferedReader)
        self._start, self._is_known = b"", False  # what was read to tell the compression
        self._decompressed: Decompressed | None = None

    @property
    def is_drained(self) -> bool:
        """Whether all that it has read has been given out."""
        if self._decompressed:
            return self._decompressed.wants_input and not self._may_have_buffered
        return not (self._may_have_buffered or (self._is_known and self._start))

    def _read(self, size: int = COMPRESSED_READ) -> bytes:
        if self.pipe is not None and not (self._may_have_buffered or is_readable(self.pipe)):
            raise NothingYet
        read = self._file.read1 if isinstance(self._file, io.BufferedIOBase) else self._file.read
        while (data := read(size)) is None:  # it does not block
            is_readable(self._file.fileno(), None)
        self._may_have_buffered &= len(data) == size
        return bytes(data)

    def readinto(self, room: memoryview) -> int:
        if not self._is_known:
            while len(self._start) < MAGIC_BYTES and (more := self._read()):
                self._start += more
            if kind := by_magic(self._start):
                self._decompressed, self._start = Decompressed(kind, self._read, self._start), b""
            self._is_known = True
        if self._decompressed:
            return self._decompressed.readinto(room)
        if self._is_ours and self.pipe is None and not self._start:
            return int(self._file.readinto(room))
        data, self._start = self._start or self._read(len(room)), b""
        room[: len(data)] = data
        return len(data)

    def close(self) -> None:
        """A file object that the user gave stays open."""
        if self._is_ours:
            self._file.close()
