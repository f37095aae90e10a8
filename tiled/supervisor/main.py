"""The daemon's process: its limits, user, lock and signals, around a `Supervisor`."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Final

from tiled.config import Config
from tiled.firewall.legacy import hold_table_lists
from tiled.providers.xdp.bpf import remember_program_names
from tiled.providers.xdp.permission import setup_capabilities
from tiled.supervisor.resources import privileges, run_dir
from tiled.supervisor.resources.limits import raise_limits
from tiled.supervisor.supervisor import Supervisor

ALWAYS_KEPT: Final = ("net_admin", "net_bind_service")  # routes, socket buffers, low ports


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
    raise_limits()
    run_dir.make(folder, privileges.account_of(user).pw_uid if user else None)
    has_cards = any(each.provider != "socket" for each in config.interface)
    if has_cards:
        remember_program_names()
    for_cards = ("ipc_lock", *setup_capabilities()) if has_cards else ()
    hold_table_lists()
    privileges.become(user, ALWAYS_KEPT + for_cards)

    async def live(directory: run_dir.RunDirectory) -> None:
        supervisor, loop = Supervisor(config, path, directory), asyncio.get_running_loop()

        def stop() -> None:
            supervisor.stopping.set()
            if until_readable is not None:
                loop.remove_reader(until_readable)

        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, stop)
        if until_readable is not None:
            loop.add_reader(until_readable, stop)
        await supervisor.run(on_ready)

    with closing(run_dir.RunDirectory(folder)) as directory:
        asyncio.run(live(directory))
