"""Opens a ConnectX for an interface's tiles, and watches it."""

import logging
import os
import select
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Final

from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.jit.layout import address_of
from tiled.providers.base import Advice, CardFault, Link, Needs, Steering, TileMemory, TileQueues
from tiled.providers.clock import CardClock, Clock
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.backlog import abandoned_frames
from tiled.providers.mlx5.device import OpenPort, open_port, read_clock
from tiled.providers.mlx5.pinning import Pins
from tiled.providers.mlx5.probe import find_port
from tiled.providers.mlx5.steering import Steerer
from tiled.providers.mlx5.tile import TileVerbs
from tiled.providers.mlx5.tuning import Tuning, tuning_for

__all__ = ["Mlx5Card", "abandoned_frames", "open_card"]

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
    tally = None

    def __init__(
        self,
        link: Link,
        port: OpenPort,
        tuning: Tuning,
        tiles: Sequence[TileVerbs],
        steerer: Steerer,
        pins: Pins,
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
        can, queues = port.capabilities, tiles[0].queues
        if can.clock_khz and tuning.timestamps:
            self._clock = CardClock(lambda: read_clock(port.device.context) or 0, can.clock_khz)
        self._set_clock()
        # A card that checks no sum needs the tile to read each payload, which may as well copy it.
        self.pins = pins if can.checksums else None
        self.refusals: list[str] = []  # why the card refused each rule that it did, of the latest
        pins.states = [tile.queues.state for tile in tiles]
        pins.on_refusal = lambda: tiles[0].count("send_ring_not_pinned")
        for_rate = {
            "compressed completions": tuning.compression,
            "striding queues": tuning.strides,
            "multi-packet sends": queues.multi_packet,
        }
        in_use = {"send checksums": can.checksums, "receive timestamps": self._clock} | for_rate
        in_use |= {"relaxed ordering": tuning.for_rate, "BlueFlame": queues.blueflame_blocks}
        in_use |= {"sends from send rings": can.checksums}
        self.offloads = [name for name, used in in_use.items() if used]
        lacks = [name for name, used in for_rate.items() if tuning.for_rate and not used]
        lacks = [name for name in lacks if name != "striding queues"]
        text = f'{link.name} has no {" or ".join(lacks)}, so tune = "rate" gains less on it.'
        self.advice: Sequence[Advice] = [Advice(text)] if lacks else []

    def _set_clock(self) -> None:
        record = self._clock.update() if self._clock else address_of(NO_CLOCK)
        for tile in self._tiles:
            tile.queues.clock.release(record)

    def _fault(self, event: str, detail: str = "") -> CardFault:
        self._tiles[0].count(event)
        return CardFault(f"{self._name} stopped working: {event}{detail}.")

    def steer(self, steering: Steering) -> None:
        # A bond needs nothing more: the card itself sends through a member that is active.
        self.refusals = self._steerer.apply(steering.rules)
        for _ in self.refusals:
            self._tiles[0].count("rule_refused")

    def _handle_events(self) -> None:
        while self._events.poll(0):
            if (kind := self._port.device.next_event()) is None:  # readable and empty
                raise self._fault("device_removed")
            if name := mlx5.FATAL_EVENTS.get(kind):
                raise self._fault("device_removed" if self._port.is_removed() else name)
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
        if self.pins:
            self.pins.collect()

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


def _allow_blueflame(tiles: Sequence[TileVerbs]) -> None:
    """Queue pairs may share a register, under a lock that libmlx5 keeps to itself."""
    users = Counter(tile.queues.register & ~tile.queues.blueflame_half for tile in tiles)
    for queues in (tile.queues for tile in tiles):
        if users[queues.register & ~queues.blueflame_half] == 1:
            queues.blueflame_blocks = queues.blueflame_half // mlx5.BLOCK


@contextmanager
def open_card(
    link: Link, settings: InterfaceConfig, needs: Needs, tiles: list[TileMemory]
) -> Iterator[Mlx5Card]:
    """Teardown removes the rules first, so the kernel takes over before the queues go."""
    with ExitStack() as stack:
        port = stack.enter_context(open_port(find_port(link)))
        limits = port.capabilities
        deepest = limits.max_depth
        if max(settings.rx_depth, settings.tx_depth) > deepest:
            raise ResourceError(
                f"a queue of {link.name} takes {deepest} requests. Lower rx_depth and tx_depth."
            )
        if len(tiles) > limits.max_table or limits.max_table < 2:
            raise ResourceError(
                f"{link.name} spreads flows over at most {limits.max_table} queues, and "
                f'{len(tiles)} tiles need one each. Lower tiles, or set provider = "xdp".'
            )
        tuning, pins = tuning_for(settings, limits), Pins(stack, port.device)
        made = [TileVerbs(stack, port, tuning, needs, each, at) for at, each in enumerate(tiles)]
        if not tuning.for_rate and os.environ.get("MLX5_SHUT_UP_BF", "0") == "0":
            _allow_blueflame(made)
        steerer = Steerer(stack, port, [tile.work_queue for tile in made], link.mac)
        yield Mlx5Card(link, port, tuning, made, steerer, pins)
