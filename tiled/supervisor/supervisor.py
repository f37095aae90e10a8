"""The daemon's life, from its config to its last segment."""

import asyncio
import logging
import math
import os
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiled import config as configs
from tiled.config import Config
from tiled.errors import ConfigError, ResourceError, TiledError
from tiled.handlers.compiling import compile_handlers
from tiled.jit.arena import Arena
from tiled.supervisor import plan as planning
from tiled.supervisor.adoption import adopt
from tiled.supervisor.firewall import Firewall
from tiled.supervisor.resources import limits, systemd
from tiled.supervisor.resources.holdings import Holdings
from tiled.supervisor.resources.labels import ConsumerLabel
from tiled.supervisor.resources.memory import Memory
from tiled.supervisor.resources.run_dir import RunDirectory
from tiled.supervisor.resources.sockets import Sockets
from tiled.supervisor.service import InForce, Service
from tiled.supervisor.serving import status
from tiled.supervisor.serving.control import ControlServer
from tiled.supervisor.serving.hosting import disconnected_clients
from tiled.supervisor.state import channels, consumers
from tiled.supervisor.state.access import Access, People
from tiled.supervisor.state.channels import names_an_interface
from tiled.supervisor.state.model import State
from tiled.supervisor.users import access_of, allowed_on
from tiled.supervisor.workers.interface import KERNEL_ONLY, TICK_SECONDS, Interface
from tiled.version import __version__
from tiled.words import counted
from tiled.worker.runner import warm_loop

if TYPE_CHECKING:
    from tiled.routing.mirror import Mirror

log = logging.getLogger("tiled")


def _read_config(path: Path) -> tuple[Config, Access, list[People | None]]:
    config = configs.load(path)
    return config, access_of(config.daemon), [allowed_on(each) for each in config.channel]


