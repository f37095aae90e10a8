"""Reads all that filters the host's packets, and reads again only what has changed."""

import errno
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Final

from tiled.firewall import legacy, links, nftables, routes
from tiled.firewall.judge import Snapshot
from tiled.firewall.rules import Ruleset, Unreadable
from tiled.firewall.survey import SIZES, Request
from tiled.host.links import LinkInfo
from tiled.host.netfilter import NETLINK_NETFILTER
from tiled.host.netlink import HEADER, Netlink, kind_of
from tiled.routing.host import Host

# From linux/rtnetlink.h.
RTNLGRP_TC, RTNLGRP_IPV4_NETCONF = 4, 24
ROUTE_GROUPS: Final = (7, 8, 11, 19)  # routes and rules, for each IP version
EVENT_BYTES: Final = 1 << 16  # an overflow says as much as the events would
RECOUNT_SECONDS: Final = 10.0  # between looks at routes that were too many


class Reader:
    """Needs CAP_NET_ADMIN: without it, its methods raise PermissionError."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._netfilter: Netlink | None = None
        self._events: dict[str, Netlink] = {}
        self._stale = {"links", "routes"}
        self._stamp: nftables.Stamp | None = None
        self._reading: nftables.Reading | Unreadable | None = None
        self._last_reading: nftables.Reading | None = None
        self._legacy: tuple[legacy.RawTable, ...] = ()
        self._legacy_rules: Ruleset | None = None
        self._host, self._cards = Host(), tuple[str, ...]()
        self._devices: dict[int, LinkInfo] = {}
        self._tc = self._tcx = links.Hooks()
        self._source_checks: dict[int, links.SourceCheck] = {}
        self._routes: dict[int, routes.Routes] = {}
        self._whole: dict[int, bool] = {}  # by address size: all routes matter, or only our own
        self._recount_at = math.inf

    def close(self) -> None:
        self._stack.close()

    def _listen(self, part: str, protocol: int, *groups: int) -> None:
        if part not in self._events:
            events = self._stack.enter_context(Netlink(protocol))
            events.subscribe(optional=groups, buffer_bytes=EVENT_BYTES)
            self._events[part] = events

    def descriptors(self) -> list[int]:
        """One turns readable on most changes. Only `has_changed` finds them all."""
        return [each.fileno() for each in self._events.values()]

    def _nftables_stamp(self) -> nftables.Stamp:
        if self._netfilter is None:
            try:
                self._netfilter = self._stack.enter_context(Netlink(NETLINK_NETFILTER))
            except OSError as error:
                if error.errno != errno.EPROTONOSUPPORT:
                    raise
                return ()
        self._listen("nftables", NETLINK_NETFILTER, nftables.NFNLGRP_NFTABLES)
        self._events["nftables"].discard()
        return nftables.stamp_of(self._netfilter)

    def _route_events(self) -> Iterator[bool]:
        """For each that waits, whether it matters."""
        for message in self._events["routes"].waiting() if "routes" in self._events else ():
            if not message:  # some were lost
                yield True
                continue
            family, _, _, _, table, *_ = routes.ROUTE.unpack_from(message, HEADER.size)
            size = 4 if family == routes.FAMILIES[4] else 16
            is_route = kind_of(message) in (routes.RTM_NEWROUTE, routes.RTM_DELROUTE)
            is_followed = (
                self._whole.get(size)
                and size in self._routes
                and not self._routes[size].is_too_large
            )
            yield bool(is_followed) or (is_route and table == routes.TABLE_LOCAL)

    def has_changed(self, request: Request) -> bool:
        """Whether `snapshot` may give another than it last did."""
        self._listen("links", 0, RTNLGRP_TC, RTNLGRP_IPV4_NETCONF)
        if (stamp := self._nftables_stamp()) != self._stamp or (
            isinstance(self._reading, nftables.Reading)
            and time.monotonic() > self._reading.expiry()
        ):
            self._stamp, self._reading = stamp, None
            self._stale.add("nftables")
        if (tables := legacy.read_tables()) != self._legacy:
            self._legacy, self._legacy_rules = tables, None
            self._stale.add("legacy")
        if (request.host, request.cards) != (self._host, self._cards):
            self._stale |= {"links", "routes"}  # routes go with a link without a message
        self._host, self._cards = request.host, request.cards
        if self._events["links"].discard() or "links" in self._stale:
            self._look_at_links(request)
        if (tcx := links.tcx_programs(self._devices)) != self._tcx:
            self._tcx = tcx
            self._stale.add("links")
        if sum(self._route_events()) or time.monotonic() > self._recount_at:
            self._stale.add("routes")
        return bool(self._stale)

    def _look_at_links(self, request: Request) -> None:
        self._devices = {each.index: each for stack in request.stacks() for each in stack}
        checks = {index: links.source_check(each) for index, each in self._devices.items()}
        if (found := (links.tc_filters(self._devices), checks)) != (self._tc, self._source_checks):
            self._tc, self._source_checks = found
            self._stale.add("links")

    def forget(self) -> None:
        """The next snapshot is read whole."""
        self._stamp, self._legacy, self._legacy_rules = None, (), None
        self._stale |= {"links", "routes"}

    def _ruleset(self) -> Ruleset:
        if self._reading is None and self._stamp:
            try:
                self._reading = nftables.Reading(self._last_reading)
                self._last_reading = self._reading
                self._stamp = self._reading.stamp
            except Unreadable as error:
                self._reading = error
        if isinstance(self._reading, Unreadable):
            raise Unreadable(*self._reading.args)
        if self._legacy_rules is None:
            self._legacy_rules = legacy.ruleset_of(self._legacy)
        return self._reading.ruleset | self._legacy_rules if self._reading else self._legacy_rules

    def snapshot(self) -> Snapshot:
        """After `has_changed`. Raises Unreadable, and Interrupted if it should be tried again."""
        try:
            ruleset = self._ruleset()
        except Unreadable:
            self._stale.clear()
            self._whole, self._recount_at = {}, math.inf
            raise
        checks_sources = any(each.rp_filter for each in self._source_checks.values())
        whole = {4: ruleset.asks_routes or checks_sources, 16: ruleset.asks_routes}
        if not ruleset.hooked and not checks_sources:
            self._routes, self._whole, self._recount_at = {}, {}, math.inf
            if events := self._events.pop("routes", None):
                events.socket.close()
        elif whole != self._whole or "routes" in self._stale:
            self._listen("routes", 0, *ROUTE_GROUPS)
            self._routes = {size: routes.Routes(size, whole=whole[size]) for size in SIZES}
            is_too_large = any(each.is_too_large for each in self._routes.values())
            self._whole = whole
            self._recount_at = time.monotonic() + RECOUNT_SECONDS if is_too_large else math.inf
        self._stale.clear()
        return Snapshot(ruleset, self._routes, self._tc | self._tcx, self._source_checks)
