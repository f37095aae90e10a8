"""Runs every check against a config."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tiled.cli.checks import claims, host, interfaces, runtime
from tiled.cli.checks.finding import Finding
from tiled.cli.checks.firewall import firewall
from tiled.cli.checks.rdma import rdma
from tiled.config import Config, InterfaceConfig
from tiled.errors import ResourceError
from tiled.host.links import HostLinks
from tiled.providers.xdp.device import devices_of
from tiled.shm.segment import Store
from tiled.supervisor.plan import Plan, make_plan
from tiled.supervisor.state.interfaces import InterfacePlan

ALL_THE_MEMORY = 1 << 60


def _candidates(links: HostLinks) -> list[str]:
    """The interfaces that someone would put into a config."""
    usable = [each for each in links.all if each.mac and each.up and not each.master]
    cards = [each for each in usable if each.kind in ("", "bond")]
    return [each.name for each in cards or usable]  # a container has only virtual ones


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
    links = HostLinks()
    config = config or Config(interface=tuple(map(InterfaceConfig, _candidates(links))))
    in_use = Store(run_dir).paths()
    reclaimable = sum(path.lstat().st_size for path in in_use)

    def plan_for(chosen: Config) -> Plan:
        with suppress(ResourceError):
            return make_plan(chosen, links, reclaimable=reclaimable, to_run=False)
        # If it only does not fit, the check of shared memory says by how much.
        return make_plan(chosen, links, reclaimable=ALL_THE_MEMORY, to_run=False)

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
    yield from rdma()
    yield from runtime.examine(config)
    yield from claims.users(config)
    yield from claims.run_directory(run_dir)
    yield from claims.ports(config, run_dir)
    yield from host.open_files(config, plan)
    yield from host.socket_buffers()
    if plan:
        yield from host.locked_memory(plan)
        yield from host.shared_memory(plan, reclaimable)
        yield from host.huge_pages(config, plan, in_use)
        yield from firewall(config, plan)
        tile_cpus = {cpu for each in config.interface for cpu in each.cpus}
        for interface in plan.interfaces:
            if interface.link:
                yield from _interface(interface, config, tile_cpus)
