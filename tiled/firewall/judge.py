"""Decides which peers' datagrams may skip the kernel, for one link, local address and port.

A peer is fast only if every way through the rules accepts its datagrams unchanged, whatever
conntrack knows of the flow. The fast path tells conntrack nothing. So a peer whose fate in one
direction depends on conntrack takes the kernel path in the other too.
"""

import functools
import os
import shlex
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from tiled.firewall import ranges, routes, rules
from tiled.firewall.links import Hooks, SourceCheck
from tiled.firewall.ranges import Ranges, difference, intersection, networks, union
from tiled.firewall.routes import Routes
from tiled.firewall.rules import Chain, Fib, Field, Hook, Packets, Rule, Test, native
from tiled.firewall.walk import Basis, ByPeer, Cause, Facts, Outcome, Partial, Role, Value, Walker
from tiled.host.links import LinkInfo
from tiled.routing.layout import LOOPBACK_INDEX

UDP, GRE = int(socket.IPPROTO_UDP), int(socket.IPPROTO_GRE)
CONNTRACK_PRIORITY: Final = -200  # chains up to this one see no state yet
ARPHRD_ETHER, PACKET_HOST, PACKET_MULTICAST = 1, 0, 2
IS_TRANSLATED, IS_FRAGMENT = 0x30, 0x3FFF
# No frame from these comes in on the fast path.
NO_SOURCES: Final = {
    4: networks("127.0.0.0/8", "224.0.0.0/4", "255.255.255.255"),
    16: networks("::1", "::ffff:0:0/96", "ff00::/8"),
}
# firewalld lets no new flow go to these (RFC 3964). Nobody sends from them, so none is answered.
NO_CLIENTS: Final = networks(
    *("::/96", "::ffff:0:0/96", "2002::/24", "2002:a00::/24", "2002:7f00::/24"),
    *("2002:a9fe::/32", "2002:ac10::/28", "2002:c0a8::/32", "2002:e000::/19"),
)
NO_UNICAST_ROUTE: Final = (routes.BLACKHOLE, routes.UNREACHABLE, routes.PROHIBIT, routes.THROW)


@dataclass(frozen=True)
class Snapshot:
    """All that filters the host's packets, at one moment."""

    ruleset: rules.Ruleset = field(default_factory=rules.Ruleset)
    routes: dict[int, Routes] = field(default_factory=dict)  # by the size of an address
    tc: Hooks = frozenset()
    source_checks: dict[int, SourceCheck] = field(default_factory=dict)  # by link


class NotPlain(Exception):
    pass


class Site(NamedTuple):
    """Where datagrams come in and go out."""

    devices: tuple[LinkInfo, ...]  # the link, and then those that carry it
    size: int  # of an address
    address: int | None = None  # the local one or a group; None for any
    is_numbered: bool = True  # the link has an IPv4 address

    @property
    def link(self) -> LinkInfo:
        return self.devices[0]

    @property
    def is_group(self) -> bool:
        return ranges.contains(routes.GROUPS[self.size], self.address or 0)


class Passage(NamedTuple):
    """What the rules do in one direction."""

    obstacles: list[Outcome]  # all but acceptance, with those of a new flow first
    denied: Ranges  # the peers that are dropped in silence, in any state
    shut: Ranges  # those that cannot start a flow
    tracked: list[Outcome]  # the obstacles that conntrack may have a part in
    accepted_by: Cause | None


@dataclass(frozen=True, eq=False)
class Verdict:
    """With no peers in it, all is fast."""

    peers: Ranges = field(default_factory=list)  # all that can send to the site
    slow_in: tuple[Outcome, ...] = ()  # the peers that the fast path must not deliver from
    slow_out: tuple[Outcome, ...] = ()  # those that it must not send to
    denied: Ranges = field(default_factory=list)  # of `slow_in`, those that the tile may drop
    shut: Ranges = field(default_factory=list)  # those that cannot start a flow
    accepted_by: tuple[Cause | None, Cause | None] = None, None  # in and out
    reachable: Ranges = field(default_factory=list)  # all that the site can send to

    @property
    def is_plain(self) -> bool:
        return not self.slow_in and not self.slow_out

    @functools.cached_property
    def unwelcome(self) -> Ranges:
        return union(each.addresses for each in self.slow_in)

    @functools.cached_property
    def needs_kernel(self) -> bool:
        """Whether some peer's datagrams can be neither delivered nor dropped by the tile."""
        return bool(difference(self.unwelcome, self.denied))


