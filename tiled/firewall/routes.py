"""What the routes say of a packet's addresses: for `rp_filter`, `fib` and `-m addrtype`.

The routing mirror answers for one destination. This answers for all at once, as ranges.
"""

import errno
import itertools
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final, Literal, NamedTuple

from tiled.firewall import ranges
from tiled.firewall.ranges import Ranges
from tiled.host.netlink import HEADER, Netlink, attribute, attributes

MAX_ROUTES: Final = 50_000  # for each IP version

# From linux/rtnetlink.h and linux/fib_rules.h.
RTM_NEWROUTE, RTM_DELROUTE, RTM_GETROUTE, RTM_GETRULE = 24, 25, 26, 34
ROUTE: Final = struct.Struct("=8BI")  # family, two lengths, tos, table, ..., type or action, flags
HOP: Final = struct.Struct("=HBxi")  # size, flags, link
RTA_DST, RTA_SRC, RTA_OIF, RTA_PRIORITY, RTA_MULTIPATH, RTA_TABLE = 1, 2, 4, 6, 9, 15
FRA_IIFNAME, FRA_FWMARK, FRA_SUPPRESS_PREFIXLEN, FRA_FWMASK, FRA_OIFNAME = 3, 10, 14, 16, 17
FRA_PRIORITY, FRA_SUPPRESS_IFGROUP, FRA_L3MDEV, FRA_PROTOCOL = 6, 13, 19, 21
MODELLED: Final = {
    *(RTA_DST, RTA_SRC, RTA_TABLE, FRA_PRIORITY, FRA_PROTOCOL, FRA_SUPPRESS_PREFIXLEN),
    *(FRA_IIFNAME, FRA_OIFNAME, FRA_FWMARK, FRA_FWMASK, FRA_L3MDEV),
}
TO_TABLE, GOTO, NOTHING, RULE_INVERTED = 1, 2, 3, 2
UNICAST, LOCAL, BROADCAST, ANYCAST, MULTICAST, BLACKHOLE, UNREACHABLE, PROHIBIT, THROW = range(
    1, 10
)
RTNH_F_DEAD, RTM_F_CLONED = 1, 0x200
TABLE_DEFAULT, TABLE_MAIN, TABLE_LOCAL = 253, 254, 255
FAMILIES: Final = {4: socket.AF_INET, 16: socket.AF_INET6}
GROUPS: Final = {4: ranges.networks("224.0.0.0/4"), 16: ranges.networks("ff00::/8")}
IPV4_BROADCASTS: Final = ranges.networks("0.0.0.0/8", "255.255.255.255")
LINK_LOCAL: Final = ranges.networks("fe80::/10")

# Where a look-up ends: the links of a unicast route; no links, if there is no such route.
Way = tuple[int, ...] | Literal["unsure"]


class Route(NamedTuple):
    length: int
    metric: int
    addresses: Ranges
    type: int
    way: Way


class PolicyRule(NamedTuple):
    """As it applies to the kernel's look-up of a source: from `lo`, with no mark."""

    action: int
    table: int
    sources: Ranges = ranges.EVERYTHING
    destinations: Ranges = ranges.EVERYTHING
    inverted: bool = False
    suppressed: int = -1  # routes of this length and shorter
    is_modelled: bool = True


def _host_number(found: dict[int, bytes], kind: int, default: int = 0) -> int:
    return struct.unpack("=I", found[kind])[0] if kind in found else default


def _prefix(found: dict[int, bytes], kind: int, length: int, size: int) -> Ranges:
    return ranges.prefix(int.from_bytes(found.get(kind, b"")), length, 8 * size)


def _live_hops(data: bytes) -> Iterator[int]:
    at = 0
    while at < len(data):
        size, flags, link = HOP.unpack_from(data, at)
        at += max(size + 3 & ~3, HOP.size)
        if not flags & RTNH_F_DEAD:
            yield link


