"""The daemon's process: its limits, user, lock and signals, around a `Supervisor`."""

import asyncio
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

from tiled.config import Config
from tiled.host import capabilities
from tiled.providers.xdp.bpf import remember_program_names
from tiled.providers.xdp.permission import setup_capabilities
from tiled.supervisor.resources import privileges, run_dir
from tiled.supervisor.supervisor import Supervisor
from tiled.worker.layout import MAX_FDS

ALWAYS_KEPT: Final = ("net_admin", "net_bind_service")  # routes, socket buffers, low ports


def _raise_limits() -> None:
    if not capabilities.missing(["ipc_lock"]):  # which does not cover BPF maps on Linux 5.10
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    for limit in resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK:
        hard = resource.getrlimit(limit)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(
                limit, (min(hard, MAX_FDS) if limit == resource.RLIMIT_NOFILE else hard, hard)
            )


def run(
    config: Config,
    path: Path | None = None,
    *,
    folder: Path | None = None,
    on_ready: Callable[[], None] = lambda: None,
    until_readable: int | None = None,
) -> None:
    """Run the daemon in this process until SIGTERM, SIGINT, or `until_readable` is."""
    folder, user = run_dir.choose(folder or config.daemon.run_dir), config.daemon.user
    _raise_limits()
    run_dir.make(folder, privileges.account_of(user).pw_uid if user else None)
    has_cards = any(each.provider != "socket" for each in config.interface)
    if has_cards:
        remember_program_names()
    for_cards = ("ipc_lock", *setup_capabilities()) if has_cards else ()
    privileges.become(user, ALWAYS_KEPT + for_cards)

    async def live(folder_fd: int) -> None:
        supervisor, loop = Supervisor(config, path, folder), asyncio.get_running_loop()

        def stop() -> None:
            supervisor.stopping.set()
            if until_readable is not None:
                loop.remove_reader(until_readable)

        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, stop)
        if until_readable is not None:
            loop.add_reader(until_readable, stop)
        await supervisor.run(folder_fd, on_ready)

    with run_dir.locked(folder) as folder_fd:
        asyncio.run(live(folder_fd))