def _runs_on(chain: Chain, device: LinkInfo) -> bool:
    return any(
        device.name.startswith(name[:-1]) if name.endswith("*") else device.name == name
        for name in chain.devices
    )


def _device_facts(way: str, device: LinkInfo | None) -> dict[Field, Value]:
    name = os.fsencode(device.name if device else "").ljust(rules.NAME_BYTES, b"\0")
    return {
        f"{way}if": native(device.index if device else 0),
        f"{way}ifname": int.from_bytes(name),
        f"{way}iftype": native(ARPHRD_ETHER, 2) if device and device.mac else None,
    }


def _fixed_chain(*steps: rules.Step) -> Chain:
    return Chain(rules.Table("", ""), "", lambda _: [Rule(steps, 1)])


UNROUTABLE: Final = {
    on_link: Test(Fib("exists", rules.SOURCE, on_link), [0, 1]) for on_link in (False, True)
}
IS_FOREIGN: Final = Test(
    Fib("type", rules.SOURCE, False), ranges.between(*[native(routes.UNICAST)] * 2)
)
STRICT_CHECK: Final = _fixed_chain(
    Test(rules.SOURCE, [1, ranges.TOP]), UNROUTABLE[True], rules.DROP
)
STRICT_CHECK_OF_OTHERS: Final = _fixed_chain(IS_FOREIGN, UNROUTABLE[True], rules.DROP)
LOOSE_CHECK: Final = _fixed_chain(IS_FOREIGN, UNROUTABLE[False], rules.DROP)
TC_FILTER: Final = _fixed_chain(rules.CHANGE)

Stage = tuple[Chain, LinkInfo, Cause | None]  # with the cause that stands for the chain's own


