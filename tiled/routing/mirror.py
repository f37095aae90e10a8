"""A live copy of the kernel's routing state, in memory that tiles share."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import select
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final

from tiled.abi.routes import FAST, MIRROR_BEHIND, PATHS, REASONS, Query, Route
from tiled.errors import BadAddress, ResourceError
from tiled.host.links import LinkInfo
from tiled.host.netlink import Netlink
from tiled.jit.layout import address_of
from tiled.routing import layout
from tiled.routing.follower import BOTH, CAUSES, GROUPS, NEWER_GROUPS, Follower
from tiled.routing.host import Host, number
from tiled.routing.ipsec import Policy, watch_policies
from tiled.routing.state import State
from tiled.routing.tables import Tables
from tiled.routing.unannounced import Unannounced, note_nat

log = logging.getLogger("tiled")

ERROR_PAUSE: Final = 1.0
REFRESH_INTERVAL: Final = 0.5


def _words(address: bytes) -> tuple[int, int]:
    full = number(address).to_bytes(16, "big")
    return int.from_bytes(full[:8], "little"), int.from_bytes(full[8:], "little")


def _text(high: int, low: int) -> str | None:
    full = high.to_bytes(8, "little", signed=True) + low.to_bytes(8, "little", signed=True)
    address = ipaddress.IPv6Address(full)
    return str(address.ipv4_mapped or address) if high or low else None


class Mirror:
    """Its work is done in a thread; the callback runs in the event loop that started it.

    A rebuild happens in place, while every answer is KERNEL. `on_host_change()` follows each change
    of links, addresses or IPsec policies.

    Start it in a thread that has CAP_NET_ADMIN. Without that, only local answers are not KERNEL.
    """

    def __init__(
        self,
        on_host_change: Callable[[], None],
        *,
        route_bytes: int | None = None,
    ) -> None:
        self._on_host_change = on_host_change
        self._route_bytes = route_bytes
        self._state = State()
        self._rebuilds = Counter(dict.fromkeys(CAUSES, 0))
        self._waiting: deque[Future[None]] = deque()
        self._started: Future[None] = Future()
        self._changed = self._stopping = self._has_nat = False
        self._thread = threading.Thread(target=self._run, name="tiled-mirror", daemon=True)

    async def start(self) -> None:
        """Return once links and addresses are known. Routes may still be loading."""
        self._loop = asyncio.get_running_loop()
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._thread.start()
        try:
            await asyncio.shield(asyncio.wrap_future(self._started))
        except BaseException:
            await self.close()
            raise

    @property
    def tables_fd(self) -> int:
        """The file is large and sparse, so map it without locking or populating it."""
        return self._tables.fd

    async def close(self) -> None:
        if self._stopping or self._thread.ident is None:
            return
        self._stopping = True
        os.eventfd_write(self._wake, 1)
        await asyncio.to_thread(self._thread.join)
        os.close(self._wake)

    async def catch_up(self, timeout: float = 3.0) -> bool:
        """Wait until the tables show every change made before this call, announced or not.

        False if they are still behind after `timeout` seconds.
        """
        if self._stopping:
            return False
        waiter: Future[None] = Future()
        self._waiting.append(waiter)
        os.eventfd_write(self._wake, 1)
        done, _ = await asyncio.wait([asyncio.wrap_future(waiter)], timeout=timeout)
        return bool(done)

    @property
    def host(self) -> Host:
        return self._state.host

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self._state.policies

    def expect_nat(self, has_rules: bool) -> None:
        """With NAT rules, a flow that arrives by the kernel may have been translated."""
        self._has_nat = has_rules
        if has_rules and not self._stopping:
            note_nat(self._tables, True)

    def link(self, name: str) -> LinkInfo | None:
        return self.host.named(name)

    def ask(self, destination: str, source: str | None = None) -> dict[str, Any]:
        """What a tile would do with a datagram. `destination` may end in %name or %index."""
        address, _, scope = destination.partition("%")
        query, route = Query(), Route()
        to = self._parse(address)
        query.destination_high, query.destination_low = _words(to)
        if source is not None:
            if len(sender := self._parse(source.partition("%")[0])) != len(to):
                raise BadAddress(f"cannot send from {source} to {address}: use one IP version.")
            query.source_high, query.source_low = _words(sender) if any(sender) else (0, 0)
        if scope:
            numbered = {str(index): link for index, link in self.host.links.items()}
            if (link := self.link(scope) or numbered.get(scope)) is None:
                raise BadAddress(f"{destination!r} names no interface of this host. See `ip link`.")
            query.interface = link.index
        self._tables.code.resolve(self._tables.address, address_of(query), address_of(route))

        fast, leaves_by = route.path == FAST, self.host.links.get(route.interface)
        if route.reason == MIRROR_BEHIND:
            route, leaves_by = Route(path=route.path, reason=route.reason), None
        return {
            "path": PATHS[route.path],
            "interface": leaves_by.name if leaves_by else None,
            "gateway": _text(route.gateway_high, route.gateway_low),
            "source": _text(route.source_high, route.source_low),
            "mac": bytes(route.macs)[:6].hex(":") if fast else None,
            "mtu": route.mtu or None,
            "reason": REASONS[route.reason] if route.reason else None,
            "carrier": route.carrier,
        }

    def statistics(self) -> dict[str, Any]:
        tables, state = self._tables, self._state
        return {
            "entries": {
                "ipv4_routes": tables.editor.families[layout.IPV4].routes,
                "ipv6_routes": tables.editor.families[layout.IPV6].routes,
                "links": len(state.host.links),
                "addresses": len(state.host.addresses),
                "rules": sum(len(rules or ()) for rules in state.rules),
                "nexthops": len(state.nexthops),
                "neighbours": tables.count(layout.NEIGHBOUR),
                "path_exceptions": tables.count(layout.EXCEPTION),
                "ipsec_policies": len(state.policies),
            },
            "rebuilds": dict(self._rebuilds),
            "behind": any(tables.header.doubt),
            "bytes": 0 if self._stopping else tables.bytes_used(),
        }

    @staticmethod
    def _parse(text: str) -> bytes:
        try:
            address = ipaddress.ip_address(text)
        except ValueError:
            raise BadAddress(
                f"{text!r} is not an IP address. Write it as 192.0.2.1 or 2001:db8::1."
            ) from None
        return (getattr(address, "ipv4_mapped", None) or address).packed

    # The rest runs in the mirror's threads.

    def _run(self) -> None:
        try:
            self._tables = Tables(self._route_bytes)
            with contextlib.closing(self._tables):
                self._follow_until_stopped()
        except Exception as error:
            if isinstance(error, OSError) and not isinstance(error, ResourceError):
                error = ResourceError(f"cannot read the host's routes over netlink: {error}")
            self._started.set_exception(error)
        finally:
            while self._waiting:
                self._waiting.popleft().set_result(None)
            if not self._started.done():
                self._started.set_result(None)

    def _follow_until_stopped(self) -> None:
        cause = "start"
        while not self._stopping:
            try:
                self._follow(cause)
            except Exception:
                if not self._started.done():
                    raise
                for family in BOTH:
                    self._tables.set_doubt(family, MIRROR_BEHIND)
                log.exception("lost track of the host's routes; sending by the kernel meanwhile")
                cause = "error"
                select.select([self._wake], [], [], ERROR_PAUSE)
                with contextlib.suppress(BlockingIOError):
                    os.eventfd_read(self._wake)

    def _notice_change(self) -> None:
        self._changed = True
        os.eventfd_write(self._wake, 1)

    def _follow(self, cause: str) -> None:
        with contextlib.ExitStack() as stack:
            requests, events = stack.enter_context(Netlink()), stack.enter_context(Netlink())
            events.subscribe(*GROUPS, optional=NEWER_GROUPS)
            try:
                policy_events = watch_policies()
            except PermissionError:
                policy_events, self._state.blind = None, True
            readable = select.poll()
            readable.register(self._wake, select.POLLIN)
            readable.register(events, select.POLLIN)
            if policy_events:
                readable.register(stack.enter_context(policy_events), select.POLLIN)
            unannounced = Unannounced(
                self._tables, lambda: self.host, lambda: self._has_nat, self._notice_change
            )
            unannounced.look(everything=True)
            stack.enter_context(unannounced)
            sockets = requests, events, policy_events
            follower = Follower(
                self._tables,
                self._state,
                unannounced,
                sockets,
                self._rebuilds,
                lambda: self._stopping,
            )
            follower.forget(cause)
            self._serve(follower, unannounced, readable)

    def _serve(self, follower: Follower, unannounced: Unannounced, readable: Any) -> None:
        told: object = None
        next_refresh, served = 0.0, 0
        while not self._stopping:
            if served < len(self._waiting):
                served = len(self._waiting)
                follower.wait_for_kernel()
                unannounced.look(everything=True)
            if self._changed:
                self._changed, follower.unpublished = False, True
            pause = follower.turn()
            if self.host.links and told != (now := (self.host, self.policies)):
                if self._started.done():
                    self._loop.call_soon_threadsafe(self._tell_of_change)
                else:
                    self._started.set_result(None)
                told = now
            if pause == 0:
                continue
            while served and not follower.resting:
                served -= 1
                self._waiting.popleft().set_result(None)
            if time.monotonic() >= next_refresh:
                next_refresh = time.monotonic() + REFRESH_INTERVAL
                if follower.refresh_neighbours():
                    continue
            pause = max(0.0, min(pause, next_refresh - time.monotonic()))
            if any(fd == self._wake for fd, _ in readable.poll(1000 * pause)):
                os.eventfd_read(self._wake)

    def _tell_of_change(self) -> None:
        if not self._stopping:
            self._on_host_change()
