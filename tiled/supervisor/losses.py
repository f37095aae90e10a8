"""Tells consumers what was lost before their tiles, and the log what was too large."""

import logging
from collections import Counter
from collections.abc import Mapping

from tiled.abi.counters import BY_KERNEL, RX_RESTART, RX_TOO_LARGE
from tiled.supervisor.resources.holdings import Holdings
from tiled.supervisor.state.model import OpenChannel, State
from tiled.supervisor.workers.interface import Interface

log = logging.getLogger("tiled")


class LossReports:
    def __init__(self, state: State, holdings: Holdings) -> None:
        self._state, self._holdings = state, holdings
        self._told: dict[str, int] = {}  # by interface, as the next two
        self._received: Counter[str] = Counter()
        self._by_kernel: Counter[str] = Counter()
        self._too_large: dict[tuple[str, int], int] = {}  # by tile
        self._logged: set[tuple[str, int | None]] = set()

    def tell_channel(self, channel: OpenChannel, lost: int = 0) -> None:
        """Its sockets' new drops, and `lost` more."""
        if lost := lost + self._holdings.sockets.untold_drops(channel.arrangement.sockets):
            for consumer in self._state.consumers_of_channel.of(channel.id):
                self._holdings.attachments[consumer.id].add_upstream_lost(lost)

    def tell_all(self, interfaces: Mapping[str, Interface], *, thorough: bool = False) -> None:
        """A buffer overflows only with packets in it, so an idle interface is not asked."""
        news: dict[str, int] = {}
        for name, each in interfaces.items():
            received = sum(sum(counters.rx_packets) for counters in each.counters)
            by_kernel = sum(counters.rx_packets[BY_KERNEL] for counters in each.counters)
            if thorough or received != self._received[name]:
                each.losses.ask_card()
            total = each.losses.by_reason().total()
            total += sum(counters.rx_dropped[RX_RESTART] for counters in each.counters)
            lost = total - self._told.get(name, total)
            if thorough or lost or by_kernel != self._by_kernel[name]:
                news[name] = lost
            self._told[name], self._received[name] = total, received
            self._by_kernel[name] = by_kernel
            self._log_too_large(each)
        for channel in self._state.channels.values() if news else ():
            if channel.id in self._state.consumers_of_channel:
                names = {tile.interface for tile in channel.tiles}
                self.tell_channel(channel, sum(news.get(name, 0) for name in names))

    def _log_too_large(self, interface: Interface) -> None:
        for tile, counters in zip(interface.tiles, interface.counters, strict=True):
            count, length = counters.rx_dropped[RX_TOO_LARGE], counters.too_large_length
            before, self._too_large[tile] = self._too_large.get(tile, count), count
            on_port = self._state.on_port.of(counters.too_large_port)
            for channel in on_port if count > before else ():
                name, limit = channel.config.name, channel.config.max_datagram
                if length > (limit or 0) and (name, limit) not in self._logged:
                    self._logged.add((name, limit))
                    log.warning(
                        "channel %r dropped a datagram of %d bytes, above its max_datagram of %d. "
                        "Raise that key. Further ones are only counted, as too_large.",
                        *(name, length, limit),
                    )
