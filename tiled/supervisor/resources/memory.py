"""The daemon's shared memory: adopted from an earlier daemon where it fits, else made."""

import os
import select
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Final, TypeVar

from msgspec.structs import replace

from tiled import libc
from tiled.abi import layout
from tiled.abi.counters import Counters
from tiled.shm import rings
from tiled.shm.segment import NoSpace, ShmSegment, Store
from tiled.supervisor.resources import labels
from tiled.supervisor.resources.labels import (
    ConsumerLabel,
    CountersLabel,
    HandlerLabel,
    Label,
    PoolLabel,
    RingLabel,
)
from tiled.supervisor.state.interfaces import InterfacePlan, Tile
from tiled.worker.pool import Pool

Kind = TypeVar("Kind", bound=Label)
RETIRED: Final = ".retired"  # ends the name of a ring that no channel may adopt


@dataclass(eq=False)
class TileSegments:
    """The shared memory of one tile, which outlives its workers."""

    pool: Pool
    segment: ShmSegment
    counters_segment: ShmSegment
    spare: Sequence[int]  # chunks that a ring may still be given
    retired: list[ShmSegment] = field(default_factory=list)  # see commands.SetRetired

    @property
    def counters(self) -> Counters:
        return Counters.at(self.counters_segment.address)

    def retire(self, ring: ShmSegment) -> None:
        self.retired.append(ring)
        if ring.path.suffix != RETIRED:
            with suppress(OSError):  # something has removed the name
                ring.path = ring.path.rename(ring.path.with_suffix(RETIRED))

    def sweep_retired(self) -> bool:
        """Remove those that nobody reads any more. Returns whether there were any."""
        before, self.retired = self.retired, []
        for ring in before:
            if ring.is_held():
                self.retire(ring)
            else:
                ring.remove()
        return len(self.retired) < len(before)


def _outlive(pid: int) -> None:
    """Wait until a worker is gone, and with it the card's use of its pool and its sockets.

    The wait is bounded, since the id may be another process's by now.
    """
    with suppress(OSError), open(libc.pidfd_open(pid), "rb", buffering=0) as process:
        waiter = select.poll()
        waiter.register(process, select.POLLIN)
        waiter.poll(2000)


def _is_table(label: Label | None) -> bool:
    """A program may have written one, and left."""
    return isinstance(label, HandlerLabel) and label.shape.table_bytes > 0


class Memory:
    def __init__(self, run_dir: Path) -> None:
        self.store = Store(run_dir)
        self.store.check_unused(os.geteuid())
        self._left: dict[Path, tuple[Label | None, ShmSegment]] = {
            segment.path: (labels.decode(segment.label), segment) for segment in self.store.adopt()
        }
        self._taken: dict[Path, tuple[Label | None, ShmSegment]] = {}
        for pid in {Counters.at(each.address).worker_pid for _, each in self.left(CountersLabel)}:
            if pid not in (0, os.getpid()):
                _outlive(pid)
        alive = {label.id for label, status in self.left(ConsumerLabel) if status.is_held()}
        for label, status in self.left(ConsumerLabel):
            if not (label.name or (label.known_as or label.id) in alive):
                self._left.pop(status.path)[1].remove()
        if not self.left(ConsumerLabel):  # nobody is waiting for any of it
            for path in [path for path, (label, _) in self._left.items() if not _is_table(label)]:
                self._left.pop(path)[1].remove()

    def left(self, kind: type[Kind]) -> list[tuple[Kind, ShmSegment]]:
        return [(label, each) for label, each in self._left.values() if isinstance(label, kind)]

    def left_size(self) -> int:
        return sum(segment.memory.size for _, segment in self._left.values())

    def take(self, segment: ShmSegment) -> ShmSegment:
        self._taken[segment.path] = self._left.pop(segment.path)
        return segment

    def remove_leftovers(self) -> int:
        removed = len(self._left)
        while self._left:
            self._left.popitem()[1][1].remove()
        return removed

    def started(self) -> int:
        """What was not adopted by now never will be. Returns how many segments that is."""
        self._taken.clear()
        return self.remove_leftovers()

    def abandon_start(self) -> None:
        """Remove what this start made, and leave what it adopted for the next."""
        self._left |= self._taken
        self._taken.clear()
        for segment in self.store.opened():
            if segment.path not in self._left:
                segment.remove()

    def keep_only(self, kept: Container[Path]) -> None:
        """For a daemon that stops."""
        self.store.unlock()
        for path in self.store.paths():
            if path not in kept:
                with suppress(OSError):
                    path.unlink()

    def make(
        self,
        kind: int,
        size: int,
        label: Label,
        fill: Callable[[int], None] = lambda address: None,
        plan: InterfacePlan | None = None,
        *,
        holds_frames: bool = False,
    ) -> ShmSegment:
        node = plan.node if plan else None
        huge = holds_frames and plan is not None and plan.settings.huge_pages
        with self.store.create(kind, size, label.encode(), node=node, huge=huge) as segment:
            fill(segment.address)
        return segment

    def _counters(self, mark: CountersLabel) -> ShmSegment:
        kept = (self.take(each) for label, each in self.left(CountersLabel) if label == mark)
        return next(kept, None) or self.make(layout.COUNTERS, Counters.SIZE, mark)

    def tile(self, plan: InterfacePlan, tile: Tile) -> TileSegments:
        counters, pool = self._counters(CountersLabel(*tile)), plan.pool
        shape = pool.stride, pool.fixed, pool.own_chunks, pool.chunks
        wanted = PoolLabel(*tile, *shape, plan.needs.keeps_pool_private)
        for label, segment in self.left(PoolLabel):
            if label == replace(wanted, chunks=label.chunks):
                in_slots: set[int] = set()
                for ring_label, ring in self.left(RingLabel):
                    if ring_label.pool == segment.path.name:
                        in_slots.update(rings.slot_chunks(ring.address))
                pool = pool.with_chunks(label.chunks)
                return TileSegments(
                    pool, self.take(segment), counters, pool.spare_for_rings(in_slots)
                )

        make = partial(self.make, layout.POOL, pool.size, wanted, plan=plan, holds_frames=True)
        try:
            segment = make()
        except NoSpace:
            if not self.remove_leftovers():
                raise
            segment = make()
        return TileSegments(pool, segment, counters, pool.spare_for_rings())
