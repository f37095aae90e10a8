"""The daemon's life, from its config to its last segment."""

import asyncio
import logging
import os
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiled import __version__
from tiled import config as configs
from tiled.config import Config
from tiled.errors import ConfigError, ResourceError, TiledError
from tiled.providers.base import Link
from tiled.supervisor.assembly import assemble
from tiled.supervisor.channels import Channels
from tiled.supervisor.consumers import Consumers, has_hung_up
from tiled.supervisor.reload import reload
from tiled.supervisor.resources import systemd
from tiled.supervisor.resources.labels import AccountLabel
from tiled.supervisor.resources.memory import Memory
from tiled.supervisor.resources.sockets import Sockets
from tiled.supervisor.serving import status
from tiled.supervisor.serving.control import Control
from tiled.supervisor.state import plan as planning
from tiled.supervisor.state.channel import Parcel, retired_order
from tiled.supervisor.state.plan import InterfacePlan
from tiled.supervisor.workers.interface import KERNEL_ONLY, TICK_SECONDS
from tiled.worker import commands
from tiled.worker.runner import warm_loop

if TYPE_CHECKING:
    from tiled.routing.mirror import Mirror

log = logging.getLogger("tiled")


class Supervisor:
    channels: Channels  # these two are made anew for each plan that the start tries
    consumers: Consumers

    def __init__(self, config: Config, path: Path | None, folder: Path) -> None:
        self.config, self._path, self._folder = config, path, folder
        self.sandbox = config.daemon.sandbox
        self.stopping = asyncio.Event()
        self._mirror: Mirror | None = None
        self._mirror_lock = asyncio.Lock()
        self._tables: int | None = None
        self._metrics: str | None = None
        self._reloads = Counter(applied=0, refused=0)
        self._began = time.monotonic()
        self._background: set[asyncio.Task[Any]] = set()
        self._is_started = False

    # What interfaces ask.

    def link(self, name: str) -> Link | None:
        return planning.link_of(self._mirror, name)

    def link_state(self, name: str) -> object:
        return self._mirror and self._mirror.link(name)

    def orders_for(self, plan: InterfacePlan) -> Iterator[Parcel]:
        if self._tables is not None and plan.link:
            yield commands.SetTables(), [os.dup(self._tables)]
        for interface in (each for each in self.channels.interfaces if each.plan is plan):
            yield from map(retired_order, interface.tiles)
        for channel in self.channels.by_name.values():
            yield from channel.all_orders(self.channels.sockets, plan)

    # What the control socket asks.

    async def status(self, audit: bool = False) -> dict[str, Any]:
        audited = [await each.synced(audit=True) for each in self.channels.interfaces if audit]
        report = status.snapshot(self.channels, self.config.daemon)
        counts = (chunks for answer in audited for chunks in answer.chunks)
        for tile, chunks in zip(report["tiles"], counts, strict=False):
            tile["chunks"] = chunks
        return report | {
            "version": __version__,
            "pid": os.getpid(),
            "run_dir": str(self._folder),
            "uptime_seconds": time.monotonic() - self._began,
            "metrics": self._metrics,
            "reloads": dict(self._reloads),
            "refused_requests": self._control.refused,
        }

    async def reload(self) -> dict[str, Any]:
        systemd.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            if self._path is None:
                raise ConfigError("this daemon has no config file. Start it with -c FILE.")
            new = configs.load(self._path)
            if any(channel.interface for channel in new.channel):
                await self.follow_routes()
            report = reload(self.consumers, self.config, new)
        except TiledError as error:
            self._reloads["refused"] += 1
            log.error("reload refused; the running config stays in force: %s", error)
            raise
        else:
            self.config = new
            self._reloads["applied"] += 1
            for each in self.channels.interfaces:
                each.log_once(each.plan.advice(new.daemon))
            await self.channels.synced()
            changes = (
                f"{how} {', '.join(map(repr, names))}" for how, names in report.items() if names
            )
            log.info("reloaded: %s", "; ".join(changes) or "no channel changed")
            return report
        finally:
            systemd.notify("READY=1")

    async def route(self, address: str, source: str | None) -> dict[str, Any]:
        mirror = await self.follow_routes()
        with suppress(TimeoutError):  # with a large table still loading, say so at once
            await asyncio.wait_for(mirror.catch_up(), 0.5)
        answer = mirror.ask(address, source)
        cards = [each for each in self.channels.interfaces if each.plan.provider != "socket"]
        links = [self.link(each.name) for each in cards if each.mode != KERNEL_ONLY]
        if (
            answer.pop("carrier") not in [link.index for link in links if link]
            and answer["path"] == "fast"
        ):
            answer |= {"path": "kernel", "reason": "other_interface" if links else "no_fast_path"}
        return answer

    async def follow_routes(self) -> "Mirror":
        """A daemon with no interface starts its mirror only when asked about one."""
        async with self._mirror_lock:
            if self._mirror is None:
                from tiled.routing.mirror import Mirror

                mirror = Mirror(self._take_tables, self._host_changed)
                await mirror.start()
                self._mirror = mirror
                if self._is_started:
                    self.channels.mirror = mirror
        return self._mirror

    def _take_tables(self, fd: int) -> None:
        self._tables = fd

    def _host_changed(self) -> None:
        if self._is_started:
            for error in self.channels.follow_host():
                log.warning("%s", error)
            for interface in self.channels.interfaces:
                interface.host_changed()

    # Starting.

    async def _start_interfaces(self, memory: Memory, sockets: Sockets) -> None:
        """If a provider that `auto` chose cannot open its card, plan again without it."""
        failed: defaultdict[str, dict[str, str]] = defaultdict(dict)
        while True:
            plan = planning.make_plan(
                self.config, self._mirror, failed=failed, reclaimable=memory.left_size()
            )
            for provider in {each.provider for each in plan.interfaces}:
                warm_loop(provider)
            self.channels = Channels(memory, sockets, self._mirror)
            self.consumers = assemble(self.config, plan, self.channels, self)
            for interface in self.channels.interfaces:
                try:
                    planning.check_pinning(interface.plan)
                    await interface.start()
                except ResourceError as error:
                    if (
                        interface.plan.settings.provider != "auto"
                        or interface.plan.provider == "socket"
                    ):
                        raise
                    failed[interface.name][interface.plan.provider] = str(error)
                    break
            else:
                return
            await self._stop_interfaces()
            memory.abandon_start()

    async def _stop_interfaces(self) -> None:
        if hasattr(self, "channels"):
            await asyncio.gather(*(each.stop() for each in self.channels.interfaces))

    def _log_choices(self) -> None:
        for each in self.channels.interfaces:
            for provider, why in each.plan.passed_over.items():
                log.info("%s: not using %s: %s", each.name, provider, why)
            each.log_once(each.plan.advice(self.config.daemon))
            tiles = f"{len(each.tiles)} tile{'s' * (len(each.tiles) > 1)}"
            log.info("%s: using %s (%s), with %s", each.name, each.plan.provider, each.mode, tiles)

    async def _tick(self) -> None:
        is_watched = systemd.watchdog_seconds() is not None
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for interface in self.channels.interfaces:
                interface.tick()
            self.consumers.release_the_dead()
            self.channels.sweep_retired()
            if is_watched and all(each.is_in_hand for each in self.channels.interfaces):
                systemd.notify("WATCHDOG=1")

    def _is_healthy(self) -> bool:
        return all(each.is_beating for each in self.channels.interfaces)

    def _is_ready(self) -> bool:
        return not self.stopping.is_set() and all(each.mode for each in self.channels.interfaces)

    def _reload_on_signal(self) -> None:
        async def quietly() -> None:
            with suppress(TiledError):  # it is in the log
                await self.reload()

        if self._is_started and not self.stopping.is_set():
            self._background.add(task := asyncio.create_task(quietly()))
            task.add_done_callback(self._background.discard)

    async def run(self, folder_fd: int, on_ready: Callable[[], None]) -> None:
        """Teardown runs from the bottom up."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload_on_signal)
        async with AsyncExitStack() as stack:
            web = None
            if isinstance(self.config.metrics.listen, str):
                from tiled.supervisor.serving.web import Web

                web = Web(self.config.metrics.listen, self.status, self._is_healthy, self._is_ready)
                stack.callback(web.close)
                self._metrics = web.listen
            memory = Memory(self._folder)
            stack.push_async_callback(self._close_mirror)
            bound = [label.bound or {} for label, _ in memory.left(AccountLabel)]
            on_interfaces = [
                *(each.interface for each in self.config.channel),
                *(keys.get("interface") for keys in bound),
            ]
            if self.config.interface or any(on_interfaces):
                await self.follow_routes()
            try:
                await self._start_interfaces(memory, Sockets())
                self._control = Control(self, folder_fd)
            except BaseException:
                await self._stop_interfaces()
                memory.abandon_start()
                raise
            if removed := memory.started():
                log.warning("removed %d segments of an earlier daemon that no longer fit", removed)
            stack.push_async_callback(self._wind_down, memory)
            self._is_started = True
            self.channels.sweep_retired()
            self._host_changed()
            stack.callback(asyncio.create_task(self._tick()).cancel)
            if web:
                web.start()
            self._log_choices()
            where = f"; metrics on http://{self._metrics}/metrics" if web else ""
            log.info(
                "ready: %d channels, control socket in %s%s",
                len(self.channels.by_name),
                self._folder,
                where,
            )
            systemd.notify("READY=1")
            on_ready()
            await self.stopping.wait()
            systemd.notify("STOPPING=1")

    async def _close_mirror(self) -> None:
        if self._mirror:
            await self._mirror.close()

    async def _wind_down(self, memory: Memory) -> None:
        """Send what was accepted, stop the cards, and keep only what consumers come back for."""
        await self._control.stop_listening()
        await self._stop_interfaces()
        self._is_started = False
        for channel, consumer in self.consumers:
            if has_hung_up(consumer):
                self.consumers.release(channel, consumer)
        self.consumers.release_the_dead()
        await self._control.hang_up()
        memory.keep_only(self.consumers.segments_in_use())
        kept = len(list(self.consumers))
        log.info(
            "stopped%s", f"; kept the rings of {kept} consumers (see `tiled clean`)" if kept else ""
        )
