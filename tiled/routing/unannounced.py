"""Watches what the kernel changes without a message: path MTUs, redirects, group members,
address labels, sysctls and translated flows. It has a thread of its own, since some are slow."""

import contextlib
import ipaddress
import logging
import math
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, NamedTuple

from pyroute2.netlink.rtnl import RTM_GETROUTE
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from tiled.abi.formats import address_words
from tiled.host import conntrack
from tiled.host.links import LinkInfo
from tiled.host.netlink import Interrupted, Netlink
from tiled.host.proc import forwards_multicast, joined_groups, lines, sysctl
from tiled.routing.host import Host, number, packed
from tiled.routing.messages import FAMILIES, decode, encode
from tiled.routing.policy import ifaddrlblmsg, parse_label
from tiled.routing.tables import Tables

log = logging.getLogger("tiled")

RTM_GETADDRLABEL: Final = 74
RTM_F_CLONED, RTCF_REDIRECTED, RTPROT_REDIRECT = 0x200, 0x40000, 1
RTA_DST, RTA_SRC, MTU_LOCKED = 1, 2, 1 << 2
ROUTE_QUERY: Final = struct.Struct("BBB9xHH4sHH4s")  # pyroute2 would take ten times as long
ICMP_COUNTERS: Final = (b"InDestUnreachs", b"InRedirects")
ICMP6_COUNTERS: Final = (b"Icmp6InPktTooBigs", b"Icmp6InRedirects")
LABELS_UNLESS_REFUSED, LABELS_ALWAYS = 1, 3  # values of auto_flowlabels
TICK: Final = 0.25
ERROR_PAUSE: Final = 5.0
LONGEST_STRETCH: Final = 5.0  # however slow a look was, a new path MTU must not wait for long
IDLE_AFTER: Final = 3.0  # a tile asks again each second for a flow in use


class Defaults(NamedTuple):
    """The sysctls that shape a new socket's headers."""

    ttl: int = 0
    discovers_mtu: bool = True
    labels_flows: bool = False
    stateless_labels: bool = False


class Tuning(NamedTuple):
    """A link's sysctls."""

    mtu6: int
    hop_limit: int
    prefers_temporary: bool
    own_sources_only: bool
    routes_localnet: bool


def read_tuning(link: LinkInfo) -> Tuning:
    ipv6 = f"ipv6/conf/{link.name}"
    return Tuning(
        sysctl(f"{ipv6}/mtu", link.mtu),
        sysctl(f"{ipv6}/hop_limit", 64),
        sysctl(f"{ipv6}/use_tempaddr", 0) >= 2,
        bool(sysctl(f"{ipv6}/use_oif_addrs_only", 0)),
        any(sysctl(f"ipv4/conf/{name}/route_localnet", 0) for name in ("all", link.name)),
    )


def read_defaults() -> Defaults:
    return Defaults(
        sysctl("ipv4/ip_default_ttl", 64),
        not sysctl("ipv4/ip_no_pmtu_disc", 0),
        sysctl("ipv6/auto_flowlabels", 0) in (LABELS_UNLESS_REFUSED, LABELS_ALWAYS),
        bool(sysctl("ipv6/flowlabel_state_ranges", 0)),
    )


def read_members() -> frozenset[tuple[int, int]] | None:
    """Each link and group that the host has joined. None if any group may have a listener."""
    with contextlib.suppress(OSError):
        if not forwards_multicast():
            return frozenset((link, number(group)) for link, group in joined_groups())
    return None


def read_icmp_errors() -> tuple[object, object]:
    """For each family, a value that changes when an ICMP message may have changed a path."""
    try:
        names, values = (line.split() for line in lines("snmp") if line.startswith(b"Icmp:"))
        ipv6 = [line for line in lines("snmp6") if line.startswith(ICMP6_COUNTERS)]
    except (OSError, ValueError):
        return object(), object()
    return [values[names.index(name)] for name in ICMP_COUNTERS], ipv6


def parse_exception(message: bytes) -> tuple[int, int]:
    """The destination and its path MTU; 0 if more than the MTU has changed."""
    route = decode(rtmsg, message)
    metrics = route.get_attr("RTA_METRICS")
    mtu, locks = ((metrics and metrics.get_attr(f"RTAX_{name}")) or 0 for name in ("MTU", "LOCK"))
    redirected = route["flags"] & RTCF_REDIRECTED or route["proto"] == RTPROT_REDIRECT
    return number(packed(route.get_attr("RTA_DST"))), 0 if redirected or locks & MTU_LOCKED else mtu


def note_nat(tables: Tables, translates: bool) -> None:
    hints = tables.header.hints
    if translates and not hints.translates.load():
        hints.any_translated.store(1)
    hints.translates.store(translates)


@dataclass
class _Poll:
    read: Callable[[], None]
    interval: float
    idle_interval: float  # while no tile sends
    share: float  # of a core: on a large host the interval stretches
    last: float = -math.inf
    cost: float = 0.0

    def is_due(self, idle: bool) -> bool:
        stretched = min(self.cost / self.share, LONGEST_STRETCH)
        pause = max(self.idle_interval if idle else self.interval, stretched)
        return time.monotonic() >= self.last + pause - TICK / 2


