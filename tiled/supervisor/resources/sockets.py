"""The kernel sockets of every channel. The supervisor holds them, so they outlive workers."""

import socket
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tiled.abi.protocol import close_all
from tiled.config import ChannelConfig
from tiled.config.consistency import unicast_addresses
from tiled.providers.socket import ports
from tiled.providers.socket.ports import Place
from tiled.supervisor.resources import systemd
from tiled.supervisor.resources.memory import TileSegments

Key = tuple[Place, tuple[str, int]]  # and the tile that reads it


@dataclass
class Arrangement:
    """Which sockets a channel has, and which of them each tile sends from."""

    device: int = 0
    inlets: dict[Key, bool] = field(default_factory=dict)  # whether it takes broadcasts
    endpoints: dict[tuple[tuple[str, int], int, bool], Key] = field(default_factory=dict)
    indexes: dict[str, int] = field(default_factory=dict, compare=False)  # that it was made for


def arrange(
    channel: ChannelConfig,
    tiles: Sequence[TileSegments],
    indexes: Mapping[str, int],
    has_ipv6: bool,
) -> Arrangement:
    """The first interface's sockets hear every interface that no other tile's socket names.

    A socket that names a device also sends only there, so all tiles send from the first's.
    """
    made = Arrangement(indexes[channel.interface] if channel.interface else 0)
    names = channel.interface, *(tile.key[0] for tile in tiles)
    made.indexes = {name: indexes[name] for name in names if name and name in indexes}
    senders = [tile for tile in tiles if made.device or tile.plan is tiles[0].plan]
    addresses = unicast_addresses(channel)
    for address in (each for each in addresses if has_ipv6 or each != "::" or channel.address):
        for port in channel.ports:
            for number, tile in enumerate(tiles):
                device = made.device if tile in senders else indexes[tile.key[0]]
                made.inlets[Place(address, port, device), tile.key] = number == 0
                sender = Place(address, port, made.device), senders[number % len(senders)].key
                made.endpoints[tile.key, port, ":" in address] = sender
    device = made.device or indexes.get(tiles[0].key[0], 0)
    for number, group in enumerate(channel.groups):
        for port in channel.ports:
            place = Place(group.group, port, device, True, group.source)
            key = place, tiles[number % len(tiles)].key
            made.inlets[key] = True
            for tile in tiles:
                made.endpoints.setdefault((tile.key, port, ":" in group.group), key)
    return made


def _stored_name(key: Key) -> str:
    place, (interface, tile) = key
    return f"{place.address}_{place.port}_{place.device}_{place.source or ''}_{interface}_{tile}"


class Sockets:
    def __init__(self) -> None:
        self.has_ipv6 = ports.has_ipv6()
        self._open: dict[Key, socket.socket] = {}
        self._on_port: Counter[tuple[int, int]] = Counter()
        self._stored = systemd.stored_descriptors()
        self._drops_seen: dict[Key, int] = {}
        self._drops: Counter[str] = Counter()  # by interface

    def __getitem__(self, key: Key) -> socket.socket:
        return self._open[key]

    def take_stored(self, keys: Iterable[Key]) -> None:
        """Take over the sockets that systemd kept for us, and let go of those not wanted."""
        for key in keys:
            if (fd := self._stored.pop(_stored_name(key), None)) is not None:
                self._add(key, socket.socket(fileno=fd))
        close_all(self._stored.values())
        systemd.forget(*self._stored)
        self._stored.clear()

    def _add(self, key: Key, made: socket.socket) -> None:
        self._open[key], self._drops_seen[key] = made, 0
        self._on_port[made.family, key[0].port] += 1

    def open(self, keys: Iterable[Key]) -> list[Key]:
        """All of them or none. Returns those that were not open already."""
        opened: list[Key] = []
        try:
            for key in (key for key in keys if key not in self._open):
                place = key[0]
                if not self._on_port[place.family, place.port]:
                    ports.check_free(place)
                self._add(key, ports.open_socket(place))
                opened.append(key)
                systemd.store(_stored_name(key), self._open[key].fileno())
        except OSError:
            self.close(opened)
            raise
        return opened

    def close(self, keys: Iterable[Key]) -> None:
        keys = list(keys)
        for key in keys:
            self._count_drops(key)
            del self._drops_seen[key]
            with self._open.pop(key) as closing:
                self._on_port[closing.family, key[0].port] -= 1
        systemd.forget(*map(_stored_name, keys))

    def keep_only(self, keys: Iterable[Key]) -> None:
        self.close(self._open.keys() - keys)

    def _count_drops(self, key: Key) -> None:
        drops = ports.drops_of(self._open[key])
        self._drops[key[1][0]] += (drops - self._drops_seen[key]) % (1 << 32)
        self._drops_seen[key] = drops

    def drops(self) -> Counter[str]:
        for key in self._open:
            self._count_drops(key)
        return self._drops
