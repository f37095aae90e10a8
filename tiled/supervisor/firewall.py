"""Tells the firewall's watcher what the channels need judged, and says what came of it."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Final

from tiled.config import ChannelConfig
from tiled.firewall.report import Decision, Reporter
from tiled.firewall.survey import Request, Verdicts
from tiled.firewall.watcher import BLIND, UNREAD, Watcher
from tiled.host import conntrack
from tiled.routing.host import Host
from tiled.supervisor.state.model import OpenChannel, State
from tiled.supervisor.state.steering import request_for

log = logging.getLogger("tiled")

PATIENCE_SECONDS: Final = 2.0  # after that a channel starts on the kernel path


async def _briefly(looked: "asyncio.Future[None]") -> None:
    await asyncio.wait([looked], timeout=PATIENCE_SECONDS)


class Firewall:
    """`on_change()` is called whenever `verdicts` has been replaced."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._watcher = Watcher(on_change)
        self._request = Request()
        self._looked: asyncio.Future[None] | None = None
        self._reporter: tuple[Verdicts, Request, Reporter] | None = None
        self._edition: object = None
        self._decisions: dict[str, tuple[ChannelConfig, list[Decision]]] = {}  # by channel id
        self._logged: dict[str, list[Decision]] = {}
        self._trouble: str | None = None

    async def close(self) -> None:
        await self._watcher.close()

    @property
    def verdicts(self) -> Verdicts:
        return self._watcher.verdicts

    def _ask(self, request: Request) -> None:
        if request != self._request:
            same_links = (request.host, request.cards) == (self._request.host, self._request.cards)
            self._request = request
            self._watcher.set_request(request)
            if not (self.verdicts.is_open and same_links):
                self._looked = self._watcher.look_now()

    def follow(self, state: State, host: Host, only: frozenset[bytes] | None = None) -> None:
        """After a change of the channels or of the host's links, or only of these groups."""
        cards = tuple(name for name, plan in state.interfaces.items() if plan.provider != "socket")
        request = request_for(host, cards, state.claims_on(only))
        if only:
            rest = {key: ports for key, ports in self._request.groups.items() if key[0] not in only}
            request = replace(request, ports=self._request.ports, groups=rest | {**request.groups})
        redirecting = self._request.redirecting
        for ports in state.socket_claims.values():  # they send by the kernel, unseen by any tile
            redirecting |= ports
        self._ask(replace(request, redirecting=redirecting & request.ports))

    def note_redirecting(self, ports: Iterable[int]) -> None:
        """They send to destinations that NAT replaces, so the kernel must get the replies."""
        bits = sum(1 << port for port in set(ports)) & self._request.ports
        self._ask(replace(self._request, redirecting=self._request.redirecting | bits))

    async def judged(self) -> None:
        """Wait for the verdicts on the channels as they are."""
        if self._looked and not self._looked.done():
            await _briefly(self._looked)

    async def catch_up(self) -> None:
        """Wait for the verdicts on the rules as they are."""
        await _briefly(self._watcher.look_now())

    async def start(self) -> None:
        """Wait for the first verdicts. Flows of an earlier daemon may still be translated."""
        self._watcher.set_request(self._request)
        await self.catch_up()
        if self.verdicts.ports_with_nat:
            own = {each.address for each in self._request.host.addresses}
            with suppress(OSError):
                sources = await asyncio.to_thread(lambda: list(conntrack.redirected_sources()))
                self.note_redirecting(port for address, port in sources if address in own)
            await self.judged()

    def decisions(self, channel: OpenChannel) -> list[Decision]:
        verdicts, request = self.verdicts, self._request
        if self._edition != (
            edition := (verdicts.edition or verdicts, verdicts.request.redirecting)
        ):
            self._edition, self._decisions = edition, {}
        known = self._decisions.get(channel.id)
        if known and known[0] == channel.config:
            return known[1]
        is_current = verdicts.request is request or verdicts.is_open or not verdicts.spans
        if (
            not self._reporter
            or self._reporter[0] is not verdicts
            or self._reporter[1] is not request
        ):
            shown = verdicts if is_current else replace(verdicts, otherwise=UNREAD.otherwise)
            self._reporter = verdicts, request, Reporter(shown, request)
        found = self._reporter[2].decisions(channel.config)
        if is_current:
            self._decisions[channel.id] = channel.config, found
        return found

    def slow_decisions(self, channel: OpenChannel) -> list[Decision]:
        if channel.config.fast_path is True or (self.verdicts.is_open and channel.config.fast_path):
            return []
        return [each for each in self.decisions(channel) if each.path != "fast"]

    def forget(self, channels: Iterable[OpenChannel]) -> None:
        for channel in channels:
            self._decisions.pop(channel.id, None)
            self._logged.pop(channel.id, None)

    def log_changes(self, channels: Iterable[OpenChannel]) -> None:
        verdicts, before = self.verdicts, self._trouble
        self._trouble = None if verdicts.spans else verdicts.otherwise.effect
        if self._trouble and self._trouble != before:
            matters = self._request.cards or verdicts.otherwise != BLIND.otherwise
            level = logging.WARNING if matters else logging.INFO
            log.log(
                level, "channels that obey the firewall take the kernel path: %s", self._trouble
            )
        elif before and not self._trouble:
            log.info("the firewall's rules are known again")
        if self._trouble or not (verdicts.is_open or verdicts.request is self._request):
            return
        for channel in (each for each in channels if each.config.fast_path == "auto"):
            name, said = channel.config.name, self._logged.pop(channel.id, [])
            slow, cards = self.slow_decisions(channel), self._request.cards
            if slow := [each for each in slow if each.interface != "lo" or not cards]:
                self._logged[channel.id] = slow
            elif said:
                log.info("channel %r: the firewall allows the fast path again", name)
            for each in (each for each in slow if each not in said):
                matters = channel.owner is None and each.path != "partial"
                log.log(logging.WARNING if matters else logging.INFO, "channel %r: %s", name, each)
