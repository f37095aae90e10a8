"""Checks of the host as a whole."""

import math
import mmap
import os
import resource
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from tiled.cli.checks.finding import PROC, Finding
from tiled.config import Config
from tiled.errors import ResourceError
from tiled.host import rdma_devices, sysfs
from tiled.host.capabilities import command_with, missing, spelled
from tiled.providers.socket.ports import RECEIVE_BUFFER, SEND_BUFFER
from tiled.providers.xdp.permission import setup_capabilities
from tiled.providers.xdp.probe import check_kernel
from tiled.rdma import verbs
from tiled.shm import segment
from tiled.shm.mapping import HUGE_PAGE, MADV_COLLAPSE, mib
from tiled.supervisor.plan import Plan, pin_limit, pinned_size
from tiled.supervisor.resources import privileges
from tiled.supervisor.resources.limits import kept_back
from tiled.words import counted

HUGE_MOUNT: Final = "/dev/hugepages-tiled"  # under /dev, which the unit leaves writable
OWN_DESCRIPTORS: Final = 24  # the event loop, the control socket, netlink, the lock
MELLANOX, NETWORK_CLASS = "0x15b3", "0x02"
UNIT_NOTE: Final = "The systemd unit sets this by itself."


def capabilities(config: Config, plan: Plan | None) -> Iterator[Finding]:
    needed: list[str] = []
    useful: list[str] = []
    for interface in plan.interfaces if plan else ():
        needed += interface.needs.setup_capabilities
    if any(each.provider != "socket" for each in config.interface) or not config.channel:
        useful += setup_capabilities()
    lowest = privileges.lowest_open_port()
    if any(port < lowest for channel in config.channel for port in channel.every_port):
        needed.append("net_bind_service")
    if not (lacking := missing([*needed, *useful])):
        yield Finding("capabilities", "ok", "this shell has all that the config needs")
        return
    is_fatal = bool(missing(needed))
    cure = command_with([*needed, *useful])
    for_root = " Root lacks it only if its container or unit takes it away: allow it there."
    yield Finding(
        "capabilities",
        "problem" if is_fatal else "advice",
        f"this shell lacks {spelled(lacking)}"
        f"{'' if is_fatal else ', which the fast path needs'}. {UNIT_NOTE}"
        f"{'' if cure else for_root}",
        cure,
    )


def locked_memory(plan: Plan) -> Iterator[Finding]:
    needed, limit = pinned_size(plan.interfaces), pin_limit()
    if not needed:
        yield Finding("locked memory", "ok", "kernel sockets pin none")
    elif limit == math.inf:
        yield Finding("locked memory", "ok", f"the pools pin {mib(needed)}, with no limit")
    else:  # any limit may have cut the default depths
        yield Finding(
            "locked memory",
            "problem" if needed > limit else "advice",
            f"the pools pin {mib(needed)}, and the limit is {mib(int(limit))}. {UNIT_NOTE}",
            "sudo prlimit --pid $$ --memlock=unlimited",
        )


def _why_unwritable(folder: Path) -> tuple[str, str]:
    if not folder.is_dir():
        mount = f"sudo mount -t tmpfs -o mode=1777 shm {folder}"
        return f"{folder} is missing", f"sudo mkdir -p {folder} && {mount}"
    if os.statvfs(folder).f_flag & os.ST_RDONLY:
        return f"{folder} is read-only", f"sudo mount -o remount,rw {folder}"
    return f"this user cannot write {folder}", f"sudo chmod 1777 {folder}"


