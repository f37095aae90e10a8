"""Refuses a change whose memory a worker could not map, where ulimit -v bounds it.

The supervisor's own mapping does not show that, since a worker also has a stack and a heap for
each tile. A worker that fails to map ends, and with it every channel's service.
"""

import resource
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from tiled.errors import ResourceError
from tiled.shm.mapping import HUGE_PAGE, mib
from tiled.supervisor.state.interfaces import Tile
from tiled.supervisor.state.model import Change

RESERVE: Final = 32 << 20  # for the worker's own heap


def _mapped(size: int) -> int:
    return size + HUGE_PAGE * (size >= HUGE_PAGE)


class AddressSpace:
    def __init__(self, tiles: Sequence[Tile]) -> None:
        self._tiles, self._used = tiles, 0
        self._limit = resource.getrlimit(resource.RLIMIT_AS)[0]  # which workers inherit

    def _growth(self, change: Change) -> int:
        lanes = (lane for lane in change.lanes if self._tiles[0] in lane.channel.tiles)
        rings = sum(_mapped(lane.ring_bytes // len(lane.channel.tiles)) for lane in lanes)
        consumers = (each for each in change.consumers if self._tiles[0] in each.tiles)
        return rings * len(self._tiles) + sum(_mapped(each.control_size) for each in consumers)

    def check(self, change: Change) -> None:
        if self._limit == resource.RLIM_INFINITY:
            return
        room = max(0, self._limit - self._used - RESERVE)
        if (growth := self._growth(change)) > room:
            raise ResourceError(
                f"this needs {mib(growth)} of address space in the worker of "
                f"{self._tiles[0].interface}, which has {mib(room)} left. Lower the channel's "
                "depth, or raise LimitAS in the systemd unit (ulimit -v in a shell)."
            )

    @property
    def is_bounded(self) -> bool:
        return self._limit != resource.RLIM_INFINITY

    def add(self, change: Change) -> None:
        if self._limit != resource.RLIM_INFINITY:
            self._used += self._growth(change)

    def measure(self, pid: int) -> None:
        """Of a worker that has obeyed every command."""
        if self._limit != resource.RLIM_INFINITY:
            with suppress(OSError):
                pages = int(Path(f"/proc/{pid}/statm").read_text().split()[0])
                self._used = pages * resource.getpagesize() or self._used
