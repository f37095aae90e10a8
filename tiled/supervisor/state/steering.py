"""Decides which frames a card hands to the tiles.

A rule only ever takes what the kernel would have delivered to a channel's socket and to nobody
else, or dropped in silence, so none takes a broadcast. What no rule takes still arrives, by the
kernel path.
"""

import socket
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple, Protocol

from msgspec import structs

from tiled.config.schema import ChannelConfig, FastPath
from tiled.firewall.survey import Request, port_runs
from tiled.host.links import LinkInfo
from tiled.providers.base import Rule, Steering
from tiled.routing.host import Host, packed
from tiled.routing.ipsec import Policy


class Claim(NamedTuple):
    """What a channel takes on some ports."""

    interface: str | None
    fast_path: FastPath
    address: bytes = b""  # empty for every unicast one, and zeros for those of one IP version
    is_group: bool = False
    source: bytes = b""


PortSets = dict[Claim, int]  # a bit for each port
Shared = Container[tuple[int, bytes]]  # the groups that have other listeners, with their links


# Of some ports on a link and an address, those that the firewall lets a card take, by source.
Steerable = Callable[[int, bytes, int], Iterable[tuple[bytes, int]]]


class HostView(Protocol):
    """What steering reads of a `Mirror`."""

    @property
    def host(self) -> Host: ...

    @property
    def policies(self) -> tuple[Policy, ...]: ...


def group_mac(group: bytes) -> bytes:
    if len(group) == 4:
        return bytes([0x01, 0x00, 0x5E, group[1] & 0x7F]) + group[2:]
    return b"\x33\x33" + group[12:]


def toggle_ports(port_sets: PortSets, channel: ChannelConfig) -> None:
    """Add a channel's ports, or take them out again. No port is in one set twice."""
    claims, fast = defaultdict[Claim, int](int), channel.fast_path
    for name in (channel.interfaces or [None]) if channel.takes_unicast else ():
        address = packed(channel.address) if channel.address else b""
        claims[Claim(name, fast, address)] = sum(1 << port for port in channel.ports)
    for group, source, port, name in channel.subscriptions:
        claims[Claim(name, fast, packed(group), True, packed(source) if source else b"")] |= (
            1 << port
        )
    for claim, ports in claims.items():
        port_sets[claim] = port_sets.get(claim, 0) ^ ports
        if not port_sets[claim]:
            del port_sets[claim]


def request_for(host: Host, cards: tuple[str, ...], channels: PortSets) -> Request:
    """What the firewall must be asked for these channels."""
    every, groups = 0, defaultdict[tuple[bytes, str | None], int](int)
    for claim, ports in channels.items():
        if claim.fast_path == "auto":
            every |= ports
            if claim.is_group:
                groups[claim.address, claim.interface] |= ports
    return Request(host, cards, every, groups)


def _unfiltered(link: int, address: bytes, ports: int) -> Iterable[tuple[bytes, int]]:
    return [(b"", ports)]


def _unicast(channels: PortSets, link: LinkInfo, address: bytes) -> dict[FastPath, int]:
    """The ports of this address, by what the most specific channel on each says of the path."""
    claims = [
        (claim, ports)
        for claim, ports in channels.items()
        if claim.address in (b"", address, bytes(len(address)))
        and claim.interface in (None, link.name)
    ]
    claims.sort(key=lambda each: (each[0].address == address, bool(each[0].interface)))
    found: dict[FastPath, int] = {"auto": 0, True: 0}
    for claim, ports in claims:
        for setting, before in found.items():
            found[setting] = before | ports if claim.fast_path == setting else before & ~ports
    return found


class _Rules:
    """Ports, by the rest of their rule."""

    def __init__(self, policies: tuple[Policy, ...], steerable: Steerable) -> None:
        self._ports: dict[Rule, int] = defaultdict(int)
        self._policies, self._steerable = policies, steerable

    def add(self, link: LinkInfo, rule: Rule, ports: dict[FastPath, int]) -> None:
        for policy in self._policies:
            if policy.guards(rule.address, socket.IPPROTO_UDP):
                return
            if rule.tunnel_local and policy.guards(rule.tunnel_local, socket.IPPROTO_GRE):
                return
        self._ports[rule] |= ports.get(True, 0)
        for source, allowed in self._steerable(link.index, rule.address, ports.get("auto", 0)):
            if not source or source == rule.source:
                self._ports[rule] |= allowed
            elif not rule.source:
                self._ports[structs.replace(rule, source=source)] |= allowed

    def merged(self) -> Iterator[Rule]:
        for rule, ports in self._ports.items():
            if rule.source:  # a rule for any source already covers it
                ports &= ~self._ports.get(structs.replace(rule, source=b""), 0)
            for first, last in port_runs(ports):
                yield structs.replace(rule, first_port=first, last_port=last)


def _add_link(
    rules: _Rules, host: Host, link: LinkInfo, channels: PortSets, shared: Shared
) -> None:
    for address in host.expected_on(link):
        rules.add(link, Rule(address, 0, 0, link.mac, link.vlan), _unicast(channels, link, address))
    card = host.carrier_of(link)
    own_mac = link.mac if card and card.mac != link.mac else b""
    for claim, ports in channels.items():
        # With no interface named, a group is joined on the only configured one.
        is_here = claim.interface == link.name or (not claim.interface and link.vlan < 0)
        group = claim.address
        if claim.is_group and is_here and claim.fast_path and (link.index, group) not in shared:
            rule = Rule(group, 0, 0, group_mac(group), link.vlan, claim.source, own_mac=own_mac)
            rules.add(link, rule, {claim.fast_path: ports})


def _tunnels_over(host: Host, link: LinkInfo) -> Iterator[tuple[LinkInfo, Rule]]:
    """Each tunnel that may end on this link, with the outer half of its rule."""
    tunnels = host.receiving_tunnels()
    ends = [address for address in host.expected_on(link) if len(address) == 4]
    for (local, remote, key), tunnel in tunnels.items():
        for end in ends:
            if tunnel and (end == local or (not any(local) and (end, remote, key) not in tunnels)):
                yield tunnel, Rule(b"", 0, 0, link.mac, link.vlan, b"", end, remote, key)


def steering_for(
    mirror: HostView,
    interface: str,
    channels: PortSets,
    shared: Shared = (),
    steerable: Steerable = _unfiltered,
) -> Steering:
    """The rules for one interface's card."""
    host = mirror.host
    card = host.named(interface)
    if card is None or not card.is_ethernet:
        return Steering()
    rules = _Rules(mirror.policies, steerable)
    # A bridge or a bond takes the frames of its members, and the host may forward them.
    for link in host.links.values() if not card.master else ():
        if host.carrier_of(link) != card or link.master or (link.parent and not link.up):
            continue
        _add_link(rules, host, link, channels, shared)
        for tunnel, outer in _tunnels_over(host, link):
            for address in host.expected_on(tunnel, link):
                inner = structs.replace(outer, address=address)
                rules.add(tunnel, inner, _unicast(channels, tunnel, address))
    return Steering(tuple(sorted(rules.merged())), card.active_members)
