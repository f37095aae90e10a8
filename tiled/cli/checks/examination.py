"""Runs every check against a config."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace
from pyroute2 import IPRoute

from tiled.cli.checks import host, interfaces
from tiled.cli.checks.finding import Finding
from tiled.config import Config, InterfaceConfig
from tiled.errors import ResourceError
from tiled.host.links import ARPHRD_ETHER
from tiled.providers.base import Link
from tiled.providers.xdp.device import devices_of
from tiled.shm.segment import Store
from tiled.supervisor.state.plan import InterfacePlan, Plan, make_plan

IFF_UP = 1
ALL_THE_MEMORY = 1 << 60


def _kind(message: Any) -> str | None:
    kind: str | None = message.get_nested("IFLA_LINKINFO", "IFLA_INFO_KIND")
    return kind


class _Links:
    """As much of the routing mirror as planning asks for. The mirror itself would compile code."""

    def __init__(self) -> None:
        with IPRoute() as kernel:
            self._all = {each.get_attr("IFLA_IFNAME"): each for each in kernel.get_links()}

    def _under(self, index: int, attribute: str) -> list[Any]:
        return [each for each in self._all.values() if each.get_attr(attribute) == index]

    def link(self, name: str) -> Link | None:
        if (found := self._all.get(name)) is None:
            return None
        members = self._under(found["index"], "IFLA_MASTER") if _kind(found) == "bond" else []
        mac = b""
        if found["ifi_type"] == ARPHRD_ETHER:
            mac = bytes.fromhex(found.get_attr("IFLA_ADDRESS").replace(":", ""))
        indexes = tuple(member["index"] for member in members)
        return Link(name, found["index"], found.get_attr("IFLA_MTU"), mac, indexes)

    def candidates(self) -> list[str]:
        """The interfaces that someone would put into a config."""
        usable = {
            name: each
            for name, each in self._all.items()
            if each["ifi_type"] == ARPHRD_ETHER and each["flags"] & IFF_UP
            if not each.get_attr("IFLA_MASTER")
        }
        cards = [name for name, each in usable.items() if _kind(each) in (None, "bond")]
        return cards or list(usable)  # a container has only virtual ones


def _interface(plan: InterfacePlan, config: Config, tile_cpus: set[int]) -> Iterator[Finding]:
    assert plan.link is not None
    yield from interfaces.provider(plan, config.daemon)
    if plan.provider == "xdp":
        for device in devices_of(plan.link):
            yield from interfaces.queues(device, plan.settings.tiles)
    yield from interfaces.numa(plan.settings, plan.node)
    for index in plan.link.members or [plan.link.index]:
        yield from interfaces.interrupts(socket.if_indextoname(index), plan.node, tile_cpus)


def examine(config: Config | None, run_dir: Path) -> Iterator[Finding]:
    """With no config, as if every interface that is up were served with the defaults."""
    links = _Links()
    config = config or Config(interface=tuple(map(InterfaceConfig, links.candidates())))
    in_use = Store(run_dir).paths()
    reclaimable = sum(path.lstat().st_size for path in in_use)

    def plan_for(chosen: Config) -> Plan:
        with suppress(ResourceError):
            return make_plan(chosen, cast(Any, links), reclaimable=reclaimable, to_run=False)
        # If it only does not fit, the check of shared memory says by how much.
        return make_plan(chosen, cast(Any, links), reclaimable=ALL_THE_MEMORY, to_run=False)

    sound = []
    for each in config.interface:  # one at a time, so that one's problem hides no other's
        try:
            plan_for(Config(interface=(each,)))
            sound.append(each)
        except ResourceError as error:
            yield Finding("provider", "problem", str(error))
    plan = None
    try:
        plan = plan_for(replace(config, interface=tuple(sound)))
    except ResourceError as error:
        yield Finding("channels", "problem", str(error))

    yield from host.capabilities(config, plan)
    yield from host.modules(config)
    yield from host.sandbox(config)
    yield from host.open_files(config)
    yield from host.socket_buffers()
    if plan:
        yield from host.locked_memory(plan)
        yield from host.shared_memory(plan, reclaimable)
        yield from host.huge_pages(config, plan, in_use)
        tile_cpus = {cpu for each in config.interface for cpu in each.cpus}
        for interface in plan.interfaces:
            if interface.link:
                yield from _interface(interface, config, tile_cpus)
