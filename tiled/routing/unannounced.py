"""Watches what the kernel changes without a message: path MTUs, redirects, group members,
address labels and sysctls. It has a thread of its own, since some of these are slow to read."""

import contextlib
import logging
import math
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from pyroute2.netlink.rtnl import RTM_GETROUTE
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from tiled.host.links import LinkInfo
from tiled.host.netlink import Interrupted, Netlink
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
NETWORK: Final = Path("/proc/thread-self/net")
TICK: Final = 0.25
ERROR_PAUSE: Final = 5.0
LONGEST_STRETCH: Final = 5.0  # however slow a look was, a new path MTU must not wait for long
IDLE_AFTER: Final = 3.0  # a tile asks again each second for a flow in use


class Tuning(NamedTuple):
    """A link's sysctls."""

    mtu6: int
    hop_limit: int
    prefers_temporary: bool
    own_sources_only: bool
    routes_localnet: bool


def _sysctl(name: str, default: int) -> int:
    try:
        with open(f"/proc/sys/net/{name}", "rb", buffering=0) as file:
            return int(file.read(32))
    except (OSError, ValueError):
        return default


def read_tuning(link: LinkInfo) -> Tuning:
    ipv6 = f"ipv6/conf/{link.name}"
    return Tuning(
        _sysctl(f"{ipv6}/mtu", link.mtu),
        _sysctl(f"{ipv6}/hop_limit", 64),
        _sysctl(f"{ipv6}/use_tempaddr", 0) >= 2,
        bool(_sysctl(f"{ipv6}/use_oif_addrs_only", 0)),
        any(_sysctl(f"ipv4/conf/{name}/route_localnet", 0) for name in ("all", link.name)),
    )


def _lines(name: str) -> list[bytes]:
    """Not text, which would also split at the Unicode spaces that a link's name may hold."""
    try:
        return (NETWORK / name).read_bytes().splitlines()
    except FileNotFoundError:
        if NETWORK.exists():  # a kernel without IPv6 or multicast
            return []
        raise


def read_members() -> frozenset[tuple[int, int]] | None:
    """Each link and group that the host has joined. None if any group may have a listener."""
    if any(_sysctl(f"{family}/conf/all/mc_forwarding", 0) for family in ("ipv4", "ipv6")):
        return None
    try:
        ipv4, ipv6 = _lines("igmp")[1:], [line.split() for line in _lines("igmp6")]
    except OSError:
        return None
    members, link = {(int(words[0]), int(words[2], 16)) for words in ipv6}, 0
    for line in ipv4:
        if line.startswith(b"\t"):
            members.add((link, number(int(line.split()[0], 16).to_bytes(4, sys.byteorder))))
        else:
            link = int(line.split()[0])
    return frozenset(members)


def read_icmp_errors() -> tuple[object, object]:
    """For each family, a value that changes when an ICMP message may have changed a path."""
    try:
        names, values = (line.split() for line in _lines("snmp") if line.startswith(b"Icmp:"))
        ipv6 = [line for line in _lines("snmp6") if line.startswith(ICMP6_COUNTERS)]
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
        self, tables: Tables, host: Callable[[], Host], on_change: Callable[[], None]
    ) -> None:
        self.members: frozenset[tuple[int, int]] | None = None
        self.exceptions: dict[int, int] = {}
        self.labels = b""
        self.ttl = 0
        self.tunings: dict[LinkInfo, Tuning] = {}
        self._tables, self._host, self._on_change = tables, host, on_change
        self._errors = self._errors_seen = (object(), object())
        self._by_family: list[dict[int, int]] = [{}, {}]
        self._member_poll = _Poll(self._read_members, TICK, 1.0, 0.002)
        self._polls = (
            self._member_poll,
            _Poll(self._read_settings, 1.0, 10.0, 0.003),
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
        self._update("ttl", _sysctl("ipv4/ip_default_ttl", 64))
        links = self._host().links.values()
        # Those of a link that is down do not matter, and it is another `LinkInfo` when it is up.
        tunings = {link: (read_tuning if link.running else self.tuning_of)(link) for link in links}
        self._update("tunings", tunings)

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
