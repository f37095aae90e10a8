"""Keeps one interface served: replaces its worker, and falls back to the kernel path."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Final, Protocol

from tiled.errors import ResourceError
from tiled.providers.base import Advice, Link, Steering
from tiled.supervisor.resources.memory import TileSegments
from tiled.supervisor.state.channel import Parcel
from tiled.supervisor.state.plan import InterfacePlan, probe_of
from tiled.supervisor.workers.process import WorkerGone, WorkerProcess
from tiled.worker import commands

log = logging.getLogger("tiled")

TICK_SECONDS: Final = 0.5
HUNG_TICKS: Final = 6  # with a tile's heartbeat standing still
SILENT_TICKS: Final = 240  # with a worker owing an answer: it may be compiling
SHORT_LIFE_SECONDS: Final = 1.0
FAULTS_BEFORE_RESTING: Final = 5
LONGEST_PAUSE: Final = 5.0
LONGEST_REST: Final = 30.0
KERNEL_ONLY: Final = "kernel-only"


class Host(Protocol):
    """What an interface needs of the supervisor."""

    sandbox: bool

    def link(self, name: str) -> Link | None: ...
    def link_state(self, name: str) -> object: ...
    def orders_for(self, plan: InterfacePlan) -> Iterable[Parcel]: ...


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
        raise WorkerGone


class Interface:
    def __init__(self, plan: InterfacePlan, tiles: list[TileSegments], host: Host) -> None:
        self.plan, self.tiles, self._host = plan, tiles, host
        self.name = plan.settings.name
        self.worker: WorkerProcess | None = None
        self.mode: str | None = None  # None while no tile runs
        self.trouble: str | None = None  # why it has only the kernel path
        self.offloads: list[str] = []
        self.advice: list[Advice] = []  # the running worker's
        self._logged: set[Advice] = set()
        self.steering = Steering()
        self.is_beating = True
        self._patience = SILENT_TICKS  # that are left, for its tiles to run again
        self._link: Link | None = None  # the one that the worker was given
        self._link_state: object = None
        self._changed = asyncio.Event()
        self._serving = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._down_since = max(tile.books.heartbeat.load() for tile in tiles)
        self._beats: list[int] = []
        self._still_ticks = [0] * len(tiles)
        self._silence = (0, 0)  # answers so far, and ticks since the last
        self._losses: Counter[str] = Counter()
        self._card_losses = self._read_card_losses()

    def send(self, make: Callable[[], Parcel]) -> None:
        """With no worker there is nothing to do: the next one is told everything."""
        if self.worker:
            try:
                self.worker.send(make())
            except OSError as error:
                log.error("%s: cannot update the worker, so it is replaced: %s", self.name, error)
                self.worker.kill()

    def steer(self, steering: Steering) -> None:
        if steering != self.steering:
            self.steering = steering
            self.send(lambda: (commands.Steer(steering), []))

    async def synced(self, *, audit: bool = False) -> commands.Synced:
        """Wait until a running worker has obeyed every order so far."""
        while True:
            await self._serving.wait()
            assert self.worker is not None
            try:
                answer: commands.Synced = await self.worker.ask(commands.Sync(audit))
            except WorkerGone:
                await asyncio.sleep(0.01)
            else:
                return answer

    async def start(self) -> None:
        try:
            await self._replace(self.plan.link, must_open=True)
        except WorkerGone as gone:
            raise gone.args[0].error or ResourceError(
                f"the worker for {self.name} ended as it started: {gone.args[0].cause_of_death()}."
            ) from None
        self._link_state = self._host.link_state(self.name)
        self._task = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._retire()
        for tile in self.tiles:
            tile.books.worker_pid = 0

    def host_changed(self) -> None:
        self._changed.set()

    async def _retire(self) -> None:
        self._serving.clear()
        self.offloads, self.advice = [], []
        if self.mode:
            self.mode, self._down_since = None, time.monotonic_ns()
        if self.worker:
            await self.worker.stop()
            self._losses.update(self.worker.losses)
            self.worker = None

    async def _replace(self, link: Link | None, *, must_open: bool = False) -> None:
        """The old worker, if it lives, serves until the new one has loaded its code."""
        plan, new = self.plan, WorkerProcess(self.plan.provider, self._take_advice)
        try:
            await _hear_from(new)
            await self._retire()
            self.worker, self._link = new, link
            for tile in self.tiles:
                tile.books.worker_pid = new.pid
            fds = [each.open(writable=True) for t in self.tiles for each in (t.pool, t.counters)]
            chunks = [tile.chunks for tile in self.tiles]
            new.send((commands.Prepare(plan.settings, plan.needs, chunks), fds))
            for parcel in self._host.orders_for(plan):
                new.send(parcel)
            new.send((commands.Steer(self.steering), []))
            started: commands.Started = await new.ask(
                commands.Start(link, must_open, self._host.sandbox)
            )
        except WorkerGone:
            raise WorkerGone(new) from None
        except BaseException:
            new.kill()
            await asyncio.wait([new.ended])
            raise
        self._note_start(started)

    def _take_advice(self, advice: list[Advice]) -> None:
        self.advice = advice
        self.log_once(advice)

    def log_once(self, advice: Iterable[Advice]) -> None:
        for each in (each for each in advice if each not in self._logged):
            self._logged.add(each)
            log.warning("%s", each)

    def _note_start(self, started: commands.Started) -> None:
        self.offloads = started.offloads
        self.mode = started.mode or ("sockets" if self.plan.provider == "socket" else KERNEL_ONLY)
        self.trouble = (started.trouble or self.trouble) if self.mode == KERNEL_ONLY else None
        self._still_ticks = [0] * len(self.tiles)
        self._serving.set()
        if self._down_since:
            outage, self._down_since = time.monotonic_ns() - self._down_since, 0
            self.tiles[0].books.outage_ns += outage
            self.tiles[0].books.restarts += 1
            log.warning(
                "%s: packets flow again (%s, %s) after an outage of %.3f s",
                *(self.name, self.plan.provider, self.mode, outage / 1e9),
            )
        if self.trouble:
            log.warning("%s: serving by the kernel path alone: %s", self.name, self.trouble)

    def outage_seconds(self) -> float:
        ongoing = time.monotonic_ns() - self._down_since if self._down_since else 0
        return (self.tiles[0].books.outage_ns + ongoing) / 1e9

    def _usable_link(self) -> Link | None:
        """The link, if the provider can serve it from the pools that we have."""
        if self.plan.provider == "socket":
            return self.plan.link
        try:
            if (link := self._host.link(self.name)) is None:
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

    async def _wait_for_a_reason(self, worker: WorkerProcess, rest: float) -> None:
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
            state = self._host.link_state(self.name)
            if degraded and (state != self._link_state or time.monotonic() >= retry_at):
                self._link_state = state
                if self._usable_link():
                    return
            elif not degraded and self.plan.provider != "socket":
                self._link_state = state
                if _identity(self._host.link(self.name)) != _identity(self._link):
                    log.warning(
                        "%s: the interface has changed, so its worker is replaced", self.name
                    )
                    return

    async def _supervise(self) -> None:
        deaths = retries = 0
        while True:
            began = time.monotonic()
            if worker := self.worker:
                await self._wait_for_a_reason(worker, min(0.25 * 2**retries, LONGEST_REST))
            retries = min(retries + 1, 10) if self.mode == KERNEL_ONLY and self._link else 0
            if time.monotonic() - began > SHORT_LIFE_SECONDS:
                deaths = 0
            if worker and worker.ended.done():
                log.error("%s: outage: the worker ended: %s", self.name, worker.cause_of_death())
                await self._retire()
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
                failed = error.args[0] if isinstance(error, WorkerGone) else None
                if failed is None or failed is not self.worker:
                    cause = failed.cause_of_death() if failed else error
                    log.error("%s: cannot start a worker: %s", self.name, cause)
                    deaths += 1
                    self._changed.set()  # or an old worker that still serves would stay for good
                self._patience = 0

    @property
    def is_in_hand(self) -> bool:
        """Its tiles run, or soon will. If not, a restart of the daemon is all that is left."""
        return self._patience > 0

    def tick(self) -> None:
        """Kill a worker that hangs. Ticks are counted, since we may have been stopped too."""
        beats, worker = [tile.books.heartbeat.load() for tile in self.tiles], self.worker
        before, self._beats = self._beats or beats, beats
        counts = zip(beats, before, self._still_ticks, strict=True)
        self._still_ticks = [still + 1 if now == then else 0 for now, then, still in counts]
        self.is_beating = self.mode is not None and max(self._still_ticks) <= 1
        self._patience = SILENT_TICKS if self.is_beating else self._patience - 1
        if worker is None:
            return
        waiting = worker.owes_answer and worker.answers == self._silence[0]
        self._silence = worker.answers, self._silence[1] + 1 if waiting else 0
        if (self.mode and max(self._still_ticks) >= HUNG_TICKS) or self._silence[1] >= SILENT_TICKS:
            log.error("%s: the worker (pid %d) hangs, so it is killed", self.name, worker.pid)
            self.mode, self._down_since = None, self._down_since or min(beats)
            worker.kill()

    def _read_card_losses(self) -> dict[str, int]:
        link = self._host.link(self.name)
        if link and self.plan.provider != "socket":
            with suppress(OSError):
                losses: dict[str, int] = probe_of(self.plan.provider).upstream(link)
                return losses
        return {}

    def upstream_losses(self) -> Counter[str]:
        """Since the daemon started. A card's own counters start again when it is reset."""
        for reason, count in self._read_card_losses().items():
            before = self._card_losses.get(reason, 0)
            self._losses[reason] += count - before if count >= before else count
            self._card_losses[reason] = count
        return self._losses + Counter(self.worker.losses if self.worker else {})
