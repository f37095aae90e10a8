"""Which kernel sockets a channel has, and which of them each tile sends from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tiled.config import ChannelConfig
from tiled.config.consistency import unicast_addresses
from tiled.providers.socket.ports import Place
from tiled.routing.host import packed
from tiled.supervisor.state.interfaces import Tile


class SocketKey(NamedTuple):
    place: Place
    reader: Tile


@dataclass
class Arrangement:
    devices: dict[Tile, int] = field(default_factory=dict)  # that each sends by; 0 for any
    sockets: dict[SocketKey, bool] = field(default_factory=dict)  # whether it takes broadcasts
    senders: dict[tuple[Tile, int, bool], SocketKey] = field(default_factory=dict)  # port, IPv6
    indexes: dict[str, int] = field(default_factory=dict)  # that it was made for


def _readers(name: str | None, tiles: Sequence[Tile]) -> Sequence[Tile]:
    return [tile for tile in tiles if tile.interface == name] or tiles


def _add_unicast(made: Arrangement, channel: ChannelConfig, address: str, port: int) -> None:
    """With no interface named, the first one's sockets hear all that no other tile's socket names.

    A socket that names a device also sends only there, so all tiles then send from the first's.
    """
    tiles = list(made.devices)
    if channel.interfaces:
        readers = {made.indexes[name]: _readers(name, tiles) for name in channel.interfaces}
    else:
        first, *others = dict.fromkeys(tile.interface for tile in tiles)
        readers = {made.indexes[name]: _readers(name, tiles) for name in others}
        readers = {0: _readers(first, tiles), **readers}
    for number, (device, some) in enumerate(readers.items()):
        for tile in some:
            takes_broadcast = tile == some[0] and (number == 0 or bool(channel.interfaces))
            made.sockets[SocketKey(Place(address, port, device), tile)] = takes_broadcast
    for number, (tile, device) in enumerate(made.devices.items()):
        some = readers[device]
        reader = tile if tile in some else some[number % len(some)]
        made.senders[tile, port, ":" in address] = SocketKey(Place(address, port, device), reader)


def arrange(
    channel: ChannelConfig, tiles: Sequence[Tile], indexes: Mapping[str, int], has_ipv6: bool
) -> Arrangement:
    made, named = Arrangement(), channel.interfaces
    names = *channel.every_interface, *(tile.interface for tile in tiles)
    made.indexes = {name: indexes[name] for name in names if name in indexes}
    for tile in tiles:
        made.devices[tile] = (
            indexes[tile.interface if tile.interface in named else named[0]] if named else 0
        )
    for address in unicast_addresses(channel):
        for port in channel.ports if has_ipv6 or address != "::" or channel.address else ():
            _add_unicast(made, channel, address, port)
    turns: dict[tuple[str, str | None], int] = {}
    joined: dict[tuple[int, bool, int], list[SocketKey]] = {}
    for group, source, port, name in channel.subscriptions:
        device, some = indexes.get(name or tiles[0].interface, 0), _readers(name, tiles)
        reader = some[turns.setdefault((group, source), len(turns)) % len(some)]
        made.sockets[key := SocketKey(Place(group, port, device, True, source), reader)] = True
        joined.setdefault((port, ":" in group, device), []).append(key)
    for tile, own in made.devices.items():
        for (port, six, device), keys in joined.items():
            if device == own or not own:
                # Seldom the next to be left, whether the oldest go first or the newest.
                made.senders.setdefault((tile, port, six), keys[(len(keys) - 1) // 2])
    return made


def arrange_part(whole: Arrangement, part: ChannelConfig) -> Arrangement:
    """The sockets of some groups: those that `whole` has, and new ones."""
    made, tiles = Arrangement(whole.devices, indexes=whole.indexes), list(whole.devices)
    for group, source, port, name in part.subscriptions:
        place = Place(group, port, whole.indexes.get(name or tiles[0].interface, 0), True, source)
        keys = [SocketKey(place, reader) for reader in _readers(name, tiles)]
        turn = sum(packed(group)) + sum(packed(source) if source else b"")
        made.sockets[next(filter(whole.sockets.__contains__, keys), keys[turn % len(keys)])] = True
    return made


def with_part_replaced(
    whole: Arrangement, before: Arrangement, after: Arrangement
) -> Arrangement | None:
    """None if the tiles would then send from other sockets."""
    closing = before.sockets.keys() - after.sockets.keys()
    needed = {(key.place.port, ":" in key.place.address) for key in after.sockets}
    if closing and not closing.isdisjoint(whole.senders.values()):
        return None
    if not all((tile, *each) in whole.senders for tile in whole.devices for each in needed):
        return None
    sockets = whole.sockets | after.sockets
    for key in closing:
        del sockets[key]
    return replace(whole, sockets=sockets)
