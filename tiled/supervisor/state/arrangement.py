"""Which kernel sockets a channel has, and which of them each tile sends from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tiled.config import ChannelConfig
from tiled.config.consistency import unicast_addresses
from tiled.providers.socket.ports import Place
from tiled.supervisor.state.interfaces import Tile


class SocketKey(NamedTuple):
    place: Place
    reader: Tile


@dataclass
class Arrangement:
    device: int = 0
    sockets: dict[SocketKey, bool] = field(default_factory=dict)  # whether it takes broadcasts
    senders: dict[tuple[Tile, int, bool], SocketKey] = field(default_factory=dict)  # port, IPv6
    indexes: dict[str, int] = field(default_factory=dict)  # that it was made for


def arrange(
    channel: ChannelConfig, tiles: Sequence[Tile], indexes: Mapping[str, int], has_ipv6: bool
) -> Arrangement:
    """The first interface's sockets hear every interface that no other tile's socket names.

    A socket that names a device also sends only there, so all tiles send from the first's.
    """
    made = Arrangement(indexes[channel.interface] if channel.interface else 0)
    names = channel.interface, *(tile.interface for tile in tiles)
    made.indexes = {name: indexes[name] for name in names if name and name in indexes}
    senders = [tile for tile in tiles if made.device or tile.interface == tiles[0].interface]
    addresses = unicast_addresses(channel)
    for address in (each for each in addresses if has_ipv6 or each != "::" or channel.address):
        for port in channel.ports:
            for number, tile in enumerate(tiles):
                device = made.device if tile in senders else indexes[tile.interface]
                made.sockets[SocketKey(Place(address, port, device), tile)] = number == 0
                key = SocketKey(Place(address, port, made.device), senders[number % len(senders)])
                made.senders[tile, port, ":" in address] = key
    device = made.device or indexes.get(tiles[0].interface, 0)
    for number, group in enumerate(channel.groups):
        for port in channel.ports:
            place = Place(group.group, port, device, True, group.source)
            key = SocketKey(place, tiles[number % len(tiles)])
            made.sockets[key] = True
            for tile in tiles:
                made.senders.setdefault((tile, port, ":" in group.group), key)
    return made
