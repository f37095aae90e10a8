"""The memory that packets lie in. A process maps a pool once, however many channels it reads."""

import copy
import os
import weakref
from collections.abc import Sequence
from typing import Final

import numpy as np
from numpy.typing import NDArray

from tiled.abi.layout import PAGE
from tiled.abi.session import OBSERVER_ROOM
from tiled.jit.layout import round_up
from tiled.shm.mapping import HUGE_PAGE, Mapping

Identity = tuple[int, int]  # a file's device and inode


def identity_of(fd: int) -> Identity:
    facts = os.fstat(fd)
    return facts.st_dev, facts.st_ino


class Region:
    """One range of addresses, which NumPy shows in a way that cannot be made writable."""

    def __init__(self, memory: Mapping) -> None:
        self.memory, self.places = memory, dict[Identity, int]()
        self._outlasts_its_content = False
        self.__array_interface__ = {
            "version": 3,
            "data": (memory.address, True),
            "shape": (memory.size,),
            "typestr": "|u1",
        }

    def keep_range(self) -> None:
        """Map zeros in place of unmapping: arrays from compiled code hold no reference to it."""
        if not self._outlasts_its_content:
            self._outlasts_its_content, memory = True, self.memory
            memory.close.detach()
            blank = copy.copy(memory).place  # a finalizer must not refer to its object
            memory.close = weakref.finalize(memory, blank, memory.address, memory.size)
            memory.close.atexit = False


_regions: "weakref.WeakValueDictionary[tuple[Identity, ...], Region]" = (
    weakref.WeakValueDictionary()
)


def region_of(fds: Sequence[int]) -> Region:
    """Those segments side by side, as this process has them already if it does."""
    unique = {identity_of(fd): fd for fd in fds}
    if region := _regions.get(key := tuple(unique)):
        return region
    sizes = [os.fstat(fd).st_size for fd in unique.values()]
    room = sum(round_up(size, HUGE_PAGE) for size in sizes)
    region = Region(Mapping(room + HUGE_PAGE, writable=False))
    at = round_up(region.memory.address, HUGE_PAGE)
    for (identity, fd), size in zip(unique.items(), sizes, strict=True):
        region.memory.place(at, size, fd)
        region.places[identity], at = at, at + round_up(size, HUGE_PAGE)
    _regions[key] = region
    return region


def scratch_region() -> Region:
    """For an observer's copies, which start at PAGE."""
    return Region(Mapping(PAGE + OBSERVER_ROOM))


class Frames:
    """What a batch holds, so that its packets stay mapped. A view of them holds `pool` alone."""

    __slots__ = ("__weakref__", "origin", "pool")

    def __init__(self, region: Region | None = None) -> None:
        self.origin = region.memory.address if region else 0
        self.pool: NDArray[np.uint8] = np.asarray(region) if region else _NOTHING
        _live.add(self)


_NOTHING: Final = np.frombuffer(b"", np.uint8)
_live: "weakref.WeakSet[Frames]" = weakref.WeakSet()
NO_FRAMES: Final = Frames()


def _release_all() -> None:
    """In the child of a fork every batch is stale, and must not keep the parent's rings."""
    for frames in _live:
        frames.pool = _NOTHING


os.register_at_fork(after_in_child=_release_all)
