"""Keeps other programs off the ports that channels have for unicast.

The daemon's own sockets share a port, by address, device and tile. So the flags that allow that are
set only while it binds, and afterwards only where the kernel needs them to spread flows over tiles.
"""

import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from tiled.providers.socket import ports
from tiled.providers.socket.ports import WILDCARDS, Place

Port = tuple[int, int]  # with its family
Sockets = dict[Place, list[socket.socket]]


class Exclusion:
    def __init__(self) -> None:
        # By port, and then by address.
        self._unicast: defaultdict[Port, dict[str, Sockets]] = defaultdict(dict)
        self._groups: defaultdict[Port, dict[str, Sockets]] = defaultdict(dict)
        self._shared: set[Place] = set()  # those whose flags are set for now

    def _on_address(self, place: Place) -> dict[str, Sockets]:
        return (self._groups if place.is_group else self._unicast)[place.family, place.port]

    def _sockets(self, place: Place) -> list[socket.socket]:
        return self._on_address(place).get(place.address, {}).get(place, [])

    def _in_the_way(self, place: Place) -> Iterator[Place]:
        """Our unicast places that a bind there meets. Those of groups allow it anyway."""
        on_port = self._unicast.get((place.family, place.port), {})
        for address in on_port if place.address in WILDCARDS else (place.address, *WILDCARDS):
            yield from on_port.get(address, ())

    def make_way_for(self, place: Place) -> None:
        """Before a bind there. `close_ranks` must follow."""
        for other in self._in_the_way(place):
            if other not in self._shared:
                self._shared.add(other)
                for made in self._sockets(other):
                    ports.set_sharing(made, address=True, port=True)

    def _groups_may_change(self, place: Place) -> None:
        """With a port's first unicast socket, and after its last."""
        if not (place.is_group or self._on_address(place)):
            for some in self._groups.get((place.family, place.port), {}).values():
                self._shared.update(some)

    def add(self, place: Place, made: socket.socket) -> None:
        self._groups_may_change(place)
        self._on_address(place).setdefault(place.address, {}).setdefault(place, []).append(made)
        self._shared.add(place)
        ports.set_sharing(made, address=True, port=True)

    def remove(self, place: Place, made: socket.socket) -> None:
        """Workers and systemd close it a little later, and it must not bar our next bind."""
        with suppress(OSError):
            ports.set_sharing(made, address=True, port=True)
        on_address = self._on_address(place)
        self._sockets(place).remove(made)
        if not self._sockets(place):
            del on_address[place.address][place]
        if not on_address[place.address]:
            del on_address[place.address]
        self._groups_may_change(place)
        if not on_address:
            del (self._groups if place.is_group else self._unicast)[place.family, place.port]

    def close_ranks(self) -> None:
        """A group's sockets stay open to other listeners that set SO_REUSEADDR."""
        while self._shared:
            place = self._shared.pop()
            table, port = (
                self._groups if place.is_group else self._unicast,
                (place.family, place.port),
            )
            sockets = self._sockets(place) if port in table else []
            spreads = len(sockets) > 1 and not place.is_group
            is_open = place.is_group and port not in self._unicast
            for made in sockets:
                ports.set_sharing(made, address=place.is_group, port=spreads or is_open)
            if spreads:
                ports.spread_over_first(sockets[0], len(sockets))