class Supervisor:
    service: Service  # made anew for each plan that the start tries
    _firewall: Firewall

    def __init__(self, config: Config, path: Path | None, directory: RunDirectory) -> None:
        self.config, self._path, self._directory = config, path, directory
        self.stopping = asyncio.Event()
        self._manager, self._control = systemd.Manager(), ControlServer(self)
        self._mirror: Mirror | None = None
        self._mirror_lock, self._reload_lock = asyncio.Lock(), asyncio.Lock()
        self._interfaces: dict[str, Interface] = {}
        self._metrics: str | None = None
        self._reloads = Counter(applied=0, refused=0)
        self._began = time.monotonic()
        self._background: set[asyncio.Task[Any]] = set()
        self._complaints: set[str] = set()
        self._is_started = False

    # What the control socket asks.

    async def status(self, audit: bool = False) -> dict[str, Any]:
        audited = [await each.audit() for each in self._interfaces.values() if audit]
        self.service.losses.tell_all(self._interfaces, thorough=True)
        report = status.snapshot(self.service)
        for tile, chunks in zip(report["tiles"], chain(*audited), strict=False):
            tile["chunks"] = chunks
        return report | {
            "version": __version__,
            "pid": os.getpid(),
            "run_dir": str(self._directory.path),
            "uptime_seconds": time.monotonic() - self._began,
            "metrics": self._metrics,
            "reloads": dict(self._reloads),
            "refused_requests": self._control.refused,
        }

    async def _reload(self) -> tuple[dict[str, list[str]], InForce]:
        if self._path is None:
            raise ConfigError("this daemon has no config file. Start it with -c FILE.")
        async with self._reload_lock:  # or an older file could be applied after a newer one
            new, access, allowed = await asyncio.to_thread(_read_config, self._path)
            channels.check_reloadable(self.config, new)
            handlers = await asyncio.to_thread(compile_handlers, new.channel)
            if any(channel.every_interface for channel in new.channel):
                await self.follow_routes()
        service, running = self.service, self.service.state.channels
        # A channel whose text is the same keeps its defaults, even if an MTU has changed since.
        same = set(self.config.channel) & set(new.channel)
        settled = service.fill_defaults(
            [each for each in new.channel if each not in same], math.inf
        )
        by_name = {each.name: running[each.name].config for each in same}
        by_name |= {each.name: each for each in settled}
        resolved = map(service.resolve, (by_name[each.name] for each in new.channel), allowed)
        wanted = [channels.with_handler(each, handlers, access) for each in resolved]
        change = channels.reload(service.state, wanted, access)

        written = {each.name for each in settled}
        handled = {each.config.name: each.handler for each in wanted}
        written |= {
            name for name in handled.keys() - written if handled[name] != running[name].handler
        }
        ended = {each.config.name for each in change.dropped_channels if each.owner is None}
        report = {
            "added": sorted(written - running.keys()),
            "changed": sorted((written & running.keys()) - ended),
            "remade": sorted(written & ended),
            "removed": sorted(ended - by_name.keys()),
        }
        in_force, self.config = service.apply(change), new
        return report, in_force

    async def reload(self) -> dict[str, Any]:
        self._manager.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            report, in_force = await self._reload()
        except (TiledError, OSError) as error:
            self._reloads["refused"] += 1
            log.error("reload refused; the running config stays in force: %s", error)
            raise
        else:
            self._reloads["applied"] += 1
            for each in self._interfaces.values():
                each.log_once(each.plan.advice(self.config.daemon))
            await in_force()
            changes = (
                f"{how} {', '.join(map(repr, names))}" for how, names in report.items() if names
            )
            log.info("reloaded: %s", "; ".join(changes) or "no channel changed")
            return report
        finally:
            self._manager.notify("READY=1")

    async def route(self, address: str, source: str | None) -> dict[str, Any]:
        mirror = await self.follow_routes()
        with suppress(TimeoutError):  # with a large table still loading, say so at once
            await asyncio.wait_for(mirror.catch_up(), 0.5)
        answer = mirror.ask(address, source)
        cards = [each for each in self._interfaces.values() if each.plan.provider != "socket"]
        links = [mirror.link(each.name) for each in cards if each.mode != KERNEL_ONLY]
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

                mirror = Mirror(self._host_changed)
                await mirror.start()
                self._mirror = mirror
                if self._is_started:
                    self.service.mirror = mirror
        return self._mirror

    def _host_changed(self) -> None:
        if self._is_started:
            self.service.follow_host()

    # Starting.

    async def _start_interfaces(self, memory: Memory, sockets: Sockets) -> None:
        """If a provider that `auto` chose cannot open its card, plan again without it."""
        failed: defaultdict[str, dict[str, str]] = defaultdict(dict)
        handlers, arena = compile_handlers(self.config.channel), Arena()
        while True:
            plan = planning.make_plan(
                self.config, self._mirror, failed=failed, reclaimable=memory.left_size()
            )
            for provider in {each.provider for each in plan.interfaces}:
                warm_loop(provider)
            state = State(plan.interfaces, access_of(self.config.daemon))
            holdings = Holdings(state, memory, sockets, arena)
            self.service = service = Service(state, holdings, self._manager, self._firewall)
            service.mirror = self._mirror
            adopt(service, self.config, plan, handlers)
            self._interfaces = service.interfaces = {
                name: Interface(
                    each, state, holdings, self._mirror, self._firewall, service.switch_off_handler
                )
                for name, each in state.interfaces.items()
            }
            service.look_at_groups()
            service.ask_firewall()
            await self._firewall.start()
            service.losses.tell_all(self._interfaces)  # from here on
            for interface in self._interfaces.values():
                try:
                    planning.check_pinning(interface.plan)
                    await interface.start()
                except ResourceError as error:
                    settings, provider = interface.plan.settings, interface.plan.provider
                    if settings.provider != "auto" or provider == "socket":
                        raise
                    failed[interface.name][provider] = str(error)
                    break
            else:
                return
            await self._stop_interfaces()
            memory.abandon_start()
            sockets.start_over()

    async def _stop_interfaces(self) -> None:
        await asyncio.gather(*(each.stop() for each in self._interfaces.values()))

    def _log_choices(self) -> None:
        for each in self._interfaces.values():
            for provider, why in each.plan.passed_over.items():
                log.info("%s: not using %s: %s", each.name, provider, why)
            each.log_once(each.plan.advice(self.config.daemon))
            tiles = counted(len(each.tiles), "tile")
            log.info("%s: using %s (%s), with %s", each.name, each.plan.provider, each.mode, tiles)

    async def _tick(self) -> None:
        is_watched = systemd.watchdog_seconds() is not None
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.service.tick()
            await self._mend_what_was_removed()
            if is_watched and all(each.is_recoverable for each in self._interfaces.values()):
                self._manager.notify("WATCHDOG=1")

    async def _listen(self) -> None:
        await self._control.accept_from(self._directory.listen(), self._directory.abstract_name())

    def _complain_once(self, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            log.error("%s", text)

    async def _mend_what_was_removed(self) -> None:
        if not self._directory.is_intact():
            try:
                await self._listen()
                log.warning("made the control socket in %s again", self._directory.path)
            except OSError as error:
                self._complain_once(f"the control socket is gone, and no client can come: {error}")
        pool = next(iter(self.service.holdings.tiles.values())).segment
        if not os.fstat(pool.descriptor.fileno()).st_nlink:
            self._complain_once(
                f"something removed {pool.path}. All goes on, but a restart will not keep the "
                "rings. If systemd-logind did it, run the daemon as a system user, or set "
                "RemoveIPC=no in logind.conf."
            )

    def _is_healthy(self) -> bool:
        return all(each.is_beating for each in self._interfaces.values())

    def _is_ready(self) -> bool:
        serve = all(each.mode and each.has_carrier for each in self._interfaces.values())
        return serve and not self.stopping.is_set()

    def _reload_on_signal(self) -> None:
        async def quietly() -> None:
            with suppress(TiledError, OSError):  # it is in the log
                await self.reload()

        if self._is_started and not self.stopping.is_set():
            self._background.add(task := asyncio.create_task(quietly()))
            task.add_done_callback(self._background.discard)

    async def run(self, on_ready: Callable[[], None]) -> None:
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
            memory = Memory(self._directory.path)
            stack.push_async_callback(self._close_mirror)
            self._firewall = Firewall(lambda: self.service.follow_firewall())
            stack.push_async_callback(self._firewall.close)
            bound = [label.bound or {} for label, _ in memory.left(ConsumerLabel)]
            on_interfaces = [
                *(each.every_interface for each in self.config.channel),
                *map(names_an_interface, bound),
            ]
            if self.config.interface or any(on_interfaces):
                await self.follow_routes()
            try:
                await self._start_interfaces(memory, Sockets(self._manager))
                limits.set_allowance(self.service.state.interfaces.values())
                await self._listen()
            except BaseException:
                await self._stop_interfaces()
                memory.abandon_start()
                raise
            if removed := memory.started():
                segments = counted(removed, "segment")
                log.warning("removed %s of an earlier daemon that no longer fit", segments)
            stack.push_async_callback(self._wind_down, memory)
            self._is_started = True
            self._host_changed()
            stack.callback(asyncio.create_task(self._tick()).cancel)
            if web:
                web.start()
            self._log_choices()
            where = f"; metrics on http://{self._metrics}/metrics" if web else ""
            log.info(
                "ready: %s, control socket in %s%s",
                counted(len(self.service.state.channels), "channel"),
                self._directory.path,
                where,
            )
            self._manager.notify("READY=1")
            on_ready()
            await self.stopping.wait()
            self._manager.notify("STOPPING=1")

    async def _close_mirror(self) -> None:
        if self._mirror:
            await self._mirror.close()

    async def _wind_down(self, memory: Memory) -> None:
        """Send what was accepted, stop the cards, and keep only what consumers come back for."""
        await self._control.accept_from(None)
        self._directory.remove_socket()
        await self._stop_interfaces()
        self._is_started, service = False, self.service
        for gone in disconnected_clients(service, service.state.consumers.values()):
            if gone.id in service.state.consumers:  # else it went with its channel's owner
                service.apply(consumers.leave(service.state, gone))
        service.programs.look()
        await service.hand_overs_finished()
        service.release_unused()
        await self._control.hang_up()
        service.holdings.handlers.save_tables()
        memory.keep_only(service.holdings.in_use())
        await self._manager.caught_up()
        kept = len(service.state.consumers)
        note = f"; kept the rings of {counted(kept, 'consumer')} (see `tiled clean`)"
        log.info("stopped%s", note if kept else "")
