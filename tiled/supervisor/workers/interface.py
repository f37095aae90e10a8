"""Keeps one interface served: replaces its worker, and falls back to the kernel path."""

import asyncio
import bisect
import logging
import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from io import FileIO
from ipaddress import ip_address
from typing import TYPE_CHECKING, Final

from msgspec import structs

from tiled.abi.counters import Counters
from tiled.errors import ResourceError, Timeout
from tiled.host.ethtool import line_rate
from tiled.providers.base import Advice, Link, Steering
from tiled.shm.descriptor import Descriptor
from tiled.supervisor.firewall import Firewall
from tiled.supervisor.plan import link_of, probe_of
from tiled.supervisor.resources.holdings import Holdings
from tiled.supervisor.resources.sockets import HeldSocket
from tiled.supervisor.state.interfaces import InterfacePlan
from tiled.supervisor.state.model import Change, Consumer, State
from tiled.supervisor.state.phases import STEPS, Event, Phase
from tiled.supervisor.state.sharing import Shared
from tiled.supervisor.state.steering import steering_for
from tiled.supervisor.workers.address_space import AddressSpace
from tiled.supervisor.workers.feed import Feed
from tiled.supervisor.workers.losses import UpstreamLosses
from tiled.supervisor.workers.process import WorkerGone, WorkerProcess
from tiled.worker import commands

if TYPE_CHECKING:
    from tiled.routing.mirror import Mirror

log = logging.getLogger("tiled")

TICK_SECONDS: Final = 0.5
HUNG_TICKS: Final = 6  # with a tile's heartbeat standing still
SILENT_TICKS: Final = 240  # for a worker that starts: it may be compiling
LATE_TICKS: Final = 40  # for a running one to take a command or give an answer
AUDIT_SECONDS: Final = 25.0
SHORT_LIFE_SECONDS: Final = 1.0
FAULTS_BEFORE_RESTING: Final = 5
LONGEST_PAUSE: Final = 5.0
LONGEST_REST: Final = 30.0
KERNEL_ONLY: Final = "kernel-only"


def _identity(link: Link | None) -> object:
    return link and (link.index, link.mtu, link.mac, link.members)


async def _hear_from(worker: WorkerProcess) -> None:
    """Wait for its first word. Ticks are counted, since we may be stopped too."""
    for _ in range(SILENT_TICKS):
        if (await asyncio.wait([worker.hello], timeout=TICK_SECONDS))[0]:
            break
    else:
        seconds = SILENT_TICKS * TICK_SECONDS
        worker.error = ResourceError(
            f"a new worker was still loading its code after {seconds:g} s."
        )
        worker.kill()
    if not await asyncio.shield(worker.hello):
        raise WorkerGone(worker)


