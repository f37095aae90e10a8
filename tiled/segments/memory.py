"""The memory behind a segment, and POSIX shared memory."""

import mmap
import os
import stat
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiled.errors import ResourceError
from tiled.segments.layout import Extent

SHARED_FOLDER: Final = "/dev/shm"  # where shm_open looks
Bytes = NDArray[np.uint8]


class Shared(NamedTuple):
    name: bytes
    device: int
    inode: int
    offset: int


class Binding(NamedTuple):
    start: int
    memory: Bytes  # its export keeps the owner from resizing or closing it
    shared: Shared | None

    @property
    def end(self) -> int:
        return self.start + len(self.memory)

    def part(self, start: int, end: int) -> "Binding":
        skipped = start - self.start
        shared = self.shared and self.shared._replace(offset=self.shared.offset + skipped)
        return Binding(start, self.memory[skipped : end - self.start], shared)


def boot_id() -> bytes:
    return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).bytes


def open_shared(name: bytes, writable: bool) -> int:
    if b"/" in name or b"\0" in name:
        raise OSError("that is not a name of shared memory")
    flags = (os.O_RDWR if writable else os.O_RDONLY) | os.O_NOFOLLOW | os.O_NONBLOCK
    fd = os.open(os.path.join(os.fsencode(SHARED_FOLDER), name), flags)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError("that is not shared memory")
    return fd


def map_shared(fd: int, offset: int, length: int, writable: bool) -> Bytes:
    slack = offset % mmap.ALLOCATIONGRANULARITY
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    mapping = mmap.mmap(fd, slack + length, access=access, offset=offset - slack)
    return np.frombuffer(mapping, np.uint8)[slack:]


def _bind_shared(name: str) -> Binding:
    plain = os.fsencode(name.removeprefix("/"))
    try:
        try:
            fd, writable = open_shared(plain, True), True
        except PermissionError:
            fd, writable = open_shared(plain, False), False
        try:
            facts = os.fstat(fd)
            memory = map_shared(fd, 0, facts.st_size, writable)
        finally:
            os.close(fd)
    except (OSError, ValueError) as error:
        raise ResourceError(
            f"cannot bind the shared memory {name!r}: {error}. Make it, with a size, first."
        ) from None
    return Binding(0, memory, Shared(plain, facts.st_dev, facts.st_ino, 0))


def _has_objects(buffer_format: str) -> bool:
    return "O" in "".join(buffer_format.split(":")[::2])  # names of fields stand between colons


def bytes_in(memory: Any) -> Bytes:
    """The same memory, never a copy."""
    try:
        if isinstance(memory, np.ndarray):
            if memory.flags.c_contiguous and not memory.dtype.hasobject:
                return np.asarray(memory).reshape(-1).view(np.uint8)
        elif (view := memoryview(memory)).c_contiguous and not _has_objects(view.format):
            return np.frombuffer(view, np.uint8)
    except TypeError:
        raise TypeError(f"give a buffer or an array, not {type(memory).__name__}") from None
    raise ValueError(
        "the memory must be one C-contiguous piece that holds no Python objects. "
        "numpy.ascontiguousarray makes such a copy."
    )


def binding_of(memory: Any) -> Binding:
    """A buffer, an array, or shared memory: its name, or an object that has that."""
    if isinstance(memory, str):
        return _bind_shared(memory)
    if type(memory).__name__ == "SharedMemory":  # multiprocessing's, or posix_ipc's
        return _bind_shared(memory.name)
    return Binding(0, bytes_in(memory), None)


def without(bindings: Iterable[Binding], start: int, end: int) -> list[Binding]:
    left = []
    for each in bindings:
        if each.start < start:
            left.append(each.part(each.start, min(each.end, start)))
        if each.end > end:
            left.append(each.part(max(each.start, end), each.end))
    return left


def table_of(bindings: list[Binding]) -> NDArray[np.int64]:
    """A `Table` and its extents."""
    extents = b"".join(
        Extent(each.start, each.end, each.memory.ctypes.data, each.memory.flags.writeable)
        for each in bindings
    )
    return np.concatenate([[len(bindings)], np.frombuffer(extents, np.int64)])
