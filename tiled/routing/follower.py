"""Follows the kernel's events, and dumps again whatever they leave in doubt."""

import contextlib
import errno
import fcntl
import math
import select
import socket
import time
from collections import Counter
from collections.abc import Callable
from typing import Final

from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from tiled.abi.routes import MIRROR_BEHIND, MIRROR_FULL, NONE
from tiled.host.links import parse_link
from tiled.host.netlink import HEADER, NLM_F_DUMP, Interrupted, Netlink, kind_of, raise_if_failed
from tiled.routing.host import parse_address
from tiled.routing.ipsec import read_policies
from tiled.routing.layout import (
    FULL,
    INTERRUPTED,
    IPV4,
    IPV6,
    LIVE,
    LOADING,
    MORE,
    OTHER_MESSAGE,
    REPLAYING,
    UNSURE,
)
from tiled.routing.messages import FAMILIES, encode, family_of
from tiled.routing.neighbours import Neighbours
from tiled.routing.policy import nexthop_id
from tiled.routing.state import State
from tiled.routing.tables import Tables
from tiled.routing.unannounced import Unannounced

# From linux/rtnetlink.h: link, neighbour; then address, route, rule and netconf for each family.
GROUPS: Final = (1, 3, 5, 7, 8, 24, 9, 11, 19, 25)
NEWER_GROUPS: Final = (32, 37, 38)  # next-hop objects; group members for each family
RTM_NEWMULTICAST, RTM_DELMULTICAST, RTM_NEWNETCONF = 56, 57, 80
RTM_NEWNEXTHOP, RTM_DELNEXTHOP = 104, 105
NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN: Final = 6
SIOCGIFADDR: Final = 0x8915

CAUSES: Final = (
    *("start", "overflow", "interrupted", "link", "address", "nexthop", "setting"),
    *("expiry", "ambiguous", "full", "error"),
)
PARTS: Final = ("links", "addresses", "rules", "nexthops", "neighbours", "policies")
BOTH: Final = (IPV4, IPV6)
MAX_LAG: Final = 0.010  # seconds of unread events, after which tiles stop trusting the tables
EVENTS_AT_ONCE, DUMP_DATAGRAMS_AT_ONCE = 256, 64
FULL_RETRY: Final = 1.0
ANY_NEXTHOP: Final = -1


