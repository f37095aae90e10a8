"""Lets the card read consumers' send rings, so that large payloads are sent from there."""

import errno
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tiled.abi.frames import HAS_KEY, QueueState
from tiled.errors import ResourceError
from tiled.providers.mlx5.opening import Device, Region
from tiled.providers.mlx5.tile import memory_cures
from tiled.rdma.read_only import briefly_writable
from tiled.rdma.verbs import VerbsError
from tiled.shm.mapping import Mapping

log = logging.getLogger("tiled")


class Pins:
    """Make it before the queues, so that they stop reading before it unpins what is left."""

    def __init__(self, stack: ExitStack, device: Device) -> None:
        self.states: Sequence[QueueState] = ()
        self.on_refusal: Callable[[], None] = lambda: None
        self._device, self._has_warned = device, False
        self._pinned: dict[str, tuple[Region, Mapping]] = {}
        self._draining: list[tuple[list[int], Region, Mapping]] = []
        stack.callback(self._close)

    def _register(self, memory: Mapping) -> Region:
        """The card gets no right to write, whichever way the pages are pinned."""
        what, cures = "pin a send ring", memory_cures(memory.size, "Each consumer")
        try:
            return self._device.register(what, cures, memory.address, memory.size, 0)
        except VerbsError as error:
            if error.code != errno.EFAULT:
                raise
        with briefly_writable(memory.address, memory.size):
            return self._device.register(what, cures, memory.address, memory.size, 0)

    def pin(self, consumer: str, memory: Mapping) -> int:
        try:
            region = self._register(memory)
        except ResourceError as error:
            self.on_refusal()
            if not self._has_warned:
                self._has_warned = True
                log.warning("some large payloads will be copied: %s", error)
            return 0
        self._pinned[consumer] = region, memory
        return HAS_KEY | region.key

    def unpin(self, consumer: str) -> None:
        if consumer in self._pinned:
            self._draining.append(
                ([each.submitted for each in self.states], *self._pinned.pop(consumer))
            )
        self.collect()

    def collect(self) -> None:
        """A request that names a key which has gone would break its queue, for everyone."""
        while self._draining:
            counts, region, _ = self._draining[0]
            if any(each.finished < count for each, count in zip(self.states, counts, strict=True)):
                return
            region.close()
            del self._draining[0]

    def _close(self) -> None:
        for region, _ in (*(each[1:] for each in self._draining), *self._pinned.values()):
            region.close()
