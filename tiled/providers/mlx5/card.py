"""Opens a ConnectX for an interface's tiles, and watches it."""

import errno
import logging
import select
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Final

from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.jit.layout import address_of
from tiled.providers.base import Advice, CardFault, Link, Needs, Steering, TileMemory, TileQueues
from tiled.providers.clock import CardClock, Clock
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.device import OpenPort, open_port
from tiled.providers.mlx5.library import VerbsError, attempt, pyverbs
from tiled.providers.mlx5.probe import find_port
from tiled.providers.mlx5.steering import Steerer
from tiled.providers.mlx5.tile import TileVerbs

log = logging.getLogger("tiled")

SEND_TIMEOUT: Final = 15.0  # seconds, as in the kernel's driver: pause frames may hold a queue
NO_CLOCK: Final = Clock()

_FAULTS: Final = {
    mlx5.RECEIVE_FAILED: "a receive failed with {syndrome}",
    mlx5.SEND_FAILED: "a send failed with {syndrome}",
    mlx5.RECEIVE_UNEXPECTED: "unexpected_completion on the receive queue (op_own {low:#04x})",
    mlx5.SEND_UNEXPECTED: "unexpected_completion on the send queue (op_own {low:#04x})",
    mlx5.CHANNEL_CLOSED: "its completion channel closed",
}


class Mlx5Card:
    advice: Sequence[Advice] = ()
    tally = None

    def __init__(
        self, link: Link, port: OpenPort, tiles: Sequence[TileVerbs], steerer: Steerer
    ) -> None:
        self._name = f"{link.name} ({port.port.device})"
        self._port, self._tiles, self._steerer = port, tiles, steerer
        self._progress = [(0, time.monotonic())] * len(tiles)
        self._events = select.poll()
        self._events.register(port.struct.async_fd, select.POLLIN)
        self.capabilities = port.capabilities
        self.mode = "inline-header" if tiles[0].queues.inline_header else "direct"
        self.tiles = [TileQueues(address_of(t.queues), (t.queues.wake_fd,)) for t in tiles]
        self.event_fds = (port.struct.async_fd,)
        self._clock = None
        if khz := port.capabilities.clock_khz:
            self._clock = CardClock(lambda: int(port.context.query_rt_values_ex()[1]), khz)
        self._set_clock()
        in_use = {"send checksums": port.capabilities.checksums, "receive timestamps": khz}
        self.offloads = [name for name, used in in_use.items() if used]

    def _set_clock(self) -> None:
        record = self._clock.update() if self._clock else address_of(NO_CLOCK)
        for tile in self._tiles:
            tile.queues.clock.release(record)

    def _fault(self, event: str, detail: str = "") -> CardFault:
        self._tiles[0].count(event)
        return CardFault(f"{self._name} stopped working: {event}{detail}.")

    def steer(self, steering: Steering) -> None:
        # A bond needs nothing more: the card itself sends through a member that is active.
        for _ in range(self._steerer.apply(steering.rules)):
            self._tiles[0].count("rule_refused")

    def _is_removed(self) -> bool:
        try:
            with attempt("query the port"):
                self._port.context.query_port(self._port.port.number)
        except VerbsError as error:
            return error.code == errno.EIO
        return False

    def _handle_events(self) -> None:
        while self._events.poll(0):
            try:
                event = self._port.context.get_async_event()
            except pyverbs().Error:  # the descriptor is readable and empty only after a removal
                raise self._fault("device_removed") from None
            event.ack()
            kind = int(event.event_type)
            if name := mlx5.FATAL_EVENTS.get(kind):
                raise self._fault("device_removed" if self._is_removed() else name)
            # The queues outlive a lost link, so there is nothing to rebuild.
            if name := mlx5.PORT_EVENTS.get(kind):
                self._tiles[0].count(name)
                log.warning("%s reports %s", self._name, name)

    def _watch_sends(self) -> None:
        now = time.monotonic()
        for number, tile in enumerate(self._tiles):
            completed, since = self._progress[number]
            if tile.queues.completed != completed or tile.queues.flushed == completed:
                self._progress[number] = tile.queues.completed, now
            elif now - since > SEND_TIMEOUT:
                raise self._fault("send_timeout", f", {SEND_TIMEOUT:.0f} s on tile {number}")

    def check(self) -> None:
        self._handle_events()
        self._watch_sends()
        self._set_clock()

    def upstream(self) -> dict[str, int]:
        return {}

    def chunks_held(self, tile: int) -> list[int]:
        return self._tiles[tile].chunks_held()

    def explain(self, tile: int) -> str:
        fault = self._tiles[tile].queues.state.fault.load()
        low, vendor = fault & 0xFF, fault >> 8 & 0xFF
        name = mlx5.SYNDROMES.get(low, "unknown_syndrome")
        syndrome = f"{name} (syndrome {low:#04x}, vendor code {vendor:#04x})"
        cause = _FAULTS[fault >> mlx5.FAULT_SHIFT].format(syndrome=syndrome, low=low)
        story = f"tile {tile} of {self._name} stopped: {cause}."
        try:
            self._handle_events()  # a flushed request is often only the symptom
        except CardFault as deeper:
            return f"{story} {deeper}"
        return story


@contextmanager
def open_card(
    link: Link, settings: InterfaceConfig, needs: Needs, tiles: list[TileMemory]
) -> Iterator[Mlx5Card]:
    """Teardown removes the rules first, so the kernel takes over before the queues go."""
    with ExitStack() as stack:
        port = stack.enter_context(open_port(find_port(link)))
        limits = port.capabilities
        deepest = min(limits.max_depth, mlx5.MAX_DEPTH)
        if max(needs.rx_chunks, needs.tx_chunks) > deepest:
            raise ResourceError(
                f"a queue of {link.name} takes {deepest} requests. Lower rx_depth and tx_depth."
            )
        if len(tiles) > limits.max_table or limits.max_table < 2:
            raise ResourceError(
                f"{link.name} spreads flows over at most {limits.max_table} queues, and "
                f'{len(tiles)} tiles need one each. Lower tiles, or set provider = "xdp".'
            )
        made = [
            TileVerbs(stack, port, needs, memory, number) for number, memory in enumerate(tiles)
        ]
        steerer = Steerer(stack, port, [tile.work_queue for tile in made], link.mac)
        yield Mlx5Card(link, port, made, steerer)