def shared_memory(plan: Plan, reclaimable: int) -> Iterator[Finding]:
    if not os.access(segment.SHM, os.W_OK):
        yield Finding("shared memory", "problem", *_why_unwritable(segment.SHM))
        return
    total, free = segment.space()
    free += reclaimable
    text = (
        f"the config needs {mib(plan.memory_now)}, and {mib(plan.memory_at_worst)} with every "
        f"consumer; {segment.SHM} has {mib(free)} for it"
    )
    if plan.memory_at_worst <= free:
        yield Finding("shared memory", "ok", text)
    else:
        size = (total - free + plan.memory_at_worst * 5 // 4 >> 20) + 1
        cure = f"sudo mount -o remount,size={size}M {segment.SHM}"
        yield Finding(
            "shared memory", "problem" if plan.memory_now > free else "advice", text, cure
        )


def _has_transparent_pages() -> bool:
    """Whether the kernel gives them to a pool in /dev/shm that asks."""
    setting = sysfs.read(sysfs.root() / "kernel/mm/transparent_hugepage/shmem_enabled")
    with mmap.mmap(-1, mmap.PAGESIZE) as memory:
        try:
            memory.madvise(MADV_COLLAPSE, 0, 0)  # no bytes: only whether it is known
        except OSError:
            return False
    return bool(setting) and "[deny]" not in setting


def huge_pages(config: Config, plan: Plan, in_use: Sequence[Path]) -> Iterator[Finding]:
    """`in_use` are the segments that this config's daemon has now."""
    wanting = [each for each in plan.interfaces if each.settings.huge_pages]
    needed = sum(each.settings.tiles * math.ceil(each.pool.size / HUGE_PAGE) for each in wanting)
    if not needed or all(each.provider == "socket" for each in plan.interfaces):
        yield Finding("huge pages", "ok", "not needed")
        return
    folder = sysfs.root() / "kernel/mm/hugepages/hugepages-2048kB"
    total, free = (int(sysfs.read(folder / f"{name}_hugepages") or 0) for name in ("nr", "free"))
    free += sum(path.stat().st_size for path in in_use if path.parent != segment.SHM) // HUGE_PAGE
    cures, lacks = [], []
    if free < needed:
        lacks.append(f"{counted(free, 'is', 'are')} free")
        cures.append(f"sudo sysctl vm.nr_hugepages={total - free + needed}")
    is_mounted = os.path.ismount(HUGE_MOUNT)
    if is_mounted and not config.daemon.user and not segment.huge_page_folders():
        text = f"only a daemon of user {os.stat(HUGE_MOUNT).st_uid} can use {HUGE_MOUNT}"
        yield Finding("huge pages", "advice", text)
    elif not is_mounted and not segment.huge_page_folders():
        lacks.append("no hugetlbfs is mounted for this user")
        owner = shlex.quote(config.daemon.user or str(os.geteuid()))
        cures.append(f"sudo mkdir -p {HUGE_MOUNT}")
        cures.append(f"sudo mount -t hugetlbfs -o uid={owner},pagesize=2M none {HUGE_MOUNT}")
    if not cures:
        yield Finding("huge pages", "ok", f"the pools take {needed} of the {free} that are free")
    elif _has_transparent_pages():
        yield Finding("huge pages", "ok", "the pools get transparent ones, as far as memory allows")
    elif not folder.is_dir():
        yield Finding("huge pages", "ok", "this kernel has none of 2 MiB, so pools use small pages")
    else:
        pages = counted(needed, "page")
        text = f"the pools would be quicker on {pages} of 2 MiB, but {' and '.join(lacks)}"
        yield Finding("huge pages", "advice", text, " && ".join(cures))


def socket_buffers(proc: Path = PROC) -> Iterator[Finding]:
    wanted = {"rmem_max": RECEIVE_BUFFER, "wmem_max": SEND_BUFFER}
    limits = {name: sysfs.read(proc / "sys/net/core" / name) for name in wanted}
    low = {name: int(text) for name, text in limits.items() if text and int(text) < wanted[name]}
    if not missing(["net_admin"]):
        yield Finding("socket buffers", "ok", "CAP_NET_ADMIN lifts their limits")
    elif low:
        now = " and ".join(f"net.core.{name} is {size}" for name, size in low.items())
        cure = "sudo sysctl " + " ".join(f"net.core.{name}={wanted[name]}" for name in low)
        yield Finding("socket buffers", "advice", f"{now}, so bursts may overflow them", cure)
    else:
        yield Finding("socket buffers", "ok", "their limits are high enough")


def open_files(config: Config, plan: Plan | None) -> Iterator[Finding]:
    tiles = sum(each.tiles for each in config.interface) or 1
    sockets = sum(2 * tiles * len(each.ports) + len(each.subscriptions) for each in config.channel)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    rings = tiles * sum(each.shards for each in config.channel)
    needed = (
        sockets + rings + 2 * tiles + OWN_DESCRIPTORS + kept_back(plan.interfaces if plan else ())
    )
    taken = f"{counted(sockets, 'socket')} and {counted(rings, 'ring')}"
    text = f"the channels take up to {taken}, the daemon {needed} in all, and the limit is {limit}"
    if needed <= limit:
        yield Finding("open files", "ok", text)
    else:
        cure = f"sudo prlimit --pid $$ --nofile={2 * needed}"
        yield Finding("open files", "problem", f"{text}. {UNIT_NOTE}", cure)


def _load_modules(*names: str) -> str | None:
    absent = [name for name in names if not (sysfs.root() / "module" / name).exists()]
    return f"sudo modprobe --all {' '.join(absent)}" if absent else None


def modules(config: Config) -> Iterator[Finding]:
    """A lack is a problem only for a provider that the config names."""
    named = {each.provider for each in config.interface}
    try:
        check_kernel()
        yield Finding("modules", "ok", "the kernel has AF_XDP")
    except ResourceError as error:
        yield Finding("modules", "problem" if "xdp" in named else "advice", str(error))

    def lack(text: str, cure: str | None = None) -> Finding:
        return Finding("modules", "problem" if "mlx5" in named else "advice", text, cure)

    devices = rdma_devices()
    for function in sysfs.children(sysfs.root() / "bus/pci/devices"):
        is_card = sysfs.read(function / "class").startswith(NETWORK_CLASS)
        is_known = any(device.pci == function.name for device in devices)
        if is_card and sysfs.read(function / "vendor") == MELLANOX and not is_known:
            text = f"the Mellanox card at {function.name} has no RDMA device"
            cure = _load_modules("mlx5_core", "mlx5_ib")
            why = (
                ", though its modules are loaded. It may be in a bond, in another network "
                f"namespace or bound to another driver: see `lspci -ks {function.name}`."
            )
            yield lack(text if cure else text + why, cure)
    for device in devices:
        if device.uverbs is None:
            text, cure = f"no program can open {device.name}", _load_modules("ib_uverbs")
            why = ", though ib_uverbs is loaded. `dmesg` may say why."
            yield lack(text if cure else text + why, cure)
        else:
            yield Finding("modules", "ok", f"{device.name} has its uverbs device")
    if devices:
        try:
            verbs.library("mlx5dv")
            yield Finding("modules", "ok", "libmlx5 is installed")
        except ResourceError as error:
            yield lack(str(error), "sudo apt install ibverbs-providers")
