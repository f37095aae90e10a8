"""The one road for every change: resolve, decide, reserve, commit.

*Resolving* asks the host what a request means. *Deciding* (`state/`) makes a `Change` of that, or
refuses. *Reserving* gets all that the change needs, or nothing. *Committing* cannot fail. Nothing
is awaited from the first of these to the last, so no request sees half of another.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace as changed
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tiled.config import ChannelConfig, channel_from
from tiled.providers.socket.ports import free_port
from tiled.routing.host import Host
from tiled.shm import segment
from tiled.supervisor import plan as planning
from tiled.supervisor.firewall import Firewall
from tiled.supervisor.groups import Groups
from tiled.supervisor.losses import LossReports
from tiled.supervisor.programs import Programs
from tiled.supervisor.resources.holdings import Holdings
from tiled.supervisor.resources.privileges import lowest_open_port
from tiled.supervisor.resources.sockets import HeldSocket
from tiled.supervisor.resources.systemd import Manager
from tiled.supervisor.state import channels, consumers
from tiled.supervisor.state.access import Credentials, People
from tiled.supervisor.state.arrangement import arrange
from tiled.supervisor.state.interfaces import copy_lane_size, serving
from tiled.supervisor.state.model import Change, Consumer, OpenChannel, State, new_id
from tiled.supervisor.workers.interface import Interface

if TYPE_CHECKING:
    from tiled.routing.mirror import Mirror

log = logging.getLogger("tiled")

InForce = Callable[[], Awaitable[None]]  # waits for the running workers that a change concerns


class Service:
    def __init__(
        self, state: State, holdings: Holdings, manager: Manager, firewall: Firewall
    ) -> None:
        self.firewall = firewall
        self.state, self.holdings, self._manager = state, holdings, manager
        self.mirror: Mirror | None = None
        self.interfaces: dict[str, Interface] = {}
        self.groups, self.losses = Groups(holdings.sockets), LossReports(state, holdings)
        self.programs = Programs(self)
        self._indexes: dict[str, int] = {}  # an interface that is gone keeps its last one
        self._freeing: set[asyncio.Task[None]] = set()
        self._handing_over: set[asyncio.Task[None]] = set()

    # Resolving.

    def fill_defaults(
        self, written: Sequence[ChannelConfig], room: float, *, is_bound: bool = False
    ) -> list[ChannelConfig]:
        """Fill in the defaults of channels that come after the start. New ones share `room`."""
        plans = self.state.interfaces.values()
        links = [planning.link_of(self.mirror, each.settings.name) or each.link for each in plans]
        found = [link for link in links if link]
        settled = [planning.settle_channel(each, found, self.mirror) for each in written]
        pools = () if is_bound else plans  # a configured one may get a pool's chunks some day
        settled = [planning.settle_ring_memory(each, pools) for each in settled]
        for number, config in enumerate(settled):
            if running := self.state.channels.get(config.name):
                settled[number] = replace(config, depth=config.depth or running.config.depth)
        room = min(room, segment.space()[1] // 4, planning.DEFAULT_MEMORY)
        for depth in planning.DEFAULT_DEPTHS:
            new = [replace(each, depth=depth) for each in settled if not each.depth]
            if sum(each.shards * copy_lane_size(plans, each) for each in new) <= room:
                break
        return [replace(each, depth=each.depth or depth) for each in settled]

    def _note_indexes(self, names: Iterable[str | None]) -> None:
        for name in names:
            if name and (link := planning.link_of(self.mirror, name)):
                self._indexes[name] = link.index

    def resolve(
        self, config: ChannelConfig, allowed: People | None, owner: int | None = None
    ) -> OpenChannel:
        plans = serving(self.state.interfaces.values(), config)
        tiles = tuple(tile for plan in plans for tile in plan.tiles)
        self._note_indexes(
            [*config.every_interface, *(plan.link.name for plan in plans if plan.link)]
        )
        arrangement = arrange(config, tiles, self._indexes, self.holdings.sockets.has_ipv6)
        return OpenChannel(config, tiles, allowed, arrangement, owner)

    def resolve_keys(
        self, keys: dict[str, Any], allowed: People | None, user: Credentials
    ) -> OpenChannel:
        """The channel that `bind` asks for."""
        written = channel_from({"name": "unnamed", **keys})
        self.state.access.check_bind(user, written.every_port, lowest_open_port())
        self.state.access.check_fast_path(user, written.fast_path)
        ports = tuple(port or free_port() for port in written.ports)
        name = keys.get("name") or f"port-{(replace(written, ports=ports).every_port or ports)[0]}"
        if "name" not in keys and name in self.state.channels:
            name += f"-{new_id()[-6:]}"
        room = consumers.memory_left(self.state, user) / 2
        (config,) = self.fill_defaults(
            [replace(written, name=name, ports=ports)], room, is_bound=True
        )
        return self.resolve(config, allowed, user.uid)

    # Reserving and committing.

    def apply(self, change: Change, control: int | None = None) -> InForce:
        """Raises, with nothing changed, if the host lacks something."""
        touched = [self.interfaces[name] for name in change.interfaces() & self.interfaces.keys()]
        for interface in touched:
            interface.address_space.check(change)
        self.holdings.reserve(change, control)

        for consumer in (each for each in change.consumers if each.state == "attached"):
            if channel := self.state.channels.get(consumer.channel.config.name):
                self.losses.tell_channel(channel)  # those drops are not the newcomer's
        closing = self.holdings.commit(change)
        for paused in self.holdings.boards.commit(change):
            self.tell_of_board(paused)
        self.state.apply(change)
        addresses = change.part.addresses if change.part else None
        if self.groups.shared or addresses or any(each.config.groups for each in change.channels):
            self.look_at_groups(addresses)
        if change.channels or change.dropped_channels:
            self.firewall.forget(change.dropped_channels)
            self.ask_firewall(addresses)
        for interface in touched:
            interface.update(change)
        freeing = self.close_sockets(closing, touched) if closing else None
        if heirs := change.handed_over().values():
            self._finish_hand_over(heirs, touched)
        for warning in change.warnings:
            log.warning("%s", warning)

        async def in_force() -> None:
            if change.channels:
                await self.firewall.judged()
            if self.mirror and any(each.config.groups for each in change.channels):
                # Older kernels announce no join, and tiles would send past the group's new member.
                await self.mirror.catch_up(timeout=1.0)
            if freeing:
                await asyncio.shield(freeing)
            if change.channels or not freeing:
                for interface in touched:
                    await interface.synced()

        return in_force

    def tell_of_board(self, consumer: Consumer) -> list[Interface]:
        """That it has one now, or has none. Returns those that were told."""
        told = [self.interfaces[name] for name in {tile.interface for tile in consumer.tiles}]
        for interface in told:
            interface.update_board(consumer)
        return told

    def _finish_hand_over(self, heirs: Iterable[Consumer], touched: list[Interface]) -> None:
        """What they had can be counted once the tiles have let go of it."""
        remnants = [each for heir in heirs for each in self.holdings.remnants[heir.id]]

        async def finish() -> None:
            for interface in touched:
                await interface.synced()
            for remnant in remnants:
                remnant.is_final = True
            self.holdings.sweep_remnants()

        self._handing_over.add(task := asyncio.create_task(finish()))
        task.add_done_callback(self._handing_over.discard)

    async def hand_overs_finished(self) -> None:
        while self._handing_over:
            await asyncio.wait(self._handing_over)
        self.holdings.sweep_remnants()

    def close_sockets(
        self, sockets: list[HeldSocket], readers: Iterable[Interface] = ()
    ) -> "asyncio.Task[None]":
        """The task ends once their ports are free."""

        async def free_ports() -> None:
            for interface in readers:
                await interface.synced()
            await self._manager.caught_up()
            for held in sockets:
                unread = self.holdings.sockets.count_unread(held, next(iter(self.state.interfaces)))
                for channel in self.state.on_port.of(held.port[1]) if unread else ():
                    self.losses.tell_channel(channel, unread)
            self.holdings.sockets.close(sockets)

        for interface in self.interfaces.values():
            interface.close_sockets(sockets)
        self._freeing.add(task := asyncio.create_task(free_ports()))
        task.add_done_callback(self._freeing.discard)
        return task

    # What happens with no request.

    def follow_host(self) -> None:
        """Give sockets to interfaces that came back under a new index, and steer anew."""
        self._note_indexes(list(self._indexes))
        for old in list(self.state.channels.values()):
            if not old.arrangement.indexes.items() <= self._indexes.items():
                new = self.resolve(old.config, old.allowed, old.owner)
                new = changed(new, id=old.id, handler=old.handler)
                try:
                    self.apply(Change([new]))
                except OSError as error:  # its address may be yet to come
                    log.warning("%s", error)
        self.look_at_groups()
        self.ask_firewall()
        for interface in self.interfaces.values():
            interface.host_changed()

    def switch_off_handler(self, number: int, why: str) -> None:
        if name := self.holdings.handlers.channel_with(number):
            log.error(
                "the handler of channel %r is switched off, and its packets are dropped: %s. "
                "Mend it, and run `tiled reload`.",
                *(name, why),
            )
            self.apply(channels.switch_off_handler(self.state.channels[name], why))

    def ask_firewall(self, only: frozenset[bytes] | None = None) -> None:
        self.firewall.follow(self.state, self.mirror.host if self.mirror else Host(), only)

    def follow_firewall(self) -> None:
        """After new verdicts."""
        if self.mirror:
            self.mirror.expect_nat(self.firewall.verdicts.has_nat)
        for interface in self.interfaces.values():
            interface.follow_firewall()
        self.firewall.log_changes(self.state.channels.values())

    def look_at_groups(self, only: frozenset[bytes] | None = None) -> bool:
        """Returns whether the cards need other rules."""
        has_changed = self.groups.look(self.mirror.host if self.mirror else Host(), only)
        for interface in self.interfaces.values():
            interface.shared_groups = self.groups.shared
        return has_changed

    def tick(self) -> None:
        for interface in self.interfaces.values():
            interface.tick()
        if self.look_at_groups():
            for interface in self.interfaces.values():
                interface.host_changed()
        self.holdings.sockets.follow_sysctls()
        self.holdings.handlers.save_tables()
        self.losses.tell_all(self.interfaces)
        self.release_unused()
        self.programs.tick()

    def release_unused(self) -> None:
        """Free all that was kept for processes which have ended, or have let go of it since."""
        self.reap_stale_consumers(self.state.returning.values())
        self.holdings.sweep_remnants()
        self.holdings.lingering.sweep()

    def reap_stale_consumers(self, among: Iterable[Consumer]) -> None:
        """Free the returning consumers whose processes ended before they came back."""
        for consumer in list(among):
            is_returning = consumer.state == "returning" and consumer.id in self.state.consumers
            if is_returning and not self.holdings.is_alive(consumer):
                self.apply(consumers.leave(self.state, consumer))
