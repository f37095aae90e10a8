"""Checks of one interface: its provider, its queues, and which CPUs do its work."""

import os
from collections.abc import Iterator
from pathlib import Path

from tiled.cli.checks.finding import PROC, Finding, cpus_in, listed
from tiled.config import DaemonConfig, InterfaceConfig
from tiled.host import sysfs
from tiled.host.names import function_of
from tiled.providers.xdp import bpf
from tiled.providers.xdp.device import Device, occupied
from tiled.supervisor.state.interfaces import InterfacePlan
from tiled.words import counted


def provider(plan: InterfacePlan, daemon: DaemonConfig) -> Iterator[Finding]:
    if plan.provider != "socket" or not plan.passed_over:
        mode = f", in {plan.needs.mode} mode" if plan.needs.mode else ""
        yield Finding("provider", "ok", f"{plan.settings.name} gets {plan.provider}{mode}")
    for each in *plan.advice(daemon), *plan.needs.advice:
        cure = each.cure and " && ".join(f"sudo {step}" for step in each.cure.split(" && "))
        yield Finding("provider", "advice", each.text, cure)


def queues(device: Device, tiles: int) -> Iterator[Finding]:
    """For the xdp provider. The others make queues of their own."""
    count = device.queues.receive
    text = f"{device.name} has {count} for {counted(tiles, 'tile')}"
    if count == tiles or device.driver == "veth":  # whose count must follow its peer's
        yield Finding("queues", "ok", text)
    else:
        why = "each costs memory and polling" if count % tiles == 0 else "they divide unevenly"
        yield Finding("queues", "advice", f"{text}, and {why}", f"sudo {device.with_queues(tiles)}")
    if device.program and bpf.program_name(device.program) is None:
        text = f"unless a tiled daemon runs there now: {occupied(device)}"
        yield Finding("queues", "advice", text)


def _node_cpus(node: int | None) -> set[int]:
    folder = sysfs.root() / "devices/system"
    own = "" if node is None else sysfs.read(folder / f"node/node{node}/cpulist")
    return cpus_in(own or sysfs.read(folder / "cpu/online")) or os.sched_getaffinity(0)


def numa(settings: InterfaceConfig, node: int | None) -> Iterator[Finding]:
    nodes = list((sysfs.root() / "devices/system/node").glob("node[0-9]*"))
    near = _node_cpus(node)
    if node is None or len(nodes) < 2:
        yield Finding("NUMA", "ok", f"every CPU is as near to {settings.name}")
    elif settings.cpus and near.issuperset(settings.cpus):
        yield Finding("NUMA", "ok", f"{settings.name} and its tiles are on node {node}")
    else:
        far = set(settings.cpus) - near
        yield Finding(
            "NUMA",
            "advice",
            f"{settings.name} is on node {node} (CPUs {listed(near)}), but its tiles "
            f"{f'run on {listed(far)}' if far else 'may run anywhere'}. "
            f"Set cpus = {sorted(near)[-settings.tiles :]} in its [[interface]].",
        )


def _runs(command: str, proc: Path) -> bool:
    return any(sysfs.read(path) == command for path in proc.glob("[0-9]*/comm"))


def interrupts(
    name: str, node: int | None, tile_cpus: set[int], proc: Path = PROC
) -> Iterator[Finding]:
    """They belong near the card, and off the CPUs of all tiles, which they would interrupt."""
    function = function_of(name)
    numbers = [path.name for path in sysfs.children(function / "msi_irqs")] if function else []
    if not numbers:
        yield Finding("interrupts", "ok", f"{name} has none of its own")
        return
    good = _node_cpus(node) - tile_cpus
    bad = []
    for number in numbers:
        folder = proc / "irq" / number
        now = sysfs.read(folder / "effective_affinity_list")
        if not good.issuperset(cpus_in(now or sysfs.read(folder / "smp_affinity_list"))):
            bad.append(number)
    if not bad or not good:
        where = "near it and off the tiles' CPUs" if good else "where they must be: no CPU is spare"
        yield Finding("interrupts", "ok", f"those of {name} are {where}")
    else:
        files = " ".join(f"{proc}/irq/{number}/smp_affinity_list" for number in bad)
        text = f"{len(bad)} of {name}'s {len(numbers)} can go to a tile's CPU or another NUMA node"
        yield Finding("interrupts", "advice", text, f"echo {listed(good)} | sudo tee {files}")
    if tile_cpus and _runs("irqbalance", proc):
        text = f"irqbalance may move those of {name} to the tiles' CPUs"
        yield Finding("interrupts", "advice", text, "sudo systemctl disable --now irqbalance")