class Judge:
    """Pure, but it keeps its work. Its methods narrow a `Basis` to the ports that fare alike."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._ruleset = snapshot, snapshot.ruleset
        self._walkers: dict[Packets, Walker] = {}
        self._answers: dict[object, ByPeer] = {}
        self._types = functools.cache(lambda size, link: snapshot.routes[size].types(link))

    def _walker(self, size: int, protocol: int) -> Walker:
        if (packets := Packets(size, protocol)) not in self._walkers:
            self._walkers[packets] = Walker(packets)
        return self._walkers[packets]

    def start_over(self) -> None:
        """Allow as many steps again."""
        for walker in self._walkers.values():
            walker.steps = 0

    def _chains(self, hook: Hook, size: int) -> list[Chain]:
        other = "ip6" if size == 4 else "ip"
        found = (
            each
            for each in self._ruleset.hooked
            if each.hook == hook and each.table.family != other
        )
        return sorted(found, key=lambda chain: chain.priority)

    def _device_stages(self, hook: Hook, size: int, device: LinkInfo) -> Iterator[Stage]:
        if (device.index, hook) in self._snapshot.tc:
            yield TC_FILTER, device, Cause(f"{device.name} has a filter on its tc {hook} hook")
        yield from (
            (each, device, None) for each in self._chains(hook, size) if _runs_on(each, device)
        )

    def _source_check(self, site: Site) -> Iterator[Stage]:
        link = site.link
        mode, accepts_own = self._snapshot.source_checks.get(link.index, (0, False))
        if mode and site.size == 4 and link.index != LOOPBACK_INDEX:
            strict = STRICT_CHECK_OF_OTHERS if accepts_own else STRICT_CHECK
            text = f"rp_filter = {mode} on {link.name} drops those with no route back"
            if self._snapshot.routes[4].is_too_large:
                text += f", and the host has more than {routes.MAX_ROUTES:,} routes"
            chain = strict if mode == 1 or not site.is_numbered else LOOSE_CHECK
            settings = (f"net/ipv4/conf/{each}/rp_filter=0" for each in ("all", link.name))
            yield chain, link, Cause(text, cure=shlex.join(("sysctl", "-w", *settings)))

    def _stages(self, site: Site, inbound: bool) -> Iterator[Stage]:
        def hooked(hook: Hook) -> Iterator[Stage]:
            return ((each, site.link, None) for each in self._chains(hook, site.size))

        if inbound:
            for device in reversed(site.devices):
                yield from self._device_stages("ingress", site.size, device)
            yield from (*hooked("prerouting"), *self._source_check(site), *hooked("input"))
        else:
            yield from (*hooked("output"), *hooked("postrouting"))
            for device in site.devices:
                yield from self._device_stages("egress", site.size, device)

    def _type_of(self, site: Site, fib: Fib, is_peer: bool, inbound: bool) -> Value:
        if fib.on_link and not inbound:
            return None
        types = self._types(site.size, site.link.index if fib.on_link else None)
        # IPv6 looks any other address up, and may find no route.
        others = tuple(map(native, (routes.UNICAST, *NO_UNICAST_ROUTE * (site.size == 16))))
        if not is_peer:
            found = (
                kind for kind, some in types.items() if ranges.contains(some, site.address or 0)
            )
            kind = next(found, None) if site.address is not None else None
            return None if kind is None else native(kind)
        if (key := (site.size, site.link.index * fib.on_link)) not in self._answers:
            rest = ranges.complement(union(types.values()))
            classes = [(some, (native(kind),)) for kind, some in types.items()]
            self._answers[key] = ByPeer((*classes, (rest, others)))
        return self._answers[key]

    def _ask_routes(self, site: Site, inbound: bool, hook: Hook | None, fib: Fib) -> Value:
        is_peer, link = (fib.address == rules.SOURCE) == inbound, site.link.index
        if fib.result == "type":
            return self._type_of(site, fib, is_peer, inbound)
        if link == LOOPBACK_INDEX and hook == "prerouting":  # the kernel does not look
            return native(LOOPBACK_INDEX)
        if not inbound or not is_peer or link == LOOPBACK_INDEX:
            return None
        local = 0 if site.is_group and site.size == 4 else site.address
        ways = self._snapshot.routes[site.size].ways_back(local, link)

        def values(way: routes.Way) -> tuple[int, ...] | None:
            if way == "unsure":
                return None
            found = [each for each in way if each == link or not fib.on_link]
            return tuple(native(1 if fib.result == "exists" else each) for each in found) or (0,)

        if (key := (id(ways), link, fib)) not in self._answers:
            self._answers[key] = ByPeer(tuple((some, values(way)) for way, some in ways.items()))
        return self._answers[key]

    def _facts(self, site: Site, inbound: bool, port: int, stage: Stage, state: int) -> Facts:
        chain, device, _ = stage
        ends = (rules.SOURCE, rules.SOURCE_PORT), (rules.DESTINATION, rules.DESTINATION_PORT)
        peer, local = ends if inbound else reversed(ends)
        known: dict[Field, Value] = {
            peer[0]: Role.PEER_ADDRESS,
            peer[1]: Role.PEER_PORT,
            local[0]: site.address,
            local[1]: Role.LOCAL_PORT,
            rules.MARK: 0,
            rules.FRAGMENT: Partial(0, IS_FRAGMENT),
            rules.CT_STATUS: Partial(0, native(IS_TRANSLATED)),
            **_device_facts("i", device if inbound else None),
            **_device_facts("o", None if inbound else device),
        }
        if chain.hook == "egress":  # it names the device as its input too
            known |= dict.fromkeys(_device_facts("i", None))
        elif chain.hook != "ingress" and chain.priority > CONNTRACK_PRIORITY:
            known[rules.CT_STATE] = native(state)
            known[rules.CT_DIRECTION] = 0 if state == rules.NEW else None
        if inbound and device.mac and site.address is not None:
            known[rules.PACKET_TYPE] = PACKET_MULTICAST if site.is_group else PACKET_HOST
        return Facts(known, port, functools.partial(self._ask_routes, site, inbound, chain.hook))

    def peers_of(self, site: Site, inbound: bool) -> Ranges:
        everyone = [0, 1 << 8 * site.size]
        if not self._snapshot.routes:
            return everyone
        own = self._types(site.size, None).get(routes.LOCAL, [])
        if site.link.index == LOOPBACK_INDEX:
            return own
        return difference(everyone, NO_SOURCES[site.size] if inbound else own)

    def _outcomes(
        self, site: Site, inbound: bool, port: int, protocol: int, state: int, basis: Basis
    ) -> tuple[list[Outcome], Ranges, Cause | None]:
        """For flows in one state: the obstacles, the peers that may get through, and by what."""
        walker, obstacles, accepted_by = self._walker(site.size, protocol), [], None
        alive = self.peers_of(site, inbound)
        for stage in self._stages(site, inbound):
            chain, _, cause = stage
            if not alive or (chain.is_nat and state not in (rules.NEW, rules.RELATED)):
                continue
            passing = []
            for each in walker.run(chain, self._facts(site, inbound, port, stage, state), basis):
                if not (addresses := intersection(each.addresses, alive)):
                    continue
                if each.kind not in ("accept", "notrack") and site.address is None:
                    raise NotPlain
                if each.kind != "accept":
                    # A NAT chain sees only a flow's first packet, and none that loops back.
                    kind = "opaque" if chain.is_nat and each.kind == "drop" else each.kind
                    addresses = walker.shared(addresses)
                    obstacles.append(Outcome(kind, addresses, each.ports, cause or each.cause))
                    continue
                passing.append(addresses)
                if not cause and (each.cause.rule or not accepted_by) and not chain.is_nat:
                    accepted_by = each.cause
            alive = union(passing)
        return obstacles, alive, accepted_by

    def _passage(
        self, site: Site, inbound: bool, port: int, protocol: int, basis: Basis
    ) -> Passage:
        basis.facts.clear()
        peers = self.peers_of(site, inbound)
        obstacles, passing, accepted_by = self._outcomes(
            site, inbound, port, protocol, rules.NEW, basis
        )
        opening = (each.addresses for each in obstacles if each.kind in ("opaque", "dnat", "snat"))
        shut = difference(peers, passing := union([passing, *opening]))
        asks_conntrack = not rules.CT_FIELDS.isdisjoint(basis.facts)
        states = [] if site.is_group else [rules.ESTABLISHED]  # nothing is sent from a group
        states += [rules.RELATED] * self._ruleset.has_helpers
        states += [rules.UNTRACKED] * any(each.kind == "notrack" for each in obstacles)
        not_dropped = [passing]
        for state in states if asks_conntrack else ():
            more, passing, _ = self._outcomes(site, inbound, port, protocol, state, basis)
            obstacles += (each for each in more if each not in obstacles)
            not_dropped.append(passing)
        obstacles = [each for each in obstacles if each.kind != "notrack"]
        not_dropped += (each.addresses for each in obstacles if each.kind != "drop")
        denied = difference(peers, union(not_dropped))
        kinds = ("dnat", "snat", "opaque") * self._ruleset.is_stateful
        tracked = [
            each._replace(addresses=rest)
            for each in obstacles
            if (asks_conntrack or each.kind in kinds)
            and (rest := difference(each.addresses, denied))
        ]
        shared = self._walker(site.size, protocol).shared
        return Passage(obstacles, shared(denied), shared(shut), tracked, accepted_by)

    def verdict(self, site: Site, port: int, basis: Basis, protocol: int = UDP) -> Verdict:
        """Raises TooLarge. For any address, only a plain verdict is of use: else NotPlain."""
        inward, peers = self._passage(site, True, port, protocol, basis), self.peers_of(site, True)
        slow_in, slow_out, outward = inward.obstacles, [], Passage([], [], [], [], None)
        reachable = self.peers_of(site, False)
        if not site.is_group:
            outward = self._passage(site, False, port, protocol, basis)
            tracked, clients = outward.tracked, difference(peers, inward.denied)
            if site.link.index != LOOPBACK_INDEX:  # there a tile checks the peer's port too
                tracked = [each for each in tracked if not _names_services(each)]
                clients = difference(clients, NO_CLIENTS * (site.size == 16))
            slow_in = [*slow_in, *_for_conntrack(tracked, clients)]
            slow_out = [*outward.obstacles, *_for_conntrack(inward.tracked, reachable)]
        accepted_by = inward.accepted_by, outward.accepted_by
        return Verdict(
            peers,
            tuple(slow_in),
            tuple(slow_out),
            inward.denied,
            inward.shut,
            accepted_by,
            reachable,
        )

    def redirected(self, size: int, port: int, basis: Basis) -> tuple[Outcome, ...]:
        """The destinations that NAT may replace, by any link and from any address."""
        site = Site((LinkInfo("", 0, 0, b"", True, True),), size)
        found: list[Outcome] = []
        for chain in (each for each in self._chains("output", size) if each.is_nat):
            facts = self._facts(site, False, port, (chain, site.link, None), rules.NEW)
            facts.update(dict.fromkeys((rules.MARK, *_device_facts("o", None))))
            outcomes = self._walker(size, UDP).run(chain, facts, basis)
            found += (each for each in outcomes if each.kind in ("dnat", "opaque"))
        return tuple(found)


def _names_services(obstacle: Outcome) -> bool:
    """Whether it is about some ports of some addresses, as kube-proxy's rules are. Requests do not
    come from those, so it has no bearing on replies."""
    return ranges.size(obstacle.ports) <= 1024 and ranges.size(obstacle.addresses) <= 1 << 16


def _for_conntrack(tracked: list[Outcome], peers: Ranges) -> Iterator[Outcome]:
    """Obstacles of the other direction, as obstacles of this one."""
    for each in tracked:
        if addresses := intersection(each.addresses, peers):
            yield Outcome(each.kind, addresses, each.ports, each.cause._replace(is_reverse=True))
