"""Where a capture's bytes come from: files, pipes or file objects, compressed or not."""

import glob
import io
import os
import re
import select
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


class OpenInput:
    """`readinto` waits only while there is nothing at all, and gives 0 at the end."""

    def __init__(self, given: str | IO[bytes]) -> None:
        self.name, self._is_ours = name_of(given), isinstance(given, str)
        self._file: Any = open(given, "rb", 0) if isinstance(given, str) else given  # noqa: SIM115
        self._start: bytes | None = None  # what was read to tell the compression
        self._decompressed: Decompressed | None = None

    def _read(self, size: int = COMPRESSED_READ) -> bytes:
        read = self._file.read1 if isinstance(self._file, io.BufferedIOBase) else self._file.read
        while (data := read(size)) is None:  # it does not block
            select.select([self._file], [], [])
        return bytes(data)

    def readinto(self, room: memoryview) -> int:
        if self._start is None:
            start = self._read()
            while 0 < len(start) < MAGIC_BYTES and (more := self._read()):
                start += more
            kind = by_magic(start)
            self._decompressed = Decompressed(kind, self._read, start) if kind else None
            self._start = b"" if kind else start
        if self._decompressed:
            return self._decompressed.readinto(room)
        if self._is_ours and not self._start:
            return int(self._file.readinto(room))
        data, self._start = self._start or self._read(len(room)), b""
        room[: len(data)] = data
        return len(data)

    def close(self) -> None:
        """A file object that the user gave stays open."""
        if self._is_ours:
            self._file.close()