class Follower:
    """Runs in the mirror's thread."""

    def __init__(
        self,
        tables: Tables,
        state: State,
        unannounced: Unannounced,
        sockets: tuple[Netlink, Netlink, Netlink | None],
        rebuilds: Counter[str],
        stopping: Callable[[], bool],
    ) -> None:
        self._tables, self._state, self._unannounced = tables, state, unannounced
        self._requests, self._events, self._policy_events = sockets
        self._rebuilds, self._stopping = rebuilds, stopping
        self._neighbours = Neighbours(tables, self._requests)
        self._stale: set[str] = set()  # the PARTS to dump again
        self._causes: dict[int, str] = {}  # why a family's routes are to be dumped again
        self._rested = [0.0, 0.0]  # when that may next be done
        self._took = [0.0, 0.0]
        self._advertised: dict[int, tuple[int, int]] = {}
        self.unpublished = False

    def forget(self, cause: str) -> None:
        self._tables.skip_datagram()
        self._outdate(*PARTS)
        for family in BOTH:
            self._rebuild(family, cause)

    def turn(self) -> float:
        """Do one round of work. Return how long the next can wait for an event."""
        if not self._drain():
            return 0.0
        for family in BOTH:
            self._check(family)
        if self._stale:
            self._load_parts()
            return 0.0
        if self.unpublished:
            self.unpublished = False
            self._state.publish(self._tables, self._unannounced)
            self._follow_advertised()
            return 0.0
        now = time.monotonic()
        for family in self._causes:
            if now >= self._rested[family]:
                self._load_routes(family)
                return 0.0
        for family in BOTH:
            full = self._tables.unplaced or self._causes.get(family) == "full"
            behind = MIRROR_BEHIND if family in self._causes else NONE
            self._tables.set_doubt(family, MIRROR_FULL if full else behind)
        expiries = (self._tables.editor.families[family].expiry / 1e9 for family in BOTH)
        times = [*(self._rested[family] for family in self._causes), *expiries]
        return min((each - now for each in times if each > now), default=math.inf)

    @property
    def resting(self) -> bool:
        """Whether routes wait to be dumped again, other than for lack of room."""
        return any(cause != "full" for cause in self._causes.values())

    def refresh_neighbours(self) -> bool:
        """Return whether tiles had asked for any."""
        wanted = list(self._tables.take_wanted())
        for neighbour in wanted:
            self._neighbours.refresh(*neighbour)
            self._drain()
        return bool(wanted)

    def wait_for_kernel(self) -> None:
        """The kernel announces a change before it removes the routes that go with it. It holds
        its RTNL lock meanwhile, which dumps no longer take and this call does."""
        with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
            fcntl.ioctl(probe, SIOCGIFADDR, b"lo".ljust(40, b"\0"))

    def _follow_advertised(self) -> None:
        """A router advertisement writes its MTU and hop limit into routes, without a message."""
        before, links = self._advertised, self._state.host.links.values()
        tunings = ((link.index, self._unannounced.tuning_of(link)) for link in links)
        self._advertised = {index: (each.mtu6, each.hop_limit) for index, each in tunings}
        for index, now in self._advertised.items():
            if before.get(index, now) != now and self._tables.depends_on(IPV6, link=index):
                self._rebuild(IPV6, "setting")

    def _distrust(self) -> None:
        for family in BOTH:
            if not self._tables.header.doubt[family]:
                self._tables.set_doubt(family, MIRROR_BEHIND)

    def _outdate(self, *parts: str) -> None:
        self._distrust()
        self._stale.update(parts)
        self.unpublished = True

    def _rebuild(self, family: int, cause: str) -> None:
        cause = self._causes.setdefault(family, cause)
        self._tables.editor.families[family].state = UNSURE
        self._tables.set_doubt(family, MIRROR_FULL if cause == "full" else MIRROR_BEHIND)

    def _check(self, family: int) -> None:
        """Take note of what compiled code found. The queue of events is empty."""
        routes = self._tables.editor.families[family]
        if routes.state == REPLAYING:
            routes.state = LIVE
        elif routes.state == FULL:
            self._rested[family] = time.monotonic() + FULL_RETRY + 20 * self._took[family]
            self._rebuild(family, "full")
        elif routes.state != LIVE:
            self._rebuild(family, "ambiguous")
        if routes.state == LIVE and 0 < routes.expiry <= time.monotonic_ns():
            self._rebuild(family, "expiry")

    def _drain(self) -> bool:
        """Apply the events that wait. False if we were told to stop first."""
        if self._policy_events and self._policy_events.discard():
            self._outdate("policies")
        began = time.monotonic()
        while not self._stopping():
            result = self._tables.pump(
                self._events.fileno(), dumping=False, datagrams=EVENTS_AT_ONCE
            )
            if result == -errno.EAGAIN:
                return True
            if result == OTHER_MESSAGE:
                self._handle(self._tables.take_message())
            elif result != MORE:
                self.forget("overflow" if result == -errno.ENOBUFS else "error")
            if time.monotonic() - began > MAX_LAG and self._has_unread_events():
                self._distrust()
        return False

    def _has_unread_events(self) -> bool:
        editor, readable = self._tables.editor, select.poll()
        readable.register(self._events, select.POLLIN)
        return editor.position < editor.filled or bool(readable.poll(0))

    def _handle(self, message: bytes) -> None:
        kind, family = kind_of(message), family_of(message)
        if kind in (rtnl.RTM_NEWNEIGH, rtnl.RTM_DELNEIGH):
            self._neighbours.apply(message)
        elif kind in (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK) and family == socket.AF_UNSPEC:
            self._on_link(message, gone=kind == rtnl.RTM_DELLINK)
        elif kind in (rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR) and family in FAMILIES:
            self._on_address(message, gone=kind == rtnl.RTM_DELADDR)
        elif kind in (rtnl.RTM_NEWRULE, rtnl.RTM_DELRULE):
            self._outdate("rules")
        elif kind in (RTM_NEWNEXTHOP, RTM_DELNEXTHOP):
            self._outdate("nexthops")
            self._rebuild_users_of(self._state.nexthops_with(nexthop_id(message)), "nexthop")
        elif kind in (RTM_NEWMULTICAST, RTM_DELMULTICAST):
            self._unannounced.members_changed()
        elif kind == RTM_NEWNETCONF and family in FAMILIES:
            # A message about one setting holds the link's index, and then that setting.
            setting = int.from_bytes(message[HEADER.size + 14 : HEADER.size + 16], "little")
            if setting == NETCONFA_IGNORE_ROUTES_WITH_LINKDOWN:
                self._rebuild(FAMILIES.index(socket.AddressFamily(family)), "setting")

    def _on_link(self, message: bytes, gone: bool) -> None:
        link, links = parse_link(message), self._state.links
        if link is None or (link == links.get(link.index) and not gone):
            return
        old = links.pop(link.index, None)
        if not gone:
            links[link.index] = link
        self._outdate()
        if gone or old is None or old.name != link.name:
            self._outdate("rules")  # they name links, and follow them silently
        if (
            gone
            or not old
            or (old.state, old.mtu, old.in_vrf) != (link.state, link.mtu, link.in_vrf)
        ):
            # Routes and next-hop objects go, die or revive with a link, mostly without a message.
            for family in BOTH:
                if self._tables.depends_on(family, link=link.index):
                    self._rebuild(family, "link")
            if self._state.nexthops or "nexthops" in self._stale:
                self._outdate("nexthops")
                for family in BOTH:
                    if self._tables.depends_on(family, nexthop=ANY_NEXTHOP):
                        self._rebuild(family, "link")

    def _on_address(self, message: bytes, gone: bool) -> None:
        address = parse_address(message)
        family = IPV4 if len(address.address) == 4 else IPV6
        if gone or self._tables.depends_on(family, link=address.link, dead_only=True):
            self._rebuild(family, "address")
        if gone or address not in self._state.addresses:  # else only its lifetime has changed
            self._outdate("addresses")

    def _rebuild_users_of(self, nexthops: list[int], cause: str) -> None:
        for family in BOTH:
            if any(self._tables.depends_on(family, nexthop=nexthop) for nexthop in nexthops):
                self._rebuild(family, cause)

    def _load_parts(self) -> None:
        self.wait_for_kernel()
        loaders: dict[str, Callable[[], None]] = {
            "links": lambda: self._state.load_links(self._requests),
            "addresses": lambda: self._state.load_addresses(self._requests),
            "rules": lambda: self._state.load_rules(self._requests),
            "nexthops": lambda: self._state.load_nexthops(self._requests),
            "neighbours": self._neighbours.load,
            "policies": self._load_policies,
        }
        for part in sorted(self._stale):
            try:
                loaders[part]()
                self._stale.remove(part)
            except Interrupted:
                self._rebuilds["interrupted"] += 1

    def _load_policies(self) -> None:
        if self._policy_events:
            self._state.policies = read_policies()

    def _load_routes(self, family: int) -> None:
        self._distrust()  # no event is read meanwhile
        self._rebuilds[self._causes.pop(family)] += 1
        began = time.monotonic()
        self.wait_for_kernel()
        self._tables.start_loading(family)
        routes = self._tables.editor.families[family]
        complete = self._dump_routes(family)
        self.wait_for_kernel()  # so that the events of all that the dump saw are in the queue
        if routes.state == LOADING and complete:
            routes.state = REPLAYING
        elif routes.state == LOADING:
            self._rebuild(family, "interrupted")
        # Under endless change, leave the kernel and the other family half of the time.
        self._took[family] = time.monotonic() - began
        self._rested[family] = time.monotonic() + self._took[family]

    def _dump_routes(self, family: int) -> bool:
        tables = self._tables
        with Netlink() as netlink, contextlib.ExitStack() as stack:
            stack.callback(tables.skip_datagram)
            netlink.send(rtnl.RTM_GETROUTE, encode(rtmsg, family=FAMILIES[family]), NLM_F_DUMP)
            while tables.editor.families[family].state == LOADING and not self._stopping():
                result = tables.pump(
                    netlink.fileno(), dumping=True, datagrams=DUMP_DATAGRAMS_AT_ONCE
                )
                if result == OTHER_MESSAGE:
                    raise_if_failed(tables.take_message())
                    return True
                if result == INTERRUPTED:
                    break
                if result != MORE:
                    raise OSError(-result, "cannot read the kernel's routes")
        return False
