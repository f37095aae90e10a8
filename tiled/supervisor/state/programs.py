"""Decides for programs under `tiled exec`, which have sockets and know nothing of channels.

A socket with a ring is a consumer with a lane of its own. One on a configured port belongs to that
channel. All others belong to `own_channel`, which has no ports: the kernel bound them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from ipaddress import ip_address
from typing import Final

from msgspec import structs

from tiled.abi.protocol import Find, ProgramSocket
from tiled.config import ChannelConfig
from tiled.config.consistency import EVERY_ADDRESS, unicast_addresses
from tiled.config.schema import MAX_DATAGRAM, MAX_DEPTH
from tiled.errors import ConfigError, InUse
from tiled.host.udp import Row
from tiled.routing.host import packed
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.arrangement import Arrangement
from tiled.supervisor.state.model import Change, Consumer, Lane, OpenChannel, State, new_id
from tiled.supervisor.state.steering import Claim, PortSets
from tiled.worker.commands import OWN_SOCKETS, SOCKETS

IP_AND_UDP: Final = 28
LEAST_CHARGE: Final = 512  # the kernel charges a datagram more than this to a receive buffer


def _takes(channel: OpenChannel, port: int) -> set[str]:
    """The destinations that it takes on this port."""
    config = channel.config
    unicast = unicast_addresses(config) if port in config.ports else ()
    return {*unicast, *(each.group for each in config.subscriptions if each.port == port)}


def find(state: State, request: Find) -> OpenChannel | None:
    """The configured channel for a socket that binds there."""
    port, address = request.port, request.address
    on_port = [(each, _takes(each, port)) for each in state.on_port.of(port) if each.owner is None]
    wildcards = {each for each in EVERY_ADDRESS if not address or (":" in each) == (":" in address)}
    if not address or address in wildcards:
        found = [each for each, taken in on_port if taken & wildcards] or [
            each
            for each, taken in on_port
            if not address or any((":" in one) == (":" in address) for one in taken)
        ]
    else:
        found = [each for each, taken in on_port if address in taken] or [
            each for each, taken in on_port if taken & wildcards and not request.is_group
        ]
    if len(found) > 1:
        names = " and ".join(repr(each.config.name) for each in found)
        raise ConfigError(
            f"port {port} is in the channels {names}, and a socket can read only one. "
            "Have the program bind one address, or make one channel of them."
        )
    return found[0] if found else None


def configured_ports(state: State) -> list[int]:
    configured = (each for each in state.channels.values() if each.owner is None)
    return sorted({port for each in configured for port in each.config.every_port})


def channel_for(state: State, socket: ProgramSocket) -> OpenChannel | None:
    is_dual = socket.address == "::" and not socket.v6only
    is_group = ip_address(socket.address).is_multicast
    return find(state, Find(socket.port, None if is_dual else socket.address, is_group))


def own_channel(state: State, max_datagram: int = MAX_DATAGRAM) -> OpenChannel:
    """It has the tiles of every card, and so none at all with only the socket provider."""
    cards = [each for each in state.interfaces.values() if each.provider != "socket"]
    mtu = max((each.link.mtu for each in cards if each.link), default=IP_AND_UDP)
    config = ChannelConfig(OWN_SOCKETS, max_datagram=min(mtu - IP_AND_UDP, max_datagram))
    tiles = tuple(tile for each in cards for tile in each.tiles)
    return OpenChannel(config, tiles, None, Arrangement(), id=OWN_SOCKETS)


def with_depth(channel: OpenChannel, depth: int | None) -> OpenChannel:
    """A socket's lane has its channel's id and tiles, and a depth of its own."""
    return replace(channel, config=structs.replace(channel.config, depth=depth))


def lane_for(channel: OpenChannel, socket: ProgramSocket, room: float) -> Lane:
    """It holds as many datagrams as the socket's receive buffer could, if `room` bytes allow."""
    wanted = max(socket.receive_buffer // LEAST_CHARGE, socket.depth, channel.config.depth or 1)
    depth = min(1 << (wanted - 1).bit_length(), MAX_DEPTH)
    while (lane := Lane(with_depth(channel, depth), "socket", SOCKETS)).ring_bytes > room:
        if depth <= min(socket.depth, channel.config.depth or MAX_DEPTH):
            break
        depth //= 2
    return lane


def check_sharing(state: State, new: ProgramSocket) -> None:
    """A configured port is shared by the rules of the kernel's `bind`."""
    for other in state.sockets.values():
        old = other.program
        if not old or not old.is_configured or old.port != new.port or old.inode == new.inode:
            continue
        shares = (old.reuse_address and new.reuse_address) or (
            old.reuse_port and new.reuse_port and old.owner == new.owner
        )
        is_apart = old.device and new.device and old.device != new.device
        # IPv4's wildcard meets a socket of both versions even once that has an IPv6 peer.
        meets_any = new.covers("0.0.0.0") and not old.v6only
        overlaps = meets_any or old.covers(new.address) or new.covers(old.address)
        if overlaps and not (shares or is_apart):
            raise InUse(f"{old.name} (process {other.user.pid}) has port {new.port}.")


def check_joins(channel: OpenChannel, socket: ProgramSocket) -> None:
    """After a join on a configured channel, which gets only the groups of its config."""
    if not socket.memberships:
        raise ConfigError(
            "the socket is in another network namespace, where the daemon cannot follow its joins."
        )
    for each in socket.memberships:
        if each.group not in _takes(channel, socket.port):
            raise ConfigError(
                f"to join {each.group}, add it to the 'groups' of the channel "
                f"{channel.config.name!r}."
            )


def admit(
    channel: OpenChannel, lane: Lane, socket: ProgramSocket, user: Credentials, now: int
) -> Change:
    consumer = Consumer(channel, "consumer", user, (lane,), now, program=socket)
    return Change(lanes=[lane], consumers=[consumer])


def move(old: Consumer, lane: Lane) -> Change:
    """A hand-over to a lane of another depth."""
    heir = replace(old, lanes=(lane,), state="returning", succeeds=old.id, known_as=old.id)
    return Change(
        lanes=[lane],
        consumers=[replace(heir, id=new_id(), made=old.made + 1)],
        dropped_lanes=[*old.lanes],
        dropped_consumers=[old],
    )


def is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def rivalled(ready: Iterable[ProgramSocket], bound: Iterable[Row]) -> set[int]:
    """The inodes of those whose steering would take datagrams from a socket that has none."""
    left, rivals = {each.inode: each for each in ready}, defaultdict[int, list[Row]](list)
    rows = {row.inode: row for row in bound if not is_loopback(row.address)}
    for row in (row for row in rows.values() if row.inode not in left):
        rivals[row.port].append(row)
    found = set()
    while beaten := [
        each
        for each in left.values()
        if any(each.may_overlap(row.address) for row in rivals.get(each.port, ()))
    ]:
        for each in beaten:
            found.add(left.pop(each.inode).inode)
            rivals[each.port].append(Row(each.inode, each.address, each.port, 0, 0))
    return found


def _claims(socket: ProgramSocket, names: Mapping[int, str]) -> Iterator[Claim]:
    if socket.device and socket.device not in names:
        return
    if not ip_address(socket.address).is_multicast:
        is_dual = socket.address == "::" and not socket.v6only
        yield Claim(names.get(socket.device), "auto", b"" if is_dual else packed(socket.address))
    for group, device, only_sources, sources in socket.memberships:
        if socket.covers(group) and device in names and socket.device in (0, device):
            for source in map(packed, sources) if only_sources else [b""]:
                yield Claim(names[device], "auto", packed(group), True, source)


def claims_of(sockets: Iterable[ProgramSocket], names: Mapping[int, str]) -> PortSets:
    """What the cards are to steer for these. `names` are those of the links, by index."""
    claims = defaultdict[Claim, int](int)
    for socket in sockets:
        for claim in _claims(socket, names):
            claims[claim] |= 1 << socket.port
    return dict(claims)