class Unannounced:
    """Each public attribute is replaced whole, and then `on_change` is called."""

    def __init__(
        self,
        tables: Tables,
        host: Callable[[], Host],
        has_nat: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        self.members: frozenset[tuple[int, int]] | None = None
        self.exceptions: dict[int, int] = {}
        self.labels = b""
        self.defaults = Defaults()
        self._has_nat = has_nat
        note_nat(tables, conntrack.is_tracking())
        self.tunings: dict[LinkInfo, Tuning] = {}
        self._tables, self._host, self._on_change = tables, host, on_change
        self._errors = self._errors_seen = (object(), object())
        self._by_family: list[dict[int, int]] = [{}, {}]
        self._member_poll = _Poll(self._read_members, TICK, 1.0, 0.002)
        self._polls = (
            self._member_poll,
            _Poll(self._read_settings, 1.0, 2.0, 0.003),
            _Poll(self._read_defaults, TICK, TICK, 0.002),
            _Poll(self._read_translations, 1.0, 1.0, 0.02),
            _Poll(self._read_errors, TICK, 2.0, 0.002),
            _Poll(self._read_exceptions, TICK, 2.0, 0.01),
        )
        self._last_use = -math.inf
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="tiled-unannounced", daemon=True)

    def __enter__(self) -> "Unannounced":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join()

    def look(self, *, everything: bool) -> None:
        """Read what is due."""
        with self._lock:
            if self._tables.header.in_use.load():
                self._tables.header.in_use.store(0)
                self._last_use = time.monotonic()
            for poll in self._polls:
                if everything or poll.is_due(time.monotonic() > self._last_use + IDLE_AFTER):
                    began, poll.last = time.thread_time(), time.monotonic()
                    with contextlib.suppress(Interrupted):
                        poll.read()
                    poll.cost = time.thread_time() - began

    def members_changed(self) -> None:
        """Linux 6.14 and later do announce these."""
        self._member_poll.last = -math.inf
        self._wake.set()

    def tuning_of(self, link: LinkInfo) -> Tuning:
        tunings = self.tunings
        if link not in tunings:
            tunings[link] = read_tuning(link)
        return tunings[link]

    def _run(self) -> None:
        while True:
            self._wake.wait(TICK)
            self._wake.clear()
            if self._stopping:
                return
            try:
                self.look(everything=False)
            except (
                Exception
            ) as error:  # without this thread, tiles would trust old records for ever
                log.warning("cannot read path MTUs and network settings: %s", error)
                self._wake.wait(ERROR_PAUSE)

    def _update(self, name: str, value: object) -> None:
        if getattr(self, name) != value:
            setattr(self, name, value)
            self._on_change()

    def _read_members(self) -> None:
        self._update("members", read_members())

    def _read_settings(self) -> None:
        with Netlink() as netlink:
            labels = netlink.dump(RTM_GETADDRLABEL, encode(ifaddrlblmsg, family=socket.AF_INET6))
        self._update("labels", b"".join(map(parse_label, labels)))
        links = self._host().links.values()
        # Those of a link that is down do not matter, and it is another `LinkInfo` when it is up.
        tunings = {link: (read_tuning if link.running else self.tuning_of)(link) for link in links}
        self._update("tunings", tunings)

    def _read_defaults(self) -> None:
        self._update("defaults", read_defaults())

    def _read_translations(self) -> None:
        """Keep the flows that conntrack confirms. Without its word, all stay on the kernel path."""
        tables, hints, has_nat = self._tables, self._tables.header.hints, self._has_nat()
        note_nat(tables, has_nat or (bool(hints.translates.load()) and conntrack.is_tracking()))
        if hints.translates.load() and (hints.any_translated.load() or not has_nat):
            hints.any_translated.store(0)
            hints.round.store(current := hints.round.load() + 1)
            with contextlib.suppress(OSError):
                flows = list(conntrack.translated_flows())
                for flow in flows:
                    peer = address_words(str(ipaddress.ip_address(flow.destination)))
                    ports = flow.source_port << 16 | flow.destination_port
                    tables.code.note_translated(tables.address, *peer, ports)
                hints.oldest_round.store(current)
                note_nat(tables, bool(flows) or self._has_nat())  # a flow outlives its rule

    def _read_errors(self) -> None:
        self._errors = read_icmp_errors()

    def _read_exceptions(self) -> None:
        """A dump of them walks every route, so wait for an ICMP error, or for some to expire."""
        errors = self._errors
        for index, family in enumerate(FAMILIES):
            news = errors[index] != self._errors_seen[index]
            if not news and not self._by_family[index]:
                continue
            found: dict[int, int] = {}
            with Netlink() as netlink:
                if news and family == socket.AF_INET:
                    self._make_visible(netlink)
                dump = netlink.dump(RTM_GETROUTE, encode(rtmsg, family=family, flags=RTM_F_CLONED))
            for destination, mtu in map(parse_exception, dump):
                found[destination] = min(mtu, found.get(destination, mtu))
            self._by_family[index] = found
        self._errors_seen = errors
        self._update("exceptions", self._by_family[0] | self._by_family[1])

    def _make_visible(self, netlink: Netlink) -> None:
        """A dump leaves out an IPv4 exception until the kernel has routed by it."""
        for source, destination in self._tables.recent_flows():
            body = ROUTE_QUERY.pack(
                socket.AF_INET, 32, 32, 8, RTA_DST, destination, 8, RTA_SRC, source
            )
            with contextlib.suppress(OSError):  # it has no route any more
                netlink.request(RTM_GETROUTE, body)