@contextmanager
def _unless_absent() -> Iterator[None]:
    """A host may have no such table, or no IPv6."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP, errno.EAFNOSUPPORT):
            raise


def _read_routes(size: int, only_table: int) -> Iterator[tuple[int, Route]]:
    request = ROUTE.pack(FAMILIES[size], *bytes(7), 0)
    request += attribute(RTA_TABLE, struct.pack("=I", only_table)) if only_table else b""
    with Netlink() as kernel, _unless_absent():
        for message in kernel.stream(RTM_GETROUTE, request):
            family, length, from_length, tos, table, _, _, kind, flags = ROUTE.unpack_from(
                message, HEADER.size
            )
            if family != FAMILIES[size] or flags & (RTM_F_CLONED | RTNH_F_DEAD):
                continue
            found = attributes(message, HEADER.size + ROUTE.size)
            links = set(_live_hops(found.get(RTA_MULTIPATH, b"")))
            links |= {_host_number(found, RTA_OIF)} - {0}
            way: Way = tuple(sorted(links))
            # IPv4 takes a source from any hop of its route, and IPv6 only on newer kernels.
            if (
                tos
                or from_length
                or (kind == UNICAST and (not links or (size == 16 and len(links) > 1)))
            ):
                way = "unsure"
            addresses, metric = (
                _prefix(found, RTA_DST, length, size),
                _host_number(found, RTA_PRIORITY),
            )
            yield _host_number(found, RTA_TABLE, table), Route(length, metric, addresses, kind, way)


def _parse_rule(message: bytes, size: int) -> PolicyRule:
    _, to_length, from_length, tos, table, _, _, action, flags = ROUTE.unpack_from(
        message, HEADER.size
    )
    found = attributes(message, HEADER.size + ROUTE.size)
    never = (
        found.get(FRA_IIFNAME, b"lo\0") != b"lo\0"
        or _host_number(found, FRA_FWMARK) & _host_number(found, FRA_FWMASK, -1)
        or found.keys() & {FRA_OIFNAME, FRA_L3MDEV}
    )
    suppressed = _host_number(found, FRA_SUPPRESS_PREFIXLEN, 0xFFFFFFFF)
    return PolicyRule(
        action,
        _host_number(found, RTA_TABLE, table),
        _prefix(found, RTA_SRC, from_length, size),
        [] if never else _prefix(found, RTA_DST, to_length, size),
        bool(flags & RULE_INVERTED),
        suppressed if suppressed <= 128 else -1,
        not tos and action != GOTO and found.keys() <= MODELLED,
    )


class Routes:
    """Of one IP version, at one moment. Unless `whole`, only the host's own addresses."""

    def __init__(self, size: int, *, whole: bool) -> None:
        self._size, self._all = size, [0, 1 << 8 * size]
        self._tables: defaultdict[int, list[Route]] = defaultdict(list)
        self._rules = [PolicyRule(TO_TABLE, each) for each in (TABLE_LOCAL, TABLE_MAIN)]
        self._ways: dict[object, dict[Way, Ranges]] = {}
        listed = list(itertools.islice(_read_routes(size, 0), MAX_ROUTES + 1)) if whole else []
        self.is_too_large = len(listed) > MAX_ROUTES
        self._is_whole = whole and not self.is_too_large
        for table, route in listed if self._is_whole else _read_routes(size, TABLE_LOCAL):
            self._tables[table].append(route)
        for routes in self._tables.values():
            routes.sort(key=lambda route: (-route.length, route.metric))
        if self._is_whole:
            with Netlink() as kernel:
                dump = kernel.dump(RTM_GETRULE, ROUTE.pack(FAMILIES[size], *bytes(7), 0))
            self._rules = [_parse_rule(each, size) for each in dump] or self._rules

    def types(self, link: int | None) -> dict[int, Ranges]:
        """The addresses that are not plain unicast ones. With a `link`, only its own count."""
        found: defaultdict[int, list[Ranges]] = defaultdict(list)
        special = {MULTICAST: GROUPS[self._size], BROADCAST: IPV4_BROADCASTS * (self._size == 4)}
        left = ranges.difference(self._all, ranges.union(special.values()))
        for route in self._tables[TABLE_LOCAL]:
            if link is None or route.way == (link,):
                found[route.type].append(ranges.intersection(left, route.addresses))
                ranges.remove(left, route.addresses)
        return {
            kind: ranges.union([*found[kind], special.get(kind, [])]) for kind in {*found, *special}
        }

    def ways_back(self, local: int | None, link: int) -> dict[Way, Ranges]:
        """For each source of a packet to `local` on that link, where the route to it leads."""
        if not self._is_whole:
            return {"unsure": self._all}
        matches = tuple(
            None
            if local is None and ranges.size(rule.sources) < self._all[1]
            else ranges.contains(rule.sources, local or 0)
            for rule in self._rules
        )
        key = matches, link * (self._size == 16)
        if key not in self._ways:
            found: defaultdict[Way, list[Ranges]] = defaultdict(list)
            for way, addresses in self._follow_rules(matches, link):
                found[way].append(addresses)
            self._ways[key] = {way: ranges.union(parts) for way, parts in found.items()}
        return self._ways[key]

    def _follow_rules(
        self, matches: tuple[bool | None, ...], link: int
    ) -> Iterator[tuple[Way, Ranges]]:
        left = self._all[:]
        for rule, matches_source in zip(self._rules, matches, strict=True):
            is_sure = rule.is_modelled and matches_source is not None
            selected = [] if matches_source is False else rule.destinations
            if rule.inverted:
                selected = ranges.complement(selected) if is_sure else self._all
            selected = ranges.intersection(left, selected)
            if rule.action == NOTHING or not selected:
                continue
            found: Iterator[tuple[Way, Ranges]] = iter([((), selected)])
            if rule.action == TO_TABLE:
                found = self._look_up(rule, selected, link)
            for way, addresses in found:
                ranges.remove(left, addresses)
                yield way if is_sure else "unsure", addresses
        yield (), left

    def _look_up(self, rule: PolicyRule, left: Ranges, link: int) -> Iterator[tuple[Way, Ranges]]:
        """Leaves out the addresses that go on to the next rule."""
        routes = self._tables[rule.table]
        if self._size == 16:  # a link-local address is looked up on its own link
            routes = [
                each
                for each in routes
                if each.way == (link,) or not ranges.contains(LINK_LOCAL, each.addresses[0])
            ]
        rivals: defaultdict[tuple[int, int, int], set[Way]] = defaultdict(set)
        for route in routes if self._size == 16 else ():  # the kernel picks by what answers
            rivals[route.addresses[0], route.length, route.metric].add(route.way)
        for route in routes:
            if not (taken := ranges.intersection(left, route.addresses)):
                continue
            ranges.remove(left, route.addresses)
            if (
                route.way == "unsure"
                or len(rivals[route.addresses[0], route.length, route.metric]) > 1
            ):
                yield "unsure", taken
            elif BLACKHOLE <= route.type < THROW or (
                route.type != THROW and route.length > rule.suppressed
            ):
                yield route.way if route.type == UNICAST else (), taken
