"""Decides which frames a card hands to the tiles.

A rule only ever takes what the kernel would have delivered to a channel's socket and to nobody
else, so none takes a broadcast. What no rule takes still arrives, by the kernel path.
"""

import re
import socket
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple, Protocol

from msgspec import structs

from tiled.config.schema import ChannelConfig
from tiled.host.links import LinkInfo
from tiled.providers.base import Rule, Steering
from tiled.routing.host import Host, packed
from tiled.routing.ipsec import Policy
from tiled.routing.layout import LOOPBACK_INDEX, RT_SCOPE_LINK


class Claim(NamedTuple):
    """What a channel takes on some ports."""

    interface: str | None
    fast_path: bool
    address: bytes = b""  # empty for every unicast one, and zeros for those of one IP version
    is_group: bool = False
    source: bytes = b""


PortSets = dict[Claim, int]  # a bit for each port
Shared = Container[tuple[int, bytes]]  # the groups that have other listeners, with their links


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


def _ranges(ports: int) -> Iterator[tuple[int, int]]:
    return ((run.start(), run.end() - 1) for run in re.finditer("1+", f"{ports:b}"[::-1]))


def _addresses(host: Host, *links: LinkInfo) -> list[bytes]:
    """The unicast addresses that are expected on `links[0]`: its own, the wider ones of the other
    links, and service addresses, which belong to no wire."""
    others = {LOOPBACK_INDEX, *(link.index for link in links[1:])}
    others.update(link.index for link in host.links.values() if link.kind == "dummy" and link.up)
    own = [each for each in host.addresses if each.link == links[0].index]
    # A link without an address of some IP version may have that version turned off.
    sizes = {4} | {len(each.address) for each in own}
    wider = [
        each
        for each in host.addresses
        if each.link in others and each.scope < RT_SCOPE_LINK and len(each.address) in sizes
    ]
    return [each.address for each in own + wider if each.address[0] != 127 or len(each.address) > 4]


def _unicast(channels: PortSets, link: LinkInfo, address: bytes) -> int:
    """The ports on which the most specific channel for this address wants the fast path."""
    claims = [
        (claim.address == address, bool(claim.interface), claim.fast_path, ports)
        for claim, ports in channels.items()
        if claim.address in (b"", address, bytes(len(address)))
        and claim.interface in (None, link.name)
    ]
    fast = 0
    for *_, wants_it, ports in sorted(claims):
        fast = fast | ports if wants_it else fast & ~ports
    return fast


class _Rules:
    """Ports, by the rest of their rule."""

    def __init__(self, policies: tuple[Policy, ...]) -> None:
        self._ports: dict[Rule, int] = defaultdict(int)
        self._policies = policies

    def add(self, rule: Rule, ports: int) -> None:
        for policy in self._policies:
            if policy.guards(rule.address, socket.IPPROTO_UDP):
                return
            if rule.tunnel_local and policy.guards(rule.tunnel_local, socket.IPPROTO_GRE):
                return
        self._ports[rule] |= ports

    def merged(self) -> Iterator[Rule]:
        for rule, ports in self._ports.items():
            if rule.source:  # a rule for any source already covers it
                ports &= ~self._ports.get(structs.replace(rule, source=b""), 0)
            for first, last in _ranges(ports):
                yield structs.replace(rule, first_port=first, last_port=last)


def _add_link(
    rules: _Rules, host: Host, link: LinkInfo, channels: PortSets, shared: Shared
) -> None:
    for address in _addresses(host, link):
        rules.add(Rule(address, 0, 0, link.mac, link.vlan), _unicast(channels, link, address))
    card = host.carrier_of(link)
    own_mac = link.mac if card and card.mac != link.mac else b""
    for claim, ports in channels.items():
        # With no interface named, a group is joined on the only configured one.
        is_here = claim.interface == link.name or (not claim.interface and link.vlan < 0)
        group = claim.address
        if claim.is_group and is_here and claim.fast_path and (link.index, group) not in shared:
            rule = Rule(group, 0, 0, group_mac(group), link.vlan, claim.source, own_mac=own_mac)
            rules.add(rule, ports)


def _tunnels_over(host: Host, link: LinkInfo) -> Iterator[tuple[LinkInfo, Rule]]:
    """Each tunnel that may end on this link, with the outer half of its rule."""
    tunnels = host.receiving_tunnels()
    ends = [address for address in _addresses(host, link) if len(address) == 4]
    for (local, remote, key), tunnel in tunnels.items():
        for end in ends:
            if tunnel and (end == local or (not any(local) and (end, remote, key) not in tunnels)):
                yield tunnel, Rule(b"", 0, 0, link.mac, link.vlan, b"", end, remote, key)


def steering_for(
    mirror: HostView, interface: str, channels: PortSets, shared: Shared = ()
) -> Steering:
    """The rules for one interface's card."""
    host = mirror.host
    card = host.named(interface)
    if card is None or not card.is_ethernet:
        return Steering()
    rules = _Rules(mirror.policies)
    # A bridge or a bond takes the frames of its members, and the host may forward them.
    for link in host.links.values() if not card.master else ():
        if host.carrier_of(link) != card or link.master or (link.parent and not link.up):
            continue
        _add_link(rules, host, link, channels, shared)
        for tunnel, outer in _tunnels_over(host, link):
            for address in _addresses(host, tunnel, link):
                inner = structs.replace(outer, address=address)
                rules.add(inner, _unicast(channels, tunnel, address))
    return Steering(tuple(sorted(rules.merged())), card.active_members)