class Interface:
    def __init__(
        self,
        plan: InterfacePlan,
        state: State,
        holdings: Holdings,
        mirror: "Mirror | None",
        firewall: Firewall,
        switch_off: Callable[[int, str], None],
    ) -> None:
        """`switch_off` gets the number of a handler that cost a worker, and what it did."""
        self._firewall, self._switch_off = firewall, switch_off
        self._tables = {True: b"", False: b""}  # the firewall's, by whether it is the inbound one
        self.plan, self._state, self._holdings, self._mirror = plan, state, holdings, mirror
        self.name, self.tiles = plan.settings.name, plan.tiles
        self.counters: list[Counters] = [holdings.tiles[tile].counters for tile in self.tiles]
        self.worker: WorkerProcess | None = None
        self._feed: Feed | None = None
        self._phase = Phase.DOWN
        self._opened_as: str | None = None  # the mode of the last worker that served
        self.address_space = AddressSpace(self.tiles)
        self.trouble: str | None = None  # why it has only the kernel path
        self.offloads: list[str] = []
        self.advice: list[Advice] = []  # the running worker's
        self.host_advice: list[Advice] = []  # on other listeners
        self.shared_groups: Shared = {}
        self._logged: set[Advice] = set()
        self.steering = Steering()
        self.is_beating = True
        self._patience = SILENT_TICKS  # that are left, for its tiles to run again
        self._link: Link | None = None  # the one that the worker was given
        self._link_state: object = None
        self._changed = asyncio.Event()
        self._serving = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._down_since = max(each.heartbeat.load() for each in self.counters)
        self._beats: list[int] = []
        self._still_ticks = [0] * len(self.tiles)
        self._silence = (0, 0)  # the worker's progress, and ticks since it last made any
        self.losses = UpstreamLosses(plan.provider, self._link_now, self.counters)
        self.has_carrier = True

    @property
    def mode(self) -> str | None:
        """How it is served; None while no tile is known to run."""
        return self._opened_as if self._phase is Phase.SERVING else None

    def _step(self, event: Event) -> None:
        before, self._phase = self._phase, STEPS[self._phase][event]
        if self._phase is Phase.SERVING:
            self._serving.set()
        elif before is Phase.SERVING:
            self._serving.clear()
            self._down_since = self._down_since or time.monotonic_ns()
        if before.may_run_tiles and not self._phase.may_run_tiles:
            self._place(self._state.consumers.values())

    def _place(self, consumers: Iterable[Consumer]) -> None:
        """Only while no tile runs, since a tile does this itself."""
        for consumer in consumers:
            if consumer.holds_lane and consumer.state != "away":
                for index, tile in enumerate(consumer.tiles):
                    if tile.interface == self.name:
                        self._holdings.attachments[consumer.id].place(index)

    def update(self, change: Change) -> None:
        """With no worker there is little to do: the next one is told everything."""
        self.address_space.add(change)
        if not self._phase.may_run_tiles:
            self._place(change.consumers)
        if self._feed:
            self._feed.add(change)
        if change.channels or change.dropped_channels:
            # After new channels can take packets, and before old ones cannot.
            self._steer(change.part.addresses if change.part else None)
        if self._feed:
            self._feed.remove(change)
            for tile in self.tiles:
                if any(tile in lane.swaps for lane in change.dropped_lanes):
                    self._feed.set_retired(tile)
        if any(lane.swaps for lane in change.dropped_lanes):
            self._sweep_retired()

    def update_board(self, consumer: Consumer) -> None:
        if self._feed:
            self._feed.set_board(consumer)

    def close_sockets(self, closing: Iterable[HeldSocket]) -> None:
        if self._feed:
            self._feed.close_sockets(closing)

    def _sweep_retired(self) -> None:
        for tile in self.tiles:
            if self._holdings.tiles[tile].sweep_retired() and self._feed:
                self._feed.set_retired(tile)

    def _steer(self, only: frozenset[bytes] | None = None) -> None:
        """Anew for every address, or only for these groups."""
        if self._mirror and self.plan.provider != "socket":
            before, claims = self.steering, self._state.port_sets
            steerable = self._firewall.verdicts.steerable
            self.steering = steering_for(
                self._mirror, self.name, self._state.claims_on(only), self.shared_groups, steerable
            )
            if only:
                rules = [rule for rule in before.rules if rule.address not in only]
                for rule in self.steering.rules:
                    bisect.insort(rules, rule)
                self.steering = structs.replace(self.steering, rules=tuple(rules))
            if self.worker and self.steering != before:
                self.worker.send(commands.Steer(self.steering))
            self._advise_on_host(self._mirror, is_fast=any(each.fast_path for each in claims))

    def _set_verdicts(self, table: bytes | None, *, is_inbound: bool) -> None:
        if table is not None and table != self._tables[is_inbound]:
            self._tables[is_inbound] = table
            if self.worker:
                self.worker.send(commands.SetVerdicts(is_inbound, table))

    def follow_firewall(self) -> None:
        """Sources are checked before the card hands them over. A port that NAT concerns has left
        the card before its datagrams may go."""
        verdicts = self._firewall.verdicts
        self._set_verdicts(verdicts.inbound_table, is_inbound=True)
        self._steer()
        self._set_verdicts(verdicts.outbound_table, is_inbound=False)

    def _advise_on_host(self, mirror: "Mirror", *, is_fast: bool) -> None:
        host, before = mirror.host, set(self.host_advice)
        self.host_advice = []
        for (index, group), why in self.shared_groups.items() if is_fast else ():
            link = host.links.get(index)
            if link and host.carrier_of(link) == host.named(self.name):
                text = f"the group {ip_address(group)} on {link.name} takes the kernel path"
                self.host_advice.append(Advice(f"{text} while {why}."))
        for each in (each for each in self.host_advice if each not in before):
            log.warning("%s", each)

    def _follow_carrier(self) -> None:
        link = self._mirror.link(self.name) if self._mirror else None
        has_carrier = not self.plan.link or bool(link and link.running)
        if has_carrier and not self.has_carrier:
            log.warning("%s: the carrier is back", self.name)
            self._tell_line_rate()
        elif self.has_carrier and not has_carrier:
            cause = "gone" if not link else "down" if not link.up else "up: check the cable"
            log.warning("%s: no carrier, so no packets. The interface is %s", self.name, cause)
        self.has_carrier = has_carrier

    def _tell_line_rate(self) -> None:
        if self.worker and self._mirror and (link := self._mirror.link(self.name)):
            self.worker.send(commands.SetLineRate(line_rate(link)))

    async def synced(self) -> None:
        """Wait until running tiles have all changes so far. `tick` kills a worker that is late."""
        if (worker := self.worker) and self._phase.may_run_tiles:
            try:
                await worker.ask(commands.Sync())
            except WorkerGone:
                if self.worker is worker:
                    self._step(Event.ENDED)
            else:
                if not worker.owes_answer:
                    self.address_space.measure(worker.pid)

    async def audit(self) -> list[dict[str, int]]:
        """Only a worker can count chunks, so this waits for one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(AUDIT_SECONDS):
                while True:
                    await self._serving.wait()
                    assert self.worker is not None
                    with suppress(WorkerGone):
                        answer: commands.Synced = await self.worker.ask(commands.Sync(audit=True))
                        return answer.chunks
                    await asyncio.sleep(0.01)
        raise Timeout(f"{self.name} has no worker to count its chunks. The daemon's log says why.")

    def _link_now(self) -> Link | None:
        return link_of(self._mirror, self.name)

    def _link_state_now(self) -> object:
        return self._mirror and self._mirror.link(self.name)

    async def start(self) -> None:
        self.follow_firewall()
        self._sweep_retired()
        try:
            await self._replace(self.plan.link, must_open=True)
        except WorkerGone as gone:
            raise gone.worker.error or ResourceError(
                f"the worker for {self.name} ended as it started: {gone.worker.cause_of_death()}."
            ) from None
        self._link_state = self._link_state_now()
        self._task = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._retire()
        for each in self.counters:
            each.worker_pid = 0

    def host_changed(self) -> None:
        self._follow_carrier()
        self._steer()
        self._changed.set()

    async def _retire(self) -> None:
        self._step(Event.STOP)
        self.offloads, self.advice = [], []
        if self.worker:
            await self.worker.stop()
            self.losses.worker_ended()
            self.worker = self._feed = None
            self._step(Event.ENDED)

    def _prepare(self, new: WorkerProcess) -> None:
        """Tell a new worker all that holds now."""
        feed, own = Feed(new, self.tiles, self._holdings), self._holdings.tiles
        with ExitStack() as closing:
            descriptors: list[Descriptor[FileIO]] = []
            for each in (own[tile] for tile in self.tiles):
                pool = Descriptor(each.segment.open(writable=True), beyond_allowance=math.inf)
                closing.callback(pool.close)
                descriptors += pool, each.counters_segment.descriptor
                each.counters.worker_pid = new.pid
                each.counters.in_handler.store(0)
            pools = [own[tile].pool for tile in self.tiles]
            new.send(commands.Prepare(self.plan.settings, self.plan.needs, pools), descriptors)
            arena = FileIO(os.dup(self._holdings.handlers.arena.fd))
            closing.callback((code := Descriptor(arena, beyond_allowance=math.inf)).close)
            new.send(commands.SetArena(), [code])
            if self._mirror and self.plan.link:
                tables = Descriptor(
                    FileIO(os.dup(self._mirror.tables_fd)), beyond_allowance=math.inf
                )
                closing.callback(tables.close)
                new.send(commands.SetTables(), [tables])
        for tile in self.tiles:
            feed.set_retired(tile)
        feed.add(self._state.everything())
        for is_inbound, table in self._tables.items():
            new.send(commands.SetVerdicts(is_inbound, table))
        new.send(commands.Steer(self.steering))
        self.worker, self._feed = new, feed
        self._tell_line_rate()
        self._step(Event.PREPARE)
        self.losses.worker_begins(new)
        self._flag_losses(new)

    def _flag_losses(self, worker: WorkerProcess) -> None:
        if self.losses.have_grown():
            worker.send(commands.NoteLoss())

    async def _replace(self, link: Link | None, *, must_open: bool = False) -> None:
        """The old worker, if it lives, serves until the new one has loaded its code."""
        new = WorkerProcess(self.plan.provider, self._take_advice, self._firewall.note_redirecting)
        try:
            await _hear_from(new)
            await self._retire()
            self._prepare(new)
            self._link = link
            opened: commands.Opened = await new.ask(commands.Open(link, must_open))
            new.send(commands.Start(self._state.access.config.sandbox))
            self._step(Event.START)
            await new.ask(commands.Sync())
        except WorkerGone:
            raise
        except BaseException:
            new.kill()
            await asyncio.wait([new.ended])
            raise
        self.address_space.measure(new.pid)
        self._note_start(opened)

    def _take_advice(self, advice: list[Advice]) -> None:
        self.advice = advice
        self.log_once(advice)

    def log_once(self, advice: Iterable[Advice]) -> None:
        for each in (each for each in advice if each not in self._logged):
            self._logged.add(each)
            log.warning("%s", each)

    def _note_start(self, opened: commands.Opened) -> None:
        self.offloads = opened.offloads
        mode = opened.mode or ("sockets" if self.plan.provider == "socket" else KERNEL_ONLY)
        self.trouble = (opened.trouble or self.trouble) if mode == KERNEL_ONLY else None
        self._opened_as, self._still_ticks = mode, [0] * len(self.tiles)
        self._step(Event.STARTED)
        if self._phase is not Phase.SERVING:
            return
        if self._down_since:
            outage, self._down_since = time.monotonic_ns() - self._down_since, 0
            self.counters[0].outage_ns += outage
            self.counters[0].restarts += 1
            log.warning(
                "%s: packets flow again (%s, %s) after an outage of %.3f s",
                *(self.name, self.plan.provider, self.mode, outage / 1e9),
            )
        if self.trouble:
            log.warning("%s: serving by the kernel path alone: %s", self.name, self.trouble)

    def outage_seconds(self) -> float:
        ongoing = time.monotonic_ns() - self._down_since if self._down_since else 0
        return (self.counters[0].outage_ns + ongoing) / 1e9

    def _usable_link(self) -> Link | None:
        """The link, if the provider can serve it from the pools that we have."""
        if self.plan.provider == "socket":
            return self.plan.link
        try:
            if (link := self._link_now()) is None:
                raise ResourceError("the interface is gone. It is served again when it is back.")
            needs, have = (
                probe_of(self.plan.provider).probe(link, self.plan.settings),
                self.plan.needs,
            )
            fits = needs.stride <= have.stride and needs.rx_chunks == have.rx_chunks
            if not (fits or have.takes_any_pool):
                raise ResourceError(
                    "its MTU or its queues have changed, and the pools no longer fit. "
                    "Restart the daemon."
                )
        except OSError as error:
            self.trouble = str(error)
            return None
        return link

    async def _wait_until_worker_fails(self, worker: WorkerProcess, rest: float) -> None:
        """Return when the worker has ended, or another would do better."""
        retry_at = time.monotonic() + rest
        while not worker.ended.done():
            degraded = self.mode == KERNEL_ONLY
            changed = asyncio.create_task(self._changed.wait())
            try:
                await asyncio.wait(
                    [worker.ended, changed],
                    timeout=TICK_SECONDS / 2 if degraded else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
            finally:
                changed.cancel()
            self._changed.clear()
            state = self._link_state_now()
            if degraded and (state != self._link_state or time.monotonic() >= retry_at):
                self._link_state = state
                if self._usable_link():
                    return
            elif not degraded and self.plan.provider != "socket":
                self._link_state = state
                if _identity(self._link_now()) != _identity(self._link):
                    log.warning(
                        "%s: the interface has changed, so its worker is replaced", self.name
                    )
                    return

    async def _supervise(self) -> None:
        deaths = retries = 0
        while True:
            began = time.monotonic()
            if worker := self.worker:
                await self._wait_until_worker_fails(worker, min(0.25 * 2**retries, LONGEST_REST))
            retries = min(retries + 1, 10) if self._opened_as == KERNEL_ONLY and self._link else 0
            if time.monotonic() - began > SHORT_LIFE_SECONDS:
                deaths = 0
            if worker and worker.ended.done():
                log.error("%s: outage: the worker ended: %s", self.name, worker.cause_of_death())
                await self._retire()
                if worker.has_crashed:
                    self._blame(self.counters, f"it ended the worker: {worker.cause_of_death()}")
                deaths += not worker.was_killed  # a kill says nothing of what the next will do
            link = self._usable_link()
            if deaths >= FAULTS_BEFORE_RESTING and self._link and self.plan.provider != "socket":
                link, retries = None, min(deaths, 10)
                self.trouble = f"its worker ended {deaths} times in a row."
            elif deaths > 1:
                await asyncio.sleep(min(0.02 * 2 ** min(deaths, 10), LONGEST_PAUSE))
            try:
                await self._replace(link)
            except (WorkerGone, OSError) as error:
                failed = error.worker if isinstance(error, WorkerGone) else None
                if failed is None or failed is not self.worker:
                    cause = failed.cause_of_death() if failed else error
                    log.error("%s: cannot start a worker: %s", self.name, cause)
                    deaths += 1
                    self._changed.set()  # or an old worker that still serves would stay for good
                self._patience = 0

    def _blame(self, tiles: Iterable[Counters], what: str) -> None:
        for number in {each.in_handler.load() for each in tiles} - {0}:
            self._switch_off(number, what)

    @property
    def is_recoverable(self) -> bool:
        """False once worker restarts have failed for too long. The watchdog then restarts us."""
        return self._patience > 0

    def tick(self) -> None:
        """Kill a worker that hangs. Ticks are counted, since we may have been stopped too."""
        beats, worker = [each.heartbeat.load() for each in self.counters], self.worker
        before, self._beats = self._beats or beats, beats
        counts = zip(beats, before, self._still_ticks, strict=True)
        self._still_ticks = [still + 1 if now == then else 0 for now, then, still in counts]
        self.is_beating = self.mode is not None and max(self._still_ticks) <= 1
        self._patience = SILENT_TICKS if self.is_beating else self._patience - 1
        self._sweep_retired()
        if worker is None:
            return
        self._flag_losses(worker)
        waiting = worker.owes_answer and worker.progress == self._silence[0]
        self._silence = worker.progress, self._silence[1] + 1 if waiting else 0
        is_late = self._silence[1] >= (LATE_TICKS if self._phase.may_run_tiles else SILENT_TICKS)
        if is_late or (self.mode and max(self._still_ticks) >= HUNG_TICKS):
            log.error("%s: the worker (pid %d) hangs, so it is killed", self.name, worker.pid)
            self._down_since = self._down_since or min(beats)
            self._step(Event.STOP)
            still = zip(self.counters, self._still_ticks, strict=True)
            hung = (
                [] if worker.is_stopped else [each for each, ticks in still if ticks >= HUNG_TICKS]
            )
            worker.kill()
            self._blame(hung, f"it did not return within {HUNG_TICKS * TICK_SECONDS:g} s")
